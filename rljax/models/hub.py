"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import fnmatch
import json
import os
import shutil
from pathlib import Path
from types import ModuleType
from typing import Any

from rljax.errors import RljaxError, advice_for

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
EXPORT_NOTES = "rljax.json"  # What an export records of the run that it came from.
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_WEIGHT_FILES = [ADAPTER_WEIGHTS, "model*.safetensors", INDEX_FILE]
_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "*processor_config.json",
    EXPORT_NOTES,
]


def locate(
    name: str | os.PathLike[str], *, weights: bool, revision: str = "", subfolder: str = ""
) -> Path:
    """Returns the folder of a model or an adapter, which is downloaded if `name` isn't a folder.

    Without `weights`, only the config and the tokenizer are downloaded. The same files are also
    downloaded from `subfolder`, if one is given.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        patterns = [*_DESCRIPTION_FILES, ADAPTER_CONFIG]
        if weights:
            patterns += _WEIGHT_FILES
        if subfolder:
            patterns += [f"{subfolder}/{pattern}" for pattern in patterns]
        folder = _download(str(name), patterns, revision)
    elif revision:
        raise RljaxError(f"{name} is a folder, which has no revisions. Empty model.revision.")
    if (folder / "run.json").is_file():
        raise RljaxError(
            f"{name} is a run. Start from it with init_from, or make it a model first: rljax "
            f"export {name} FOLDER"
        )
    if (folder.absolute().parent.parent / "run.json").is_file() and folder.name.startswith("step_"):
        raise RljaxError(f"{name} is a checkpoint. Name its run's folder, and give the step.")
    if not any((folder / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        raise RljaxError(f"{name} has no config.json. Name a model saved by transformers.")
    return folder


def check_is_adapter(name: str, folder: Path) -> None:
    """Refuses a whole model that was named where an adapter belongs. `folder` is from `locate`."""
    if not (folder / ADAPTER_CONFIG).is_file():
        raise RljaxError(f"{name} is a whole model. Give it as model.name.")


def has_weights_on_disk(name: str | os.PathLike[str], revision: str = "") -> bool:
    """Returns whether the model is a local folder, or has its weights in the Hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).expanduser().is_dir():
        return True
    with contextlib.suppress(ValueError):  # Not a hub name at all.
        for file in (SINGLE_FILE, INDEX_FILE):
            if isinstance(try_to_load_from_cache(str(name), file, revision=revision or None), str):
                return True
    return False


def commit_of(folder: Path) -> str | None:
    """Returns the commit of a downloaded folder, which the Hub's cache names after it."""
    return folder.name if folder.parent.name == "snapshots" else None


def cached_commits(name: str) -> list[str]:
    """Returns the commits of a model on the Hub whose weights are on the disk."""
    from huggingface_hub import constants

    if Path(name).expanduser().is_dir():
        return []
    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    commits = sorted(folder.name for folder in repository.glob("snapshots/*"))
    return [commit for commit in commits if has_weights_on_disk(name, commit)]


def copy_description(source: Path, destination: Path) -> None:
    """Copies the config and the tokenizer: all of a model but its weights."""
    destination.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        is_wanted = any(fnmatch.fnmatch(file.name, pattern) for pattern in _DESCRIPTION_FILES)
        if is_wanted and file.is_file():
            shutil.copyfile(file, destination / file.name)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file. Raises RljaxError if the file holds anything else."""
    try:
        return {**json.loads(path.read_text(encoding="utf-8"))}  # A list raises TypeError.
    except (OSError, ValueError, TypeError) as error:
        raise RljaxError(f"Can't read {path}: {error}") from error


def transformers() -> ModuleType:
    """Imports transformers, which takes seconds, without its advice to install torch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


def _download(name: str, patterns: list[str], revision: str) -> Path:
    """Downloads the files that match `patterns`, and explains the Hub's errors."""
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):  # The run's own display says when it is downloading.
        def __init__(self, *args: Any, name: str = "", **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    try:
        return Path(
            snapshot_download(
                name, revision=revision or None, allow_patterns=patterns, tqdm_class=Silent
            )
        )
    except errors.HFValidationError as error:
        raise RljaxError(f"There is no model folder {name}. Check the path.") from error
    except errors.GatedRepoError as error:
        raise RljaxError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except Exception as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 404 and revision:
            raise RljaxError(
                f"The Hub has no revision {revision!r} of {name}. Check model.revision."
            ) from error
        if status in (401, 403, 404):
            raise RljaxError(
                f"{name} is neither a folder nor a model that the Hub offers you (HTTP {status}). "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from error
        advice = advice_for(error, "Check the network, or name a local folder.")
        raise RljaxError(f"Can't download {name} ({type(error).__name__}). {advice}") from error
