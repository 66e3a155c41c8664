"""What a run prints: a summary of its data, rewards and prompts, and then a line for each step.

`Display` writes plain lines anywhere, and adds a live progress bar on a terminal or in a notebook.
"""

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
from rljax.training.metrics import Metrics, may_have_accuracy

# The parts of a printed line. Each is shown if the metric that is its key has a value.
_RL_STEP_FORMATS = {
    "reward": "reward {reward:.3f}",
    "teacher_kl": "teacher KL {teacher_kl:.3f}",
    "response_length": "length {response_length:5.1f}",
    "entropy": "entropy {entropy:.2f}",
    "explained_variance": "explained variance {explained_variance:.2f}",
}
_EVALUATION_FORMATS = {
    "eval_accuracy": (
        "accuracy {eval_accuracy:.1%} ({eval_accuracy_low:.0%} to {eval_accuracy_high:.0%})  "
        "pass@{eval_k} {eval_pass_at_k:.1%}"
    ),
    "eval_reward": "reward {eval_reward:.3f}",
    "eval_teacher_kl": "teacher KL {eval_teacher_kl:.3f}",
    "eval_loss": "loss {eval_loss:.3f}",
}
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_STEPS_TIMED = 50  # For the estimate of the time left.
_NOTEBOOK_REDRAW_SECONDS = 0.5

_LONGEST_PROMPT_SHOWN = 6000  # Characters.
_ROWS_CHECKED = 1000  # How many of a task's rows are searched for mistakes.
# Signs that a text has been through a chat template.
_CHAT_TEMPLATE_MARKS = re.compile(
    r"<[|｜][\w▁ ]+[|｜]>|\[/?INST\]|<(?:start|end)_of_turn>|(?:\bassistant ?:|<think>)\s*\Z",
    re.I,
)


class Display:
    """Prints a run's messages and metrics, and keeps its progress bar up to date."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._stderr = stderr
        self._console = Console(stderr=stderr, highlight=False, soft_wrap=True)
        self._is_terminal = self._console.is_terminal and not self._console.is_jupyter
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[left]}"),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._bar_id = self._bar.add_task("", total=None, left="")
        self._phase = ""
        # For each recent step, the number of steps done before it, and the time at which it began.
        self._step_starts: deque[tuple[int, float]] = deque(maxlen=_STEPS_TIMED)
        self._notebook_bar: Any = None  # IPython's handle on the output that is drawn over.
        self._notebook_drawn_at = 0.0

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """Shows the progress bar while the context is open."""
        with self._terminal_bar() if self._is_terminal else self._without_terminal():
            yield

    def phase(self, text: str) -> None:
        """Shows what the run is doing beside the progress bar, and prints nothing."""
        self._phase = printable(text)
        self._bar.update(self._bar_id, description=self._phase)
        self._draw_in_notebook()

    def long_phase(self, text: str) -> None:
        """Shows a long phase beside the progress bar, and prints it if this isn't a terminal."""
        self.phase(text)
        if not self._is_terminal:
            self.say(f"{text} ...")

    def say(self, text: str, style: str = "") -> None:
        """Prints a line, with its control characters made harmless. `style` is for a terminal."""
        text = printable(text)
        if self._is_terminal:
            self._console.print(text, style=style, markup=False, emoji=False)
            return
        stream = sys.stderr if self._stderr else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        with contextlib.suppress(BrokenPipeError):  # A run outlives whatever reads its output.
            print(text, file=stream, flush=True)

    def warn(self, text: str) -> None:
        """Prints a warning."""
        self.say(f"Warning: {text}", "yellow")

    def start_step(self, step: int, steps: int) -> None:
        """Notes that a step begins, when `step` of the run's `steps` are done."""
        # The first evaluation has the same number as the first step, and mustn't be timed with it.
        if self._step_starts and self._step_starts[-1][0] == step:
            self._step_starts.pop()
        self._step_starts.append((step, time.monotonic()))
        self._bar.update(self._bar_id, completed=step, total=steps)
        if self._console.is_jupyter and not self._notebook_bar:
            from IPython.display import display

            self._notebook_bar = display({"text/plain": ""}, raw=True, display_id=True)

    def print_metrics(self, metrics: Metrics, steps: int) -> None:
        """Prints a line for a finished step, and lines for its evaluation if it has one."""
        label = f"step {metrics['step']:>{len(str(steps))}}/{steps}"
        metrics = {name: math.nan if value is None else value for name, value in metrics.items()}
        time_left = self._time_left(metrics["step"], steps)
        self._bar.update(self._bar_id, completed=metrics["step"], left=time_left)
        if "step_seconds" in metrics:
            self.say(f"{label}  {_step_line(metrics)}  {time_left}".rstrip())
        for line in _evaluation_lines(metrics):
            self.say(f"{label}  {line}", "bold green")

    @contextlib.contextmanager
    def _terminal_bar(self) -> Iterator[None]:
        """Runs rich's live bar, which also says when JAX is compiling."""

        def on_event_start(event: str, *_: Any, **__: Any) -> None:
            if event == _COMPILE_EVENT and "compiling" not in self._phase.lower():
                self._bar.update(self._bar_id, description=f"{self._phase} (compiling)")

        def on_event_end(event: str, *_: Any, **__: Any) -> None:
            self._bar.update(self._bar_id, description=self._phase)

        jax.monitoring.register_scalar_listener(on_event_start)
        jax.monitoring.register_event_duration_secs_listener(on_event_end)
        try:
            with self._bar:
                yield
        finally:
            jax.monitoring.unregister_scalar_listener(on_event_start)
            jax.monitoring.unregister_event_duration_listener(on_event_end)

    @contextlib.contextmanager
    def _without_terminal(self) -> Iterator[None]:
        """Draws a notebook's bar a last time on leaving, so that the next cell gets a new one."""
        try:
            yield
        finally:
            self._step_starts.clear()
            self._phase = ""
            self._notebook_drawn_at = 0.0
            self._draw_in_notebook()
            self._notebook_bar = None

    def _time_left(self, step: int, steps: int) -> str:
        """Estimates the time left from the recent steps, with their evaluations and saves."""
        if not self._step_starts:
            return ""
        first_step, started_at = self._step_starts[0]
        if not first_step < step < steps:
            return ""
        seconds = (time.monotonic() - started_at) / (step - first_step) * (steps - step)
        return f"{datetime.timedelta(seconds=round(seconds))} left"

    def _draw_in_notebook(self) -> None:
        """Redraws a notebook's bar, as plain HTML since a widget would need an extension."""
        if not self._notebook_bar:
            return
        if time.monotonic() - self._notebook_drawn_at < _NOTEBOOK_REDRAW_SECONDS:
            return
        self._notebook_drawn_at = time.monotonic()
        state = self._bar.tasks[0]
        text = f"{state.completed}/{state.total}  {state.fields['left']}  {self._phase}".strip()
        bar = f'<progress value="{state.completed}" max="{state.total}"></progress>'
        self._notebook_bar.update(
            {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}, raw=True
        )


