import functools
import itertools
import random
import re
from unittest import mock

import jax.monitoring
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rljax import RljaxError, assembly
from rljax.algorithms.loading import PluginLoader
from rljax.cli import plan
from rljax.config.fields import Config, LoraConfig, ModelConfig, RolloutConfig
from rljax.devices import hardware
from rljax.models.architecture import read_architecture
from rljax.rollout import forward_passes
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import Scheduler
from rljax.trajectories import Prompt
from tests import tiny
from tests.devices import shapes
from tests.plain import PlainModel

rng = np.random.default_rng(0)
PROMPTS = [[*rng.integers(3, 200, size).tolist(), tiny.EOS, 7][-size:] for size in (1, 33, 70, 65)]
END_TOKENS = (2, 9, 10, 11, 12, 13)
LIMIT = 100
SAMPLING = SamplingParams(0.7)
# A CPU that queues dispatches as an accelerator does, with small pages.
PAGE = 16
WINDOW = 12
AHEAD = {"dispatches_ahead": 1, "page_tokens": PAGE, "prefill_pages": (2, 8)}


@functools.cache
def load(model, mesh, **devices):
    return tiny.load(model, mesh, **devices)


def make_engine(model, *, sampling=SAMPLING, mesh=(1, 1, 1), seed=0, devices=None, **sizes):
    spec, params = load(model, mesh, **devices or {})
    sizes = {"max_length": 70 + LIMIT, "slots": 8} | sizes
    engine = Engine(Capacity(spec, sampling, END_TOKENS, **sizes), (seed,))
    engine.load(params)
    return engine


def roll_out(engine, prompts=PROMPTS, **changes):
    """Returns the first group drawn for each prompt, however many steps they take."""
    config = RolloutConfig(**{"prompts": 2, "group_size": 4, "max_new_tokens": LIMIT} | changes)
    source = (Prompt(0, 0, tokens) for tokens in itertools.cycle(prompts))
    scheduler = Scheduler(config, engine, lambda *_: next(source))
    finished = {}
    while not all(number in finished for number in range(len(prompts))):
        finished |= {group.number: group for group in scheduler.next_batch(2)}
        scheduler.advance()
    return [finished[number] for number in range(len(prompts))]


