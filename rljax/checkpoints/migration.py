"""Reads run folders of formats 1 and 2, so that the rest of the package sees only format 3.

Where it can, this module upgrades a file as it is read. Some of what format 3 records can only be
inferred from today's config, data or models. For that, the caller passes those in, and gets the
right answer for a folder of any format.

    run.json     Format 1 has only a fingerprint of the rows. Format 2 has no pins, and its
                 fingerprints of rewards and plug-ins leave out their arguments.
    config.json  In both formats it may hold secrets, and has the config's default even where a
                 plug-in had a default of its own. The importance correction was off by default.
    checkpoints  Those of format 1 have no checksums, hold the responses in flight as JSON lists,
                 and nest AdamW's state. A resumed run keeps them, so a folder may have both kinds.
"""

import contextlib
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import plugin_state, redaction
from rljax.checkpoints.files import read_lines
from rljax.config.fields import Config, EvalConfig
from rljax.errors import RljaxError
from rljax.models import hub
from rljax.rewards import response_text
from rljax.trajectories import Group, Prompt, Response, SchedulerState, response_from_tokens

if TYPE_CHECKING:
    from rljax.checkpoints.pins import Pin

OLDEST_FORMAT_VERSION = 1
_ABSENT_KEYS = "absent_keys"  # An upgraded record lists here the keys that its file lacks.
_LARGEST_WEIGHT = 1e8
_LEAST_BFLOAT16_GAP = 1e-3  # A smaller `logprob_gap` means that a run computed in float32.
_OLD_DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_STEPS_COMPARED = 20
_WHITENING_DTYPES = {"covariance": np.float32, "estimated": np.bool_, "calls": np.int32}

# Takes abstract trees by name, and returns those trees of a checkpoint and its JSON state.
LoadTrees = Callable[[dict[str, Any]], tuple[dict[str, Any], dict[str, Any]]]


# run.json