def _step_line(metrics: Metrics) -> str:
    is_rl = "reward" in metrics
    template = _join_formats(_RL_STEP_FORMATS, metrics) if is_rl else "loss {loss:.3f}"
    if metrics.get("unscored_fraction", 0) > 0:
        template += "  unscored {unscored_fraction:.0%}"
    had_no_gradient = metrics.get("updates") == 0 and not metrics.get("skipped_updates")
    template += "  no update" if had_no_gradient else "  grad norm {grad_norm:5.2f}"
    template += "  {step_seconds:.1f} s"
    return template.format_map(metrics)


def _evaluation_lines(metrics: Metrics) -> Iterator[str]:
    """Yields a line for all the held-out prompts, and one for each task and held-out set."""
    for key in metrics:
        if not key.endswith("eval_prompts"):
            continue
        prefix = key.removesuffix("eval_prompts")
        subset = {
            name.removeprefix(prefix): value
            for name, value in metrics.items()
            if name.startswith(prefix)
        }
        template = _join_formats(_EVALUATION_FORMATS, subset) or "has no score"
        scores = template.format_map(metrics | subset)  # `eval_k` has no prefix.
        counts = f"{subset['eval_prompts']} prompts"
        if subset.get("eval_missing"):
            counts += f", {subset['eval_missing']} responses unscored"
        yield f"{prefix.rstrip('/') or 'held-out'} {scores}  ({counts})"


def _join_formats(formats: dict[str, str], metrics: Metrics) -> str:
    """Joins the format strings whose metrics have a value."""
    return "  ".join(
        text for name, text in formats.items() if not math.isnan(metrics.get(name, math.nan))
    )


def describe_data(tasks: Sequence[Task], display: Display) -> None:
    """Prints what was read for each task, and any warnings about its rows."""
    for task in tasks:
        for summary in task.summaries:
            display.say(summary)
        for warning in task.warnings:
            display.warn(warning)


def describe_rewards(tasks: Sequence[Task], display: Display) -> None:
    """Prints each task's main reward, and how the accuracy is read from it."""
    for task in tasks:
        label = task.message_suffix(tasks)
        if task.train and not task.is_rewarded:
            hint = "" if task.rewards else " For an accuracy, add one of weight 0, as math*0."
            display.say(f"The teacher takes the place of a reward function{label}.{hint}")
        if not task.rewards:
            continue
        main, *others = (task.rewards[index] for index in task.main_candidates)
        has_several_rewards = len(task.rewards) > 1
        if may_have_accuracy(task):
            text = f"Accuracy{label} reads the reward {main.name!r}"
            if others:
                text += f", or where that is None for a whole group, {others[0].name!r}"
            text += f", and counts {task.full_marks:g} or more as right."
            if has_several_rewards:
                text += " Set main_reward for another."
            display.say(text)
        else:
            display.say(f"The main reward{label} is {main.name!r}, with no accuracy.")
        if registry.is_shaping(main.function) and has_several_rewards:
            display.warn(f"{main.name!r} doesn't say whether a response is right. Set main_reward.")


