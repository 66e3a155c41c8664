"""Turns what a user gives into responses: prefixes to continue, and whole responses to train on."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rljax.config.fields import RolloutConfig
from rljax.errors import ConversationError, RljaxError, errors_name_row
from rljax.models.spec import ModelSpec
from rljax.models.tokenizer import Tokenizer
from rljax.tasks import demonstrations
from rljax.tasks.assistant_spans import SpanFinder
from rljax.tasks.prompts import EncodedPrompts
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import MODEL_COLUMNS, Group, Prompt, Response, response_from_tokens

_CONTEXT_TOKENS = 8  # Those before a text that may change how it is tokenized.


class GivenResponses:
    """Tokenizes and checks responses that weren't sampled, or not to their end.

    Args:
        toolbox: the policy's tools, whose schemas are in its prompts.
    """

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec, toolbox: Toolbox | None) -> None:
        if toolbox:
            prompt_format = replace(tokenizer.prompt_format, tools=toolbox.schemas_for)
            tokenizer = tokenizer.with_prompt_format(prompt_format)
        self._tokenizer = tokenizer
        self._spec = spec

    def prefixes(
        self, encoded: EncodedPrompts, given: Iterable[Any], rollout: RolloutConfig
    ) -> list[Response | None]:
        """Returns each prompt's prefix as a response in which nothing is `written`, or None."""
        given = _as_list(given, "prefixes")
        if len(given) != len(encoded.prompts):
            raise RljaxError(
                f"There are {len(encoded.prompts)} prompts and {len(given)} prefixes. Give a "
                "prefix for each prompt, with None where there is none."
            )
        if any(encoded.episode_handlers) and any(prefix is not None for prefix in given):
            raise RljaxError(
                "An episode can't begin with a prefix, since its tools or its environment wouldn't "
                "have seen that. Put the earlier turns into the prompt, as messages."
            )
        prefixes: list[Response | None] = []
        for number, (prompt, prefix) in enumerate(zip(encoded.prompts, given, strict=True), 1):
            with errors_name_row(f"Prefix {number}"):
                prefixes.append(None if prefix is None else self._prefix(prompt, prefix, rollout))
        return prefixes

    def group(
        self, like: Group, given: Iterable[Any], version: int, default_temperature: float
    ) -> Group:
        """Returns a group with the prompt of `like`. Log-probs that aren't known yet are NaN.

        Args:
            version: of the weights that will fill those in.
        """
        given = _as_list(given, "responses")
        if not given:
            raise RljaxError("A group needs at least one response.")
        responses = []
        for number, response in enumerate(given, 1):
            with errors_name_row(f"Response {number}"):
                responses.append(self._response(like, response, version))

        known = {like.temperature, *(response.temperature for response in responses)}
        temperatures = {temperature for temperature in known if temperature is not None}
        if len(temperatures) > 1:
            raise RljaxError(
                f"These responses were sampled at the temperatures {sorted(temperatures)}, and a "
                "group has one. To score a response anew, give its `token_ids`."
            )
        temperature = temperatures.pop() if temperatures else default_temperature
        for response in responses:
            response.temperature = temperature
            response.detokenize = self._tokenizer.decode
        return Group(
            number=like.number,
            prompt=like.prompt,
            responses=responses,
            row=like.row,
            temperature=temperature,
            long_rope=like.long_rope,
            prompt_experts=like.prompt_experts,
        )

    def _prefix(self, prompt: Prompt, given: Any, rollout: RolloutConfig) -> Response:
        max_new_tokens = rollout.max_new_tokens
        has_ended = False
        if isinstance(given, Response):
            prefix = self._copy(given)
            has_ended = given.finished and not given.truncated  # Perhaps at a stop string.
            prefix = Response(prefix.columns)
            prefix.written[:] = False
            if given.temperature not in (None, rollout.temperature):
                # Its log-probs are of another distribution, so its tokens count as given ones.
                prefix.logprobs[:] = 0
                prefix.versions[:] = -1
        else:
            prefix = Response()
            is_text = isinstance(given, str)
            prefix.add_unwritten(
                self._encode_after(prompt.token_ids, given) if is_text else self._token_ids(given)
            )
        if len(prefix) > max_new_tokens:
            raise ConversationError(
                f"it has {len(prefix)} tokens, which count towards the {max_new_tokens} of "
                "max_new_tokens. Shorten it, or raise max_new_tokens."
            )
        if len(prefix) and prefix.token_ids[-1] in self._tokenizer.end_tokens:
            has_ended = True
        prefix.truncated = len(prefix) == max_new_tokens and not has_ended
        prefix.finished = has_ended or prefix.truncated
        return prefix

    def _response(self, group: Group, given: Any, version: int) -> Response:
        prompt_ids = group.prompt.token_ids
        if isinstance(given, Response):
            response = self._copy(given)
        elif isinstance(given, str):
            response = _unscored(self._ended(self._encode_after(prompt_ids, given)), version)
        elif isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
            response = self._from_messages(group, given, version)
        else:
            response = _unscored(self._token_ids(given), version)
        if not len(response):
            raise ConversationError("it has no tokens.")
        context = self._spec.arch.context
        if len(prompt_ids) + len(response) > context:
            raise ConversationError(
                f"its {len(response)} tokens and the prompt's {len(prompt_ids)} don't fit the "
                f"model's context of {context}."
            )
        return response

    def _from_messages(self, group: Group, messages: Sequence[Any], version: int) -> Response:
        """Tokenizes the turns one at a time, as in an episode. The assistant's are `written`."""
        example = {"prompt": group.row["prompt"], "completion": list(messages)}
        (row,), _ = demonstrations.add_completions([example], "", "the responses")
        trained = SpanFinder(self._tokenizer).trained_text({**group.row, **row})
        prompt_text = self._tokenizer.render(group.row)
        if not trained.text.startswith(prompt_text):
            raise ConversationError(
                "with these messages, the chat template writes the prompt otherwise than it does "
                "for sampling. Give the response as text."
            )

        edges = [max(edge, len(prompt_text)) for span in trained.spans for edge in span]
        token_ids: list[int] = []
        written: list[bool] = []
        for index, (start, end) in enumerate(itertools.pairwise([len(prompt_text), *edges])):
            so_far = [*group.prompt.token_ids, *token_ids]
            piece = self._encode_after(so_far, trained.text[start:end])
            token_ids += piece
            written += [index % 2 == 1] * len(piece)  # Gaps and turns alternate.
        response = _unscored(self._ended(token_ids), version)
        response.written[: len(written)] = written
        response.versions[~response.written] = -1
        return response

    def _encode_after(self, earlier: Sequence[int], text: str) -> list[int]:
        """Encodes text that follows other tokens. Alone, SentencePiece would add a space to it."""
        tokenizer = self._tokenizer
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConversationError("it has half of a Unicode surrogate pair.") from error
        for context in (tokenizer.decode_verbatim(earlier[-_CONTEXT_TOKENS:]), "\n"):
            context_ids = tokenizer.encode_plain(context)
            ids = tokenizer.encode_plain(context + text)
            if ids[: len(context_ids)] == context_ids:  # No token spans the two.
                return self._token_ids(ids[len(context_ids) :])
        return self._token_ids(tokenizer.encode_plain(text))

    def _ended(self, token_ids: list[int]) -> list[int]:
        if token_ids and token_ids[-1] in self._tokenizer.end_tokens:
            return token_ids
        return [*token_ids, self._end_token]

    @functools.cached_property
    def _end_token(self) -> int:
        return demonstrations.closing_token(self._tokenizer)

    def _copy(self, response: Response) -> Response:
        self._token_ids(response.token_ids)  # It may be from a model with another vocabulary.
        copy = response[:]
        for name in MODEL_COLUMNS:  # These wouldn't hold for another prompt, or for new tokens.
            copy.columns.pop(name, None)
        return copy

    def _token_ids(self, given: Any) -> list[int]:
        """Returns `given` as a list of token ids that the model can write."""
        try:
            ids = np.asarray(given)
        except ValueError:  # Lists of unequal lengths.
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ConversationError(f"{given!r:.80} is neither text, token ids nor a response.")
        limit = self._spec.vocab_limit
        outside = ids[(ids < 0) | (ids >= limit)]
        if outside.size:
            raise ConversationError(
                f"it has the token id {outside[0]}, and the model's go from 0 to {limit - 1}."
            )
        return ids.tolist()


def _unscored(token_ids: list[int], version: int) -> Response:
    response = response_from_tokens(token_ids, logprobs=np.nan)
    response.entropy[:] = np.nan
    response.versions[:] = version
    return response


def _as_list(given: Any, name: str) -> list[Any]:
    if isinstance(given, str | Mapping | Response) or not isinstance(given, Iterable):
        raise RljaxError(f"Give a list of {name}, even if there is only one.")
    return list(given)