def upgrade_record(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns run.json with all of today's keys. None stands for a value that isn't known."""
    defaults: dict[str, Any] = {
        "rows": saved.get("data"),  # Under "data", format 1 has the rows as they were read.
        "held_out": None,
        "python": None,
        "plug_ins": None,
        "rewards": None,
        "date": None,
        "origin": None,
        "best_since": 0,
        "changes": [],
        "models": {},
        "datasets": {},
        "compute_dtype": None,
    }
    return defaults | saved | {_ABSENT_KEYS: defaults.keys() - saved.keys()}


def comparable_record(record: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Returns run.json with the values of `now` for what it lacks, so those count as unchanged."""
    filled = dict(record)
    for key in record[_ABSENT_KEYS] & {"rows", "held_out", "rewards", "plug_ins"}:
        filled[key] = now[key]
    if record["format_version"] < 3:
        for key in ("rewards", "plug_ins"):
            filled[key] = {
                name: _with_arguments_of(now[key].get(name, ""), fingerprint)
                for name, fingerprint in filled[key].items()
            }
    return filled


def _with_arguments_of(present: str, saved: str) -> str:
    """Joins the hash of the code in the fingerprint `saved` to that of `present`'s arguments."""
    code, _, _ = saved.partition("-")
    _, hyphen, arguments = present.partition("-")
    return code + hyphen + arguments


def has_same_data(
    record: Mapping[str, Any],
    now: Mapping[str, Any],
    run_folder: Any,
    prompt_orders: Iterable[Iterator[str]],
) -> bool:
    """Whether a run's training data is the same as `now`, although it is read into other rows.

    Format 1 has no fingerprint of the data as it was given, and no count of the rows. But another
    count would change the order of the prompts, which the run's logged samples show.

    Args:
        prompt_orders: each order in which the run may have drawn today's prompts, as text.
    """
    if "rows" not in record[_ABSENT_KEYS]:
        return record["data"] == now["data"]
    files = sorted((run_folder / "samples").glob("step_*.jsonl"))[:_STEPS_COMPARED]
    logged = {
        sample["group"]: response_text.text_of(sample["prompt"])
        for file in files
        for sample in read_lines(file)
    }
    for order in prompt_orders:
        prompts = list(itertools.islice(order, max(logged, default=0) + 1))
        matches = sum(text in prompts[number] for number, text in logged.items())
        if 3 * matches >= 2 * len(logged):
            return True
    return False


def unrecorded_evaluation_changes(
    record: Mapping[str, Any], saved_config: Mapping[str, Any], config: EvalConfig
) -> list[str]:
    """Names a change to `eval`, if run.json has no fingerprint that would show it."""
    if "held_out" not in record[_ABSENT_KEYS]:
        return []
    before = EvalConfig(**saved_config["eval"] | {"every": config.every})
    return [] if before == config else ["The settings in `eval`"]


# Pins


def recover_pin(
    role: str, configured: "Pin", state: Mapping[str, Any], fingerprint_of: Callable[["Pin"], str]
) -> tuple["Pin", str]:
    """Returns the pin that run.json lacks, and the fingerprint that a checkpoint has, or "".

    Args:
        configured: the model as config.json names it.
        state: the JSON state of the run's newest checkpoint.
    """
    pin = configured
    if role == "model":
        start = state.get("starting_model") or {"name": configured.name}
        fingerprint = start.get("fingerprint", "")
        revision = start.get("revision", "")
        adapter = start.get("adapter", "")
        pin = replace(pin, name=start["name"], revision=revision, adapter=adapter, step=None)
    else:
        fingerprint = state.get("companions", {}).get(role, "")
        if match := re.match(r"step (\d+),", fingerprint):
            pin = replace(pin, step=int(match[1]))
    if fingerprint and pin.step is None and pin.is_on_hub:
        pin = with_commit(pin, lambda candidate: fingerprint_of(candidate) == fingerprint)
    return pin, fingerprint


def with_commit(pin: "Pin", has_same_weights: Callable[["Pin"], bool]) -> "Pin":
    """Gives a pin that has no commit the one in the Hub's cache that has the run's weights."""
    if pin.commits:
        return pin
    for commit in hub.cached_commits(pin.name):
        candidate = replace(pin, commits={pin.name: commit})
        with contextlib.suppress(RljaxError):  # That commit may hold something else.
            if has_same_weights(candidate):
                return candidate
    return pin


# config.json


def upgrade_config(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json without the secrets that formats 1 and 2 saved in it."""
    return redaction.redacted_config(saved)


def should_assign(record: Mapping[str, Any], defaults: ConfigDict, name: str, value: Any) -> bool:
    """Whether to assign a value from config.json to the field `name`, to rebuild a run's config.

    An assigned value overrides a plug-in's own default. Before format 3, a plug-in kept its default
    while config.json recorded the config's, so such a value must stay unassigned.

    Args:
        record: the contents of run.json.
    """
    return record["format_version"] >= 3 or value != defaults[name]


def clear_old_defaults(config: ConfigDict) -> None:
    """Clears the judge's key variable if it is the one that earlier releases saved in every run."""
    if config.judge.api_key_env == _OLD_DEFAULT_KEY_VARIABLE:
        config.judge.api_key_env = ""


def keep_old_defaults(
    config: Config, assigned: Collection[str], saved_config: Mapping[str, Any]
) -> Config:
    """Turns the importance correction off if the run began without it, unless the user set it."""
    if "loss.importance_cap" in assigned or config.loss.importance_cap is None:
        return config
    if saved_config["loss"]["importance_cap"] is not None:
        return config
    return replace(config, loss=replace(config.loss, importance_cap=None))


def settings_to_compare(
    record: Mapping[str, Any],
    settings: dict[str, Any],
    without_plugin_defaults: dict[str, Any],
    overriding_fields: Callable[[], list[str]],
) -> tuple[dict[str, Any], list[str]]:
    """Returns the settings that config.json must match, and the fields that only now take effect.

    Before format 3, a field that was set to the config's default left a plug-in its own default.

    Args:
        settings: today's config.json, with the values that the plug-ins get.
        without_plugin_defaults: the same, with the config's values.
        overriding_fields: returns the fields that are so set, where a plug-in has another default.
    """
    if record["format_version"] >= 3:
        return settings, []
    return without_plugin_defaults, overriding_fields()


# The report


def held_out_fingerprint(record: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """Returns the fingerprint of a run's evaluations, or failing that their settings as text."""
    if record["held_out"]:
        return record["held_out"]
    names = [name for name in config if name.startswith(("eval.", "data.eval"))]
    return json.dumps({name: config[name] for name in sorted(names) if name != "eval.every"})


def compute_dtype(
    record: Mapping[str, Any], config: Mapping[str, Any], history: Sequence[Mapping[str, Any]]
) -> str:
    """Returns the dtype that a run computed in, from its metrics if run.json doesn't say."""
    dtype = record["compute_dtype"] or config["model.dtype"]
    if dtype != "auto":
        return dtype
    first_gap = next((line["logprob_gap"] for line in history if line.get("logprob_gap")), 1)
    return "float32" if first_gap < _LEAST_BFLOAT16_GAP else "bfloat16"


def has_accuracy(
    line: Mapping[str, Any], stem: str, config: Mapping[str, Any], wrong_scores: Collection[float]
) -> bool:
    """Whether the metric `{stem}accuracy` is defined in a line of metrics.jsonl.

    Earlier releases logged 0, and not null, for a continuous reward. A true 0 comes with a mean
    reward that is one of `wrong_scores`.
    """
    accuracy = line[f"{stem}accuracy"]
    if accuracy != 0:
        return accuracy is not None
    main_reward = f"{stem}reward"
    if not stem.endswith("eval_"):  # In training, `reward` is the weighted sum of all the rewards.
        rewards = [name for name in line if name.startswith(f"{stem}rewards/")]
        configured = f"{stem}rewards/{config.get('main_reward')}"
        if configured in rewards:
            main_reward = configured
        elif rewards:
            main_reward = rewards[0]
    return line.get(main_reward) in (None, *wrong_scores)


# Checkpoints


def is_old_checkpoint(state: dict[str, Any]) -> bool:
    """Whether a checkpoint's JSON state is that of format 1."""
    return "loop" in state


def saved_checksums(custom_metadata: Mapping[str, str]) -> dict[str, list[int]]:
    """Returns a checkpoint's checksums by tree. A checkpoint of format 1 has none."""
    return json.loads(custom_metadata.get("checksums", "{}"))


def substitute_checksum(step: int, state: dict[str, Any]) -> str:
    """Identifies a checkpoint that has no checksums by its sampled tokens. Others need none."""
    if not is_old_checkpoint(state):
        return ""
    return f"step {step}, {zlib.crc32(json.dumps(state).encode())}"


def verify_arrays(path: Any, trees: dict[str, Any]) -> None:
    """Refuses a checkpoint of format 1 with a huge value or a NaN, as damage usually leaves."""
    floats = [array for array in jax.tree.leaves(trees) if array.dtype.kind == "f"]
    if not all(abs(array).max() < _LARGEST_WEIGHT for array in floats):
        raise RljaxError(
            f"The checkpoint {path} holds numbers that no weight has. Move it out of "
            f"{path.parent}, and the one before it is used."
        )


def load_policy(
    load: LoadTrees, params: dict[str, Any], optimizer: dict[str, Any]
) -> dict[str, Any]:
    """Loads a checkpoint of format 1, and returns the fields of a `PolicyCheckpoint`.

    Args:
        params: the abstract weights.
        optimizer: the abstract state of AdamW, as a flat dict.
    """
    flat_names = _nested_adam_names(optimizer)
    trees, state = load({"params": params, "optimizer": jax.tree.map(optimizer.get, flat_names)})
    named_arrays = zip(
        jax.tree.leaves(flat_names), jax.tree.leaves(trees["optimizer"]), strict=True
    )
    return {
        "params": trees["params"],
        "optimizer": dict(named_arrays),
        "in_flight": _upgrade_in_flight(state["loop"]["scheduler"]),
        "state": _upgrade_state(state),
    }


def _nested_adam_names(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Returns the names of AdamW's arrays, nested as in format 1: `count`, `mu` and `nu`."""
    nested: dict[str, Any] = {}
    for flat_name in optimizer:
        *_, parent, leaf = flat_name.split("-")
        if parent in ("mu", "nu"):
            nested.setdefault(parent, {})[leaf] = flat_name
        else:
            nested[leaf] = flat_name
    return nested


def _upgrade_in_flight(saved: dict[str, Any]) -> SchedulerState:
    """Rebuilds the groups in flight, whose columns format 1 has as JSON lists."""

    def upgrade_response(entry: dict[str, Any]) -> Response:
        response = response_from_tokens(entry["tokens"], entry["logprobs"])
        response.entropy[:] = entry["entropy"]
        response.versions[:] = entry["versions"]
        return Response(response.columns, entry["finished"], entry["truncated"])

    def upgrade_group(entry: dict[str, Any]) -> Group:
        prompt = Prompt(entry["prompt"]["task"], entry["prompt"]["row"], entry["prompt"]["tokens"])
        responses = [upgrade_response(response) for response in entry["responses"]]
        return Group(entry["number"], prompt, responses)

    groups = [upgrade_group(entry) for entry in saved["groups"]]
    return SchedulerState(saved["version"], saved["next_number"], groups)


def _upgrade_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Converts the JSON state. In format 1 it has RDPO's whitening, whatever the estimator was."""
    drawn = saved["loop"]["drawn"]
    advantage = saved["loop"]["advantage"]
    leaves = [
        plugin_state.encode(np.array(advantage["whitening"][name], dtype), None, "RDPO")
        for name, dtype in _WHITENING_DTYPES.items()
    ]
    loop = {
        "prompts": {"drawn": drawn, "curricula": [None] * len(drawn)},
        "advantage": {"estimator": {"leaves": leaves}, "digest": advantage["digest"]},
    }
    run = {"loop": loop, "unlogged": saved["unlogged"]}
    return {"starting_model": saved["starting_model"], "sampled": 0, "run": run}
