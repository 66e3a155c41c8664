"""What a person sees of a run: plain lines, and a live bar on a terminal or in a notebook."""

import contextlib
import datetime
import html
import math
import re
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import jax.monitoring
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

from rljax.config.fields import Config, DataConfig
from rljax.data.rows import Row
from rljax.errors import RljaxError, printable
from rljax.models.tokenizer import ROW_ARGUMENTS, Prompt, PromptFormat, Tokenizer
from rljax.rewards import registry
from rljax.tasks.prompts import EncodedPrompts, Reply
from rljax.tasks.task import Task
from rljax.training import metrics as accuracy
from rljax.training.metrics import Metrics

# What a person sees of a run: plain lines, and a live bar on a terminal or in a notebook.

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# Each part of a line is shown if its metric is known.
_OF_ROLLOUTS = {
    "reward": "reward {reward:.3f}",
    "teacher_kl": "teacher KL {teacher_kl:.3f}",
    "response_length": "length {response_length:5.1f}",
    "entropy": "entropy {entropy:.2f}",
    "explained_variance": "explained variance {explained_variance:.2f}",
}
_OF_EVALUATIONS = {
    "eval_accuracy": (
        "accuracy {eval_accuracy:.1%} ({eval_accuracy_low:.0%} to {eval_accuracy_high:.0%})  "
        "pass@{eval_k} {eval_pass_at_k:.1%}"
    ),
    "eval_reward": "reward {eval_reward:.3f}",
    "eval_teacher_kl": "teacher KL {eval_teacher_kl:.3f}",
    "eval_loss": "loss {eval_loss:.3f}",
}
_STEPS_TIMED = 50
_REDRAW_SECONDS = 0.5


class Display:
    def __init__(self, *, stderr: bool = False) -> None:
        self._stderr, self._phase = stderr, ""
        self._console = Console(stderr=stderr, highlight=False, soft_wrap=True)
        self._is_live = self._console.is_terminal and not self._console.is_jupyter
        self._bar = Progress(
            *(SpinnerColumn(), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()),
            TextColumn("{task.fields[left]}"),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("", total=None, left="")
        self._starts: deque[tuple[int, float]] = deque(maxlen=_STEPS_TIMED)
        self._cell: Any = None  # A notebook's output, which is drawn over.
        self._drawn_at = 0.0

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        if not self._is_live:
            try:
                yield
            finally:
                self._starts.clear()
                self._phase, self._drawn_at = "", 0.0
                self._draw_in_notebook()
                self._cell = None
            return

        def compiling(event: str, *_: Any, **__: Any) -> None:
            if event == _COMPILE_EVENT and "ompiling" not in self._phase:
                self._bar.update(self._task, description=f"{self._phase} (compiling)")

        def compiled(event: str, *_: Any, **__: Any) -> None:
            self._bar.update(self._task, description=self._phase)

        jax.monitoring.register_scalar_listener(compiling)
        jax.monitoring.register_event_duration_secs_listener(compiled)
        try:
            with self._bar:
                yield
        finally:
            jax.monitoring.unregister_scalar_listener(compiling)
            jax.monitoring.unregister_event_duration_listener(compiled)

    def phase(self, text: str) -> None:
        """Shown only in the status line."""
        self._phase = printable(text)
        self._bar.update(self._task, description=self._phase)
        self._draw_in_notebook()

    def wait(self, text: str) -> None:
        """A phase long enough that a log should mention it too."""
        self.phase(text)
        if not self._is_live:
            self.say(f"{text} ...")

    def say(self, text: str, style: str = "") -> None:
        text = printable(text)
        if self._is_live:
            self._console.print(text, style=style, markup=False, emoji=False)
        else:
            with contextlib.suppress(BrokenPipeError):  # A run outlives whatever reads its output.
                stream = sys.stderr if self._stderr else sys.stdout
                encoding = getattr(stream, "encoding", None) or "utf-8"
                print(
                    text.encode(encoding, "backslashreplace").decode(encoding),
                    file=stream,
                    flush=True,
                )

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def count(self, step: int, steps: int) -> None:
        """Call it as a step begins, with the number that are done."""
        if self._starts and self._starts[-1][0] == step:  # The first evaluation is no step.
            self._starts.pop()
        self._starts.append((step, time.monotonic()))
        self._bar.update(self._task, completed=step, total=steps)
        if self._console.is_jupyter and not self._cell:
            from IPython.display import display

            self._cell = display({"text/plain": ""}, raw=True, display_id=True)

    def report(self, metrics: Metrics, steps: int) -> None:
        label = f"step {metrics['step']:>{len(str(steps))}}/{steps}"
        metrics = {name: math.nan if value is None else value for name, value in metrics.items()}
        left = self._time_left(metrics["step"], steps)
        self._bar.update(self._task, completed=metrics["step"], left=left)
        if "step_seconds" in metrics:
            own = _known(_OF_ROLLOUTS, metrics) if "reward" in metrics else "loss {loss:.3f}"
            if metrics.get("unscored_fraction", 0) > 0:
                own += "  unscored {unscored_fraction:.0%}"
            line = f"{label}  {own}  grad norm {{grad_norm:5.2f}}  {{step_seconds:.1f}} s  {left}"
            self.say(line.format_map(metrics).rstrip())
        for line in _evaluations(metrics):
            self.say(f"{label}  {line}", "bold green")

    def _time_left(self, step: int, steps: int) -> str:
        """At the pace of the recent steps, with their evaluations and saves."""
        if not self._starts or not self._starts[0][0] < step < steps:
            return ""
        first, started = self._starts[0]
        seconds = (time.monotonic() - started) / (step - first) * (steps - step)
        return f"{datetime.timedelta(seconds=round(seconds))} left"

    def _draw_in_notebook(self) -> None:
        """With plain HTML, since a widget would need an extension."""
        if self._cell and time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            task, self._drawn_at = self._bar.tasks[0], time.monotonic()
            text = f"{task.completed}/{task.total}  {task.fields['left']}  {self._phase}".strip()
            bar = f'<progress value="{task.completed}" max="{task.total}"></progress>'
            self._cell.update(
                {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}, raw=True
            )


def _known(parts: dict[str, str], metrics: Metrics) -> str:
    return "  ".join(x for name, x in parts.items() if not math.isnan(metrics.get(name, math.nan)))


def _evaluations(metrics: Metrics) -> Iterator[str]:
    """A line for all the held-out prompts, and one for each task and set."""
    prefixes = [x.removesuffix("eval_prompts") for x in metrics if x.endswith("eval_prompts")]
    for prefix in prefixes:
        own = {x.removeprefix(prefix): metrics[x] for x in metrics if x.startswith(prefix)}
        form = _known(_OF_EVALUATIONS, own) or "has no score"
        name = prefix.rstrip("/") or "held-out"
        counts = f"{own['eval_prompts']} prompts"
        if own.get("eval_missing"):
            counts += f", {own['eval_missing']} responses unscored"
        yield f"{name} {form.format_map(metrics | own)}  ({counts})"


# What a run says that it is about to do, before its first step.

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
    tasks: Sequence[Task], encoded: EncodedPrompts, tokenizer: Tokenizer, display: Display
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


def warn_of_default_data(config: Config, training: EncodedPrompts, display: Display) -> None:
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
    return next((row for row in rows if PromptFormat().arguments(row).get("tools")), None)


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