def describe_prompts(
    tasks: Sequence[Task], encoded: EncodedPrompts, tokenizer: Tokenizer, display: Display
) -> None:
    """Prints each task's first prompt as the model sees it, and warns of likely mistakes.

    Raises an error if the tokenizer loses the prompt's spaces.
    """
    for index, task in enumerate(tasks):
        first = next((prompt for prompt in encoded.prompts if prompt.task == index), None)
        if first is None:
            continue
        text = tokenizer.decode_verbatim(first.token_ids)
        display.say(
            f"The first prompt{task.message_suffix(tasks)} as the "
            f"model sees it, in {len(first.token_ids)} "
            f"tokens:\n{_shorten(text)}\n(end of the prompt)"
        )
        handler = encoded.episode_handlers[index] if encoded.episode_handlers else None
        if handler and handler.opening_tokens:
            display.say("The environment's reset adds its text to the last message.")
        if reply := encoded.replies.get((index, first.row)):
            display.say(
                "It goes on, with what is trained in «»:\n"
                f"{_shorten(mark_trained_tokens(reply, tokenizer))}"
            )
        rows = [encoded.row_of(first), *encoded.rows[index][:_ROWS_CHECKED]]
        task_tokenizer = tokenizer.with_prompt_format(task.prompt_format)
        _check_keeps_spaces(rows[0], task_tokenizer)
        for warning in _prompt_warnings(rows, task_tokenizer):
            display.warn(warning)


def warn_of_default_data(config: Config, training: EncodedPrompts, display: Display) -> None:
    """Warns if an environment's text is added to the default data, which is seldom meant."""
    adds_text = any(handler and handler.opening_tokens for handler in training.episode_handlers)
    if adds_text and not config.tasks and config.data.train == DataConfig.train:
        display.warn(
            f"The environment's text is added to the questions of {DataConfig.train!r}. If it "
            "gives the whole prompt, set data.train to 'environment'."
        )


def _shorten(text: str) -> str:
    """Cuts the middle out of a text that is too long to show."""
    if len(text) <= _LONGEST_PROMPT_SHOWN:
        return text
    half = _LONGEST_PROMPT_SHOWN // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} more characters]\n{text[-half:]}"


def mark_trained_tokens(reply: Reply, tokenizer: Tokenizer) -> str:
    """Returns the text of an SFT example's reply, with the trained tokens in «»."""
    spans = tokenizer.spans(reply.token_ids.tolist(), reply.written.tolist())
    return "".join(f"«{text}»" if is_trained else text for text, is_trained in spans)


def _check_keeps_spaces(row: Row, tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer that joins words. One that shortens a run of spaces does no harm."""
    decoded = tokenizer.decode_verbatim(tokenizer.encode([row])[0])
    gaps = re.findall(" +", tokenizer.render(row))
    if 2 * decoded.count(" ") < len(gaps):
        raise RljaxError(
            "The tokenizer loses the prompt's spaces, so the model would read other text: "
            f"{decoded[:200]!r}. Upgrade transformers, or save the tokenizer again."
        )


def _prompt_warnings(rows: Sequence[Row], tokenizer: Tokenizer) -> Iterator[str]:
    """Yields warnings of a chat template applied twice, and of columns that have no effect."""
    prompt_format = tokenizer.prompt_format
    if any(_is_templated_twice(prompt_format.prompt(row), tokenizer) for row in rows):
        yield (
            "A prompt looks as if it has a chat template already, and the model's is put around "
            "it. To use it as it is, set model.chat_template to false."
        )

    template_arguments: set[str] = set()
    for row in rows:
        for column in ROW_ARGUMENTS:
            if isinstance(row.get(column), dict):
                template_arguments.update(row[column])
    for name in tokenizer.unread_arguments(template_arguments):
        yield f"A row gives the chat template {name!r}, which it never reads. Check the spelling."

    row_with_tools = next((row for row in rows if PromptFormat().arguments(row).get("tools")), None)
    if row_with_tools and prompt_format.tools and prompt_format.tools(row_with_tools):
        yield "The column 'tools' has no effect: the model is shown the tools that it can call."


def _is_templated_twice(prompt: Prompt, tokenizer: Tokenizer) -> bool:
    """Returns whether the prompt shows signs of a chat template, and will be given another."""
    if isinstance(prompt, str):
        texts = [prompt]
    else:
        texts = [message["content"] for message in prompt if message["role"] != "assistant"]
    has_marks = any(
        _CHAT_TEMPLATE_MARKS.search(text) or text.startswith(tokenizer.special_tokens)
        for text in texts
    )
    return has_marks and tokenizer.uses_chat_template(prompt)