def tokens_of(groups):
    return [response.token_ids.tolist() for group in groups for response in group.responses]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A model with one layer of full attention, and then one with a sliding window."""
    window = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    return tiny.write_model(tmp_path_factory.mktemp("windowed"), "qwen3", **window)


@pytest.fixture(scope="module")
def baseline(model):
    return roll_out(make_engine(model))


def test_logprobs_and_entropy_match_a_plain_transformer(model, baseline):
    plain = PlainModel(model)
    for group in baseline:
        for response in group.responses:
            ids = [*group.prompt.token_ids, *response.token_ids]
            start = len(group.prompt.token_ids) - 1
            logprobs = plain.logprobs(ids, temperature=0.7)[start:]
            distributions = plain.distributions(ids, 0.7)[start:-1]
            entropy = -(np.exp(distributions) * distributions).sum(1)
            assert_allclose(response.logprobs, logprobs, atol=1e-4)
            assert_allclose(response.entropy, entropy, atol=1e-4)


def test_responses_stop_at_the_first_end_token_or_the_limit(baseline):
    responses = [response for group in baseline for response in group.responses]
    assert {response.truncated for response in responses} == {True, False}
    assert len({response.token_ids[-1] for response in responses if not response.truncated}) > 1
    for response in responses:
        assert not set(response.token_ids[:-1]) & set(END_TOKENS)
        assert response.truncated == (response.token_ids[-1] not in END_TOKENS)
        assert len(response) == LIMIT or not response.truncated
        assert max(response.token_ids) < tiny.KNOWN_TOKENS


def test_samples_differ_by_member_group_and_seed(model):
    drawn = []
    for seed in (0, 1):
        drawn += tokens_of(roll_out(make_engine(model, seed=seed), PROMPTS[1:2] * 2))
    assert len(set(map(tuple, drawn))) == 16


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("sizes", "rollout"),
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
def test_tokens_depend_only_on_the_request_id(model, baseline, sizes, rollout):
    groups = roll_out(make_engine(model, **sizes), **rollout)
    assert tokens_of(groups) == tokens_of(baseline)
    for group, expected in zip(groups, baseline, strict=True):
        for response, same in zip(group.responses, expected.responses, strict=True):
            assert_allclose(response.logprobs, same.logprobs, atol=1e-4)


def test_new_weights_replace_the_old_ones_and_their_cache(model, tmp_path):
    other = tiny.write_model(tmp_path)
    plain = PlainModel(other)
    plain.tensors |= {name: -tensor for name, tensor in plain.tensors.items() if "o_proj" in name}
    engine = make_engine(model, sampling=SamplingParams(0))
    before = tokens_of(roll_out(engine, PROMPTS[1:2] * 2))[0]
    engine.unload()
    params = tiny.load(other)[1]
    engine.load(params | {"output": -params["output"]})
    after = tokens_of(roll_out(engine, PROMPTS[1:2] * 2))[0]
    assert after != before
    assert after == plain.distributions(PROMPTS[1] + after).argmax(1)[32:-1].tolist()


def spy_on(monkeypatch, owner, name, calls):
    """Appends the name and the last argument of each call of a function to `calls`."""
    function = getattr(owner, name)

    def spy(*arguments):
        calls.append((name, arguments[-1]))
        return function(*arguments)

    monkeypatch.setattr(owner, name, spy)


def test_each_prompt_is_prefilled_once_and_several_share_a_batch(model, monkeypatch):
    engine = make_engine(model, devices=AHEAD)
    calls = []
    spy_on(monkeypatch, forward_passes, "prefill", calls)
    roll_out(engine, PROMPTS[1:3])
    ((_, blocks),) = calls
    assert blocks.starts.tolist() == [0, 16, 0, 16, 32, 48, 64, -16]


def test_a_groups_responses_share_their_prompts_pages(model):
    """Eight copies of this prompt would take 40 pages, and there are 26."""
    engine = make_engine(model, devices=AHEAD, cache_tokens=26 * PAGE)
    prefilled = [engine.start(slot, (0, slot), PROMPTS[2], [], 9) for slot in range(8)]
    assert prefilled == [70] + [0] * 7
    assert engine.make_room_for_dispatch() == []


def test_the_caches_size_is_judged_in_tokens_whatever_the_page(model):
    spec, _ = tiny.load(model)
    sizes = {"slots": 3, "max_length": 70}
    assert Capacity(spec, SamplingParams(), (), cache_tokens=3 * 70, **sizes).never_fills
    assert not Capacity(spec, SamplingParams(), (), cache_tokens=70, **sizes).never_fills
    with pytest.raises(RljaxError, match="full length needs 70"):
        Capacity(spec, SamplingParams(), (), cache_tokens=69, **sizes)


def test_the_next_dispatch_is_queued_before_the_last_is_read(model, monkeypatch):
    engine = make_engine(model, devices=AHEAD)
    events = []
    spy_on(monkeypatch, forward_passes, "decode", events)
    spy_on(monkeypatch, jax, "device_get", events)
    roll_out(engine, PROMPTS[1:3])
    assert [name for name, _ in events[:5]] == [
        "decode",
        "decode",
        "device_get",
        "decode",
        "device_get",
    ]


@pytest.mark.heavy
def test_a_cpus_cache_takes_only_what_the_work_needs(model):
    engine = make_engine(model, max_length=2**17)
    for slot, (length, tokens) in enumerate([(5, 2048), (500, 2048), (2000, 4096)]):
        engine.start(slot, (slot, 0), [7] * length, [], 2**16)
        engine.dispatch(1)
        engine.collect()
        (both_layers,) = engine.device.cache
        assert both_layers.values[:, 0, :, 0].size == 2 * tokens
    for slot in range(3):
        engine.stop(slot)
    engine.unload()
    assert not engine.device.cache


@pytest.mark.parametrize("seed", range(60))
def test_no_page_or_state_slot_is_lost_or_has_two_writers(
    model, hybrid, windowed, monkeypatch, seed
):
    """The fake KV cache holds each position's token, and checks that a row reads back its own."""
    choose = random.Random(seed).choice
    monkeypatch.setattr("rljax.rollout.engine.DeviceState", TokenCache)
    monkeypatch.setattr("rljax.rollout.capacity._STATES_SHARE", choose([0, 1e-5, 0.6]))
    sizes = {"devices": AHEAD}
    if seed >= 40:  # With short prefills and little memory, the window's pages run out too.
        devices = {"prefill_pages": (2,), "memory_bytes": choose([2**18, 2**19, 2**30])}
        sizes = {"devices": AHEAD | devices}
    engine = make_engine(
        windowed if seed >= 40 else choose([model, hybrid]),
        mesh=choose([(1, 1, 1), (1, 2, 1)]),
        slots=choose([1, 5, 16]),
        cache_tokens=choose([176, 400, 1000, 0]),
        **sizes,
    )
    changes = {
        "schedule": choose(["sync", "segment", "sorted"]),
        "keep_cache": choose([True, False]),
    }
    for group in roll_out(engine, PROMPTS * 2, max_new_tokens=choose([3, LIMIT]), **changes):
        for response in group.responses:
            ids = [*group.prompt.token_ids, *response.token_ids]
            start = len(group.prompt.token_ids)
            expected = [TokenCache.next_token(ids[:end]) for end in range(start, len(ids))]
            assert ids[start:] == expected

    allocator = engine._allocator
    for slot in np.flatnonzero(allocator.replica_of_slot >= 0):
        engine.stop(slot)
    engine._retire_shared_prompt()
    for replica in range(engine.capacity.replicas):
        assert allocator.free_page_count(replica) == engine.capacity.pages
        assert allocator.free_state_slot_count(replica) == engine.capacity.state_slots
        if seed >= 40:
            assert len(allocator._window_pools[replica].free) == engine.capacity.window.pages


