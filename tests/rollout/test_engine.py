import itertools
import random

import jax.monitoring
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rljax import RljaxError
from rljax.config.fields import RolloutConfig
from rljax.rollout import capacity as capacity_module
from rljax.rollout import engine as sampler_module
from rljax.rollout import forward_passes
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Prompt
from tests import tiny
from tests.plain import PlainModel

rng = np.random.default_rng(0)
PROMPTS = [[*rng.integers(3, 200, size).tolist(), tiny.EOS, 7][-size:] for size in (1, 33, 70, 65)]
ENDS = (2, 9, 10, 11, 12, 13)
LIMIT = 100
SAMPLING = SamplingParams(0.7)
AHEAD = {"dispatches_ahead": 1, "page_tokens": 16, "prefill_pages": (2, 8)}


def make_sampler(model, *, slots=8, sampling=SAMPLING, mesh=(1, 1, 1), seed=0, **options):
    spec, params = tiny.load(model, mesh, **options.pop("devices", {}))
    options = {"max_length": 70 + LIMIT, "slots": slots} | options
    sampler = Engine(Capacity(spec, sampling, ENDS, **options), (seed,))
    sampler.load(params)
    return sampler


def roll_out(sampler, prompts=PROMPTS, **changes):
    """The first groups drawn, in order, however many steps they take."""
    config = RolloutConfig(**{"prompts": 2, "group_size": 4, "max_new_tokens": LIMIT} | changes)
    source = (Prompt(0, 0, tokens) for tokens in itertools.cycle(prompts))
    scheduler, done = Scheduler(config, sampler, lambda *_: next(source)), {}
    while not set(range(len(prompts))) <= set(done):
        done |= {group.number: group for group in scheduler.next_batch(2)}
        scheduler.advance()
    return [done[number] for number in range(len(prompts))]


def tokens_of(groups):
    return [response.token_ids.tolist() for group in groups for response in group.responses]


@pytest.fixture(scope="module")
def baseline(model):
    return roll_out(make_sampler(model))


def test_logprobs_and_entropy_match_a_plain_transformer(model, baseline):
    plain = PlainModel(model)
    for group in baseline:
        for response in group.responses:
            ids, start = (
                [*group.prompt.token_ids, *response.token_ids],
                len(group.prompt.token_ids) - 1,
            )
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
    assert len({response.token_ids[-1] for response in responses if not response.truncated}) > 1
    for response in responses:
        assert not set(response.token_ids[:-1]) & set(ENDS)
        assert response.truncated == (response.token_ids[-1] not in ENDS)
        assert len(response) == LIMIT or not response.truncated
        assert max(response.token_ids) < tiny.KNOWN_TOKENS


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
        ({"mesh": (1, 4, 1), "cache_tokens": 1024}, {"schedule": "sorted"}),
        ({"held_bytes": 2**50}, {}),  # No room for a second copy, so it scans the stacked weights.
        ({"devices": AHEAD}, {"schedule": "sorted"}),
        ({"devices": AHEAD}, {"schedule": "sorted", "keep_cache": True}),
        ({"devices": AHEAD}, {"schedule": "segment", "segments": 5}),
        ({"devices": AHEAD, "cache_tokens": 384}, {"schedule": "sorted"}),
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
    sampler = make_sampler(model, sampling=SamplingParams(0))
    before = tokens_of(roll_out(sampler, PROMPTS[1:2] * 2))[0]
    sampler.unload()
    params = tiny.load(other)[1]
    sampler.load(params | {"output": -params["output"]})
    after = tokens_of(roll_out(sampler, PROMPTS[1:2] * 2))[0]
    assert after != before
    assert after == plain.distributions(PROMPTS[1] + after).argmax(1)[32:-1].tolist()


def spy_on(monkeypatch, owner, name, events):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: events.append((name, a[-1])) or function(*a))


def test_each_prompt_is_prefilled_once_and_several_share_a_batch(model, monkeypatch):
    sampler, calls = make_sampler(model, devices=AHEAD), []
    spy_on(monkeypatch, forward_passes, "prefill", calls)
    roll_out(sampler, PROMPTS[1:3])
    ((_, blocks),) = calls
    assert blocks.starts.tolist() == [0, 16, 0, 16, 32, 48, 64, -16]


def test_a_groups_responses_share_their_prompts_pages(model):
    """Eight copies of this prompt would take 40 pages, and there are 26."""
    sampler = make_sampler(model, devices=AHEAD, cache_tokens=26 * 16)
    assert [sampler.start(n, (0, n), PROMPTS[2], [], 9) for n in range(8)] == [70] + [0] * 7
    assert sampler.preemption_candidates() == []


def test_the_caches_size_is_judged_in_tokens_whatever_the_page(model):
    spec, sizes = tiny.load(model)[0], {"slots": 3, "max_length": 70}
    assert Capacity(spec, SamplingParams(), (), cache_tokens=3 * 70, **sizes).never_fills
    assert not Capacity(spec, SamplingParams(), (), cache_tokens=70, **sizes).never_fills
    with pytest.raises(RljaxError, match="full length needs 70"):
        Capacity(spec, SamplingParams(), (), cache_tokens=69, **sizes)


def test_the_next_dispatch_is_queued_before_the_last_is_read(model, monkeypatch):
    sampler, events = make_sampler(model, devices=AHEAD), []
    spy_on(monkeypatch, forward_passes, "decode", events)
    spy_on(monkeypatch, jax, "device_get", events)
    roll_out(sampler, PROMPTS[1:3])
    assert [name for name, _ in events[:5]] == ["decode", *["decode", "device_get"] * 2]


