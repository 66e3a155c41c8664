"""Tests against the real JetStream. It brings TensorFlow, so only slow tests import it."""

import functools
import itertools
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rljax
from rljax import cli
from rljax.learner.learner import Learner
from rljax.models.tokenizer import Tokenizer
from rljax.rollout.capacity import Capacity
from rljax.rollout.sampling import SamplingParams
from tests import tiny
from tests.plain import PlainModel


def greedy(model, prompt, count):
    plain = PlainModel(model)
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(plain.distributions(ids)[-1].argmax()))
    return ids[len(prompt) :]


def test_a_missing_extra_names_its_install_command(model, monkeypatch, capsys):
    for name in ("cli.serve", "rollout.jetstream.server", "rollout.jetstream.served_engine"):
        monkeypatch.delitem(sys.modules, f"rljax.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "jetstream.engine", None)
    assert cli.main(["serve", str(model)]) == 1
    assert '".[jetstream]"' in capsys.readouterr().err


@pytest.mark.slow
def test_our_engine_is_a_jetstream_engine(model):
    from jetstream.engine import engine_api

    from rljax.rollout.jetstream.served_engine import JetStreamEngine

    spec, params = tiny.load(model)
    engine = JetStreamEngine(
        Capacity(spec, SamplingParams(0), (), slots=4, max_length=64), params, Tokenizer(model)
    )
    assert isinstance(engine, engine_api.Engine)
    tokenizer = engine.build_tokenizer(engine.get_tokenizer())
    params = engine.load_params()
    padded, length = tokenizer.encode(
        "hi", is_bos=True, max_prefill_length=engine.max_prefill_length
    )
    prefix = engine.prefill(params=params, padded_tokens=padded[:8], true_length=5)
    prefix = engine.prefill(
        params=params, existing_prefix=prefix, padded_tokens=padded[5:], true_length=length - 5
    )
    state = engine.insert(prefix, engine.init_decode_state(), slot=2)
    drawn = []
    for count in range(1, 7):
        state, result = engine.generate(params, state)
        assert result.get_result_at_slot(2).lengths == count
        assert not result.get_result_at_slot(1).valid
        drawn.append(result.convert_to_numpy().get_result_at_slot(2).tokens.item())
    assert drawn == greedy(model, Tokenizer(model).encode(["hi"])[0], 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "temperature", "offset"), [("old", 0.8, 0), ("later", 1.0, 0.01), ("later", 0.8, 0)]
)
def test_training_through_another_engine(
    model, tmp_path, monkeypatch, factory, temperature, offset
):
    from tests.rollout import other_engines

    plain = PlainModel(model)
    convert = other_engines.weight_converter(model)
    update = Learner.update
    weights_by_version = []
    lags = []

    def checked_update(learner, groups, targets, objective):
        """Each token's log-prob must be that of the weights that sampled it."""
        weights_by_version.append(convert(learner.params))
        for group in groups:
            for response in group.responses:
                ids = [*group.prompt.token_ids, *response.token_ids]
                for version in set(response.versions):
                    plain.tensors = weights_by_version[version]
                    exact = plain.logprobs(ids, temperature=temperature)[-len(response) :]
                    in_version = response.versions == version
                    np.testing.assert_allclose(
                        response.logprobs[in_version], exact[in_version] - offset, atol=1e-4
                    )
                    lags.append(learner.step - version)
        return update(learner, groups, targets, objective)

    monkeypatch.setattr(Learner, "update", checked_update)
    changes = {"steps": 25, "rollout.temperature": temperature}
    changes["rollout.engine"] = f"tests.rollout.other_engines:{factory}"
    history = rljax.train(
        tiny.config(model, tmp_path, "sorted_rl", changes), data=tiny.ROWS, rewards=tiny.low_ids
    )
    rewards = [line["reward"] for line in history]
    assert max(lags) > 0
    assert all(line["entropy"] > 0 for line in history)
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.15
    assert "jetstream.core.orchestrator" not in sys.modules


@pytest.mark.slow
def test_serving_a_run_to_jetstreams_client_stops_where_training_did(model, tmp_path):
    import grpc
    from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc

    run = tmp_path / "run"
    exported = tmp_path / "out"
    rljax.train(tiny.config(model, run), data=tiny.ROWS, rewards=tiny.low_ids)
    rljax.export(run, exported)
    command = [sys.executable, "-m", "rljax", "serve", run, "--port=0"]
    command += ["--config.rollout.temperature=0", "--config.rollout.slots=3"]
    command += ["--config.data.max_prompt_tokens=40"]
    tokenizer = Tokenizer(model)

    def ask(prompt, max_tokens):
        """Sends a text or token ids to the server, and returns the response's ids and text."""
        if isinstance(prompt, str):
            content = {"text_content": {"text": prompt}}
        else:
            content = {"token_content": {"token_ids": prompt}}
        request = jetstream_pb2.DecodeRequest(max_tokens=max_tokens, **content)
        samples = [reply.stream_content.samples[0] for reply in client.Decode(request, timeout=120)]
        ids = [token for sample in samples for token in sample.token_ids]
        return ids, "".join(sample.text for sample in samples)

    @functools.cache
    def without_stop_strings(prompt, count):
        ids = greedy(exported, prompt, count)
        return list(itertools.takewhile(lambda token: token not in tiny.END_TOKENS, ids))

    def expected(prompt, count):
        ids = without_stop_strings(tuple(prompt), count)
        ends = (end for end in range(len(ids)) if stop in tokenizer.decode(ids[:end]))
        return ids[: next(ends, len(ids))]

    # The run gets a stop string of two tokens, from the middle of a response.
    prompts = [(7 + index,) * (index + 1) for index in range(7)]
    counts = range(3, 24, 3)
    whole = list(map(without_stop_strings, prompts, counts))
    pairs = [tokenizer.decode(ids[i : i + 2]) for ids in whole for i in range(1, len(ids) - 2)]
    stop = next(pair for pair in pairs if pair.isascii())
    assert list(map(expected, prompts, counts)) != whole
    settings = json.loads((run / "config.json").read_text())
    settings["rollout"]["stop"] = [stop]
    (run / "config.json").write_text(json.dumps(settings))

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            host, port = address.split(":")
            assert host == "127.0.0.1"
            # This would fail if the server listened on every interface.
            socket.create_server(("127.0.0.2", int(port))).close()
            channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
            client = jetstream_pb2_grpc.OrchestratorStub(channel)
            for content, max_tokens, message in [
                ([7] * 41, 5, "41 tokens"),
                ([], 5, "0 tokens"),
                ([999], 5, "ids must"),
                ("a", 25, "at most 24"),
            ]:
                with pytest.raises(grpc.RpcError, match=message):
                    ask(content, max_tokens)
            with ThreadPoolExecutor(7) as pool:  # Each slot is used again after a stop.
                answers = list(pool.map(ask, prompts * 2, [*counts] * 2))
            assert [ids for ids, _ in answers] == list(map(expected, prompts, counts)) * 2
            ids, text = ask("1 + 2", 0)
            assert ids and ids == expected(tokenizer.encode(["1 + 2"])[0], 24)
            assert text == tokenizer.decode(ids)
            channel.close()
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
            assert server.stdout.read() == ""
        finally:
            server.kill()


@pytest.mark.slow
def test_a_prompt_that_another_engine_cannot_prefill_is_explained(model):
    changes = {"rollout.engine": "tests.rollout.other_engines:old"}
    with pytest.raises(rljax.RljaxError, match="prefills at most 64"):
        rljax.Policy(tiny.config(model, "unused", changes=changes)).sample(["a" * 70])