class TokenCache:
    """A fake `DeviceState`. A page holds its tokens, and a state slot its whole sequence."""

    def __init__(self, capacity):
        self.pages = np.full((capacity.replicas, capacity.pages, PAGE), -1)
        window_pages = capacity.cache_size(capacity.pages).window
        self.window_pages = np.full((capacity.replicas, window_pages, PAGE), -1)
        self.states = [[[] for _ in range(capacity.state_slots)] for _ in range(capacity.replicas)]
        self.last_tokens = {}

    @staticmethod
    def next_token(ids):
        """The fake model, whose token depends on every earlier one and on their order."""
        return int(np.dot(ids, np.arange(len(ids)) + 1)) % 251

    def load(self, params):
        pass

    def reserve(self, pages):
        pass

    def with_replicas(self, *columns):
        """Yields each row of a batch's columns, preceded by the replica that has it."""
        count = len(columns[0])
        replicas = np.arange(count) // (count // len(self.pages))
        return zip(replicas, *columns, strict=True)

    def store(self, replica, table, state_slot, position, token):
        """Adds a token to a sequence, checks that its pages and state agree, and returns it all."""
        pages = self.pages[replica]
        states = self.states[replica]
        pages[table[position // PAGE], position % PAGE] = token
        states[state_slot] = [*states[state_slot], token] if position else [token]
        assert states[state_slot] == pages[table].ravel()[: position + 1].tolist()
        return states[state_slot]

    def attend_in_window(self, replica, table, window_table, positions, *, writes):
        """Copies tokens to the window's pages, or checks that the window before them is intact."""
        if not writes:
            positions = np.arange(max(positions[0] - WINDOW + 1, 0), positions[-1] + 1)
        tokens = self.pages[replica, table[positions // PAGE], positions % PAGE]
        place = replica, window_table[positions // PAGE], positions % PAGE
        if writes:
            self.window_pages[place] = tokens
        assert (self.window_pages[place] == tokens).all()

    def prefill(self, blocks):
        window_tables = blocks.tables if blocks.window_tables is None else blocks.window_tables
        spans = []
        for fields in self.with_replicas(*blocks[:5], window_tables):
            replica, tokens, start, stop, table, state_slot, window_table = fields
            positions = np.arange(start, min(stop, start // PAGE * PAGE + PAGE))
            for position in positions:
                self.store(replica, table, state_slot, position, tokens[position % PAGE])
            if len(positions):
                spans.append((replica, table, window_table, positions))
        for writes in (True, False):  # A layer stores every block before it attends.
            for span in spans:
                self.attend_in_window(*span, writes=writes)

    def copy(self, copies):
        storages = self.pages, self.window_pages, self.states
        for replica, pairs in self.with_replicas(copies):
            for storage, (source, target) in zip(storages, pairs, strict=True):
                if source >= 0:
                    storage[replica][target] = storage[replica][source]

    def decode(self, rows):
        drawn = np.zeros((len(rows.slots), forward_passes.DISPATCH_STEPS), int)
        counts = np.zeros(len(drawn), int)
        window_tables = rows.tables if rows.window_tables is None else rows.window_tables
        for row, fields in enumerate(self.with_replicas(*rows[:7], window_tables)):
            replica, slot, token, start, budget, _, table, state_slot, window_table = fields
            if token == forward_passes.ON_DEVICE:
                token = self.last_tokens[slot]
                if token in END_TOKENS:
                    continue
            for position in range(start, start + budget):
                token = self.next_token(self.store(replica, table, state_slot, position, token))
                for writes in (True, False):
                    span = replica, table, window_table, np.array([position])
                    self.attend_in_window(*span, writes=writes)
                drawn[row, counts[row]] = token
                counts[row] += 1
                self.last_tokens[slot] = token
                if token in END_TOKENS:
                    break
        return forward_passes.DecodeOutput(counts, tokens=drawn, logprobs=drawn, entropy=drawn)


@pytest.mark.heavy
def test_freeing_the_pages_outside_a_window_changes_no_token(windowed, monkeypatch):
    sizes = {"devices": AHEAD | {"prefill_pages": (2,)}, "cache_tokens": 400}
    engine = make_engine(windowed, **sizes)
    assert engine.capacity.window.while_prefilling < engine.capacity.table_width
    found = roll_out(engine, schedule="segment")
    monkeypatch.setattr(Capacity, "_window_for", lambda *_: None)
    expected = roll_out(make_engine(windowed, **sizes), schedule="segment")
    assert tokens_of(found) == tokens_of(expected)
    assert max(map(len, tokens_of(found))) == LIMIT


def test_gemma_3_4b_holds_four_times_as_many_long_responses(tmp_path, monkeypatch):
    """Counts how many 32k-token sequences the plan promises, and the allocator then admits."""
    config = Config(
        model=ModelConfig(name=str(shapes.write_config("gemma-3-4b-it", tmp_path))),
        lora=LoraConfig(rank=16),
        rollout=RolloutConfig(max_new_tokens=2**15 - 512, prompts=32),
    )
    spec = plan.abstract_spec(
        config, read_architecture(tmp_path), hardware.of_accelerator("h100"), 1
    )
    learners = assembly.build_learners(spec, config, PluginLoader(config, print), 512)
    monkeypatch.setattr("rljax.rollout.engine.DeviceState", mock.Mock())
    monkeypatch.setattr("rljax.rollout.device_state.PrefillQueue._prefill", mock.Mock())

    def planned_and_admitted():
        planned = re.search(r"hold (\d+) responses", "".join(plan.plan(config, "h100", 1)))[1]
        sampler = assembly.build_sampler(spec, config, 512, learners=learners)
        engine = Engine(sampler.capacity(), (0,))
        so_far = np.zeros(config.rollout.max_new_tokens - 1, np.int32)
        for slot in itertools.count():
            if engine.start(slot, (slot, 0), [slot] * 512, so_far, 1) is None:
                return int(planned), slot

    planned, admitted = planned_and_admitted()
    monkeypatch.setattr(Capacity, "_window_for", lambda *_: None)
    planned_before, admitted_before = planned_and_admitted()
    print(f"Planned: {planned_before} → {planned}. Admitted: {admitted_before} → {admitted}.")
    assert planned >= 4 * planned_before > 0 and admitted >= 4 * admitted_before > 0


@pytest.mark.heavy
def test_bfloat16_is_close(model):
    group = roll_out(make_engine(model, devices={"dtype": "bfloat16"}))[1]
    response = max(group.responses, key=len)
    ids = [*group.prompt.token_ids, *response.token_ids]
    expected = PlainModel(model).logprobs(ids, temperature=0.7)[-len(response) :]
    assert 1e-4 < np.abs(response.logprobs - expected).mean() < 0.05


def test_nothing_compiles_after_the_warm_up(tmp_path):
    compiled = []

    def record(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    # No other test has this RoPE, so none has compiled these programs.
    engine = make_engine(tiny.write_model(tmp_path, rope_theta=123.0), slots=12)
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        engine.warm_up(70 + LIMIT)
        # The ceiling in docs/rollouts.md, for 1 cache size, 2 row sizes and 1 prefill size.
        assert 0 < len(compiled) <= 1 * (2 + 1 + 3)
        compiled.clear()
        prompts = [list(range(20, 20 + length)) for length in (2, 64, 66, 70, 31)]
        roll_out(engine, prompts, schedule="sorted")
        roll_out(engine, [[5]], group_size=1)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert compiled == []
