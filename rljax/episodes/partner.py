"""Answers a scheduler: it opens groups, has their turns answered, and closes them."""

import asyncio
import os
from array import array
from collections.abc import Sequence
from concurrent.futures import Future

from rljax.config.fields import RolloutConfig
from rljax.data.draft import Row
from rljax.episodes.calling import begin
from rljax.episodes.script import Script, with_opening
from rljax.errors import RljaxError
from rljax.rollout.turns import Change
from rljax.trajectories import Episode, Group, Response

Scripts = Sequence[Script | None]  # By task.


def partner_for(scripts: Scripts, rollout: RolloutConfig, longest: int) -> "Episodes | None":
    """`longest` is the longest prompt that the engine has room for."""
    return Episodes(scripts, rollout, longest) if any(scripts) else None


class Episodes:
    def __init__(self, scripts: Scripts, rollout: RolloutConfig, longest: int) -> None:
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

    def _of(self, group: Group) -> tuple[Script, Row]:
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
