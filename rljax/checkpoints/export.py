"""Exports a model as a folder that transformers opens, or its adapters as one that PEFT opens.

The export's chat template includes the run's prompt settings, so that other libraries prompt the
model as it was prompted in training.
"""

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

from rljax.checkpoints import files, saved_config
from rljax.checkpoints.model_source import ModelSource, PathLike, StartingModel
from rljax.checkpoints.pins import BUNDLED_BASE, BUNDLED_BASE_NAME, Pin
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.fields import LoraConfig
from rljax.devices import sharding
from rljax.errors import RljaxError, advice_for, unknown_name_error
from rljax.models import hub, lora, weights
from rljax.models.architecture import read_config
from rljax.models.tokenizer import EXPORT_MARKERS, Tokenizer, fill_template

_DTYPES = ("float32", "bfloat16")
_LOCAL_PATH = re.compile(r"(~|\.\.?|file:)?/.|[A-Za-z]:[/\\]")
# These fields hold text for the model, in which "/think" is no path.
_TEXT_FIELD = re.compile(r".*(token|tokens|tokens_decoder|template|schema|label)")

_PLACEHOLDER = "\ue000"  # Stands for the prompt. No template has this private-use character.
# The pieces of Jinja that go before the model's chat template.
_SET_DEFAULT = "{{% if {0} is not defined %}}{{% set {0} = {1!r} %}}{{% endif %}}"
_ADD_SYSTEM_PROMPT = (
    "{{% if messages[0]['role'] != 'system' %}}"
    "{{% set messages = [{{'role': 'system', 'content': {!r}}}] + messages %}}{{% endif %}}"
)
_WRAP_LAST_USER_TURN = (
    "{{% set rljax = namespace(turns=[], is_done=false) %}}{{% for turn in messages[::-1] %}}"
    "{{% if turn['role'] == 'user' and not rljax.is_done %}}{{% set rljax.is_done = true %}}"
    "{{% set turn = dict(turn, content={!r} | join(turn['content'])) %}}{{% endif %}}"
    "{{% set rljax.turns = [turn] + rljax.turns %}}{{% endfor %}}{{% set messages = rljax.turns %}}"
)
_JOIN_TURNS = r"{{ messages | map(attribute='content') | join('\n\n') }}"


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
        step: the saved step to export. By default it is the latest.
        adapter: write only a LoRA run's adapters, for PEFT.
        dtype: "float32", or "bfloat16", which is half the size and rounds small changes away.
    """
    step = RunFolder(run).saved_step(step)
    model = ModelSource(run, step)

    def read_weights() -> tuple[weights.Params, LoraConfig, StartingModel]:
        return model.trained_weights(model.arch, sharding.make_mesh())

    write_export(model, read_weights, destination, adapter, dtype)
    return step


def write_export(
    model: ModelSource,
    read_weights: Callable[[], tuple[weights.Params, LoraConfig, StartingModel]],
    destination: PathLike,
    adapter: bool,
    dtype: str,
) -> None:
    """Writes an export. It calls `read_weights` only once the destination is known to be free."""
    if dtype not in _DTYPES:
        raise unknown_name_error("dtype", str(dtype), _DTYPES)
    if files.is_remote(destination):
        raise RljaxError(f"Can't export to {destination}. Name a local folder, and copy that.")
    target = Path(destination).expanduser().resolve()
    if target.is_file() or any(target.glob("*")):
        raise RljaxError(f"{destination} isn't empty. Name a new folder.")
    trained, lora_config, start = read_weights()
    if adapter and not lora_config.rank:
        raise RljaxError("This run trained all the weights, so it has no adapter. Export it whole.")
    with _atomic_folder(target) as draft:
        if adapter:
            _write_adapter(model, trained, lora_config, start, draft, dtype)
        else:
            _write_config_and_tokenizer(model, draft, dtype)
            mesh = next(iter(trained.values())).sharding.mesh  # type: ignore[attr-defined]
            params = start.merge(trained, lora_config, model.arch, mesh)
            weights.write_params(draft, model.arch, params, dtype, others=model.other_weights())


@contextlib.contextmanager
def _atomic_folder(target: Path) -> Iterator[Path]:
    """Yields a path to write a folder at, and then moves the whole folder to `target`."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".rljax-") as scratch:
            draft = Path(scratch) / "model"
            yield draft
            # safetensors makes its files readable by their owner alone.
            for file in draft.rglob("*.safetensors"):
                shutil.copymode(draft / "generation_config.json", file)
            draft.replace(target)
    except (OSError, SafetensorError) as error:
        advice = advice_for(error, "Name another folder.")
        raise RljaxError(f"Can't write {target} ({error}). {advice}") from error


