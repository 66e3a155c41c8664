"""A run's folder: who may write in it, and whether a config continues the run that it holds."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from rljax import redaction
from rljax.checkpoints import files
from rljax.checkpoints.files import replace_file, retrying
from rljax.checkpoints.store import Checkpoints
from rljax.config.conversion import flatten
from rljax.config.fields import PLUG_INS, Config
from rljax.errors import RljaxError, is_from_python
from rljax.models import hub
from rljax.models.architecture import read_config

FORMAT_VERSION = 3
OTHER_WEIGHTS = "other_weights.safetensors"  # Beside a text model, such as a vision encoder's.

# These don't change what is being learned. Data is compared by its content, not by its path.
_FREE_TO_CHANGE = (
    *("workdir", "steps", "eval.", "checkpoint.", "mesh.", "hosts.", "learner.", "scoring."),
    *("rollout.slots", "rollout.cache_tokens", "model.kernels", "keep_all_samples"),
    *("data.train", "data.eval", "wandb.", "episodes.concurrency", "episodes.timeout"),
    *("judge.url", "judge.api_key_env", "judge.concurrency", "judge.timeout", "judge.retries"),
)


class RunFolder:
    """`home` is where the run is kept, and `path` is where its small files are read and written.

    For a bucket, `path` is a local copy that `publish` sends back. A host that doesn't write has a
    copy too, which it never sends. So it runs the same code, and only one host's logs are kept.
    """

    def __init__(self, name: str | os.PathLike[str], *, writes: bool = True) -> None:
        self.home, self.writes, self._mirror = files.locate(name), writes, None
        if files.is_remote(name) or not writes:
            self._mirror = files.Mirror(self.home)
            if self.is_at_home:
                self._mirror.pull(
                    skip=("checkpoints", "start", "samples", "evaluations", "tensorboard")
                )
        self.path: Path = self._mirror.path if self._mirror else self.home
        self.model = self.path / "model"
        self.critic = self.path / "critic"
        self.checkpoints = Checkpoints(self.home / "checkpoints")
        self.start = Checkpoints(self.home / "start")  # A branch has its first weights there.

    @property
    def address(self) -> str:
        """The same for any way of writing its name."""
        return str(self.home if files.is_remote(self.home) else self.home.resolve())

    @property
    def is_at_home(self) -> bool:
        return retrying((self.home / "run.json").exists, f"read {self.home}")

    def publish(self) -> None:
        if self._mirror and self.writes:
            self._mirror.push()

    def remove_leftovers(self) -> None:
        """Removes what interrupted saves have left, and no checkpoint."""
        if self.writes:
            self.checkpoints.remove_leftovers()
            self.start.remove_leftovers()

    def keep_critic_description(self, description: Path) -> None:
        """Copies a critic's config and tokenizer. With them, a checkpoint holds all of it."""
        if description == self.critic:
            return
        draft = self.path / ".rljax-critic"
        shutil.rmtree(draft, ignore_errors=True)
        hub.copy_description(description, draft)
        shutil.rmtree(self.critic, ignore_errors=True)
        draft.rename(self.critic)
        self.publish()

    @property
    def is_run(self) -> bool:
        return (self.path / "run.json").is_file()

    def config(self) -> dict[str, Any]:
        """config.json, of a run whose format can be read."""
        self.record()
        # A run that was killed as it began has no config yet, and nothing to lose.
        saved = self.path / "config.json"
        has_config = saved.exists() or self.checkpoints.steps()
        # Before format 3, secrets were saved too.
        return redaction.redacted_config(hub.read_json(saved)) if has_config else {}

    def record(self) -> dict[str, Any]:
        """run.json."""
        if not self.is_run:
            raise RljaxError(f"{self.home} isn't a run's folder. Name the run's workdir.")
        run = hub.read_json(self.path / "run.json")
        if run.get("format_version") not in range(1, FORMAT_VERSION + 1):
            raise RljaxError(
                f"{self.home} has format version {run.get('format_version')}, and this rljax reads "
                f"versions 1 to {FORMAT_VERSION}. Upgrade rljax."
            )
        return run

    def fingerprints(self) -> dict[str, Any]:
        """Of what the config only names."""
        record = self.record()
        kinds = {"data": "training rows", "held_out": "held-out rows and sampling"}
        kinds |= {"rewards": "code of the rewards", "plug_ins": "code of the plug-ins"}
        return {f"({label})": record.get(kind) for kind, label in kinds.items()}

    def experiment(self) -> str:
        """The same for runs that differ only in their seed, and for branches of such runs."""
        saved, parent = self.config(), self.record().get("origin") or {}
        method = redaction.without_secrets(_without_sources({"tasks": [], **saved}))
        values = default_values() | flatten(method)
        free = (*_FREE_TO_CHANGE, "seed", "init_from")
        own = sorted(item for item in values.items() if not item[0].startswith(free))
        parts = [own, self.fingerprints(), parent.get("experiment"), parent.get("step")]
        parts += [(x["step"], sorted(x["changed"])) for x in self.record().get("changes", [])]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    def saved_step(self, step: int | None) -> int:
        """That one, or the last."""
        self.config()
        steps = self.checkpoints.steps()
        if not steps or step not in (None, *steps):
            saved = f"only steps {steps}" if steps else "no checkpoint yet"
            raise RljaxError(
                f"{self.home} has {saved}. Name a step that was saved, or train on. "
                f"checkpoint.keep_every keeps more."
            )
        return steps[-1] if step is None else step

    def check_is_free_or_a_run(self) -> None:
        def has_contents() -> bool:
            if self.home.exists() and not self.home.is_dir():
                return True
            return any(not x.name.startswith(".rljax") for x in files.entries(self.home))

        if not self.is_at_home and retrying(has_contents, f"list {self.home}"):
            raise RljaxError(
                f"{self.home} isn't empty, and isn't a run's folder. Choose another workdir."
            )

    def check(self, config: Mapping[str, Any], verified: Collection[str] = ()) -> None:
        """Refuses a folder that holds anything but a run with these settings.

        Args:
            verified: the fields that name models whose weights are known to be the same.
        """
        self.check_is_free_or_a_run()
        if not self.is_run:
            return
        saved_config = self.config()
        if not self.checkpoints.steps():
            return
        before, now = map(_compared_on_resume, (saved_config, config))
        # A field that the run's version lacked had the value that is now the default.
        before = default_values() | before
        changes = [  # By repr, since the order of a task's rewards matters.
            f"  {name}: {before.get(name)!r} → {now.get(name)!r}"
            for name in before | now
            if repr(_resolved(before.get(name))) != repr(_resolved(now.get(name)))
            and not name.startswith(_FREE_TO_CHANGE)
            and name not in verified
        ]
        if changes:
            raise self.refusal(changes)

    def refusal(self, changes: list[str]) -> RljaxError:
        return RljaxError(
            "\n".join([f"{self.home} holds a run with other settings:", *changes])
            + "\nChange them back to resume it, or choose another --config.workdir."
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".rljax-lock").open("w")
        except OSError as error:
            raise RljaxError(
                f"Can't write in {self.path} ({error}). Choose another workdir."
            ) from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RljaxError(
                    f"Another run is using {self.path}. Stop it, or choose another workdir."
                ) from None
            yield

    def write(
        self,
        config: Mapping[str, Any],
        record: Mapping[str, Any],
        model: Path,
        compute_dtype: str,
        template: str,
        other_weights: Callable[[], dict[str, Any]],
    ) -> None:
        """`template` is a chat template that replaces the model's own."""
        run = {"format_version": FORMAT_VERSION, **record, "compute_dtype": compute_dtype}
        replace_file(self.path / "run.json", json.dumps(run, indent=2) + "\n")
        self.publish()  # First, so that whatever follows is known to be a run's.
        replace_file(self.path / "config.json", json.dumps(config, indent=2) + "\n")
        if model != self.model and not self.checkpoints.steps():
            for stale in self.model.glob("*"):
                stale.unlink()
            hub.copy_description(model, self.model)
            stated = read_config(model, *map(config["model"].get, ("yarn_factor", "yarn_original")))
            replace_file(self.model / "config.json", json.dumps(stated, indent=2) + "\n")
            if self.writes and (others := other_weights()):
                (self.model / OTHER_WEIGHTS).write_bytes(safetensors.numpy.save(others))
        if template:
            replace_file(self.model / "chat_template.jinja", template)
        self.publish()


def default_values() -> dict[str, Any]:
    """By dotted name, as they would be read from config.json."""
    return flatten(json.loads(json.dumps(dataclasses.asdict(Config()))))


def _resolved(value: Any) -> Any:
    """The same for every spelling of a path, also in file.py:name."""
    path, colon, name = value.partition(":") if isinstance(value, str) else ("", "", "")
    return os.path.realpath(path) + colon + name if os.path.exists(path) else value


def _compared_on_resume(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by dotted name. A plug-in's arguments may change, as its code may."""
    values = flatten(redaction.without_secrets(_without_sources(config)))
    for field in PLUG_INS.values():
        if is_from_python(values.get(field)):
            values[field] = re.sub(r"\(.*\)", "", values[field])
    return values


def _without_sources(config: Mapping[str, Any]) -> dict[str, Any]:
    tasks = [
        {name: task[name] for name in sorted(task) if name not in ("train", "eval")}
        for task in config["tasks"]
        if task.get("train") is not None
    ]
    return {**config, "tasks": tasks}
