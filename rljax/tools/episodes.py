"""Runs the environment's side of multi-turn episodes: resets, tool calls, replies and rewards.

An episode is a response of several turns. When the model ends a turn, the scheduler gives the
response to `EpisodeRunner`, and goes on sampling the others. The task's `EpisodeHandler` parses the
turn, calls the tools or the environment, and returns the tokens to append before the next turn.

An episode's "opening" is the text that the environment's `reset` adds to the prompt.

Several hosts must all see the same answers at the same dispatch, which `SharedEpisodeRunner` sees
to. Each group's tools and environments run on one host, the one that also scores the group. Between
dispatches the hosts exchange the answers that have come, and all add them to their responses.
"""

import asyncio
import copy
import functools
import inspect
import math
import os
import time
import warnings
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax

from rljax import plugin_state, redaction
from rljax.config.fields import RolloutConfig
from rljax.data.rows import Row
from rljax.devices import hosts
from rljax.errors import RljaxError, describe_error
from rljax.models.tokenizer import Tokenizer
from rljax.rewards import contract
from rljax.rollout.interfaces import Change, EnvironmentRunner
from rljax.tools.call_format import Message, ToolCallFormat
from rljax.tools.calling import EnvironmentHandle, run_in_background
from rljax.tools.parsing import ToolCall, Turn
from rljax.tools.toolbox import Toolbox, ToolSet
from rljax.tools.workers import to_tool_result
from rljax.trajectories import Episode, Group, Response

# A handler for each task, or None for a task that has no tools and no environment.
EpisodeHandlers = Sequence["EpisodeHandler | None"]

_TOKENS_BEFORE_A_TURN = 16  # Enough to see whether the template has opened the thinking.
# What can be called, in the words of the error that stops a run whose calls keep failing.
_TOOLS = "a tool"
_RESPOND = "the environment's respond"
_DONE = "the environment's done"


class ResetResult(NamedTuple):
    opening: str = ""
    saved_state: Any = None  # The environment's state after the reset, if it can be saved.


class Answer(NamedTuple):
    """What follows one of the model's turns."""

    episode: Episode
    tokens: Sequence[int] = ()  # To append to the response. With none, the episode ends.
    is_truncated: bool = False


def environment_runner_for(
    handlers: EpisodeHandlers, rollout: RolloutConfig, max_prompt_tokens: int
) -> EnvironmentRunner | None:
    """Returns a runner for the scheduler, or None if no task has tools or an environment."""
    if not any(handlers):
        return None
    runner = EpisodeRunner(handlers, rollout, max_prompt_tokens)
    return SharedEpisodeRunner(runner) if jax.process_count() > 1 else runner


