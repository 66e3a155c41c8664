"""One task's episodes: how each opens, and what answers its turns."""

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
from rljax.config.validation import ONE_HOST
from rljax.data.rows import Row
from rljax.errors import RljaxError, described
from rljax.models.tokenizer import Tokenizer
from rljax.rewards import contract
from rljax.rollout.interfaces import Change
from rljax.tools.call_format import Message, ToolCallFormat
from rljax.tools.calling import Actor, begin
from rljax.tools.parsing import Call, Turn
from rljax.tools.toolbox import Toolbox, ToolSet
from rljax.tools.workers import result_of
from rljax.trajectories import Episode, Group, Response

# One task's episodes: how each opens, and what answers its turns.

_TOKENS_BEFORE_A_TURN = 16  # Enough to see whether the template has opened the thinking.
# What is called, as the error names it when all its calls keep failing.
_TOOLS, _RESPOND, _DONE = "a tool", "the environment's respond", "the environment's done"


class EpisodeOpening(NamedTuple):
    text: str = ""
    saved: Any = None


class Answer(NamedTuple):
    episode: Episode
    tokens: Sequence[int] = ()  # With none, the episode ends.
    is_truncated: bool = False


def with_opening(row: Row, text: str) -> Row:
    prompt = row["prompt"]
    if isinstance(prompt, str):
        return row | {"prompt": prompt + text}
    return row | {"prompt": [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + text}]}


