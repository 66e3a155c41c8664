"""What is done with a finished model or run: evaluate it, export it."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax import hosts, sharding, storage
from rljax.config import Config, LoraConfig, validate
from rljax.data.sources import Source
from rljax.errors import RljaxError
from rljax.models import hub, lora
from rljax.models.architecture import Architecture, read_architecture
from rljax.models.layout import weight_table
from rljax.models.weights import Params, abstract_params, read_params, write_params
from rljax.recipes import recipe
from rljax.training import evaluation
from rljax.training.logs import strict_json
from rljax.training.metrics import Metrics
from rljax.training.progress import Display
from rljax.training.run_folder import RunFolder
from rljax.training.scoring import Scored, open_pool
from rljax.training.setup import prepare
from rljax.training.starting_model import StartingModel
from rljax.training.tasks import Task, load_tasks

PathLike = str | os.PathLike[str]


class ModelOrRun:
    """A hub name, a model's folder, or a saved step of a run."""

    def __init__(self, source: PathLike, step: int | None = None) -> None:
        self._source, self._run, self.step = source, RunFolder(source), step
        if not self._run.is_run and step is None:
            self.description = hub.locate(source, weights=False)
            return
        self._run.read()
        steps = self._run.checkpoints.steps()
        if not steps or step not in (None, *steps):
            saved = f"only steps {steps}" if steps else "no checkpoint yet"
            raise RljaxError(f"{source} has {saved}. Name a step that was saved, or train on.")
        self.description, self.step = self._run.model, steps[-1] if step is None else step

    def params(self, arch: Architecture, mesh: Mesh) -> Params:
        """Float32 weights, with a run's adapters merged in."""
        if self.step is None:
            return read_params(hub.locate(self._source, weights=True), arch, mesh)
        saved = self._run.read()[0]
        adapted = LoraConfig(**saved["lora"])
        table = lora.adapter_table(arch, adapted.rank) if adapted.rank else weight_table(arch)
        arrays, state = self._run.checkpoints.load(
            self.step, {"params": abstract_params(table, mesh)}
        )
        if not adapted.rank:
            return arrays["params"]
        base = StartingModel(**state["starting_model"]).at(saved["model"]["name"])
        return lora.merge(base.read(arch, mesh), arrays["params"], adapted)


def config_of(source: PathLike) -> ConfigDict:
    """A run's own config, on today's devices, or `lite_ppo` for a model."""
    config, run = recipe("lite_ppo"), RunFolder(source)
    if run.is_run:
        config.update(
            {name: value for name, value in run.read()[0].items() if name not in ("mesh", "hosts")}
        )
    return config


def evaluate(
    model_or_run: PathLike,
    config: ConfigDict | None = None,
    *,
    step: int | None = None,
    data: Source | None = None,
    rewards: Any = None,
) -> Metrics:
    """The `eval_…` metrics of a model, or of a run's last checkpoint.

    Args:
        model_or_run: a hub name, a model's folder or a run's folder.
        config: by default the run's own, or `lite_ppo` for a model.
        step: another saved step of the run.
        data: rows or a file, in place of `config.data.eval`.
        rewards: as for `Trainer`.
    """
    checked = validate(config_of(model_or_run) if config is None else config)
    hosts.connect(checked.hosts)
    tasks = load_tasks(checked, eval_data=data, rewards=rewards, training=False)
    if not any(task.eval for task in tasks):
        raise RljaxError("There is no data to evaluate on. Set --config.data.eval=FILE.")
    sampled = sample_model(model_or_run, step, checked, tasks)
    return strict_json(evaluation.summarize(sampled, tasks))


def sample_model(
    model_or_run: PathLike, step: int | None, config: Config, tasks: list[Task]
) -> list[Scored]:
    """Loads a model, and samples it on the tasks' held-out rows."""
    display = Display(stderr=True)
    with display.live(), open_pool(tasks, config.scoring) as pool:
        for summary in (summary for task in tasks for summary in task.summaries):
            display.say(summary)
        verb = "Loading" if hub.has_weights_on_disk(model_or_run) else "Downloading"
        display.wait(f"{verb} {model_or_run}")
        model = ModelOrRun(model_or_run, step)
        setup = prepare(config, tasks, model.description, display.warn)
        params = model.params(setup.spec.arch, setup.spec.mesh)
        display.wait("Sampling")
        return evaluation.sample(
            setup,
            params,
            pool,
            lambda c: display.phase(f"sampling: {c.generated_tokens:,} tokens"),
        )


def export(run: PathLike, destination: PathLike, *, step: int | None = None) -> int:
    """Writes a run's model, in float32, to a new folder that transformers opens.

    Returns the step that was written: the last saved one, unless `step` names another.
    """
    if storage.is_remote(destination):
        raise RljaxError(f"Can't export to {destination}. Name a local folder, and copy that.")
    RunFolder(run).read()
    model, target = ModelOrRun(run, step), Path(destination).expanduser().resolve()
    if target.is_file() or any(target.glob("*")):
        raise RljaxError(f"{destination} isn't empty. Name a new folder.")
    arch = read_architecture(model.description)
    params = model.params(arch, sharding.make_mesh())
    stated = hub.read_json(model.description / "config.json")
    # transformers loads in the dtype that the config states, under either name.
    stated.update(dict.fromkeys({"dtype", *stated.keys() & {"torch_dtype"}}, "float32"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".rljax-") as scratch:
            draft = Path(scratch) / "model"
            hub.copy_description(model.description, draft)
            (draft / "config.json").write_text(json.dumps(stated, indent=2) + "\n")
            write_params(draft, arch, params)
            for file in draft.glob("*.safetensors"):  # They are made readable by their owner alone.
                shutil.copymode(draft / "config.json", file)
            draft.replace(target)
    except OSError as error:
        raise RljaxError(f"Can't write {destination} ({error}). Name another folder.") from error
    assert model.step is not None
    return model.step