class EpisodeRunner:
    """The scheduler's `EnvironmentRunner`, which passes each group to its task's handler.

    Only the scheduler's thread may modify a response. So `open` and `answer` work in the
    background, and their futures give a function that the scheduler calls to apply the result.

    Args:
        max_prompt_tokens: the longest prompt, with its opening, that the engine has room for.
    """

    def __init__(
        self, handlers: EpisodeHandlers, rollout: RolloutConfig, max_prompt_tokens: int
    ) -> None:
        self._handlers = handlers
        self._rollout = rollout
        self._max_prompt_tokens = max_prompt_tokens
        self._max_total_tokens = max_prompt_tokens + rollout.max_new_tokens

    def needs_opening(self, group: Group) -> bool:
        """Returns whether a group's responses are episodes that haven't been opened yet."""
        return bool(self._handlers[group.prompt.task]) and not group.responses[0].episode

    def open(self, group: Group) -> Future[Change]:
        """Resets an environment for each of a group's responses, and gives each an `Episode`.

        The openings may differ. The tokens that all the resulting prompts share become the group's
        prompt, and the rest of each prompt starts its response, untrained.
        """
        handler, row = self._handler_and_row(group)
        responses = group.responses
        for response in responses:
            response.environment_handle = handler.new_handle(row)

        async def reset_environments() -> Change:
            resets = await asyncio.gather(
                *(handler.reset(row, response.environment_handle) for response in responses)
            )
            openings = list({reset.opening for reset in resets})
            prompts = handler.tokenizer.encode([with_opening(row, text) for text in openings])
            prompt_by_opening = dict(zip(openings, prompts, strict=True))
            shared_prefix = os.path.commonprefix(prompts)
            longest = max(map(len, prompts))
            if longest >= self._max_total_tokens:
                raise self._prompt_too_long(group, longest)

            def apply() -> None:
                group.prompt = group.prompt._replace(token_ids=array("i", shared_prefix))
                for response, reset in zip(responses, resets, strict=True):
                    prompt = prompt_by_opening[reset.opening]
                    response.add_unwritten(prompt[len(shared_prefix) :])
                    total = min(len(prompt) + self._rollout.max_new_tokens, self._max_total_tokens)
                    response.episode = Episode(
                        limit=total - len(shared_prefix),
                        results={},
                        opening=reset.opening,
                        saved=reset.saved_state,
                    )

            return apply

        return run_in_background(reset_environments())

    def answer(self, group: Group, response: Response) -> Future[Change]:
        """Answers the turn that a response has just ended, or finishes the response."""
        handler, row = self._handler_and_row(group)
        snapshot = response.snapshot()

        async def answer_turn() -> Change:
            prompt = group.prompt.token_ids
            answer = await handler.answer(row, prompt, snapshot, self._rollout.max_turns)
            if answer.is_truncated:
                self._check_had_full_budget(group, snapshot)

            def apply() -> None:
                response.add_unwritten(answer.tokens)
                response.episode = answer.episode
                response.truncated = answer.is_truncated
                response.finished = not answer.tokens

            return apply

        return run_in_background(answer_turn())

    def poll(self) -> None:
        """Has nothing to do, since each future completes by itself."""

    def resume(self, group: Group) -> bool:
        """Restores a checkpointed group's environments. Returns False if it must start over."""
        if not group.responses[0].episode:
            return True
        handler, row = self._handler_and_row(group)
        has_environment = bool(handler.toolbox.tool_set_for(row).factory)
        max_response_tokens = self._max_total_tokens - len(group.prompt.token_ids)
        saved_states: dict[Response, Any] = {}
        for response in group.responses:
            if not response.episode:
                continue
            if response.episode.limit > max_response_tokens:
                return False
            if has_environment and (handler.keep_open or not response.finished):
                if not response.episode.saved:
                    return False
                saved_states[response] = response.episode.saved

        async def restore_environments() -> None:
            await asyncio.gather(
                *(
                    handler.restore(response.environment_handle, saved_state)
                    for response, saved_state in saved_states.items()
                )
            )

        for response in saved_states:
            response.environment_handle = handler.new_handle(row)
        run_in_background(restore_environments()).result()
        return True

    def end_batch(self) -> None:
        """Raises if all of some task's calls have been failing for several batches."""
        for handler in self._handlers:
            if handler:
                handler.toolbox.failure_monitor.end_batch()

    def close(self, groups: list[Group]) -> None:
        """Closes the environments of these groups."""
        responses = [response for group in groups for response in group.responses]
        handles = [
            response.environment_handle for response in responses if response.environment_handle
        ]
        any_handler = next(handler for handler in self._handlers if handler)
        any_handler.toolbox.executor.close(handles)  # The tasks share one executor.

    def _handler_and_row(self, group: Group) -> tuple["EpisodeHandler", Row]:
        handler = self._handlers[group.prompt.task]
        assert handler
        return handler, handler.rows[group.prompt.row]

    def _check_had_full_budget(self, group: Group, response: Response) -> None:
        """Raises if a truncated episode had lost part of its token budget to a long prompt."""
        assert response.episode
        unshared_prompt_tokens = int(response.written.argmax())
        if response.episode.limit - unshared_prompt_tokens < self._rollout.max_new_tokens:
            raise self._prompt_too_long(group, len(group.prompt.token_ids) + unshared_prompt_tokens)

    def _prompt_too_long(self, group: Group, tokens: int) -> RljaxError:
        return RljaxError(
            f"With the text from reset, the prompt of row {group.prompt.row + 1} has {tokens} "
            f"tokens, and there is room for {self._max_prompt_tokens}. Set data.max_prompt_tokens "
            "to the longest that a prompt can be, in a new workdir. init_from keeps this run's "
            "weights."
        )


