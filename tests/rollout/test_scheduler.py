import itertools
import json
import random

import numpy as np
import pytest

from experiments import scheduling
from experiments.speed.forced_lengths import ForcedLengths, SimulatedSampler, long_tailed
from rljax.checkpoints import store
from rljax.config.fields import RolloutConfig
from rljax.rollout.interfaces import Decoded
from rljax.rollout.recorder import Recorder
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Prompt, Response

PROMPT_TOKENS, LIMIT, STEPS = 4, 60, 40


def make(config, slots, length_of, cache_tokens=None, ahead=0, first_row=0, **callbacks):
    sampler = ForcedLengths(SimulatedSampler(slots, cache_tokens, ahead), length_of)
    prompts = (Prompt(0, row, [0] * PROMPT_TOKENS) for row in itertools.count(first_row))
    return Scheduler(config, sampler, lambda *_: next(prompts), **callbacks)


def random_setting(schedule, seed):
    choose = random.Random(seed).choice
    config = RolloutConfig(
        schedule=schedule,
        prompts=choose([1, 2, 5]),
        group_size=choose([1, 3, 4]),
        max_new_tokens=LIMIT,
        segments=choose([1, 2, 7]),
        cohort_batches=choose([1, 4]),
        overlap_cohorts=choose([True, False]),
        max_staleness=choose([0, 0, 1, 2, 8]),
        keep_cache=choose([True, False]),
    )
    sizes = choose([1, 5, 16, 64]), long_tailed(2.3, 1, 100, seed), choose([None, 64, 200])
    return config, *sizes, choose([0, 1])


def contents(groups):
    return [
        (
            g.number,
            g.prompt,
            [
                ({n: x.tolist() for n, x in r.columns.items()}, r.finished, r.truncated)
                for r in g.responses
            ],
        )
        for g in groups
    ]


def take_step(scheduler, config, drop_share=0.0):
    """As the loop does under dynamic sampling."""
    kept, dropped = [], []
    while missing := config.prompts - len(kept):
        groups = scheduler.next_batch(missing)
        assert len(groups) == missing
        for group in groups:
            is_flat = random.Random(group.number).random() < drop_share
            (dropped if is_flat else kept).append(group)
    return kept + dropped


@pytest.mark.parametrize("schedule", ["sync", "segment", "sorted"])
@pytest.mark.parametrize("seed", range(60))
def test_properties(schedule, seed):
    config, slots, length_of, *rest = random_setting(schedule, seed)
    scheduler = make(config, slots, length_of, *rest)
    cohort, taken, generated, accounted = config.prompts * config.cohort_batches, [], 0, 0
    bound = config.prompts * (config.max_staleness + 1) + 3 * cohort
    loaded_at = {}
    for step in range(STEPS):
        for group in take_step(scheduler, config, drop_share=0.3 * (seed % 2)):
            taken.append(group.prompt.row)
            accounted += group.token_count
            for member, response in enumerate(group.responses):
                length = length_of((group.number, member))
                assert list(response.token_ids) == list(range(min(length, LIMIT)))
                assert list(response.logprobs) == [-token for token in response.token_ids]
                assert response.finished and response.truncated == (length > LIMIT)
                assert len(response.versions) == len(response)
                assert list(response.versions) == sorted(response.versions)
                assert step - response.versions[0] <= (config.max_staleness * (schedule != "sync"))
        counters = scheduler.advance()
        generated, accounted = (
            generated + counters.generated_tokens,
            accounted + counters.discarded_tokens,
        )
        assert counters.discarded_tokens == 0 or config.max_staleness == 0
        assert counters.generated_tokens <= counters.decode_steps * slots
        assert len(scheduler.groups) <= bound
        for number in scheduler.groups:
            assert (
                step - loaded_at.setdefault(number, step)
                <= bound / config.prompts + config.max_staleness
            )
    rows = sorted(taken + [group.prompt.row for group in scheduler.groups.values()])
    assert rows == list(range(len(rows)))
    assert generated == accounted + sum(group.token_count for group in scheduler.groups.values())


