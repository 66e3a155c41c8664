import numpy as np
import pytest

import rljax
from rljax.rollout.interfaces import Decoded
from rljax.rollout.recorder import Recorder, StopStrings
from rljax.trajectories import Response
from tests import tiny

PIECES = [b"a", b"b", b"ab", b"ba", b"bab.", b" ", b"\xc3", b"\xa9", b"\xa9b", b"."]


def decode(ids):
    return b"".join(PIECES[i] for i in ids).decode(errors="replace")


def first_stop(ids, strings, detokenize):
    return next(
        (n for n in range(1, len(ids) + 1) if any(s in detokenize(ids[:n]) for s in strings)), None
    )


@pytest.mark.parametrize("strings", [["aba"], ["bab"], ["é"], ["a é", ". "], ["ab.ab"]])
@pytest.mark.parametrize("width", [1, 3, 16])
def test_it_cuts_where_a_plain_loop_does_across_dispatches_and_pauses(strings, width):
    rng, limit = np.random.default_rng(0), 45
    tokens, responses = rng.integers(0, len(PIECES), (64, 48)), [Response() for _ in range(64)]
    recorder, running, counted = (
        Recorder(64, StopStrings(strings, decode)),
        list(range(64)),
        0,
    )
    for slot in running:
        recorder.open(slot, responses[slot], limit - len(responses[slot]))
    for start in range(0, limit, width):
        slots, part = np.array(running, int), tokens[running, start : start + width]
        added, finished = recorder.add(
            Decoded(slots, 0 * slots + width, part, part, part, slots < 0), 0
        )
        counted, running = counted + added, [slot for slot in running if slot not in finished]
        for slot in (*finished, *running[::2]):
            recorder.flush(slot)
    expected = [first_stop(row[:limit].tolist(), strings, decode) for row in tokens]
    assert any(expected) and counted == sum(n or limit for n in expected)
    for row, response, length in zip(tokens, responses, expected, strict=True):
        assert response.token_ids.tolist() == row[: length or limit].tolist()
        assert response.finished and response.truncated == (length is None)


@pytest.mark.parametrize("schedule", ["sync", "segment", "sorted"])
def test_every_schedule_keeps_the_string_and_nothing_after_it(model, tmp_path, schedule):
    config = tiny.config(
        model, tmp_path, changes={"rollout.schedule": schedule, "optimizer.learning_rate": 0.0}
    )

    def taken():
        policy, groups = rljax.Policy(config), []
        for _ in range(3):
            groups += (batch := policy.take(tiny.ROWS))
            policy.update(batch, np.ones((2, 4)))
        return {(g.number, i): r for g in groups for i, r in enumerate(g.responses)}

    free = taken()
    # Two tokens from each side of the border between segments, and from elsewhere.
    texts = (
        r.detokenize(r.token_ids[i : i + 2].tolist())
        for r in free.values()
        for i in (1, 5)
        if len(r) > 8
    )
    config.rollout.stop = strings = [text for text in texts if "\ufffd" not in text]
    stopped, cut = taken(), 0
    for key in stopped.keys() & free.keys():
        ids = free[key].token_ids.tolist()
        length = first_stop(ids, strings, free[key].detokenize)
        assert stopped[key].token_ids.tolist() == ids[:length]
        assert stopped[key].truncated == (free[key].truncated and not length)
        cut += bool(length)
    assert cut > 1


@pytest.mark.slow
def test_the_base_smollm2_trains_with_its_own_template_and_a_string_of_several_tokens(tmp_path):
    changes = {
        "steps": 1,
        "data.template": "Q: 1 + 1\nA: 2\nQ: 2 + 2\nA: 4\nQ: {prompt}\nA:",
        "rollout.stop": "\nQ:",
    }
    config = tiny.config(
        "HuggingFaceTB/SmolLM2-135M",
        tmp_path,
        changes=changes | {"lora.rank": 2, "rollout.temperature": 0.5},
    )
    (line,) = rljax.train(config, data=[{"prompt": "3 + 4", "answer": 7}])
    samples = tiny.read_lines(tmp_path / "samples/step_000001.jsonl")
    stopped = [x for x in samples if "\nQ:" in x["response"]]
    assert len(stopped) > 4 and all(
        x["response"].index("\nQ:") == len(x["response"]) - 3 for x in stopped
    )
    assert not any(x["truncated"] for x in stopped)
    assert line["generated_tokens"] == sum(x["tokens"] for x in samples)