class EpisodeHandler:
    """Resets the environments of one task's episodes, and answers the model's turns in them.

    The constructor checks the chat template, and resets one environment of each kind as a trial.

    Args:
        tokenizer: has the task's prompt format, and so its tools' schemas.
        keep_open: leaves a finished episode's environment open, because a reward function reads
            it. The code that scores the episode then closes it.

    Attributes:
        opening_tokens: the length of the longest opening that the trial resets returned.
    """

    def __init__(
        self, toolbox: Toolbox, tokenizer: Tokenizer, rows: Sequence[Row], keep_open: bool = False
    ) -> None:
        self.toolbox = toolbox
        self.tokenizer = tokenizer
        self.rows = rows
        self.keep_open = keep_open
        self._executor = toolbox.executor
        self._monitor = toolbox.failure_monitor
        # Both are keyed by a tool set's id. In reverse order, the earliest row is the one kept.
        first_rows = {id(toolbox.tool_set_for(row)): row for row in reversed(rows)}
        self._call_formats = {
            key: ToolCallFormat(tokenizer, row, toolbox.parser) for key, row in first_rows.items()
        }
        # An opening may be random, and all the hosts must leave the same room for it.
        self.opening_tokens = max(
            hosts.run_on_all(lambda: max(map(self._trial_reset, first_rows.values())))
        )

    def new_handle(self, row: Row) -> EnvironmentHandle | None:
        """Returns a handle for a new environment, or None if the row has only tools."""
        factory = self.toolbox.tool_set_for(row).factory
        return self._executor.new_handle(factory) if factory else None

    async def reset(self, row: Row, handle: EnvironmentHandle | None) -> ResetResult:
        """Creates an episode's environment, and calls its `reset` with the row's columns."""
        if not handle:
            return ResetResult()
        await self._call_or_raise(handle, "its factory", handle.create_environment)
        columns = self._reset_arguments(row, handle.environment.reset)
        text = await self._call_or_raise(
            handle, "reset", lambda: handle.environment.reset(**columns)
        )
        if not isinstance(text, str | None):
            raise RljaxError(f"An environment's reset must return text or None, not {text!r:.80}.")
        handle.is_initialized = True
        saved_state = await self._save_state(self.toolbox.tool_set_for(row), handle)
        return ResetResult(text or "", saved_state)

    async def restore(self, handle: EnvironmentHandle, saved_state: Any) -> None:
        """Creates an episode's environment, and gives it the state from a checkpoint."""
        await self._call_or_raise(handle, "its factory", handle.create_environment)
        state = plugin_state.decode(saved_state["state"], None)
        await self._call_or_raise(
            handle, "__setstate__", lambda: handle.environment.__setstate__(state)
        )
        handle.is_initialized = True

    async def answer(
        self, row: Row, prompt: Sequence[int], response: Response, max_turns: int | None
    ) -> Answer:
        """Parses a response's last turn, calls the tools or the environment, and tokenizes that."""
        start_time = time.perf_counter()
        episode = response.episode
        assert episode
        handle = response.environment_handle
        tool_set = self.toolbox.tool_set_for(row)
        turn = self._parse_last_turn(row, prompt, response)
        episode = episode._replace(messages=[*episode.messages, turn.message], is_waiting=False)
        is_last_turn = episode.turns == max_turns

        answers: list[Message] = []
        # An environment must see the last turn's calls, but nobody would read a function's result.
        if turn.calls and (handle or not is_last_turn):
            answers, episode = await self._call_tools(row, handle, turn.calls, episode)
        elif tool_set.environment_has("respond") and not response.truncated:
            answers, episode = await self._call_respond(row, handle, turn.content, episode)
        wants_next_turn = bool(answers or turn.calls)
        if wants_next_turn and handle:
            is_done, episode = await self._read_done(handle, episode)
            wants_next_turn = not is_done

        tokens: list[int] = []
        is_truncated = response.truncated
        if wants_next_turn and not is_last_turn:
            tokens = self._call_format(row).tokens_between_turns(
                row, answers, last_token=int(response.token_ids[-1])
            )
            is_truncated = len(response) + len(tokens) >= episode.limit
            if is_truncated:
                tokens = []
        if tokens:
            episode = episode._replace(messages=[*episode.messages, *answers])

        if handle and (tokens or self.keep_open):
            episode = episode._replace(saved=await self._save_state_or_warn(tool_set, handle))
        if handle and not tokens:
            episode = await self._finish(tool_set, handle, episode)
        episode = episode._replace(
            results={},
            seconds=episode.seconds + time.perf_counter() - start_time,
            is_out_of_turns=wants_next_turn and is_last_turn,
        )
        return Answer(episode, tokens, is_truncated)

    def _call_format(self, row: Row) -> ToolCallFormat:
        return self._call_formats[id(self.toolbox.tool_set_for(row))]

    def _parse_last_turn(self, row: Row, prompt: Sequence[int], response: Response) -> Turn:
        start = response.turn_start
        turn_ids = response.token_ids[start:].tolist()
        if response.truncated:  # Any call in the turn may have been cut off, so none is made.
            return Turn(self.tokenizer.decode(turn_ids), [])
        count = _TOKENS_BEFORE_A_TURN
        preceding_ids = [*prompt[-count:], *response.token_ids[:start][-count:].tolist()]
        assert response.episode
        return self._call_format(row).parse_turn(
            row, preceding_ids[-count:], turn_ids, earlier_calls=response.episode.calls
        )

    async def _call_tools(
        self,
        row: Row,
        handle: EnvironmentHandle | None,
        calls: Sequence[ToolCall],
        episode: Episode,
    ) -> tuple[list[Message], Episode]:
        """Makes a turn's calls, and returns their results as messages, with the updated episode.

        Functions run concurrently, and the environment's methods in the order of the calls.
        """
        functions = self.toolbox.tool_set_for(row).functions
        environment_lock = asyncio.Lock()

        async def result_of(index: int, call: ToolCall) -> tuple[str, bool]:
            if call.name not in functions:
                async with environment_lock:
                    return await self._call_tool(row, handle, call, episode)
            # Checkpoints save `episode.results`, so a resume doesn't repeat a finished call.
            key = str(index)
            if key not in episode.results:
                episode.results[key] = await self._call_tool(row, None, call, episode)
            return episode.results[key]

        results = await asyncio.gather(
            *(result_of(index, call) for index, call in enumerate(calls))
        )
        messages: list[Message] = [
            call.result_message(text) for call, (text, _) in zip(calls, results, strict=True)
        ]
        errors = [text for text, has_failed in results if has_failed]
        if errors and not episode.errors:
            self._monitor.record_failed_episode(_TOOLS)
        return messages, _count_calls(episode, len(calls), errors)

    async def _call_tool(
        self, row: Row, handle: EnvironmentHandle | None, call: ToolCall, episode: Episode
    ) -> tuple[str, bool]:
        """Makes one call, and returns the text for the model and whether the call failed.

        With a `handle`, the tool is a method of that environment.
        """
        tool_set = self.toolbox.tool_set_for(row)
        try:
            if call.error:
                raise ValueError(call.error)
            # The copy keeps a tool from changing the arguments in the episode's messages.
            arguments = copy.deepcopy(tool_set.checked_arguments(call.name, call.arguments))
        except ValueError as error:
            self._monitor.record_failure(_TOOLS, str(error), was_made=False)
            return self._clip(str({"error": str(error)})), True

        start_time = time.monotonic()
        if handle:
            method = functools.partial(getattr(handle.environment, call.name), **arguments)
            outcome = await self._executor.call(method, handle)
            result = to_tool_result(outcome.value, outcome.error)
        else:
            result = await self._executor.call_tool(tool_set.tools[call.name], arguments)
        self._record_timing(call.name, start_time, result.has_timed_out, row, episode)
        if result.has_failed:
            self._monitor.record_failure(_TOOLS, f"{call.name} gave {result.text}", was_made=True)
        else:
            self._monitor.record_success(_TOOLS)
        return self._clip(result.text), result.has_failed

    async def _call_respond(
        self, row: Row, handle: EnvironmentHandle, text: str, episode: Episode
    ) -> tuple[list[Message], Episode]:
        """Returns the environment's reply to a turn, if it has one, with the updated episode.

        An error ends the episode but not the run, since the model's text may have caused it.
        """
        start_time = time.monotonic()
        reply, error = await self._executor.call(lambda: handle.environment.respond(text), handle)
        self._record_timing("respond", start_time, isinstance(error, TimeoutError), row, episode)
        if error:
            message = f"respond raised {_describe_without_secrets(error)}"
            return [], self._record_fatal_error(_RESPOND, message, episode)
        if not isinstance(reply, str | None):
            message = f"respond returned a {type(reply).__name__}, not text."
            return [], self._record_fatal_error(_RESPOND, message, episode)
        self._monitor.record_success(_RESPOND)
        episode = _count_calls(episode, 1)
        if reply is None:
            return [], episode
        return [{"role": "user", "content": self._clip(reply)}], episode

    async def _read_done(self, handle: EnvironmentHandle, episode: Episode) -> tuple[bool, Episode]:
        """Returns whether the environment's `done` is true or raises, with the updated episode."""
        is_done, error = await self._executor.call(lambda: _is_done(handle.environment), handle)
        if error:
            message = f"done raised {_describe_without_secrets(error)}"
            return True, self._record_fatal_error(_DONE, message, episode)
        self._monitor.record_success(_DONE)
        return is_done, episode

    async def _finish(
        self, tool_set: ToolSet, handle: EnvironmentHandle, episode: Episode
    ) -> Episode:
        """Adds the environment's reward to a finished episode, and closes the environment."""
        if tool_set.environment_has("get_reward"):
            value, error = await self._executor.call(handle.environment.get_reward, handle)
            reward_error = f"get_reward raised {_describe_without_secrets(error)}" if error else ""
            try:
                reward = contract.as_score("get_reward", value)
            except RljaxError as invalid_score:  # Such as `inf`, which the model may have caused.
                reward = math.nan
                reward_error = str(invalid_score)
            episode = episode._replace(
                reward=None if math.isnan(reward) else reward, reward_error=reward_error
            )
        if not self.keep_open:
            handle.close()
            closed = asyncio.wrap_future(handle.close_future)
            await asyncio.wait([closed], timeout=self._executor.config.timeout)
        return episode

    async def _save_state(self, tool_set: ToolSet, handle: EnvironmentHandle) -> Any:
        """Returns the environment's state as JSON, or None if its class can't restore a state."""
        if not tool_set.environment_has("__setstate__"):
            return None
        owner = f"The environment {tool_set.environment_class.__name__}"
        state = await self._call_or_raise(handle, "__getstate__", handle.environment.__getstate__)
        return {"state": plugin_state.encode(state, None, owner)}

    async def _save_state_or_warn(self, tool_set: ToolSet, handle: EnvironmentHandle) -> Any:
        """Saves the state after a turn. A failure only warns, as the model may have caused it."""
        try:
            return await self._save_state(tool_set, handle)
        except RljaxError as error:
            warnings.warn(f"A resume would start an episode over. {error}", stacklevel=1)
            return None

    async def _call_or_raise(
        self, handle: EnvironmentHandle, name: str, function: Callable[[], Any]
    ) -> Any:
        """Calls a function on the environment's thread, and raises an RljaxError if it fails."""
        value, error = await self._executor.call(function, handle)
        if error:
            message = f"The environment failed in {name}: {_describe_without_secrets(error)}"
            if isinstance(error, TimeoutError):
                message += " Raise episodes.timeout."
            raise RljaxError(message)
        return value

    def _reset_arguments(self, row: Row, reset: Callable) -> dict[str, Any]:
        """Returns the row's columns that `reset` takes, as copies that it is free to change."""
        parameters = inspect.signature(reset).parameters
        takes_kwargs = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        columns = {name: value for name, value in row.items() if takes_kwargs or name in parameters}
        if self.toolbox.rows_choose_environment:
            columns.pop("environment", None)
        return {name: copy.deepcopy(value) for name, value in columns.items()}

    def _trial_reset(self, row: Row) -> int:
        """Resets and closes an environment for a row, and returns its opening's token count."""
        handle = self.new_handle(row)
        try:
            reset = run_in_background(self.reset(row, handle)).result()
            return len(self.tokenizer.encode_plain(reset.opening))
        finally:
            if handle:
                self._executor.close([handle])

    def _record_fatal_error(self, callee: str, message: str, episode: Episode) -> Episode:
        """Records a failed call that ends its episode, and returns the episode with that error."""
        self._monitor.record_failure(callee, message, was_made=True)
        self._monitor.record_failed_episode(callee)
        return _count_calls(episode, 1, [message])

    def _record_timing(
        self, name: str, start_time: float, has_timed_out: bool, row: Row, episode: Episode
    ) -> None:
        """Tells the failure monitor whether a call returned in time."""
        if not has_timed_out:
            self._monitor.record_return(name)
        elif not episode.errors:  # Otherwise the model may be repeating a call that hangs.
            self._monitor.record_time_out(name, start_time, id(row), self._executor.config.timeout)

    def _clip(self, text: str) -> str:
        """Cuts a result to `episodes.max_chars`, and replaces characters that UTF-8 can't hold."""
        max_chars = self._executor.config.max_chars
        clipped = text[:max_chars].encode(errors="replace").decode()
        if len(text) > max_chars:
            clipped += f"\n[{len(text) - max_chars} more characters were cut]"
        return clipped


