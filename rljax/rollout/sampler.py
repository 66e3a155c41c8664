"""The Sampler: everything that generates tokens, behind one object.

It owns the engine with its KV cache, the scheduler with the responses in flight, and a copy of
the weights with their version. Each step's weights arrive through `Sampler.update_params`. It knows
nothing of training: `Policy` passes the learner's weights across. If they are on other devices,
the sampler copies them from device to device, with no host in between.

Under `config.asynchronous`, step k goes `next_batch` → `sample_ahead` → `update_params`. The second
call samples the batch of step k + 1 with the weights that step k starts from, and the third waits
for that. So which weights sample a token depends on the order of these calls, and not on the clock.
If Ctrl-C or an error cuts that batch short, it is discarded, and the checkpoint also holds the
previous step's weights (`lagging`), so that a resumed run samples the same batch.
"""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from rljax import buckets
from rljax.config.fields import RolloutConfig
from rljax.devices import hardware, sharding
from rljax.errors import RljaxError
from rljax.importing import import_function
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params, abstract_params
from rljax.plugin_state import AttributeTracker, StateAttribute
from rljax.rollout.ahead import (
    CancellableWork,
    PendingBatch,
    VersionedParams,
    copy_weights,
    weight_copies,
)
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.generation import (
    SIDE_STREAM,
    TRAINING_STREAM,
    OnFinished,
    RandomStream,
    sample_all,
)
from rljax.rollout.interfaces import EnvironmentRunner, PromptSource
from rljax.rollout.jetstream.external_engine import EngineSettings, ExternalEngine
from rljax.rollout.recorder import Detokenize
from rljax.rollout.sampling import SamplingParams
from rljax.rollout.scheduler import RolloutCounters, Scheduler
from rljax.rollout.schedules import Schedule
from rljax.trajectories import Group, Prompt, Response, SchedulerState


class ReservedMemory(NamedTuple):
    """The bytes on each device that the KV cache must leave to others."""

    always: int  # The weights as they are given, the optimizer's state, and any local graders.
    during_update: int | None = None  # The peak of an update, or None if nothing trains.


class StatefulSchedule(Schedule):
    """A schedule whose `state` and other attributes are checkpointed.

    It isn't in schedules.py, because saving needs JAX, which the scheduler doesn't import.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._state = StateAttribute(self.instance, self.label)
        self._attributes = AttributeTracker(self.instance)
        self._initial = self.state()

    def state(self) -> dict[str, Any]:
        """Returns the plug-in's state as JSON."""
        return {"state": self._state.save(), "attributes": self._attributes.changed()}

    def restore(self, saved: dict[str, Any] | None) -> None:
        """Restores what `state` returned, or with None the state that the plug-in began with."""
        saved = saved or self._initial
        self._state.restore(saved["state"])
        self._attributes.restore(saved["attributes"])


class _Limits(NamedTuple):
    """The lengths that an engine has room for, and the spec that has the right RoPE for them."""

    spec: ModelSpec
    prompt_tokens: int
    response_tokens: int

    def grown_to(self, prompt_tokens: int, response_tokens: int) -> "_Limits":
        arch = self.spec.arch.for_length(prompt_tokens + response_tokens)
        return _Limits(
            replace(self.spec, arch=arch),
            buckets.prompt_bucket(self.prompt_tokens, prompt_tokens),
            max(self.response_tokens, response_tokens),
        )