def _write_adapter(
    model: ModelSource,
    adapters: weights.Params,
    lora_config: LoraConfig,
    start: StartingModel,
    draft: Path,
    dtype: str,
) -> None:
    """Writes PEFT's files. They name a base model on the Hub, or have the base in a subfolder."""
    arch = model.arch
    pin = start.pin
    if pin and _is_on_hub_as_trained(pin, model):
        name_and_revision = (pin.name, pin.commits.get(pin.name, pin.revision))
        fingerprint = start.fingerprint
    else:
        name_and_revision = (BUNDLED_BASE_NAME, "")
        base = draft / BUNDLED_BASE
        _write_config_and_tokenizer(model, base, dtype)
        params = start.params(arch, sharding.make_mesh())
        weights.write_params(base, arch, params, dtype, others=model.other_weights())
        fingerprint = weights.fingerprint(base, arch)
    _write_config_and_tokenizer(model, draft, dtype, base=fingerprint)
    (draft / "config.json").unlink()  # With it, transformers would take this for a whole model.
    lora.write_peft_adapter(draft, arch, adapters, lora_config, name_and_revision, dtype)


def _is_on_hub_as_trained(start: Pin, model: ModelSource) -> bool:
    """Whether the starting model is a whole model on the Hub, with the config that the run used."""
    if Path(start.name).is_absolute() or Path(start.name).is_dir():
        return False
    base, adapter = start.folders(with_weights=False)
    return not adapter and read_config(base) == _model_config(model)


def _model_config(model: ModelSource) -> dict[str, Any]:
    return read_config(model.description, model.config.yarn_factor, model.config.yarn_original)


def _write_config_and_tokenizer(model: ModelSource, folder: Path, dtype: str, **notes: str) -> None:
    """Writes all but the weights, so that the model is prompted and stops as in training.

    Args:
        notes: further entries for the file in which rljax keeps the prompt settings.
    """
    hub.copy_description(model.description, folder)
    config = _model_config(model)
    # transformers loads in the dtype that the config states, under either name.
    for section in (config, config.get("text_config", {})):
        section["dtype"] = dtype
        if "torch_dtype" in section:
            section["torch_dtype"] = dtype
    _write_json(folder / "config.json", config)

    export_notes: dict[str, Any] = dict(notes)
    if prompt_settings := saved_config.non_default_prompt_settings(model.settings):
        export_notes["config"] = prompt_settings
    _write_json(folder / hub.EXPORT_NOTES, export_notes)

    tokenizer = model.tokenizer
    generation = _read_json(folder / "generation_config.json")
    if not generation:  # transformers would have taken these from the config.
        generation = {key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config}
    generation["eos_token_id"] = list(tokenizer.end_tokens) or None
    generation["_from_model_config"] = False
    _write_json(folder / "generation_config.json", generation)
    _write_json(folder / "tokenizer_config.json", _read_json(folder / "tokenizer_config.json"))

    if not isinstance(tokenizer.chat_template, dict):
        template = _chat_template_with_prompt_settings(tokenizer)
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        if template:
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
            (folder / "chat_template.json").unlink(missing_ok=True)  # A processor would prefer it.

    for file in folder.glob("*config.json"):
        fields = hub.read_json(file)
        cleaned = _without_local_paths(fields)
        if cleaned != fields:
            file.write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8")


def _read_json(file: Path) -> dict[str, Any]:
    return hub.read_json(file) if file.exists() else {}


def _write_json(file: Path, fields: dict[str, Any]) -> None:
    """Writes the fields but `auto_map`, which names a model's own code. No fields give no file."""
    file.unlink(missing_ok=True)
    if fields:
        kept = {key: value for key, value in fields.items() if key != "auto_map"}
        file.write_text(json.dumps(kept, indent=2) + "\n", encoding="utf-8")


def _chat_template_with_prompt_settings(tokenizer: Tokenizer) -> str:
    """Returns the model's chat template after Jinja that applies the run's prompt settings.

    The additions are marked, so that rljax can take them out when it opens the export. The result
    is empty if there is neither a template nor a setting.
    """
    prompt_format = tokenizer.prompt_format.for_bare_prompts()
    original = str(tokenizer.chat_template or "")
    try:
        question = fill_template(prompt_format.template, {}, _PLACEHOLDER)
    except RljaxError:
        warnings.warn(
            "data.template names columns, which a chat template can't know. rljax applies it to "
            "the export, but with another library you must fill it in yourself.",
            stacklevel=5,
        )
        question = _PLACEHOLDER
    prefix = ""
    for name, value in prompt_format.template_kwargs.items():
        prefix += _SET_DEFAULT.format(name, value)
    if question != _PLACEHOLDER:
        prefix += _WRAP_LAST_USER_TURN.format(question.split(_PLACEHOLDER))
    if prompt_format.system_prompt:
        prefix += _ADD_SYSTEM_PROMPT.format(prompt_format.system_prompt)
    if not prefix:
        return original
    if tokenizer.uses_chat_template(_PLACEHOLDER if prompt_format.system_prompt else question):
        return _marked_as_added(prefix) + original
    # The run prompted with plain text, so the original template is kept but switched off.
    bos = tokenizer.decode_verbatim(tokenizer.start)
    if not question.startswith(bos):
        prefix += f"{{{{ {bos!r} }}}}"
    prefix += _JOIN_TURNS + "{% if false %}"
    return _marked_as_added(prefix) + original + _marked_as_added("{% endif %}")


def _marked_as_added(jinja: str) -> str:
    opening, closing = EXPORT_MARKERS
    return opening + jinja + closing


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
