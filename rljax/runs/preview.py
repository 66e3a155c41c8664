"""What a run says that it is about to do, before its first step."""

import re
from collections.abc import Iterator, Sequence

from rljax.config.fields import Config, DataConfig
from rljax.data.draft import Row
from rljax.errors import RljaxError
from rljax.models.tokenizer import Tokenizer
from rljax.models.wording import ROW_ARGUMENTS, Prompt, Wording
from rljax.rewards import registry
from rljax.runs import accuracy
from rljax.runs.progress import Display
from rljax.tasks.prompts import Encoded, Reply
from rljax.tasks.task import Task

_LONGEST_SHOWN = 6000
_ROWS_CHECKED = 1000
_TEMPLATED = re.compile(
    r"<[|｜][\w▁ ]+[|｜]>|\[/?INST\]|<(?:start|end)_of_turn>|(?:\bassistant ?:|<think>)\s*\Z",
    re.I,
)


def describe_data(tasks: Sequence[Task], display: Display) -> None:
    for task in tasks:
        for summary in task.summaries:
            display.say(summary)
        for warning in task.warnings:
            display.warn(warning)


def describe_rewards(tasks: Sequence[Task], display: Display) -> None:
    for task in tasks:
        if task.train and not task.is_rewarded:
            measured = "" if task.rewards else " For an accuracy, add one of weight 0, as math*0."
            label = task.label(tasks)
            display.say(f"The teacher takes the place of a reward function{label}.{measured}")
        if not task.rewards:
            continue
        main, *others = (task.rewards[index] for index in task.main_candidates)
        after = f", or where that is None for a whole group, {others[0].name!r}" if others else ""
        choice = " Set main_reward for another." * (len(task.rewards) > 1)
        if accuracy.may_have_accuracy(task):
            display.say(
                f"Accuracy{task.label(tasks)} reads the reward {main.name!r}{after}, "
                f"and counts {task.full_marks:g} or more as right.{choice}"
            )
        else:
            display.say(f"The main reward{task.label(tasks)} is {main.name!r}, with no accuracy.")
        if registry.is_shaping(main.function) and len(task.rewards) > 1:
            display.warn(f"{main.name!r} doesn't say whether a response is right. Set main_reward.")


def describe_prompts(
    tasks: Sequence[Task], encoded: Encoded, tokenizer: Tokenizer, display: Display
) -> None:
    for index, task in enumerate(tasks):
        own = (prompt for prompt in encoded.prompts if prompt.task == index)
        if (first := next(own, None)) is None:
            continue
        text = tokenizer.as_seen(first.token_ids)
        display.say(
            f"The first prompt{task.label(tasks)} as the model sees it, in {len(first.token_ids)} "
            f"tokens:\n{_shortened(text)}\n(end of the prompt)"
        )
        if encoded.scripts and (script := encoded.scripts[index]) and script.opening_tokens:
            display.say("The environment's reset adds its text to the last message.")
        if reply := encoded.replies.get((index, first.row)):
            display.say(
                f"It goes on, with what is trained in «»:\n{_shortened(_marked(reply, tokenizer))}"
            )
        rows = [encoded.row_of(first), *encoded.rows[index][:_ROWS_CHECKED]]
        worded = tokenizer.worded(task.wording)
        _check_keeps_spaces(rows[0], worded)
        for warning in _warnings(rows, worded):
            display.warn(warning)


def warn_of_default_data(config: Config, training: Encoded, display: Display) -> None:
    adds_text = any(script and script.opening_tokens for script in training.scripts)
    if adds_text and not config.tasks and config.data.train == DataConfig.train:
        display.warn(
            f"The environment's text is added to the questions of {DataConfig.train!r}. If it "
            "gives the whole prompt, set data.train to 'environment'."
        )


def _shortened(text: str) -> str:
    half = _LONGEST_SHOWN // 2
    cut = f"{text[:half]}\n[{len(text) - 2 * half:,} more characters]\n{text[-half:]}"
    return cut if len(text) > _LONGEST_SHOWN else text


def _marked(reply: Reply, tokenizer: Tokenizer) -> str:
    texts = tokenizer.spans(reply.token_ids.tolist(), reply.written.tolist())
    return "".join(f"«{text}»" if is_own else text for text, is_own in texts)


def _check_keeps_spaces(row: Row, tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer that joins words. One that shortens a run of spaces does no harm."""
    seen = tokenizer.as_seen(tokenizer.encode([row])[0])
    gaps = re.findall(" +", tokenizer.render(row))
    if 2 * seen.count(" ") < len(gaps):
        raise RljaxError(
            "The tokenizer loses the prompt's spaces, so the model would read other text: "
            f"{seen[:200]!r}. Upgrade transformers, or save the tokenizer again."
        )


def _first_with_tools(rows: Sequence[Row]) -> Row | None:
    return next((row for row in rows if Wording().arguments(row).get("tools")), None)


def _has_callable_tools(row: Row, tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.wording.tools and tokenizer.wording.tools(row))


def _warnings(rows: Sequence[Row], tokenizer: Tokenizer) -> Iterator[str]:
    if any(_is_templated_twice(tokenizer.wording.prompt(row), tokenizer) for row in rows):
        yield (
            "A prompt looks as if it has a chat template already, and the model's is put around "
            "it. To use it as it is, set model.chat_template to false."
        )
    own = (
        row[column] for row in rows for column in ROW_ARGUMENTS if isinstance(row.get(column), dict)
    )
    for name in tokenizer.unread({name for arguments in own for name in arguments}):
        yield f"A row gives the chat template {name!r}, which it never reads. Check the spelling."
    with_tools = _first_with_tools(rows)
    if with_tools and _has_callable_tools(with_tools, tokenizer):
        yield "The column 'tools' has no effect: the model is shown the tools that it can call."


def _is_templated_twice(prompt: Prompt, tokenizer: Tokenizer) -> bool:
    texts = (
        [prompt]
        if isinstance(prompt, str)
        else [x["content"] for x in prompt if x["role"] != "assistant"]
    )
    has_marks = any(
        _TEMPLATED.search(text) or text.startswith(tokenizer.special_tokens) for text in texts
    )
    return has_marks and tokenizer.wraps(prompt)