@pytest.mark.parametrize("schedule", ["segment", "sorted"])
@pytest.mark.parametrize("staleness", [0, 3])
def test_one_long_group_among_short_ones_is_not_starved(schedule, staleness):
    config = RolloutConfig(prompts=2, group_size=2, max_new_tokens=1000, segments=100)
    config = RolloutConfig(**vars(config) | {"schedule": schedule, "max_staleness": staleness})
    scheduler = make(config, 16, lambda identity: 2 if identity[0] else 1000)
    trained_at = {}
    for step in range(10):
        trained_at |= {group.number: step for group in scheduler.next_batch(2)}
        scheduler.advance()
    assert trained_at[1] == 0
    assert trained_at[0] == (staleness or 7)


@pytest.mark.parametrize("schedule", ["segment", "sorted"])
@pytest.mark.parametrize("seed", range(20))
def test_a_restored_scheduler_does_the_same(schedule, seed):
    config, *rest = random_setting(schedule, seed)
    config = RolloutConfig(**vars(config) | {"keep_cache": False})
    unbroken, state = make(config, *rest), None
    for _ in range(12):
        scored = []
        restored = make(
            config, *rest, first_row=state.next_number if state else 0, on_finished=scored.append
        )
        if state:
            restored.restore(state)
        groups = take_step(restored, config, 0.3)
        assert all(scored.count(group) == 1 for group in groups)
        assert contents(groups) == contents(take_step(unbroken, config, 0.3))
        assert restored.advance().decode_steps == unbroken.advance().decode_steps
        index, arrays = store.encode_in_flight(restored.state())
        state = store.decode_in_flight(json.loads(json.dumps(index)), arrays)


@pytest.mark.parametrize("keep_cache", [False, True])
def test_the_state_copies_no_token_and_stays_as_it_was(keep_cache):
    config = RolloutConfig(2, 2, 1000, schedule="sorted", keep_cache=keep_cache)
    scheduler = make(config, 16, lambda identity: 30 * (identity[0] + 1))
    scheduler.next_batch(2), scheduler.advance()
    state = scheduler.state()
    before, (saved, *_) = contents(state.groups), state.groups
    assert np.shares_memory(
        saved.responses[0].token_ids, scheduler.groups[2].responses[0].token_ids
    )
    scheduler.next_batch(2), scheduler.advance()
    assert contents(state.groups) == before and not saved.finished


@pytest.mark.parametrize(("limit", "segments", "pieces"), [(10, 3, [4, 4, 2]), (8, 2, [4, 4])])
def test_a_resumed_response_keeps_its_budget(limit, segments, pieces):
    config = RolloutConfig(
        prompts=1, group_size=1, max_new_tokens=limit, schedule="segment", segments=segments
    )
    scored = []
    scheduler = make(
        config, 2, lambda identity: 1 if identity[0] else 99, on_finished=scored.append
    )
    for _ in range(4):
        scheduler.next_batch(1), scheduler.advance()
    ((response,),) = (group.responses for group in scored if group.number == 0)
    assert np.bincount(response.versions).tolist() == pieces and response.truncated


def test_the_papers_rule_consumes_a_cohort_from_short_to_long():
    config = RolloutConfig(prompts=2, group_size=1, schedule="sorted", overlap_cohorts=False)
    scheduler, order = make(config, 16, lambda identity: 200 - 10 * identity[0]), []
    for _ in range(5):
        order.append([group.number for group in scheduler.next_batch(2)])
        scheduler.advance()
    assert order == [[6, 7], [4, 5], [2, 3], [0, 1], [14, 15]]


@pytest.mark.parametrize("limit", [2, 1200])
def test_an_end_token_past_the_limit_is_not_kept(limit):
    response, recorder, row = Response(), Recorder(1), np.arange(limit + 1)[None]
    recorder.open(0, response, limit)
    decoded = Decoded(np.array([0]), np.array([limit + 1]), row, row, row, np.array([True]))
    assert recorder.add(decoded, 0) == (limit, [0])
    recorder.close(0)
    assert list(response.token_ids) == list(range(limit)) and response.truncated


@pytest.mark.slow
def test_the_reference_workload_meets_its_targets():
    names = ["sync", "2 segments", "4 segments", "sorted, overlapping"]
    results = [scheduling.simulate(name, updates=40, seed=0) for name in names]
    sync, two, four, overlapping = (result.useful / result.steps for result in results)
    assert two >= 1.6 * sync and four >= 2.06 * sync and overlapping >= 3.5 * sync
    assert results[-1].generated >= 0.98 * 128 * results[-1].steps
