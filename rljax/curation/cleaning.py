"""UloRL's data cleaning. Rules go first, so that the models see only what is left."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rljax.curation import rules
from rljax.data.draft import Row
from rljax.data.messages import as_turns
from rljax.errors import RljaxError
from rljax.rewards import judge_tally
from rljax.rewards.contract import text_of
from rljax.rewards.judged_rewards import Conversation, Judge, ask_yes_no, yes_no_question
from rljax.rewards.math_extraction import final_answer
from rljax.rewards.math_reward import math_answer
from rljax.rewards.thinking import after_thinking

_QUESTIONS_FOR_THE_JUDGE = {
    "several sub-questions": "Does the question ask for two or more separate results?",
    "proof": "Does the question ask for a proof?",
}


def clean(
    rows: Sequence[Row],
    *,
    max_answer_chars: int,
    judge: Judge | None = None,
    pass_rates: Callable[[list[Row]], list[float | None]] | None = None,
    voters: Sequence[Judge] = (),
) -> tuple[list[Row], list[Row]]:
    """The kept rows, and the dropped ones as they came, with their row number and reason."""
    kept: dict[int, Row] = {}
    reasons: dict[int, str] = {}
    for index, row in enumerate(rows):
        try:
            kept[index] = rules.cleaned(row)
        except rules.Unusable as fault:
            reasons[index] = str(fault)

    def drop(reason: str, test: Callable[[list[Row]], Sequence[bool | None]]) -> None:
        for index, fails in zip(list(kept), test(list(kept.values())) if kept else (), strict=True):
            if fails:
                reasons[index] = reason
                del kept[index]

    def too_long(row: Row) -> bool:
        return len(str(row["answer"])) > max_answer_chars

    if judge is not None:
        for reason, query in _QUESTIONS_FOR_THE_JUDGE.items():
            drop(reason, partial(_ask_about_questions, judge, query))
        _shorten_references([row for row in kept.values() if too_long(row)], judge)
    drop("reference too long", lambda left: list(map(too_long, left)))
    if pass_rates is not None:
        drop("solved every time", lambda left: [rate == 1 for rate in pass_rates(left)])
    if voters:
        drop("models agree against the reference", lambda left: _outvoted(left, voters))
    dropped = [
        rows[i] | {"dropped_row": i + 1, "dropped_reason": reasons[i]} for i in sorted(reasons)
    ]
    return list(kept.values()), dropped


@contextlib.contextmanager
def _expecting_answers() -> Iterator[None]:
    """Raises if a model answers none of several questions, or its rows would pass unchecked."""
    with judge_tally.collecting() as tallies:
        yield
    tally = judge_tally.total(tallies)
    if not tally.answered and tally.unanswered > 1:
        raise RljaxError(f"A judge answered none of {tally.unanswered} questions. {tally.cause}")


@_expecting_answers()
def _ask(judge: Judge, conversations: list[Conversation]) -> list[str | None]:
    return judge(conversations)


@_expecting_answers()
def _ask_about_questions(judge: Judge, query: str, rows: list[Row]) -> list[bool | None]:
    return ask_yes_no(
        judge, [yes_no_question(query, question=text_of(row["prompt"])) for row in rows]
    )


def _shorten_references(rows: list[Row], judge: Judge) -> None:
    request = "Question: {}\n\nSolution: {}\n\nCopy the solution's final answer, and nothing else."
    asked = [as_turns(request.format(text_of(row["prompt"]), row["answer"])) for row in rows]
    for row, reply in zip(rows, _ask(judge, asked) if asked else (), strict=True):
        short = after_thinking(reply or "").strip().rstrip(".")
        if short and short in str(row["answer"]):  # So the judge can't invent a reference.
            row["answer"] = short


def _outvoted(rows: list[Row], voters: Sequence[Judge]) -> list[bool]:
    conversations = [as_turns(row["prompt"]) for row in rows]
    replies = [
        [after_thinking(reply or "") for reply in _ask(voter, conversations)] for voter in voters
    ]
    verdicts = []
    for row, votes in zip(rows, zip(*replies, strict=True), strict=True):
        agreed = all(math_answer(votes, [final_answer(votes[0])] * len(votes)))
        verdicts.append(agreed and not any(math_answer(votes, [row["answer"]] * len(votes))))
    return verdicts
