import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import rljax
from rljax.models.tokenizer import Tokenizer
from tests import tiny
from tests.plain import PlainModel

IDS = np.random.default_rng(0).integers(3, 200, (4, 10))


def plain_logprobs(plain, tensors):
    every = jax.nn.log_softmax(jax.vmap(plain.logits, (None, 0))(tensors, IDS[:, :-1]))
    return jax.numpy.take_along_axis(every, IDS[:, 1:, None], -1)[..., 0]


def test_apply_and_its_gradient_equal_a_plain_transformers(model):
    loaded, plain = rljax.load_model(model), PlainModel(model)
    found = jax.jit(jax.value_and_grad(lambda p: loaded.apply(p, IDS).sum()))(loaded.params)
    expected = jax.jit(jax.value_and_grad(lambda t: plain_logprobs(plain, t).sum()))(plain.tensors)
    assert_allclose(found[0], expected[0], rtol=1e-5)
    assert_allclose(found[1]["embedding"], expected[1]["model.embed_tokens.weight"], atol=1e-4)
    assert_allclose(loaded.apply(loaded.params, IDS[:3])[0], loaded.logprobs(IDS[0]), atol=1e-5)
    unknown = loaded.apply(loaded.params, np.where(np.arange(10) == 7, -100, IDS[:3]))
    assert np.isnan(unknown).all(0).tolist() == [False] * 6 + [True] * 3
    with pytest.raises(ValueError, match=r"\[B, T\]"):
        loaded.apply(loaded.params, IDS[0])


@pytest.mark.parametrize(
    ("kind", "family"), [(AxisType.Auto, "qwen3_moe"), (AxisType.Explicit, "llama")]
)
def test_apply_works_on_a_mesh_of_the_users(tmp_path, kind, family):
    model = tiny.write_model(tmp_path, family)
    loaded = rljax.load_model(model)
    expected = [loaded.logprobs(row) for row in IDS]
    with jax.set_mesh(jax.make_mesh((4,), ("mine",), (kind,))):
        params, ids = jax.device_put((loaded.params, IDS), (P(), P("mine")))
        found = jax.jit(loaded.apply)(params, ids)
        by_shard = jax.jit(
            jax.shard_map(
                loaded.apply, in_specs=(P(), P("mine")), out_specs=P("mine"), check_vma=False
            )
        )(params, ids)
    for each in (found, by_shard):
        assert_allclose(each, expected, atol=1e-4)


def test_our_losses_train_it_and_generate_follows(model):
    loaded, tokenizer = rljax.load_model(model), Tokenizer(model)
    (prompt,), answer = tokenizer.encode(["a"]), [40, 41, 42, tiny.EOS]
    ids, adam = np.array([prompt + answer]), optax.adam(3e-2)
    mask = np.arange(ids.shape[1] - 1)[None] >= len(prompt) - 1

    @jax.jit
    def step(params, state):
        def loss(params):
            logprobs = loaded.apply(params, ids)
            return rljax.losses.aggregate(
                rljax.losses.ppo_clip(logprobs, logprobs, np.ones(1)), mask
            )

        updates, state = adam.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    before, state = (
        [loaded.generate(["a", "a"], 8, seed=s) for s in (0, 0, 1)],
        adam.init(loaded.params),
    )
    assert before[0] == before[1] != before[2] and len(set(before[0])) == 2
    for _ in range(30):
        loaded.params, state = step(loaded.params, state)
    assert loaded.generate(["a", "a"], 8, temperature=0) == [tokenizer.decode(answer)] * 2


def test_it_opens_a_run_at_a_step(model, tmp_path):
    changes = {"checkpoint.every": 1, "model.chat_template": False}
    rljax.train(
        tiny.config(model, tmp_path / "run", changes=changes), data=tiny.ROWS, rewards=tiny.low_ids
    )
    rljax.export(tmp_path / "run", tmp_path / "out", step=1)
    first, last = (rljax.load_model(tmp_path / "run", step=step) for step in (1, None))
    np.testing.assert_equal(
        *(jax.device_get(m.params) for m in (first, rljax.load_model(tmp_path / "out")))
    )
    assert np.abs(last.params["up"] - first.params["up"]).max() > 1e-3
    assert last._source.tokenizer.render("a") == "a"
    for source, message in ((tmp_path / "run", r"only steps \[1, 2\]"), (model, "isn't a run")):
        with pytest.raises(rljax.RljaxError, match=message):
            rljax.load_model(source, step=5)
