"""Stops a run or an evaluation whose judge has stopped giving verdicts."""

from collections import defaultdict
from collections.abc import Sequence

from rljax.errors import RljaxError
from rljax.rewards import judge_tally
from rljax.rewards.judge_tally import JudgeTally

# One prompt may be too long for a judge that works, and a few of its replies may be unreadable.
_GROUPS_TO_STOP = 2
_QUESTIONS_TO_STOP = 4
# An evaluation has no next batch that would show whether the judge is down.
_SHARE_OF_AN_EVALUATION_TO_STOP = 0.1
# A judge that gave verdicts earlier in the same batch needs more evidence against it.
_LAST_GROUPS_TO_STOP = 8


class OutageDetector:
    """Follows each reward's judge from one batch of groups to the next."""

    def __init__(self, *, evaluation: bool) -> None:
        self._evaluation = evaluation
        # By reward, the tally of each group that went unanswered since the judge's last verdict.
        self._unanswered: defaultdict[str, list[JudgeTally]] = defaultdict(list)

    def check(self, reward: str, tallies: Sequence[JudgeTally]) -> None:
        """Raises RljaxError if the reward's judge is down. `tallies` has one for each group."""
        groups = self._unanswered[reward]
        for tally in tallies:
            if tally.answered:
                groups.clear()
            elif tally.unanswered:
                groups.append(tally)
        outage = judge_tally.total(groups)
        if any(tally.answered for tally in tallies):
            is_down = len(groups) >= _LAST_GROUPS_TO_STOP
        elif not any(tally.unanswered for tally in tallies):
            is_down = False  # The judge wasn't asked.
        elif self._evaluation and len(groups) >= _SHARE_OF_AN_EVALUATION_TO_STOP * len(tallies):
            is_down = True
        else:
            is_down = len(groups) >= _GROUPS_TO_STOP and outage.unanswered >= _QUESTIONS_TO_STOP
        if is_down:
            raise RljaxError(
                f"The judge of the reward {reward!r} answered none of its last "
                f"{outage.unanswered} questions. {outage.cause}"
            )
