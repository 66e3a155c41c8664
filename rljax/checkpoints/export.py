"""Writes a model as a folder that transformers opens, or its adapters as one that PEFT does."""

import contextlib
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rljax.checkpoints import files as locations
from rljax.checkpoints import saved_config
from rljax.checkpoints.model_source import ModelSource, PathLike, TrainedWeights
from rljax.checkpoints.run_folder import RunFolder
from rljax.checkpoints.starting_model import StartingModel
from rljax.devices import sharding
from rljax.errors import RljaxError, advice_for, unknown_name
from rljax.models import hub, lora, weights
from rljax.models import tokenizer as wording
from rljax.models.architecture import read_config
from rljax.models.pretrained import OWN_BASE, OWN_BASE_NAME
from rljax.models.tokenizer import ADDITION, Tokenizer

# Puts a run's wording into an export's chat template, so that other libraries prompt it alike.

_PLACE = "\ue000"  # A character for private use, which no template has.
_DEFAULT = "{{% if {0} is not defined %}}{{% set {0} = {1!r} %}}{{% endif %}}"
_SYSTEM = (
    "{{% if messages[0]['role'] != 'system' %}}"
    "{{% set messages = [{{'role': 'system', 'content': {!r}}}] + messages %}}{{% endif %}}"
)
_LAST_QUESTION = (
    "{{% set rljax = namespace(turns=[], is_done=false) %}}{{% for turn in messages[::-1] %}}"
    "{{% if turn['role'] == 'user' and not rljax.is_done %}}{{% set rljax.is_done = true %}}"
    "{{% set turn = dict(turn, content={!r} | join(turn['content'])) %}}{{% endif %}}"
    "{{% set rljax.turns = [turn] + rljax.turns %}}{{% endfor %}}{{% set messages = rljax.turns %}}"
)
_PLAIN = r"{{ messages | map(attribute='content') | join('\n\n') }}"


def exported_chat_template(tokenizer: Tokenizer) -> str:
    """Empty if there is none. Where rljax opens the export, it takes the additions out again."""
    own, original = tokenizer.wording.for_bare_prompts(), str(tokenizer.chat_template or "")
    try:
        question = wording.filled(own.template, {}, _PLACE)
    except RljaxError:
        warnings.warn(
            "data.template names columns, which a chat template can't know. rljax applies it to "
            "the export, but with another library you must fill it in yourself.",
            stacklevel=5,
        )
        question = _PLACE
    before = [_DEFAULT.format(name, value) for name, value in own.template_kwargs.items()]
    before += [_LAST_QUESTION.format(question.split(_PLACE))] * (question != _PLACE)
    before += [_SYSTEM.format(own.system_prompt)] * bool(own.system_prompt)
    if not before:
        return original
    if tokenizer.wraps(_PLACE if own.system_prompt else question):
        return "".join(before).join(ADDITION) + original
    bos = tokenizer.as_seen(tokenizer.start)
    before += [f"{{{{ {bos!r} }}}}" * (not question.startswith(bos)), _PLAIN, "{% if false %}"]
    return "".join(before).join(ADDITION) + original + "{% endif %}".join(ADDITION)


# Writes a model as a folder that transformers opens, or its adapters as one that PEFT does.

_DTYPES = ("float32", "bfloat16")
_LOCAL_PATH = re.compile(r"(~|\.\.?|file:)?/.|[A-Za-z]:[/\\]")
# These hold text for the model, in which "/think" is no path.
_TEXT_FIELD = re.compile(r".*(token|tokens|tokens_decoder|template|schema|label)")


def export(
    run: PathLike,
    destination: PathLike,
    *,
    step: int | None = None,
    adapter: bool = False,
    dtype: str = "float32",
) -> int:
    """Writes a run's model to a new folder that transformers opens, and returns its step.

    Args:
        step: a saved one, in place of the last.
        adapter: write only a LoRA run's adapters, for PEFT.
        dtype: or "bfloat16", which is half the size, and rounds the smallest changes away.
    """
    step = RunFolder(run).saved_step(step)
    model = ModelSource(run, step)
    write(
        model, lambda: model.trained(model.arch, sharding.make_mesh()), destination, adapter, dtype
    )
    return step


