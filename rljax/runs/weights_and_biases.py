"""Sends a run's metrics to Weights & Biases."""

import contextlib
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from rljax.errors import RljaxError
from rljax.importing import import_extra
from rljax.models import hub
from rljax.runs.metrics import Metrics
from rljax.storage.files import replace_file
from rljax.storage.run_folder import RunFolder


def library() -> Any:
    return import_extra("wandb", "wandb.project")


@contextlib.contextmanager
def logger(folder: RunFolder, history: Sequence[Metrics]) -> Iterator[Callable[[Metrics], None]]:
    """A resume continues the W&B run. That can't take a step back, so a repeated one isn't sent."""
    config, file = folder.config(), folder.path / "wandb.json"
    wandb, name, project = library(), PurePath(config["workdir"]).name, config["wandb"]["project"]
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