def with_opening(row: Row, opening: str) -> Row:
    """Returns a row with the opening appended to its prompt, or to its prompt's last message."""
    prompt = row["prompt"]
    if isinstance(prompt, str):
        return row | {"prompt": prompt + opening}
    last_message = prompt[-1] | {"content": prompt[-1]["content"] + opening}
    return row | {"prompt": [*prompt[:-1], last_message]}


def _is_done(environment: Any) -> bool:
    done = getattr(environment, "done", False)
    return not callable(done) and bool(done)  # A method called `done` is a tool.


def _describe_without_secrets(error: BaseException) -> str:
    """Describes an environment's error without API keys, since checkpoints save the text."""
    return redaction.redacted_text(describe_error(error))


def _count_calls(episode: Episode, calls: int, errors: Sequence[str] = ()) -> Episode:
    """Returns the episode with these calls and their errors added to its totals."""
    return episode._replace(calls=episode.calls + calls, errors=[*episode.errors, *errors])


# Episodes on several hosts.


class _SharedWork(NamedTuple):
    """An opening or an answer that is under way on some host."""

    group: Group
    responses: list[Response]  # Those that it may change.
    local: Future[Change] | None  # None if another host does the work.
    shared: Future[Change]  # What the scheduler waits for.


class SharedEpisodeRunner:
    """Runs each group's episodes on one host, and sends the results to the others."""

    def __init__(self, local: EnvironmentRunner) -> None:
        self._local = local
        self._pending: dict[int, _SharedWork] = {}  # Its keys are the same on every host.
        self._next_number = 0

    def needs_opening(self, group: Group) -> bool:
        return self._local.needs_opening(group)

    def open(self, group: Group) -> Future[Change]:
        return self._share(group, group.responses, functools.partial(self._local.open, group))

    def answer(self, group: Group, response: Response) -> Future[Change]:
        return self._share(
            group, [response], functools.partial(self._local.answer, group, response)
        )

    def poll(self) -> None:
        if not self._pending:
            return
        for host, outcomes in enumerate(hosts.run_on_all(self._apply_local_changes)):
            for number, outcome in outcomes:
                work = self._pending.pop(number)
                if host != jax.process_index():
                    _apply_outcome(work, outcome)
                work.shared.set_result(lambda: None)

    def resume(self, group: Group) -> bool:
        is_ours = hosts.owns(group.number)
        return all(hosts.run_on_all(lambda: self._local.resume(group) if is_ours else True))

    def end_batch(self) -> None:
        hosts.run_on_all(self._local.end_batch)

    def close(self, groups: list[Group]) -> None:
        for work in self._pending.values():
            if work.local:
                work.local.cancel()
        self._pending = {}
        self._local.close(groups)

    def _share(
        self, group: Group, responses: list[Response], start: Callable[[], Future[Change]]
    ) -> Future[Change]:
        local = start() if hosts.owns(group.number) else None
        work = _SharedWork(group=group, responses=responses, local=local, shared=Future())
        self._pending[self._next_number] = work
        self._next_number += 1
        return work.shared

    def _apply_local_changes(self) -> list[tuple[int, dict[str, Any]]]:
        """Applies the work that this host has completed, and returns its outcomes as JSON."""
        outcomes = []
        for number, work in self._pending.items():
            if work.local and work.local.done():
                lengths = [len(response) for response in work.responses]
                prompt = work.group.prompt
                apply_change = work.local.result()
                apply_change()
                has_new_prompt = work.group.prompt is not prompt
                outcome = {
                    "prompt": list(work.group.prompt.token_ids) if has_new_prompt else None,
                    "responses": list(map(_describe_changes, work.responses, lengths)),
                }
                outcomes.append((number, outcome))
        return outcomes


def _describe_changes(response: Response, earlier_length: int) -> dict[str, Any]:
    assert response.episode
    return {
        "added": response.token_ids[earlier_length:].tolist(),
        "episode": response.episode._asdict(),
        "finished": response.finished,
        "truncated": response.truncated,
    }


def _apply_outcome(work: _SharedWork, outcome: dict[str, Any]) -> None:
    """Does to this host's copy of a group what the work did to the other host's copy."""
    if outcome["prompt"] is not None:
        work.group.prompt = work.group.prompt._replace(token_ids=array("i", outcome["prompt"]))
    for response, changes in zip(work.responses, outcome["responses"], strict=True):
        response.add_unwritten(changes["added"])
        response.episode = Episode(**changes["episode"])
        response.finished = changes["finished"]
        response.truncated = changes["truncated"]
