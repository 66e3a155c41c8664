import itertools

import jax.monitoring
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rljax.config import RolloutConfig
from rljax.rollout.buffer import Prompt
from rljax.rollout.engine import Engine
from rljax.rollout.sampler import EngineSampler
from rljax.rollout.sampling import Sampling
from rljax.rollout.scheduler import Scheduler
from tests import tiny
from tests.plain import PlainModel

rng = np.random.default_rng(0)
PROMPTS = [[*rng.integers(3, 200, size).tolist(), tiny.EOS, 7][-size:] for size in (1, 33, 70, 12)]
ENDS = (2, 9, 10, 11, 12, 13)
LIMIT = 100


def make_sampler(model, *, slots=8, sampling=Sampling(0.7), mesh=(1, 1, 1), seed=0, **options):  # noqa: B008
    spec, params = tiny.load(model, mesh, options.pop("dtype", "float32"))
    options = {"max_length": 70 + LIMIT, "slots": slots} | options
    sampler = EngineSampler(Engine(spec, sampling, ENDS, **options), (seed,))
    sampler.load(params)
    return sampler


def roll_out(sampler, prompts=PROMPTS, **changes):
    """The first groups drawn, in order, however many steps they take."""
    config = RolloutConfig(**{"prompts": 2, "group_size": 4, "max_new_tokens": LIMIT} | changes)
    source = (Prompt(0, 0, tokens) for tokens in itertools.cycle(prompts))
    scheduler, done = Scheduler(config, sampler, source.__next__), {}
    while not set(range(len(prompts))) <= set(done):
        done |= {group.number: group for group in scheduler.take(2)}
        scheduler.advance()
    return [done[number] for number in range(len(prompts))]


def tokens_of(groups):
    return [response.tokens.tolist() for group in groups for response in group.responses]


@pytest.fixture(scope="module")
def baseline(model):
    return roll_out(make_sampler(model))


def test_logprobs_and_entropy_match_a_plain_transformer(model, baseline):
    plain = PlainModel(model)
    for group in baseline:
        for response in group.responses:
            ids, start = [*group.prompt.tokens, *response.tokens], len(group.prompt.tokens) - 1
            distributions = plain.distributions(ids, 0.7)[start:-1]
            assert_allclose(
                response.logprobs, plain.logprobs(ids, temperature=0.7)[start:], atol=1e-4
            )
            assert_allclose(
                response.entropy, -(np.exp(distributions) * distributions).sum(1), atol=1e-4
            )


def test_responses_stop_at_the_first_end_token_or_the_limit(baseline):
    responses = [response for group in baseline for response in group.responses]
    assert {response.truncated for response in responses} == {True, False}
    assert len({response.tokens[-1] for response in responses if not response.truncated}) > 1
    for response in responses:
        assert not set(response.tokens[:-1]) & set(ENDS)
        assert response.truncated == (response.tokens[-1] not in ENDS)
        assert len(response) == LIMIT or not response.truncated
        assert max(response.tokens) < tiny.KNOWN_TOKENS


def test_samples_differ_by_member_group_and_seed(model):
    drawn = [tokens_of(roll_out(make_sampler(model, seed=s), PROMPTS[1:2] * 2)) for s in (0, 1)]
    assert len(set(map(tuple, drawn[0] + drawn[1]))) == 16


@pytest.mark.parametrize(
    ("engine", "rollout"),
    [
        ({"slots": 3}, {}),
        ({"slots": 16}, {"schedule": "sorted"}),
        ({}, {"schedule": "sorted", "max_staleness": 0, "overlap_cohorts": False}),
        ({}, {"schedule": "sorted", "keep_cache": True}),
        ({}, {"schedule": "segment", "segments": 10}),
        ({"cache_tokens": 256}, {"schedule": "sorted"}),
        ({"max_length": 2**17}, {}),
        ({"mesh": (1, 2, 2)}, {}),
    ],
)
def test_tokens_depend_on_identity_alone(model, baseline, engine, rollout):
    groups = roll_out(make_sampler(model, **engine), **rollout)
    assert tokens_of(groups) == tokens_of(baseline)
    for group, expected in zip(groups, baseline, strict=True):
        for response, same in zip(group.responses, expected.responses, strict=True):
            assert_allclose(response.logprobs, same.logprobs, atol=1e-4)


def test_new_weights_replace_the_old_ones_and_their_cache(model, tmp_path):
    other = tiny.write_model(tmp_path)
    plain = PlainModel(other)
    plain.tensors = {name: -x if "o_proj" in name else x for name, x in plain.tensors.items()}
    sampler = make_sampler(model, sampling=Sampling(0))
    before = tokens_of(roll_out(sampler, PROMPTS[1:2] * 2))[0]
    sampler.unload()
    params = tiny.load(other)[1]
    sampler.load(params | {"output": -params["output"]})
    after = tokens_of(roll_out(sampler, PROMPTS[1:2] * 2))[0]
    assert after != before
    assert after == plain.distributions(PROMPTS[1] + after).argmax(1)[32:-1].tolist()


def test_a_prompt_is_prefilled_once_per_group(model, monkeypatch):
    calls, prefill = [], Engine.prefill
    monkeypatch.setattr(Engine, "prefill", lambda *a, **k: calls.append(k) or prefill(*a, **k))
    roll_out(make_sampler(model, slots=3))
    assert [call["true_length"] for call in calls] == list(map(len, PROMPTS))


def test_the_cache_follows_the_live_tokens(model):
    spec, params = tiny.load(model)
    engine = Engine(spec, Sampling(0.7), ENDS, slots=8, max_length=2**17)
    params, state = engine.load_params(params), engine.init_decode_state()
    for slot, length in enumerate([5, 5, 500]):
        prefix = engine.prefill(params=params, padded_tokens=np.full(512, 7), true_length=length)
        engine.insert(prefix, state, slot, key=np.array([0, slot]), max_tokens=2**16)
        assert state.pool.size == (16 if length == 5 else 24)
    engine.release(state, 2)
    assert engine.generate(params, state)[0].pool.size == 16


def test_bfloat16_is_close(model):
    group = roll_out(make_sampler(model, dtype="bfloat16"))[1]
    response = max(group.responses, key=len)
    expected = PlainModel(model).logprobs([*group.prompt.tokens, *response.tokens], temperature=0.7)
    assert 1e-4 < np.abs(response.logprobs - expected[32:]).mean() < 0.05


def test_nothing_compiles_after_the_warm_up(tmp_path):
    compiled = []

    def record(event, duration, **details):
        compiled.extend([details] if event.endswith("backend_compile_duration") else [])

    sampler = make_sampler(tiny.write_model(tmp_path, rope_theta=123.0), slots=12)
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        sampler.warm_up(70 + LIMIT)
        # The ceiling in docs/rollouts.md, for 2 row sizes, 4 pool sizes and 3 prefix sizes.
        assert 0 < len(compiled) <= 4 * (2 + 3 + 2) + 2 * 3
        compiled.clear()
        roll_out(sampler, [list(range(20, 20 + n)) for n in (2, 64, 66, 70, 31)], schedule="sorted")
        roll_out(sampler, [[5]], group_size=1)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert compiled == []