def test_a_cpus_cache_takes_only_what_the_work_needs(model):
    sampler = make_sampler(model, max_length=2**17)
    for slot, (length, tokens) in enumerate([(5, 2048), (500, 2048), (2000, 4096)]):
        sampler.start(slot, (slot, 0), [7] * length, [], 2**16)
        sampler.dispatch(1), sampler.collect()
        (both_layers,) = sampler.device.pool
        assert both_layers.values[:, 0, :, 0].size == 2 * tokens
    for slot in range(3):
        sampler.stop(slot)
    sampler.unload()
    assert not sampler.device.pool


@pytest.mark.parametrize("seed", range(40))
def test_no_page_or_cell_is_lost_or_written_by_two(model, hybrid, monkeypatch, seed):
    """Against a cache that holds each position's token, so that a row must read back its own."""
    choose = random.Random(seed).choice
    monkeypatch.setattr(sampler_module, "DeviceState", TokenCache)
    monkeypatch.setattr(capacity_module, "_STATES_SHARE", choose([0, 1e-5, 0.6]))
    sampler = make_sampler(
        choose([model, hybrid]),
        mesh=choose([(1, 1, 1), (1, 2, 1)]),
        slots=choose([1, 5, 16]),
        devices=AHEAD,
        cache_tokens=choose([176, 400, 1000, 0]),
    )
    changes = {
        "schedule": choose(["sync", "segment", "sorted"]),
        "keep_cache": choose([True, False]),
    }
    for group in roll_out(sampler, PROMPTS * 2, max_new_tokens=choose([3, LIMIT]), **changes):
        for response in group.responses:
            ids, start = [*group.prompt.token_ids, *response.token_ids], len(group.prompt.token_ids)
            assert ids[start:] == [TokenCache.next_token(ids[:n]) for n in range(start, len(ids))]
    for slot in np.flatnonzero(sampler._pages.replicas >= 0):
        sampler.stop(slot)
    sampler._forget_prefix()
    sizes, tables = sampler.capacity, sampler._pages
    for replica in range(sizes.replicas):
        assert (tables.free(replica), tables.free_cells(replica)) == (sizes.pages, sizes.cells)


class TokenCache:
    """A page holds its tokens, and a cell all that its sequence has been given."""

    def __init__(self, engine):
        self.pool = np.full((engine.replicas, engine.pages, engine.page_tokens), -1)
        self.cells = [[[] for _ in range(engine.cells)] for _ in self.pool]
        self.newest, self.load, self.reserve = {}, lambda params: None, lambda pages: None

    @staticmethod
    def next_token(ids):
        return int(np.dot(ids, np.arange(len(ids)) + 1)) % 251

    def rows(self, *columns):
        replicas = np.arange(len(columns[0])) // (len(columns[0]) // len(self.pool))
        return zip(replicas, *columns, strict=True)

    def store(self, replica, table, cell, position, token):
        pool, cells = self.pool[replica], self.cells[replica]
        pool[table[position // 16], position % 16] = token
        cells[cell] = [*cells[cell], token] if position else [token]
        assert cells[cell] == pool[table].ravel()[: position + 1].tolist()
        return cells[cell]

    def prefill(self, blocks):
        for replica, tokens, start, stop, table, cell in self.rows(*blocks):
            for position in range(start, min(stop, start // 16 * 16 + 16)):
                self.store(replica, table, cell, position, tokens[position % 16])

    def copy(self, moves):
        for replica, pairs in self.rows(moves):
            for held, (source, target) in zip((self.pool, self.cells), pairs, strict=True):
                if source >= 0:
                    held[replica][target] = held[replica][source]

    def decode(self, rows):
        drawn = np.zeros((len(rows.slots), 16), int)
        counts = np.zeros(len(drawn), int)
        for row, (replica, slot, token, start, budget, _, *held) in enumerate(self.rows(*rows)):
            if token == forward_passes.ON_DEVICE:
                token, budget = self.newest[slot], budget * (self.newest[slot] not in ENDS)
            for position in range(start, start + budget):
                token = self.next_token(self.store(replica, *held, position, token))
                drawn[row, counts[row]] = self.newest[slot] = token
                counts[row] += 1
                if token in ENDS:
                    break
        return forward_passes.Drawn(counts, drawn, drawn, drawn)


def test_bfloat16_is_close(model):
    group = roll_out(make_sampler(model, devices={"dtype": "bfloat16"}))[1]
    response = max(group.responses, key=len)
    expected = PlainModel(model).logprobs(
        [*group.prompt.token_ids, *response.token_ids], temperature=0.7
    )
    assert 1e-4 < np.abs(response.logprobs - expected[32:]).mean() < 0.05


def test_nothing_compiles_after_the_warm_up(tmp_path):
    compiled = []

    def record(event, duration, **details):
        compiled.extend([details] if event.endswith("backend_compile_duration") else [])

    sampler = make_sampler(tiny.write_model(tmp_path, rope_theta=123.0), slots=12)
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        sampler.warm_up(70 + LIMIT)
        # The ceiling in docs/rollouts.md, for 1 pool size, 2 row sizes and 1 prefill size.
        assert 0 < len(compiled) <= 1 * (2 + 1 + 3)
        compiled.clear()
        roll_out(sampler, [list(range(20, 20 + n)) for n in (2, 64, 66, 70, 31)], schedule="sorted")
        roll_out(sampler, [[5]], group_size=1)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert compiled == []
