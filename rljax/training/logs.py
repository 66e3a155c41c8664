"""metrics.jsonl, TensorBoard events and sampled responses."""

import contextlib
import json
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from rljax.checkpoints.files import as_lines, read_lines, replace_file, strict_json, write_lines
from rljax.checkpoints.run_folder import RunFolder
from rljax.errors import RljaxError
from rljax.importing import import_extra
from rljax.models import hub
from rljax.models.tokenizer import Tokenizer
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import Task
from rljax.tools.episodes import with_opening
from rljax.training.metrics import Metrics

# metrics.jsonl, TensorBoard events and sampled responses.

_SAMPLES, _EVALUATIONS = "samples", "evaluations"


class Logs:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Whatever was logged from `first_step` on is dropped: those steps will be run again."""
        self._folder, self._file = folder, metrics_file(folder)
        self.history = [line for line in read_history(self._file) if line["step"] < first_step]
        write_lines(self._file, self.history)
        (folder / _SAMPLES).mkdir(exist_ok=True)
        for file in (
            *folder.glob(f"{_SAMPLES}/step_*.jsonl"),
            *folder.glob(f"{_EVALUATIONS}/step_*.jsonl"),
        ):
            if (step := file.stem.removeprefix("step_")).isdigit() and int(step) >= first_step:
                file.unlink()
        (folder / "tensorboard").mkdir(exist_ok=True)
        # SummaryWriter's thread would die on a full disk, and leave its queue to block for ever.
        self._board = EventsWriter(str(folder / "tensorboard/events"), f".{first_step:06d}")
        restart = SessionLog(status=SessionLog.START)
        self._board.write_event(Event(wall_time=time.time(), step=first_step, session_log=restart))

    def write(self, metrics: Metrics) -> None:
        self.history.append(strict_json(metrics))
        with self._file.open("a", encoding="utf-8") as file:
            file.write(as_lines([metrics]))
            file.flush()
            os.fsync(file.fileno())  # A checkpoint may follow, and mustn't outlive this line.
        self._chart(metrics["step"], metrics)

    def add(self, metrics: Metrics) -> None:
        """Adds to the last line."""
        self.history[-1].update(strict_json(metrics))
        earlier = self._file.read_text(encoding="utf-8").splitlines(keepends=True)[:-1]
        replace_file(self._file, "".join(earlier) + as_lines(self.history[-1:]))
        self._chart(self.history[-1]["step"], metrics)

    def write_samples(
        self, step: int, samples: Sequence[Metrics], *, held_out: bool = False
    ) -> None:
        if samples:
            file = samples_file(self._folder, step, _EVALUATIONS if held_out else _SAMPLES)
            file.parent.mkdir(exist_ok=True)
            write_lines(file, samples)

    def close(self) -> None:
        self._board.close()

    def _chart(self, step: int, metrics: Metrics) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            if name != "step" and value is not None and math.isfinite(value):
                event.summary.value.add(tag=name, simple_value=value)
        self._board.write_event(event)
        self._board.flush()


def metrics_file(folder: Path) -> Path:
    return folder / "metrics.jsonl"


def samples_file(folder: Path, step: int, kind: str = _SAMPLES) -> Path:
    return folder / kind / f"step_{step:06d}.jsonl"


def read_history(path: Any) -> list[Metrics]:
    history = read_lines(path)
    if not all(isinstance(line, dict) and "step" in line for line in history):
        raise RljaxError(f"{path} has a line with no step. Remove it.")
    return history


# The records in a run's samples/ and evaluations/.

SAMPLED_GROUPS = 2


def sample_records(
    groups: Sequence[ScoredGroup],
    tasks: Sequence[Task],
    tokenizer: Tokenizer,
    *,
    held_out: bool = False,
) -> list[Metrics]:
    """A record of each response, for a person to read."""
    records = []
    for scored in groups:
        group, task = scored.group, tasks[scored.group.prompt.task]
        index, names = group.prompt.row, [reward.name for reward in task.rewards]
        row = (task.eval if held_out else task.train)[index]
        common = {
            "task": task.name,
            "group": group.number,
            "prompt": row["prompt"],
            "prompt_text": tokenizer.as_seen(group.prompt.token_ids),
            "answer": row.get("answer"),
        }
        for name, rows in task.sets.items() if held_out else ():
            common |= {"set": name or None, "row": index - rows.start + 1} if index in rows else {}
        are_right = task.is_right(scored.main_scores).tolist()
        for member, response in enumerate(group.responses):
            own = {
                "response": scored.texts[member],
                "tokens": response.length,
                "truncated": response.truncated,
                "rewards": dict(zip(names, scored.scores[member].tolist(), strict=True)),
                "correct": are_right[member] if task.rewards else None,
            }
            if episode := response.episode:
                spans = tokenizer.spans(response.token_ids.tolist(), response.written.tolist())
                own["prompt"] = with_opening(row, episode.opening)["prompt"]
                own["messages"] = response.messages
                own["spans"] = [{"text": text, "trained": is_own} for text, is_own in spans]
            advantage = (
                {} if group.advantages is None else {"advantage": float(group.advantages[member])}
            )
            records.append(common | own | advantage)
    return records


# Sends a run's metrics to Weights & Biases.


def import_wandb() -> Any:
    return import_extra("wandb", "wandb.project")


@contextlib.contextmanager
def wandb_logger(
    folder: RunFolder, history: Sequence[Metrics]
) -> Iterator[Callable[[Metrics], None]]:
    """A resume continues the W&B run. That can't take a step back, so a repeated one isn't sent."""
    config, file = folder.config(), folder.path / "wandb.json"
    wandb, name, project = (
        import_wandb(),
        PurePath(config["workdir"]).name,
        config["wandb"]["project"],
    )
    known = hub.read_json(file) if file.exists() else {}
    if known.get("project") != project or not folder.checkpoints.steps():
        known = {"project": project, "id": uuid.uuid4().hex[:12], "next_step": 0}
    try:
        run = wandb.init(
            project=project,
            id=known["id"],
            resume="allow",
            allow_val_change=True,
            name=name,
            group=name,
            config=config,
            reinit="create_new",
            # The metadata has the command line, and with it any key that a flag holds.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
        )
    except wandb.Error as error:
        raise RljaxError(
            f"Weights & Biases didn't start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error

    if not run.offline:  # The server knows what has reached it.
        known["next_step"] = run.step

    def log(metrics: Metrics) -> None:
        if (step := metrics["step"]) >= known["next_step"]:
            run.log({name: x for name, x in metrics.items() if x is not None}, step, commit=True)
            known["next_step"] = step + 1
            replace_file(file, json.dumps(known))

    try:
        for metrics in history:
            log(metrics)
        yield log
    finally:
        run.finish()