class EpisodeProtocol:
    """Making one checks the template, and resets each environment once.

    Args:
        tokenizer: with the task's wording, and so with its tools.
        stays_open: a reward reads the environments, so whoever scores them closes them.

    Attributes:
        opening_tokens: the most that an environment added to a prompt in that check.
    """

    def __init__(
        self, toolbox: Toolbox, tokenizer: Tokenizer, rows: Sequence[Row], stays_open: bool = False
    ) -> None:
        if jax.process_count() > 1:
            raise RljaxError(ONE_HOST)
        self.toolbox, self.tokenizer, self.rows = toolbox, tokenizer, rows
        self.stays_open, self._caller = stays_open, toolbox.caller
        self._failures = toolbox.failures
        firsts = {id(toolbox.kit_for(row)): row for row in reversed(rows)}
        self._dialects = {
            k: ToolCallFormat(tokenizer, row, toolbox.parser) for k, row in firsts.items()
        }
        self.opening_tokens = max(map(self._try_opening, firsts.values()))

    def new_actor(self, row: Row) -> Actor | None:
        factory = self.toolbox.kit_for(row).factory
        return self._caller.new_actor(factory) if factory else None

    async def open(self, row: Row, actor: Actor | None) -> EpisodeOpening:
        if not actor:
            return EpisodeOpening()
        kit = self.toolbox.kit_for(row)
        await self._must(actor, "its factory", actor.make)
        parameters = inspect.signature(actor.environment.reset).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        columns = {
            name: copy.deepcopy(value)  # A board or a list may well be changed.
            for name, value in row.items()
            if (takes_all or name in parameters)
            and (name != "environment" or None in self.toolbox.kits)
        }
        text = await self._must(actor, "reset", lambda: actor.environment.reset(**columns))
        if not isinstance(text, str | None):
            raise RljaxError(f"An environment's reset must return text or None, not {text!r:.80}.")
        actor.has_begun = True
        return EpisodeOpening(text or "", await self._saved(kit, actor))

    async def revive(self, actor: Actor, saved: Any) -> None:
        await self._must(actor, "its factory", actor.make)
        state = plugin_state.decode(saved["state"], None)
        await self._must(actor, "__setstate__", lambda: actor.environment.__setstate__(state))
        actor.has_begun = True

    async def answer(
        self, row: Row, prompt: Sequence[int], response: Response, max_turns: int | None
    ) -> Answer:
        """Of a response whose turn has ended."""
        episode, actor, begun = response.episode, response.actor, time.perf_counter()
        assert episode
        kit = self.toolbox.kit_for(row)
        dialect, turn = self._dialects[id(kit)], self._last_turn(row, prompt, response)
        episode = episode._replace(messages=[*episode.messages, turn.message], is_waiting=False)
        is_last, answers = episode.turns == max_turns, list[Message]()
        # An environment must see the last move, but nobody would read a plain tool's result.
        if turn.calls and (actor or not is_last):
            answers, episode = await self._results(row, actor, turn.calls, episode)
        elif hasattr(kit.kind, "respond") and not response.truncated:
            answers, episode = await self._reply(row, actor, turn.content, episode)
        goes_on = bool(answers or turn.calls)
        if goes_on and actor:
            is_done, error = await self._caller.call(lambda: _is_done(actor.environment), actor)
            goes_on = not (is_done or error)
            problem = f"done raised {_described(error)}" if error else ""
            self._note_outcome(_DONE, problem)
            if problem:
                episode = _after_call(episode, problem)

        tokens, is_truncated = list[int](), response.truncated
        if goes_on and not is_last:
            is_closed = response.token_ids[-1] in self.tokenizer.end_tokens
            tokens = dialect.between(row, answers, is_closed=bool(is_closed))
            if is_truncated := len(response) + len(tokens) >= episode.limit:
                tokens = []
        if tokens:
            episode = episode._replace(messages=[*episode.messages, *answers])
        if actor and (tokens or self.stays_open):
            try:
                episode = episode._replace(saved=await self._saved(kit, actor))
            except RljaxError as fault:
                warnings.warn(f"A resume would start an episode over. {fault}", stacklevel=1)
                episode = episode._replace(saved=None)
        if actor and not tokens:
            episode = await self._finish(kit, actor, episode)
        seconds = episode.seconds + time.perf_counter() - begun
        episode = episode._replace(results={}, seconds=seconds, is_out_of_turns=goes_on and is_last)
        return Answer(episode, tokens, is_truncated)

    def _last_turn(self, row: Row, prompt: Sequence[int], response: Response) -> Turn:
        start, ids = response.turn_start, response.token_ids
        if response.truncated:  # Whatever call it holds may have been cut off.
            return Turn(self.tokenizer.decode(ids[start:].tolist()), [])
        count = _TOKENS_BEFORE_A_TURN
        before = [*prompt[-count:], *ids[:start][-count:].tolist()][-count:]
        dialect = self._dialects[id(self.toolbox.kit_for(row))]
        return dialect.read(row, before, ids[start:].tolist())

    async def _results(
        self, row: Row, actor: Actor | None, calls: Sequence[Call], episode: Episode
    ) -> tuple[list[Message], Episode]:
        """Plain tools run at once, and the environment's in the order written."""
        in_order = asyncio.Lock()

        async def result(place: str, call: Call) -> list:
            if call.name not in self.toolbox.kit_for(row).functions:
                async with in_order:
                    return await self._make(row, actor, call, episode)
            if place not in episode.results:  # A checkpoint sees this, so no call is made twice.
                episode.results[place] = await self._make(row, None, call, episode)
            return episode.results[place]

        made = await asyncio.gather(*(result(str(i), call) for i, call in enumerate(calls)))
        messages: list[Message] = [
            {"role": "tool", "name": call.name, "content": text}
            for call, (text, _) in zip(calls, made, strict=True)
        ]
        errors = [text for text, has_failed in made if has_failed]
        if errors and not episode.errors:
            self._failures.note_failed_episode(_TOOLS)
        all_errors = [*episode.errors, *errors]
        return messages, episode._replace(calls=episode.calls + len(calls), errors=all_errors)

    async def _make(self, row: Row, actor: Actor | None, call: Call, episode: Episode) -> list:
        """The text that goes back, and whether the call failed."""
        kit = self.toolbox.kit_for(row)
        try:
            if call.fault:
                raise ValueError(call.fault)
            arguments = copy.deepcopy(kit.arguments(call.name, call.arguments))
        except ValueError as fault:
            self._failures.note_failure(_TOOLS, str(fault), was_made=False)
            return [self._fitted(str({"error": str(fault)})), True]
        began = time.monotonic()
        if actor:
            method = functools.partial(getattr(actor.environment, call.name), **arguments)
            result = result_of(*await self._caller.call(method, actor))
        else:
            result = await self._caller.call_tool(kit.tools[call.name], arguments)
        self._note_timing(call.name, began, result.has_timed_out, row, episode)
        if result.has_failed:
            self._failures.note_failure(_TOOLS, f"{call.name} gave {result.text}", was_made=True)
        else:
            self._failures.note_success(_TOOLS)
        return [self._fitted(result.text), result.has_failed]

    async def _reply(
        self, row: Row, actor: Actor, text: str, episode: Episode
    ) -> tuple[list, Episode]:
        """A fault ends the episode. The model's text may have caused it, so the run goes on."""
        began = time.monotonic()
        reply, error = await self._caller.call(lambda: actor.environment.respond(text), actor)
        self._note_timing("respond", began, isinstance(error, TimeoutError), row, episode)
        problem = ""
        if error:
            problem = f"respond raised {_described(error)}"
        elif not isinstance(reply, str | None):
            problem = f"respond returned a {type(reply).__name__}, not text."
        self._note_outcome(_RESPOND, problem)
        if problem or reply is None:
            return [], _after_call(episode, problem)
        return [{"role": "user", "content": self._fitted(reply)}], _after_call(episode)

    def _note_outcome(self, callee: str, problem: str) -> None:
        """Counts a call whose failure ends its episode. `problem` is empty if the call worked."""
        if problem:
            self._failures.note_failure(callee, problem, was_made=True)
            self._failures.note_failed_episode(callee)
        else:
            self._failures.note_success(callee)

    def _note_timing(
        self, name: str, began: float, has_timed_out: bool, row: Row, episode: Episode
    ) -> None:
        if not has_timed_out:
            self._failures.note_answer(name)
        elif not episode.errors:  # Otherwise the model may be repeating a call that hangs.
            self._failures.note_time_out(name, began, id(row), self._caller.config.timeout)

    def _fitted(self, text: str) -> str:
        most = self._caller.config.max_chars
        mark = f"\n[{len(text) - most} more characters were cut]" * (len(text) > most)
        return text[:most].encode(errors="replace").decode() + mark  # No half surrogate pair.

    async def _finish(self, kit: ToolSet, actor: Actor, episode: Episode) -> Episode:
        if hasattr(kit.kind, "get_reward"):
            value, error = await self._caller.call(actor.environment.get_reward, actor)
            fault = f"get_reward raised {_described(error)}" if error else ""
            try:
                reward = contract.as_score("get_reward", value)
            except RljaxError as refusal:  # The model's text may have led to it, as to `inf`.
                reward, fault = math.nan, str(refusal)
            episode = episode._replace(
                reward=None if math.isnan(reward) else reward, reward_error=fault
            )
        if not self.stays_open:
            actor.close()
            closing = asyncio.wrap_future(actor.closing)
            await asyncio.wait([closing], timeout=self._caller.config.timeout)
        return episode

    async def _saved(self, kit: ToolSet, actor: Actor) -> Any:
        if not kit.can_save:
            return None
        owner = f"The environment {kit.kind.__name__}"
        state = await self._must(actor, "__getstate__", actor.environment.__getstate__)
        return {"state": plugin_state.encode(state, None, owner)}

    async def _must(self, actor: Actor, name: str, function: Callable[[], Any]) -> Any:
        """For a call that nothing of the model's goes into."""
        value, error = await self._caller.call(function, actor)
        if error:
            advice = " Raise episodes.timeout." * isinstance(error, TimeoutError)
            raise RljaxError(f"The environment failed in {name}: {_described(error)}{advice}")
        return value

    def _try_opening(self, row: Row) -> int:
        actor = self.new_actor(row)
        try:
            return len(self.tokenizer.plain_ids(begin(self.open(row, actor)).result().text))
        finally:
            self._caller.close([actor] if actor else [])


