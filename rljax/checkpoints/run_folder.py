"""A run's folder, the workdir: its files, its lock, its resumes, and the checkpoints it deletes.

    run.json      the format's version, the pins, and fingerprints of the data and the code
    config.json   the resolved config, without secrets
    model/        the starting model's config and tokenizer
    critic/       the same for a critic
    start/        a branch's first weights
    checkpoints/  see `store.py`
    kept.json     the steps whose checkpoints are kept for good, and the best step

The metrics and samples that a run logs are there too.

Retention deletes a checkpoint for two reasons only: newer ones fill the `checkpoint.keep` places,
or a better one has replaced it as the best. Resuming with other settings, such as a lower
`checkpoint.keep`, must not remove any. So before a run takes up new settings, the checkpoints that
the old settings were keeping go into kept.json, for good.
Orbax's preservation policies have no such memory: they apply the present settings to every step.

A save calls `record_kept_steps`, then `Checkpoints.save_policy`, then `prune_checkpoints`.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.numpy

from rljax import redaction
from rljax.checkpoints import files, migration
from rljax.checkpoints.files import read_lines, replace_file, retrying
from rljax.checkpoints.store import Checkpoints
from rljax.config.conversion import flatten
from rljax.config.fields import PLUG_IN_FIELDS, CheckpointConfig, Config, changeable_on_resume
from rljax.errors import RljaxError, is_python_placeholder
from rljax.models import hub
from rljax.models.architecture import read_config

FORMAT_VERSION = 3
# The weights beside a text model, such as a vision encoder's.
OTHER_WEIGHTS = "other_weights.safetensors"

_FREE_TO_CHANGE = changeable_on_resume()
_LARGE_FOLDERS = ("checkpoints", "start", "samples", "evaluations", "tensorboard")
_FINGERPRINT_LABELS = {
    "data": "training rows",
    "held_out": "held-out rows and sampling",
    "rewards": "code of the rewards",
    "plug_ins": "code of the plug-ins",
}

NO_STEP = -1


class RunFolder:
    """The folder of a run, on a disk or in a bucket. It need not exist yet.

    Attributes:
        home: where the run is kept.
        path: where its small files are read and written. On a disk, that is `home`. For a bucket,
            it is a local copy that `publish` uploads.
        writes: whether this host writes in the folder. Any other host works in a local copy that it
            never publishes, so all hosts run the same code and only one host's logs are kept.
    """

    def __init__(self, name: str | os.PathLike[str], *, writes: bool = True) -> None:
        self.home = files.locate(name)
        self.writes = writes
        self._mirror: files.Mirror | None = None
        if files.is_remote(name) or not writes:
            self._mirror = files.Mirror(self.home)
            if self.is_published:
                self._mirror.pull(skip=_LARGE_FOLDERS)
        self.path: Path = self._mirror.path if self._mirror else self.home
        self.model = self.path / "model"
        self.critic = self.path / "critic"
        self.checkpoints = Checkpoints(self.home / "checkpoints")
        self.start = Checkpoints(self.home / "start")

    @property
    def address(self) -> str:
        """The folder's absolute name, which is the same however the user spelt it."""
        return str(self.home if files.is_remote(self.home) else self.home.resolve())

    @property
    def is_run(self) -> bool:
        """Whether `path` has a run.json."""
        return (self.path / "run.json").is_file()

    @property
    def is_published(self) -> bool:
        """Whether `home` has a run.json, which a local copy may have before it is published."""
        return retrying((self.home / "run.json").exists, f"read {self.home}")

    def record(self) -> dict[str, Any]:
        """Returns the contents of run.json. It refuses a format that this version can't read."""
        if not self.is_run:
            raise RljaxError(f"{self.home} isn't a run's folder. Name the run's workdir.")
        record = hub.read_json(self.path / "run.json")
        version = record.get("format_version")
        if version not in range(migration.OLDEST_FORMAT_VERSION, FORMAT_VERSION + 1):
            raise RljaxError(
                f"{self.home} has format version {version}, and this rljax reads versions "
                f"{migration.OLDEST_FORMAT_VERSION} to {FORMAT_VERSION}. Upgrade rljax."
            )
        return migration.upgrade_record(record)

    def config(self) -> dict[str, Any]:
        """Returns the contents of config.json, or {} for a run that was killed as it began."""
        self.record()  # It checks the format.
        file = self.path / "config.json"
        if not file.exists() and not self.checkpoints.steps():
            return {}
        return migration.upgrade_config(hub.read_json(file))

    def fingerprints(self) -> dict[str, Any]:
        """Returns the fingerprints of the data and code that the config only names, by label."""
        record = self.record()
        return {f"({label})": record.get(key) for key, label in _FINGERPRINT_LABELS.items()}

    def experiment_id(self) -> str:
        """Returns an id shared by runs that differ only in their seed, or by their branches."""
        config = redaction.without_secrets(_without_task_data({"tasks": [], **self.config()}))
        values = default_values() | flatten(config)
        ignored = (*_FREE_TO_CHANGE, "seed", "init_from")
        settings = sorted(item for item in values.items() if not item[0].startswith(ignored))
        record = self.record()
        parent = record["origin"] or {}
        parts = [settings, self.fingerprints(), parent.get("experiment"), parent.get("step")]
        for change in record["changes"]:
            parts.append((change["step"], sorted(change["changed"])))
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    def saved_step(self, step: int | None) -> int:
        """Returns `step` if it has a checkpoint, or the latest saved step if `step` is None."""
        self.config()  # It refuses a folder that isn't a readable run.
        steps = self.checkpoints.steps()
        if not steps or step not in (None, *steps):
            saved = f"only steps {steps}" if steps else "no checkpoint yet"
            raise RljaxError(
                f"{self.home} has {saved}. Name a step that was saved, or train on. "
                "checkpoint.keep_every keeps more."
            )
        return steps[-1] if step is None else step

    def check_is_free_or_a_run(self) -> None:
        """Refuses a folder that has files in it and isn't a run's."""

        def has_contents() -> bool:
            if self.home.exists() and not self.home.is_dir():
                return True
            return any(not path.name.startswith(".rljax") for path in files.list_folder(self.home))

        if not self.is_published and retrying(has_contents, f"list {self.home}"):
            raise RljaxError(
                f"{self.home} isn't empty, and isn't a run's folder. Choose another workdir."
            )

    def check_can_resume(self, config: Mapping[str, Any], verified: Collection[str] = ()) -> None:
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
        # A field that config.json lacks counts as its default.
        old = default_values() | _compared_on_resume(saved_config)
        new = _compared_on_resume(config)
        changes = []
        for name in old | new:
            if name.startswith(_FREE_TO_CHANGE) or name in verified:
                continue
            # Equal dicts may differ in order, and the order of a task's rewards matters.
            if repr(_with_real_path(old.get(name))) != repr(_with_real_path(new.get(name))):
                changes.append(f"  {name}: {old.get(name)!r} → {new.get(name)!r}")
        if changes:
            raise self.settings_changed_error(changes)

    def settings_changed_error(self, changes: list[str]) -> RljaxError:
        """Returns the error that refuses a resume, with a line for each setting that changed."""
        return RljaxError(
            "\n".join([f"{self.home} holds a run with other settings:", *changes])
            + "\nChange them back to resume it, or choose another --config.workdir."
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out of the folder. The system drops the lock if the process dies."""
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

    def write_settings(
        self,
        config: Mapping[str, Any],
        record: Mapping[str, Any],
        model: Path,
        compute_dtype: str,
        template: str,
        other_weights: Callable[[], dict[str, Any]],
    ) -> None:
        """Writes run.json and config.json, and model/ if the run has no checkpoint yet.

        Args:
            record: the contents of run.json, apart from the format's version and `compute_dtype`.
            model: a folder with the starting model's config and tokenizer.
            template: a chat template that replaces the model's, or "".
            other_weights: reads the weights that aren't the text model's.
        """
        record = {"format_version": FORMAT_VERSION, **record, "compute_dtype": compute_dtype}
        _write_json(self.path / "run.json", record)
        self.publish()  # First, so that whatever follows is known to be a run's.
        _write_json(self.path / "config.json", config)
        if model != self.model and not self.checkpoints.steps():
            for stale in self.model.glob("*"):
                stale.unlink()
            hub.copy_description(model, self.model)
            settings = config["model"]
            model_config = read_config(
                model, settings.get("yarn_factor"), settings.get("yarn_original")
            )
            _write_json(self.model / "config.json", model_config)
            weights = other_weights() if self.writes else {}
            # A multimodal model gets the file even if it is empty, since an export looks for it.
            if weights or (self.writes and "text_config" in model_config):
                (self.model / OTHER_WEIGHTS).write_bytes(safetensors.numpy.save(weights))
        if template:
            replace_file(self.model / "chat_template.jinja", template)
        self.publish()

    def keep_critic_description(self, description: Path) -> None:
        """Copies a critic's config and tokenizer, so that a resume needs nothing of its source."""
        if description == self.critic:
            return
        draft = self.path / ".rljax-critic"
        shutil.rmtree(draft, ignore_errors=True)
        hub.copy_description(description, draft)
        shutil.rmtree(self.critic, ignore_errors=True)
        draft.rename(self.critic)
        self.publish()

    def publish(self) -> None:
        """Uploads the small files that have changed, if the run is kept in a bucket."""
        if self._mirror and self.writes:
            self._mirror.push()

    def remove_leftovers(self) -> None:
        """Removes what interrupted saves have left, and no checkpoint."""
        if self.writes:
            self.checkpoints.remove_leftovers()
            self.start.remove_leftovers()


def default_values() -> dict[str, Any]:
    """Returns the config's defaults by dotted name, as they would be read from config.json."""
    return flatten(json.loads(json.dumps(dataclasses.asdict(Config()))))


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    replace_file(path, json.dumps(value, indent=2) + "\n")


def _with_real_path(value: Any) -> Any:
    """Resolves a value that is an existing path, also in file.py:name. Others stay as they are."""
    if not isinstance(value, str):
        return value
    path, colon, name = value.partition(":")
    return os.path.realpath(path) + colon + name if os.path.exists(path) else value


def _compared_on_resume(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by dotted name, without secrets, tasks' data or plug-ins' arguments."""
    values = flatten(redaction.without_secrets(_without_task_data(config)))
    for field in PLUG_IN_FIELDS.values():
        if is_python_placeholder(values.get(field)):
            values[field] = re.sub(r"\(.*\)", "", values[field])
    return values


def _without_task_data(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the names of the tasks' data, and the tasks that only evaluate."""
    tasks = [
        {name: task[name] for name in sorted(task) if name not in ("train", "eval")}
        for task in config["tasks"]
        if task.get("train") is not None
    ]
    return {**config, "tasks": tasks}


# Retention: which checkpoints stay.


def record_kept_steps(
    folder: RunFolder, step: int, config: CheckpointConfig, best: int = NO_STEP
) -> None:
    """Records in kept.json which steps are kept for good, `step` included, and which is the best.

    That comes before the save, so that no kill leaves a checkpoint unrecorded.
    """
    folder.checkpoints.wait()
    saved_steps = folder.checkpoints.steps()
    kept_record = _read_kept(folder)
    kept = set(kept_record["steps"] if kept_record else saved_steps)
    kept.update(filter(config.is_permanent, [*saved_steps, step]))
    _write_kept(folder, kept, best)


def prune_checkpoints(folder: RunFolder, config: CheckpointConfig) -> None:
    """Removes the checkpoints that are neither among the newest, nor the best, nor in kept.json.

    It waits for a background save. If that has failed, it raises the error and removes nothing.
    """
    folder.checkpoints.wait()
    kept_record = _read_kept(folder)
    if folder.writes and kept_record:
        older = folder.checkpoints.steps()[: -config.keep]
        folder.checkpoints.remove(set(older) - {*kept_record["steps"], kept_record.get("best")})


def best_step(history: Sequence[Mapping[str, Any]], since: int) -> int:
    """Returns the step after `since` with the best evaluation, or NO_STEP if there is none.

    The held-out accuracy decides, and then the reward or the loss. Of equal steps, the first wins.
    """

    def rank(line: Mapping[str, Any]) -> tuple[float, float]:
        accuracy = line.get("eval_accuracy") or 0
        if reward := line.get("eval_reward"):
            return accuracy, reward
        loss = line.get("eval_loss") or 0
        return accuracy, -loss  # A lower loss ranks higher.

    evaluated = [
        line
        for line in history
        if line["step"] > since and (line.get("eval_loss") or "eval_accuracy" in line)
    ]
    return max(evaluated, key=rank)["step"] if evaluated else NO_STEP


def carry_over_kept_steps(folder: RunFolder, config: CheckpointConfig, *, keeps_best: bool) -> None:
    """Adds to kept.json the checkpoints that the old settings kept and `config` would remove.

    Call it before the folder records the new settings.

    Args:
        keeps_best: whether the best checkpoint so far stays too, because later evaluations may not
            compare with its evaluation.
    """
    steps = folder.checkpoints.steps()
    if not steps:
        return
    old_config = CheckpointConfig(**folder.config()["checkpoint"])
    history = read_lines(folder.path / "metrics.jsonl")
    saved_history = [line for line in history if line.get("step", 0) <= steps[-1]]
    best = best_step(saved_history, folder.record()["best_since"])
    kept_record = _read_kept(folder)
    kept: set[int] = set()
    if kept_record is None or ("best" not in kept_record and not history):
        # Nothing says why the older checkpoints are there, so they all stay.
        kept.update(steps[: -old_config.keep])
        kept.update(filter(old_config.is_permanent, steps))
    kept_record = kept_record or {"steps": []}
    if config.keep < old_config.keep:
        kept.update(steps[-old_config.keep :])
    if keeps_best:
        kept.add(best)
    # The two differ if metrics.jsonl has lost the best step's line.
    if kept_record.get("best", best) != best:
        kept.add(kept_record["best"])
    _write_kept(folder, {*kept_record["steps"], *kept.intersection(steps)}, best)


def _read_kept(folder: RunFolder) -> dict[str, Any] | None:
    """Returns the contents of kept.json, or None if there is no such file."""
    file = folder.path / "kept.json"
    try:
        kept_record = json.loads(file.read_text(encoding="utf-8"))
        return kept_record | {"steps": [int(step) for step in kept_record["steps"]]}
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise RljaxError(
            f"{folder.home / 'kept.json'} doesn't list the steps to keep ({error!r}). Write it as "
            '{"steps": [20, 40]}, or remove it, which keeps all the older checkpoints.'
        ) from error


def _write_kept(folder: RunFolder, kept: Collection[int], best: int) -> None:
    kept_record = {"steps": sorted(kept), "best": best}
    if kept_record != _read_kept(folder):
        replace_file(folder.path / "kept.json", json.dumps(kept_record) + "\n")
        folder.publish()
