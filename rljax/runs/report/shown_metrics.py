"""Removes from a run's history the accuracies and pass@k that a report would be wrong to show."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rljax.config.fields import Config
from rljax.runs.accuracy import WRONG_SCORES
from rljax.runs.metrics import Metrics

# The group is the prefix of a task or a held-out set, such as "math/", or is empty.
_PASS_AT_K = re.compile(r"(.+/|)eval_pass_at_(?:k|\d+)")
# In these, the group is the metric's stem, such as "math/eval_", or "" for the training accuracy.
_ACCURACY = re.compile(r"((?:.+/)?(?:eval_)?)accuracy")
_ACCURACY_OR_PASS_AT_K = re.compile(r"(.*)(?:accuracy(?:_low|_high)?|pass_at_(?:k|\d+))")


def of(history: Sequence[Metrics], config: Mapping[str, Any]) -> list[Metrics]:
    """Returns the history without continuous rewards' accuracies, and without pooled pass@k."""
    continuous = _continuous_stems(history, config)
    lines = [_without(line, _ACCURACY_OR_PASS_AT_K, continuous) for line in history]
    return [_without(line, _PASS_AT_K, _pooled_prefixes(line)) for line in lines]


def _without(line: Metrics, pattern: re.Pattern[str], starts: set[str]) -> Metrics:
    """Returns the line without the metrics that match `pattern` with one of `starts`."""
    if not starts:
        return line
    matches = {name: pattern.fullmatch(name) for name in line}
    return {
        name: line[name] for name, match in matches.items() if not match or match[1] not in starts
    }


def _pooled_prefixes(line: Metrics) -> set[str]:
    """Returns the prefixes under which the line has a pass@k of other prefixes' sets together."""
    prefixes = {match[1] for name in line if (match := _PASS_AT_K.fullmatch(name))}

    def below(parent: str) -> list[str]:
        return [prefix for prefix in prefixes if prefix != parent and prefix.startswith(parent)]

    def prompts(prefix: str) -> int:
        return line.get(f"{prefix}eval_prompts", 0)

    pooled = set()
    for parent in prefixes:
        sets = [prefix for prefix in below(parent) if not below(prefix)]
        # The counts tell a task and its sets from two sets that are named "math" and "math/hard".
        if sets and (not parent or prompts(parent) == sum(map(prompts, sets))):
            pooled.add(parent)
    return pooled


def _continuous_stems(history: Sequence[Metrics], config: Mapping[str, Any]) -> set[str]:
    """Returns the stems of the accuracies whose main reward is continuous.

    Such a reward still has an accuracy at the odd step where a response reaches full marks.
    """
    settings = [config, *(config.get("tasks") or ())]
    if any(section.get("full_marks") not in (None, Config.full_marks) for section in settings):
        return set()
    names = {name for line in history for name in line}
    stems = {match[1] for name in names if (match := _ACCURACY.fullmatch(name))}
    continuous = set()
    for stem in stems:
        if f"{stem}reward" not in names:  # It is a metric or a reward of the user's.
            continue
        lines = [line for line in history if f"{stem}accuracy" in line]
        defined = [_has_accuracy(line, stem, config) for line in lines]
        ever_right = any(line[f"{stem}accuracy"] for line in lines)
        has_partial_credit = ever_right and (defined[-1] or 2 * sum(defined) >= len(defined))
        if not all(defined) and not has_partial_credit:
            continuous.add(stem)
    return continuous


def _has_accuracy(line: Metrics, stem: str, config: Mapping[str, Any]) -> bool:
    """Earlier versions of rljax logged an accuracy of 0 for a continuous reward, and not null."""
    accuracy = line[f"{stem}accuracy"]
    if accuracy != 0:
        return accuracy is not None
    main_reward = f"{stem}reward"
    if not stem.endswith("eval_"):  # In training, `reward` is the weighted sum of all the rewards.
        rewards = [name for name in line if name.startswith(f"{stem}rewards/")]
        named = f"{stem}rewards/{config.get('main_reward')}"
        main_reward = named if named in rewards else next(iter(rewards), main_reward)
    return line.get(main_reward) in (None, *WRONG_SCORES)