def _is_done(environment: Any) -> bool:
    done = getattr(environment, "done", False)
    return not callable(done) and bool(done)  # It may be the name of a tool.


def _described(error: BaseException) -> str:
    """Describes an environment's error without keys, since the text is saved with the episode."""
    return redaction.redacted_text(described(error))


def _after_call(episode: Episode, error: str = "") -> Episode:
    return episode._replace(
        calls=episode.calls + 1, errors=[*episode.errors, *[error] * bool(error)]
    )


# Answers a scheduler: it opens groups, has their turns answered, and closes them.

TaskProtocols = Sequence[EpisodeProtocol | None]  # By task.


def environment_runner_for(
    scripts: TaskProtocols, rollout: RolloutConfig, longest: int
) -> "EpisodeRunner | None":
    """`longest` is the longest prompt that the engine has room for."""
    return EpisodeRunner(scripts, rollout, longest) if any(scripts) else None


class EpisodeRunner:
    def __init__(self, scripts: TaskProtocols, rollout: RolloutConfig, longest: int) -> None:
        self._scripts, self._rollout, self._longest = scripts, rollout, longest

    def needs_opening(self, group: Group) -> bool:
        return bool(self._scripts[group.prompt.task]) and not group.responses[0].episode

    def open(self, group: Group) -> Future[Change]:
        """What the prompts share is the group's. The rest of each leads its response, untrained."""
        (script, row), responses = self._of(group), group.responses
        for response in responses:
            response.actor = script.new_actor(row)

        async def work() -> Change:
            opened = await asyncio.gather(*(script.open(row, x.actor) for x in responses))
            texts = list({each.text for each in opened})
            encoded = script.tokenizer.encode([with_opening(row, text) for text in texts])
            prompts, shared = dict(zip(texts, encoded, strict=True)), os.path.commonprefix(encoded)
            if (longest := max(map(len, encoded))) >= self._longest + self._rollout.max_new_tokens:
                raise self._prompt_too_long(group, longest)

            def change() -> None:
                group.prompt = group.prompt._replace(token_ids=array("i", shared))
                for response, (text, saved) in zip(responses, opened, strict=True):
                    response.add_unwritten(prompts[text][len(shared) :])
                    total = min(len(prompts[text]), self._longest) + self._rollout.max_new_tokens
                    response.episode = Episode(total - len(shared), {}, text, saved=saved)

            return change

        return begin(work())

    def answer(self, group: Group, response: Response) -> Future[Change]:
        (script, row), so_far = self._of(group), response.snapshot()

        async def work() -> Change:
            prompt, turns = group.prompt.token_ids, self._rollout.max_turns
            answer = await script.answer(row, prompt, so_far, turns)
            if answer.is_truncated:
                self._check_had_its_budget(group, so_far)

            def change() -> None:
                response.add_unwritten(answer.tokens)
                response.episode, response.truncated = answer.episode, answer.is_truncated
                response.finished = not answer.tokens

            return change

        return begin(work())

    def resume(self, group: Group) -> bool:
        if not group.responses[0].episode:
            return True
        script, row = self._of(group)
        episodes = {response: response.episode for response in group.responses if response.episode}
        room = self._longest + self._rollout.max_new_tokens - len(group.prompt.token_ids)
        needed = {
            response: episode.saved
            for response, episode in episodes.items()
            if script.toolbox.kit_for(row).factory and (script.stays_open or not response.finished)
        }
        if not all(needed.values()) or any(x.limit > room for x in episodes.values()):
            return False

        async def work() -> None:
            await asyncio.gather(*(script.revive(x.actor, saved) for x, saved in needed.items()))

        for response in needed:
            response.actor = script.new_actor(row)
        begin(work()).result()
        return True

    def end_batch(self) -> None:
        for script in filter(None, self._scripts):
            script.toolbox.failures.end_batch()

    def close(self, groups: list[Group]) -> None:
        actors = [x.actor for group in groups for x in group.responses if x.actor]
        next(filter(None, self._scripts)).toolbox.caller.close(actors)

    def _of(self, group: Group) -> tuple[EpisodeProtocol, Row]:
        script = self._scripts[group.prompt.task]
        assert script
        return script, script.rows[group.prompt.row]

    def _check_had_its_budget(self, group: Group, response: Response) -> None:
        """Raises if a truncated episode had lost part of its budget to a long prompt."""
        assert response.episode
        own_prompt_tokens = int(response.written.argmax())
        if response.episode.limit - own_prompt_tokens < self._rollout.max_new_tokens:
            raise self._prompt_too_long(group, len(group.prompt.token_ids) + own_prompt_tokens)

    def _prompt_too_long(self, group: Group, tokens: int) -> RljaxError:
        return RljaxError(
            f"With the text from reset, the prompt of row {group.prompt.row + 1} has {tokens} "
            f"tokens, and there is room for {self._longest}. Set data.max_prompt_tokens to the "
            "longest that a prompt can be, in a new workdir. init_from keeps this run's weights."
        )