def write(
    model: ModelSource,
    read: Callable[[], TrainedWeights],
    destination: PathLike,
    adapter: bool,
    dtype: str,
) -> None:
    """The weights are asked for only once the destination is known to be free."""
    if dtype not in _DTYPES:
        raise unknown_name("dtype", str(dtype), _DTYPES)
    if locations.is_remote(destination):
        raise RljaxError(f"Can't export to {destination}. Name a local folder, and copy that.")
    target = Path(destination).expanduser().resolve()
    if target.is_file() or any(target.glob("*")):
        raise RljaxError(f"{destination} isn't empty. Name a new folder.")
    trained = read()
    if adapter and not trained.lora.rank:
        raise RljaxError("This run trained all the weights, so it has no adapter. Export it whole.")
    with _drafted(target) as draft:
        if adapter:
            _write_adapter(model, trained, draft, dtype)
        else:
            _describe(model, draft, dtype)
            mesh = next(iter(trained.params.values())).sharding.mesh  # type: ignore[attr-defined]
            params = trained.merged(model.arch, mesh)
            weights.write_params(draft, model.arch, params, dtype, others=model.other_weights())


@contextlib.contextmanager
def _drafted(target: Path) -> Iterator[Path]:
    """The folder appears whole, or not at all."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".rljax-") as scratch:
            yield (draft := Path(scratch) / "model")
            for file in draft.rglob(
                "*.safetensors"
            ):  # They are made readable by their owner alone.
                shutil.copymode(draft / "generation_config.json", file)
            draft.replace(target)
    except (OSError, SafetensorError) as error:
        advice = advice_for(error, "Name another folder.")
        raise RljaxError(f"Can't write {target} ({error}). {advice}") from error


def _write_adapter(model: ModelSource, trained: TrainedWeights, draft: Path, dtype: str) -> None:
    """The adapter names a base that is on the Hub. Any other base comes with it, in a subfolder."""
    start, arch = trained.start, model.arch
    if isinstance(start, StartingModel) and _is_on_hub_as_trained(start, model):
        named = start.name, start.commits.get(start.name, start.revision)
        fingerprint = start.fingerprint
    else:
        base, named = draft / OWN_BASE, (OWN_BASE_NAME, "")
        _describe(model, base, dtype)
        params = start.params(arch, sharding.make_mesh())
        weights.write_params(base, arch, params, dtype, others=model.other_weights())
        fingerprint = weights.fingerprint(base, arch)
    _describe(model, draft, dtype, base=fingerprint)
    (draft / "config.json").unlink()  # With it, transformers would take this for a whole model.
    lora.write_peft_adapter(draft, arch, trained.params, trained.lora, named, dtype)


def _is_on_hub_as_trained(start: StartingModel, model: ModelSource) -> bool:
    if Path(start.name).is_absolute() or Path(start.name).is_dir():
        return False
    base, adapter = start.published.folders(weights=False)
    return not adapter and read_config(base) == _config(model)


def _config(model: ModelSource) -> dict[str, Any]:
    return read_config(model.description, model.config.yarn_factor, model.config.yarn_original)


def _describe(model: ModelSource, folder: Path, dtype: str, **notes: str) -> None:
    """It is prompted and stops as in training, and names no code of the model's own."""
    hub.copy_description(model.description, folder)
    config, tokenizer = _config(model), model.tokenizer
    # transformers loads in the dtype that the config states, under either name.
    for part in (config, config.get("text_config", {})):
        part.update(dict.fromkeys({"dtype", *part.keys() & {"torch_dtype"}}, dtype))
    settings = saved_config.of_prompts(model.settings)
    files = {
        "config.json": config,
        hub.EXPORT_NOTES: notes | ({"config": settings} if settings else {}),
    }
    for name in ("generation_config.json", "tokenizer_config.json"):
        files[name] = hub.read_json(folder / name) if (folder / name).exists() else {}
    generation = files["generation_config.json"]
    if not generation:  # transformers would have taken these from the config.
        generation |= {n: config[n] for n in ("bos_token_id", "pad_token_id") if n in config}
    generation |= {"eos_token_id": list(tokenizer.end_tokens) or None, "_from_model_config": False}
    texts = {
        name: json.dumps({x: y for x, y in fields.items() if x != "auto_map"}, indent=2) + "\n"
        if fields
        else ""
        for name, fields in files.items()
    }
    if not isinstance(tokenizer.chat_template, dict):
        texts["chat_template.jinja"] = exported_chat_template(tokenizer)
    if texts.get("chat_template.jinja"):
        texts["chat_template.json"] = ""  # A processor would prefer it.
    for name, text in texts.items():
        (folder / name).unlink(missing_ok=True)
        if text:
            (folder / name).write_text(text, encoding="utf-8")
    for file in folder.glob("*config.json"):
        stated = hub.read_json(file)
        if (cleaned := _without_local_paths(stated)) != stated:
            file.write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8")


def _without_local_paths(value: Any) -> Any:
    """Drops fields such as `_name_or_path`, in which libraries note where they read a model."""
    if isinstance(value, list):
        return [_without_local_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if _TEXT_FIELD.fullmatch(key):
            kept[key] = item
        elif not (isinstance(item, str) and _LOCAL_PATH.match(item)):
            kept[key] = _without_local_paths(item)
    return kept
