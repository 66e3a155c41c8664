"""A policy's rollouts: its engines, and the responses that are in flight between updates."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from rljax.config.fields import RolloutConfig
from rljax.data.rows import Row
from rljax.errors import RljaxError
from rljax.importing import import_function
from rljax.models.weights import Params
from rljax.policy_job import Job
from rljax.rollout.batch import sample_all
from rljax.rollout.engine import Engine
from rljax.rollout.jetstream.external_engine import EngineSettings, ExternalEngine
from rljax.rollout.recorder import Detokenize
from rljax.rollout.scheduler import RolloutCounters, Scheduler, SchedulerState
from rljax.tasks.prompts import EncodedPrompts
from rljax.tools.episodes import TaskProtocols, environment_runner_for
from rljax.trajectories import Group, Prompt

OnFinished = Callable[[Group], None]

# Streams of random numbers. The odd ones are `fixed_stream`'s.
_TRAINING, _BESIDE_A_SCHEDULE = 0, 2


def fixed_stream(seed: int) -> int:
    return 2 * seed + 1


@runtime_checkable
class Prompts(Protocol):
    """Where a schedule draws from."""

    longest: int
    scripts: TaskProtocols

    def draw(self, number: int, step: int) -> Prompt: ...

    def row_of(self, prompt: Prompt) -> Row: ...


class InOrder:
    """Rows from first to last, over and over."""

    def __init__(self, encoded: EncodedPrompts) -> None:
        self._prompts, (self._rows,), self.longest = encoded.prompts, encoded.rows, encoded.longest
        self.scripts = encoded.scripts

    def draw(self, number: int, step: int) -> Prompt:
        return self._prompts[number % len(self._prompts)]

    def row_of(self, prompt: Prompt) -> Row:
        own = self._prompts[prompt.row : prompt.row + 1]
        is_reset = any(script and script.toolbox.has_environment for script in self.scripts)
        if not own or not (is_reset or list(own[0].token_ids) == list(prompt.token_ids)):
            raise RljaxError(
                "The responses in flight are to other rows. Give `take` the same ones."
            )
        return self._rows[prompt.row]


class Generation:
    """A schedule is opened by the first `take`.

    Attributes:
        sampled: the groups that `sample` has numbered.
        between_updates: the scheduler as the last update left it, which is what is saved.
    """

    def __init__(self, job: Job, model_name: str, seed: int, detokenize: Detokenize) -> None:
        self._detokenize = detokenize
        self.job, self._model_name, self._seed = job, model_name, seed
        self.sampled, self.between_updates = 0, SchedulerState(0, 0, [])
        self.on_dispatch: Callable[[RolloutCounters], None] = lambda counters: None
        self._engine: Engine | ExternalEngine | None = None
        self._scheduler: Scheduler | None = None
        self._source: Prompts | None = None
        self._is_loaded = False

    @property
    def follows_schedule(self) -> bool:
        return bool(self._scheduler or self.between_updates.next_number)

    @property
    def in_flight(self) -> list[Group]:
        return list(self._scheduler.groups.values()) if self._scheduler else []

    @property
    def slots(self) -> int:
        return self._training_engine().slots

    def sample(
        self,
        params: Params,
        rollout: RolloutConfig,
        encoded: EncodedPrompts,
        seed: int | None,
        on_finished: OnFinished,
    ) -> list[Group]:
        """Beside a schedule, it leaves that one's random numbers and sizes as they are."""
        self.rest()
        version, first = self.between_updates.version, self.sampled if seed is None else 0
        job = self.job.holding(encoded.longest, rollout.max_new_tokens)
        stream = (_BESIDE_A_SCHEDULE, version) if self.follows_schedule else (_TRAINING,)
        stream = stream if seed is None else (fixed_stream(seed),)
        is_usual = job.sampling(rollout) == job.sampling(job.rollout)
        if job.rollout.engine and stream == (_TRAINING,) and is_usual:
            self._resize(job)
            engine = self._training_engine()
        else:
            engine = Engine(job.capacity(rollout), (self._seed, *stream))
        engine.load(params)
        options: dict[str, Any] = {"on_finished": on_finished, "on_dispatch": self.on_dispatch}
        try:
            groups = sample_all(
                engine,
                rollout,
                encoded.prompts,
                partner=environment_runner_for(encoded.scripts, rollout, encoded.longest),
                version=version,
                first_number=first,
                detokenize=self._detokenize,
                **options,
            )
        finally:
            engine.unload()
        self.sampled += len(groups) * (seed is None)
        return groups

    def take(
        self, params: Params, source: Prompts, count: int, on_finished: OnFinished
    ) -> list[Group]:
        if self._scheduler is None or source is not self._source:
            self._open(source, on_finished)
        assert self._scheduler
        self._scheduler.on_finished = on_finished
        self._load(params)
        try:
            return self._scheduler.take(count)
        except BaseException:
            if any(source.scripts):  # Another `take` goes on as a resume would.
                self._source = None
                self._scheduler.close()
            raise

    def warm_up(self, params: Params) -> None:
        rollout = self.job.rollout
        resumed = rollout.max_new_tokens * (rollout.schedule != "sync" or self.job.has_turns)
        self._load(params)
        self._training_engine().warm_up(self.job.longest_prompt + resumed)
        self.rest()

    def rest(self) -> None:
        """Frees the devices of all that no running response needs."""
        if self._scheduler:
            self._scheduler.pause()
        if self._engine and self._is_loaded:
            self._engine.unload()
        self._is_loaded = False

    def close(self) -> None:
        """Closes the environments of the episodes in flight."""
        if self._scheduler:
            self._scheduler.close()

    def advance(self) -> RolloutCounters | None:
        """Call it once the weights have changed. Returns what the schedule did for that step."""
        if self.follows_schedule:
            self.sampled = 0
        if not self._scheduler:
            self.between_updates = self.between_updates._replace(
                version=self.between_updates.version + 1
            )
            return None
        counters, self.between_updates = self._scheduler.advance(), self._scheduler.state()
        return counters

    def _open(self, source: Prompts, on_finished: OnFinished) -> None:
        self.rest()
        state = self._scheduler.state() if self._scheduler else self.between_updates
        self._resize(self.job.holding(source.longest, self.job.rollout.max_new_tokens))
        if self._scheduler:  # Its slots may still hold a kept cache.
            self._engine = None
            self._scheduler.close()
        self._source, self._scheduler = (
            source,
            Scheduler(
                self.job.rollout,
                self._training_engine(),
                source.draw,
                detokenize=self._detokenize,
                partner=environment_runner_for(source.scripts, self.job.rollout, source.longest),
                on_finished=on_finished,
                on_dispatch=self.on_dispatch,
            ),
        )
        self._scheduler.restore(state)

    def _resize(self, job: Job) -> None:
        if job != self.job:
            self.job, self._engine = job, None

    def _load(self, params: Params) -> None:
        if not self._is_loaded:
            self._training_engine().load(params)
        self._is_loaded = True

    def _training_engine(self) -> Engine | ExternalEngine:
        if self._engine is None:
            self._engine = self._new_engine()
        return self._engine

    def _new_engine(self) -> Engine | ExternalEngine:
        rollout = self.job.rollout
        capacity = self.job.capacity(rollout)
        if not rollout.engine:
            return Engine(capacity, (self._seed, _TRAINING))
        settings = EngineSettings(
            model=self._model_name,
            slots=capacity.slots,
            max_length=capacity.max_length,
            seed=self._seed,
            vocab_size=self.job.spec.vocab_limit,
            end_tokens=self.job.end_tokens,
            **vars(capacity.decoding.sampling),
        )
        return ExternalEngine(import_function(rollout.engine), settings)