class Sampler:
    """Samples groups of responses, either to given prompts or as `config.schedule` has them ready.

    Making one allocates nothing, so it also works on an abstract mesh, to plan a run.

    Args:
        spec: the model, with the mesh that samples.
        params_mesh: the mesh that the weights are given on, if that has other devices.
        longest_prompt: the tokens to leave room for. A longer prompt makes a larger engine.
        schedule: by default, the built-in one that the config names.
        reserved: by default, only the float32 weights.
        is_multi_turn: tools or an environment may answer, so a waiting response keeps its KV cache.
        model_name: is passed to another engine's factory, if `config.engine` names one.
        cache_grows: the KV cache starts small and doubles as needed.
        is_cast: the weights will be given in the compute dtype, and are read in place if a copy
            that is laid out for decoding would take much of the memory.

    Attributes:
        version: of the weights. Every token is stamped with the version that sampled it.
        groups_sampled: the groups that `sample` has numbered, which makes each call's draws new.
        saved_state: the scheduler's state as the last update left it, which a checkpoint holds.
        last_counters: the schedule's work under the previous version, or None if it did none.
        lagging: the previous version's weights, while the next batch may still need them: under
            dynamic sampling, or if `sample_ahead` was cut short. A checkpoint holds them too.
        idle_seconds: from the end of the last `sample_ahead`'s work until the next weights came.
    """

    def __init__(
        self,
        spec: ModelSpec,
        config: RolloutConfig,
        *,
        longest_prompt: int,
        end_tokens: tuple[int, ...],
        params_mesh: Mesh | None = None,
        seed: int = 0,
        schedule: StatefulSchedule | None = None,
        detokenize: Detokenize | None = None,
        reserved: ReservedMemory | None = None,
        is_multi_turn: bool = False,
        model_name: str = "",
        cache_grows: bool = False,
        is_cast: bool = False,
    ) -> None:
        self.spec = spec
        self.config = config
        self.is_multi_turn = is_multi_turn
        self.reserved = reserved or ReservedMemory(weight_bytes(spec))
        self.on_dispatch: Callable[[RolloutCounters], None] = lambda counters: None
        self._limits = _Limits(spec, longest_prompt, config.max_new_tokens)
        self._end_tokens = end_tokens
        self._params_mesh = params_mesh
        self._seed = seed
        self._schedule = schedule
        self._detokenize = detokenize
        self._model_name = model_name
        self._cache_grows = cache_grows
        self._is_cast = is_cast or bool(spec.lora.rank or spec.quantize or params_mesh)

        self.groups_sampled = 0
        self.saved_state = SchedulerState(0, 0, [])
        self.last_counters: RolloutCounters | None = None
        self._new_params: Params | None = None  # Until an engine has laid them out for decoding.
        self._loaded_engine: Engine | ExternalEngine | None = None  # It has the weights.
        self._training_engine: Engine | ExternalEngine | None = None
        self._side_engine_key: tuple | None = None  # Set while `sample`'s engine is the loaded one.
        self._scheduler: Scheduler | None = None
        self._source: PromptSource | None = None

        self.lagging: VersionedParams | None = None
        self.idle_seconds = 0.0
        self._batch_size = 0  # Of this step's first `next_batch`, or 0 before it.
        self._pending: PendingBatch | None = None  # From `sample_ahead` until the next version.
        self._error: BaseException | None = None  # Of sampling ahead, until it has been raised.

    @property
    def version(self) -> int:
        return self.saved_state.version

    @property
    def shares_devices(self) -> bool:
        """Whether the weights are given on the devices that sample."""
        return self._params_mesh is None

    @property
    def follows_schedule(self) -> bool:
        """Whether `next_batch` has been called, now or before the state was saved."""
        return bool(self._scheduler or self.saved_state.next_number)

    @property
    def groups_in_flight(self) -> list[Group]:
        return list(self._scheduler.groups.values()) if self._scheduler else []

    @property
    def slots(self) -> int:
        return self._get_training_engine().slots

    def update_params(self, params: Params, version: int) -> None:
        """Takes the weights to sample with. They are laid out for decoding when first needed.

        Call it before each `sample` or `next_batch` that may need another engine, and after
        `release_memory`. A version stands for one set of weights, so an engine that has this
        version already keeps its copy.

        A new version, which must be the next one, ends the schedule's step: unfinished responses
        continue under the new weights, or are discarded if `config.max_staleness` leaves no room
        for that. If the next batch is being sampled ahead, it waits for that.
        """
        if version != self.version:
            assert version == self.version + 1
            self._advance()
        self._new_params = params

    def release_memory(self) -> None:
        """Frees the weights, and the KV cache unless `config.keep_cache` keeps it."""
        self._new_params = None
        # A batch that is being sampled in the background unloads the engine when it ends.
        if not (self._pending and self._pending.work.is_running):
            self._unload()

    def sample(
        self,
        prompts: Sequence[Prompt],
        config: RolloutConfig | None = None,
        *,
        prefixes: Sequence[Response | None] = (),
        longest_prompt: int = 0,
        stream: RandomStream | None = None,
        environment_runner: EnvironmentRunner | None = None,
        on_finished: OnFinished = lambda group: None,
        on_growth: Callable[[list[Group]], None] | None = None,
    ) -> list[Group]:
        """Samples one group per prompt, to the end.

        While a schedule is running, it uses a separate engine and random stream, so calling it
        during training doesn't change the run.

        Args:
            config: how to sample, if not as the sampler's own config says.
            prefixes: for each prompt, the response that all of its group continue, or None.
            longest_prompt: the tokens to leave room for, if an environment adds to the prompts.
            stream: the same stream gives the same draws. By default each call has new ones.
        """
        self.wait()
        self._raise_background_error()
        config = config or self.config
        lengths = [len(prompt.token_ids) for prompt in prompts]
        limits = self._limits.grown_to(max(longest_prompt, *lengths), config.max_new_tokens)
        engine = self._engine_for_sample(limits, config, stream)
        groups = sample_all(
            engine,
            config,
            prompts,
            prefixes=prefixes,
            detokenize=self._detokenize,
            environment_runner=environment_runner,
            empty_experts=self.spec.expert_column(0),
            version=self.version,
            first_number=self.groups_sampled if stream is None else 0,
            on_finished=self._labelling(on_finished, config, limits),
            on_dispatch=self.on_dispatch,
            on_growth=on_growth,
        )
        if stream is None:
            self.groups_sampled += len(groups)
        return groups

    def next_batch(
        self,
        source: PromptSource,
        count: int,
        *,
        environment_runner: EnvironmentRunner | None = None,
        on_finished: OnFinished = lambda group: None,
    ) -> list[Group]:
        """Returns the next `count` groups that the schedule has ready. The rest stay in flight."""
        self._raise_background_error()
        if self._pending and not (self._pending.work.is_running or self._pending.work.succeeded):
            # The step was given up, as at Ctrl-C in a notebook. It starts again, as in a resume.
            self._drop_schedule(self._pending)
        if self._pending:
            raise RljaxError("The next step's batch is being sampled. Call `update` before `take`.")
        self._batch_size = self._batch_size or count
        limits = self._limits.grown_to(source.longest, self.config.max_new_tokens)
        on_finished = self._labelling(on_finished, self.config, limits)
        if self._scheduler is None or source is not self._source:
            self._start_schedule(source, limits, environment_runner, on_finished)
        assert self._scheduler
        self._scheduler.on_finished = on_finished
        if not self._scheduler.has_prepared(count):
            self._load(self._get_training_engine(), self.lagging)
            self._scheduler.engine_version = self.lagging.version if self.lagging else self.version
        try:
            groups = self._scheduler.next_batch(count)
        except BaseException:
            if environment_runner:  # The next call reopens the episodes, as a resume would.
                self._source = None
                self._scheduler.close()
            raise
        for group in self.groups_in_flight:  # The learner may have to score these too.
            group.long_rope = self._uses_long_rope(limits)
        return groups

    def sample_ahead(self) -> None:
        """Under `config.asynchronous`, samples the next step's batch with the weights last given.

        On devices of its own it returns at once, and the caller may then donate those weights. An
        error there is raised only when a batch is next asked for, so that this step can finish.
        """
        scheduler = self._scheduler
        if not (self.config.asynchronous and scheduler and self._source) or self._pending:
            return
        self._unload()
        if not self.config.dynamic_sampling:
            self.lagging = None
        weights = None
        if weight_copies(self.config):
            weights = VersionedParams(self._copied(self._given_params()), self.version)
        self.last_counters = scheduler.advance()
        count = self._batch_size or self.config.prompts

        def prepare_batch() -> None:
            self._load(self._get_training_engine(), weights)
            scheduler.prepare_batch(count)
            self._unload()

        work = CancellableWork(prepare_batch)
        self._pending = PendingBatch(
            work=work,
            state_before=self._present_state(),
            source_state_before=self._source.state(),
            weights=weights,
        )
        if self.shares_devices:
            work.run()
        else:
            work.start(self.spec.mesh)

    def wait(self) -> None:
        """Waits until nothing is being sampled in the background."""
        if self._pending:
            self._pending.work.wait()

    def cancel(self) -> None:
        """Stops any sampling in the background."""
        if self._pending:
            self._pending.work.cancel()

    def restore_lagging(self, params: Params, version: int) -> None:
        """Takes a checkpoint's `lagging` weights, which are given as for `update_params`."""
        self.lagging = VersionedParams(self._copied(params), version)

    def warm_up(self) -> None:
        """Compiles the programs that the schedule will need."""
        longest_prefill = self._limits.prompt_tokens
        if self.config.schedule != "sync" or self.is_multi_turn:  # Responses are prefilled too.
            longest_prefill += self.config.max_new_tokens
        engine = self._get_training_engine()
        self._load(engine)
        engine.warm_up(longest_prefill)
        self.release_memory()

    def close(self) -> None:
        """Stops sampling, and closes the environments of the episodes in flight."""
        self.cancel()
        if self._scheduler:
            self._scheduler.close()

    def capacity(self, prompt_tokens: int = 0, response_tokens: int = 0) -> Capacity:
        """Returns the sizes of an engine that has room for at least these lengths."""
        return self._capacity(self._limits.grown_to(prompt_tokens, response_tokens), self.config)

    def _capacity(self, limits: _Limits, sampling_config: RolloutConfig) -> Capacity:
        config = self.config
        devices = self.spec.hardware
        most_cache_bytes = math.inf
        caches = 1
        if config.keeps_cache and self.reserved.during_update is not None:
            caches = 2  # An evaluation allocates a second KV cache, beside the schedule's.
            if not devices.is_cpu:
                usable_bytes = hardware.USABLE_SHARE * devices.memory_bytes
                most_cache_bytes = usable_bytes - self.reserved.during_update
        batch_responses = config.prompts * config.group_size
        return Capacity(
            limits.spec,
            _sampling_params(sampling_config),
            self._end_tokens,
            slots=config.slots or batch_responses,
            parked=batch_responses if self.is_multi_turn else 0,
            max_length=limits.prompt_tokens + limits.response_tokens,
            cache_tokens=config.cache_tokens,
            held_bytes=self.reserved.always,
            most_cache_bytes=most_cache_bytes,
            caches=caches,
            grows=self._cache_grows,
            is_cast=self._is_cast,
        )

    def _advance(self) -> None:
        """Moves on to the next version, and takes the state that a checkpoint of it will hold."""
        self.wait()
        if self.follows_schedule:
            self.groups_sampled = 0  # The side stream is new for each version.
        self._batch_size = 0
        self.lagging = None
        if self._pending:
            self.idle_seconds = time.perf_counter() - self._pending.work.ended_at
            self._end_pending_batch(self._pending)
            return
        self._unload()
        if self._scheduler:
            self.last_counters = self._scheduler.advance()
            self.saved_state = self._present_state()
        else:
            self.saved_state = self.saved_state._replace(version=self.version + 1)

    def _end_pending_batch(self, pending: PendingBatch) -> None:
        """Keeps the batch that was sampled ahead, or goes back to its start if it was cut short.

        A part of it isn't kept. The rest would start from a prefill, which rounds differently from
        decoding, so the run's results would depend on the moment of the interruption.
        """
        self._pending = None
        if pending.work.succeeded:
            self._unload()
            self.saved_state = self._present_state()
            self.lagging = pending.weights if self.config.dynamic_sampling else None
            return
        error = pending.work.error
        is_on_all_hosts = isinstance(error, RljaxError) or not isinstance(error, Exception)
        if error and jax.process_count() > 1 and not is_on_all_hosts:
            raise error  # The other hosts are still waiting for this one, so none can save.
        self._drop_schedule(pending)
        self.saved_state = pending.state_before
        self.lagging = pending.weights
        self._error = error

    def _drop_schedule(self, pending: PendingBatch) -> None:
        """Discards a batch that was cut short. The next scheduler starts from `saved_state`."""
        assert self._scheduler and self._source
        self._scheduler.close()
        self._source.restore(pending.source_state_before)
        self._pending = None
        self._scheduler = None
        self._training_engine = None
        self._loaded_engine = None

    def _raise_background_error(self) -> None:
        """Raises the error that ended the last `sample_ahead`, unless it has been raised."""
        if error := self._error:
            self._error = None
            raise error

    def _after_dispatch(self, counters: RolloutCounters) -> None:
        if self._pending:
            self._pending.work.check()
        self.on_dispatch(counters)

    def _given_params(self) -> Params:
        assert self._new_params is not None, "Call update_params first."
        return self._new_params

    def _copied(self, params: Params) -> Params:
        return copy_weights(params, self.spec, self._params_mesh)

    def _present_state(self) -> SchedulerState:
        """Returns the scheduler's state now, which in the middle of a step isn't `saved_state`."""
        if not self._scheduler:
            return self.saved_state
        schedule = self._schedule.state() if self._schedule else None
        return self._scheduler.state()._replace(schedule=schedule)

    def _start_schedule(
        self,
        source: PromptSource,
        limits: _Limits,
        environment_runner: EnvironmentRunner | None,
        on_finished: OnFinished,
    ) -> None:
        """Makes a scheduler for `source`, which takes over any groups in flight."""
        self._unload()
        state = self._present_state()
        self._set_limits(limits)
        if self._scheduler:
            self._training_engine = None  # Its slots may still hold a kept KV cache.
            self._scheduler.close()
        self._scheduler = Scheduler(
            self.config,
            self._get_training_engine(),
            source.draw,
            schedule=self._schedule,
            detokenize=self._detokenize,
            environment_runner=environment_runner,
            empty_experts=self.spec.expert_column(0),
            on_finished=on_finished,
            on_dispatch=_weakly(self._after_dispatch),
        )
        self._source = source
        if self._schedule:
            self._schedule.restore(state.schedule)
        self._scheduler.restore(state)

    def _labelling(
        self, on_finished: OnFinished, config: RolloutConfig, limits: _Limits
    ) -> OnFinished:
        """Wraps `on_finished`, so that each group first records how it was sampled."""
        long_rope = self._uses_long_rope(limits)
        detokenize = self._detokenize

        def label(group: Group) -> None:
            group.temperature = config.temperature
            group.long_rope = long_rope
            for response in group.responses:
                response.detokenize = detokenize
                response.temperature = config.temperature
            on_finished(group)

        return label

    def _uses_long_rope(self, limits: _Limits) -> bool:
        """Returns whether these lengths switch a LongRoPE model to its long factors."""
        return limits.spec.arch.rope != self.spec.arch.rope

    def _engine_for_sample(
        self, limits: _Limits, config: RolloutConfig, stream: RandomStream | None
    ) -> Engine | ExternalEngine:
        """Returns an engine that has the weights. It is the last call's, if that still fits."""
        if stream is None:
            stream = (SIDE_STREAM, self.version) if self.follows_schedule else (TRAINING_STREAM,)
        sampling = _sampling_params(config)
        key = (limits, sampling, stream)
        if self._loaded_engine and key == self._side_engine_key:
            return self._loaded_engine
        self._unload()
        is_training = stream == (TRAINING_STREAM,) and sampling == _sampling_params(self.config)
        # Another engine's settings are fixed when it is made, so it serves only for training.
        if self.config.engine and is_training:
            self._set_limits(limits)
            engine = self._get_training_engine()
        else:
            engine = Engine(self._capacity(limits, config), (self._seed, *stream))
        self._load(engine)
        self._side_engine_key = key
        return engine

    def _load(
        self, engine: Engine | ExternalEngine, weights: VersionedParams | None = None
    ) -> None:
        """Gives `engine` these weights, or those last given. Only one engine has any at a time."""
        if engine is not self._loaded_engine:
            if self._loaded_engine:
                self._unload()
            if weights:
                engine.load(weights.params)
            elif self.shares_devices:
                engine.load(self._given_params())
            else:
                engine.load(self._copied(self._given_params()))
            self._loaded_engine = engine
        if not weights:
            self._new_params = None

    def _unload(self) -> None:
        if self._scheduler:
            self._scheduler.release_memory()
        if self._loaded_engine:
            self._loaded_engine.unload()
        self._loaded_engine = None
        self._side_engine_key = None

    def _set_limits(self, limits: _Limits) -> None:
        if limits != self._limits:
            self._limits = limits
            self._training_engine = None

    def _get_training_engine(self) -> Engine | ExternalEngine:
        if self._training_engine is None:
            self._training_engine = self._new_training_engine()
        return self._training_engine

    def _new_training_engine(self) -> Engine | ExternalEngine:
        capacity = self.capacity()
        if not self.config.engine:
            return Engine(capacity, (self._seed, TRAINING_STREAM))
        settings = EngineSettings(
            model=self._model_name,
            slots=capacity.slots,
            max_length=capacity.max_length,
            seed=self._seed,
            vocab_size=self.spec.vocab_limit,
            end_tokens=self._end_tokens,
            **vars(capacity.decoding.sampling),
        )
        return ExternalEngine(import_function(self.config.engine), settings)


def weight_bytes(spec: ModelSpec, matrices: str = "float32") -> int:
    """Returns the bytes that a model's weights take on each device, with matrices of that dtype."""
    return sharding.device_bytes(abstract_params(spec.weights, spec.mesh, matrices))


def _weakly(method: Callable[[RolloutCounters], None]) -> Callable[[RolloutCounters], None]:
    """Wraps a sampler's method for its scheduler, since a cycle would keep the weights alive."""
    reference = weakref.WeakMethod(method)

    def call(counters: RolloutCounters) -> None:
        if alive := reference():
            alive(counters)

    return call


def _sampling_params(config: RolloutConfig) -> SamplingParams:
    return SamplingParams(config.temperature, config.top_k, config.top_p)
