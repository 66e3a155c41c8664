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
    """Returns the fewest tokens whose text has one of the strings, or None."""
    for count in range(1, len(ids) + 1):
        text = detokenize(ids[:count])
        if any(string in text for string in strings):
            return count
    return None


@pytest.mark.parametrize("strings", [["aba"], ["bab"], ["é"], ["a é", ". "], ["ab.ab"]])
@pytest.mark.parametrize("width", [1, 3, 16])
def test_responses_stop_where_a_plain_loop_does_across_dispatches_and_flushes(strings, width):
    limit = 45
    tokens = np.random.default_rng(0).integers(0, len(PIECES), (64, 48))
    responses = [Response() for _ in range(64)]
    recorder = Recorder(64, StopStrings(strings, decode))
    running = list(range(64))
    for slot in running:
        recorder.open(slot, responses[slot], limit)
    recorded = 0
    for start in range(0, limit, width):
        new_tokens = tokens[running, start : start + width]
        decoded = Decoded(
            slots=np.array(running, int),
            counts=np.full(len(running), width),
            token_ids=new_tokens,
            logprobs=new_tokens,
            entropy=new_tokens,
            ended=np.zeros(len(running), bool),
        )
        added, finished = recorder.add(decoded, version=0)
        recorded += added
        running = [slot for slot in running if slot not in finished]
        for slot in (*finished, *running[::2]):
            recorder.flush(slot)
    expected = [first_stop(row[:limit].tolist(), strings, decode) for row in tokens]
    assert any(expected)
    assert recorded == sum(length or limit for length in expected)
    for row, response, length in zip(tokens, responses, expected, strict=True):
        assert response.token_ids.tolist() == row[: length or limit].tolist()
        assert response.finished and response.truncated == (length is None)


@pytest.mark.parametrize("schedule", ["sync", "segment", "sorted"])
def test_every_schedule_keeps_the_string_and_nothing_after_it(model, tmp_path, schedule):
    config = tiny.config(
        model, tmp_path, changes={"rollout.schedule": schedule, "optimizer.learning_rate": 0.0}
    )

    def responses_by_request():
        policy = rljax.Policy(config)
        responses = {}
        for _ in range(3):
            groups = policy.take(tiny.ROWS)
            policy.update(groups, np.ones((2, 4)))
            for group in groups:
                for index, response in enumerate(group.responses):
                    responses[group.number, index] = response
        return responses

    whole = responses_by_request()
    # Two tokens from each side of the border between segments, and from elsewhere.
    texts = (
        response.detokenize(response.token_ids[start : start + 2].tolist())
        for response in whole.values()
        for start in (1, 5)
        if len(response) > 8
    )
    strings = [text for text in texts if "\ufffd" not in text]
    config.rollout.stop = strings
    stopped = responses_by_request()
    cut_count = 0
    for request in stopped.keys() & whole.keys():
        ids = whole[request].token_ids.tolist()
        length = first_stop(ids, strings, whole[request].detokenize)
        assert stopped[request].token_ids.tolist() == ids[:length]
        assert stopped[request].truncated == (whole[request].truncated and not length)
        if length:
            cut_count += 1
    assert cut_count > 1


@pytest.mark.slow
def test_the_base_smollm2_trains_with_its_own_template_and_a_string_of_several_tokens(tmp_path):
    changes = {
        "steps": 1,
        "data.template": "Q: 1 + 1\nA: 2\nQ: 2 + 2\nA: 4\nQ: {prompt}\nA:",
        "rollout.stop": "\nQ:",
        "rollout.temperature": 0.5,
        "lora.rank": 2,
    }
    config = tiny.config("HuggingFaceTB/SmolLM2-135M", tmp_path, changes=changes)
    (line,) = rljax.train(config, data=[{"prompt": "3 + 4", "answer": 7}])
    samples = tiny.read_lines(tmp_path / "samples/step_000001.jsonl")
    stopped = [sample for sample in samples if "\nQ:" in sample["response"]]
    assert len(stopped) > 4
    for sample in stopped:
        assert sample["response"].index("\nQ:") == len(sample["response"]) - 3
        assert not sample["truncated"]
    assert line["generated_tokens"] == sum(sample["tokens"] for sample in samples)
