"""Episodes whose turns are written beforehand, through the real scheduler and with no model."""

import importlib.util
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from rljax.config.fields import Config, EpisodesConfig, RolloutConfig
from rljax.models.tokenizer import PromptFormat, Tokenizer
from rljax.rollout.interfaces import Decoded
from rljax.rollout.scheduler import Scheduler
from rljax.tools.episodes import EpisodeProtocol, EpisodeRunner
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Prompt

CONTROLS = ["<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>"]
CONTROLS += ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# Ours. Like SmolLM3's, it has its own name for the tools, writes no calls, gives each result a
# turn of the user's, and lets the system turn switch thinking off.
LIKE_SMOLLM3 = (
    "{% set is_quiet = '/no_think' in messages[0].content %}"
    "{% set opening = '<|im_start|>assistant\\n' + '<think>\\n\\n</think>\\n' * is_quiet %}"
    "{% if xml_tools %}{{ xml_tools }} Use <tool_call></tool_call>.<|im_end|>{% endif %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ opening }}{% else %}"
    "{{ '<|im_start|>' + m.role.replace('tool', 'user') + '\\n' }}{% endif %}"
    "{{ m.content + '<|im_end|>\\n' }}{% endfor %}{{ opening * add_generation_prompt }}"
)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def echo(text: str) -> str:
    """Says it back.

    Args:
        text: Anything.
    """
    return text


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def published_template(name):
    if name == "smollm3":
        return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text()
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text()


def write_tokenizer(folder, template=None):
    """Its one merge is of "o" and "k", so a text can be sampled in two ways."""
    vocab = [*CONTROLS, *TAGS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ok"]
    backend = Backend(models.BPE({token: i for i, token in enumerate(vocab)}, [("o", "k")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(CONTROLS)
    backend.add_tokens(TAGS)
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    is_llama = "<|eot_id|>" in (template or "")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"bos_token": CONTROLS[2], "eos_token": "<|eot_id|>" if is_llama else "<|im_end|>"}
    settings["pad_token"] = CONTROLS[2]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ends = {"eos_token_id": [CONTROLS.index("<|eom_id|>")] * is_llama}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    return folder


class Sampler:
    """`turn_of(identity, number)` gives a turn's ids. A dispatch draws up to 16 for each slot."""

    ahead = 0

    def __init__(self, slots, turn_of, end_tokens):
        self.slots, self._turn_of, self._ends = slots, turn_of, end_tokens
        self._left, self._turns, self.started = {}, {}, []

    def start(self, slot, identity, prompt, so_far, max_tokens):
        number, begun = self._turns.get(identity, (0, None)) if len(so_far) else (0, None)
        begun = len(so_far) if begun is None else begun
        self._turns[identity] = number, begun
        self._left[slot] = self._turn_of(identity, number)[len(so_far) - begun :][:max_tokens]
        self.started.append((identity, number))
        return 0

    def stop(self, slot):
        del self._left[slot]

    def park(self, slot, identity, length):
        self.stop(slot)
        self._turns[identity] = self._turns[identity][0] + 1, None

    def forget(self, identity):
        pass

    def crowded(self):
        return []

    def dispatch(self, max_steps):
        self._steps = min(max_steps, 16)
        return self._steps

    def collect(self):
        drawn = {slot: ids[: self._steps] for slot, ids in self._left.items()}
        self._left = {slot: ids[self._steps :] for slot, ids in self._left.items()}
        table = np.array([np.pad(ids, (0, 16 - len(ids))) for ids in drawn.values()])
        counts = np.array([len(ids) for ids in drawn.values()])
        ended = np.array([ids[-1] in self._ends for ids in drawn.values()])
        return Decoded(np.array(list(drawn)), counts, table, table * 0.0, table * 0.0, ended)


class Stage:
    """`turns` is a list of texts or ids, or a function from an identity to such a list."""

    def __init__(
        self,
        folder,
        turns,
        *,
        prompt="Q?",
        row_count=1,
        wording=None,
        episodes=None,
        rollout=None,
        **given,
    ):
        config = Config(episodes=EpisodesConfig(**episodes or {}))
        self.toolbox, self._turns = Toolbox.of(config, **given), turns
        is_bare = not json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        self.tokenizer = Tokenizer(folder, template="tools" * is_bare).worded(
            PromptFormat(**wording or {}, tools=self.toolbox.schemas_for)
        )
        self.rows = [{"prompt": prompt} for _ in range(row_count)]
        sizes = {"prompts": 1, "group_size": 1, "max_new_tokens": 2000}
        self.rollout = RolloutConfig(**sizes | (rollout or {}))
        self._script = EpisodeProtocol(self.toolbox, self.tokenizer, self.rows)
        slots = self.rollout.slots or self.rollout.prompts * self.rollout.group_size
        self.sampler = Sampler(slots, self._turn, self.tokenizer.end_tokens)
        self.scheduler = self.new_scheduler()

    def new_scheduler(self):
        prompt = Prompt(0, 0, self.tokenizer.encode(self.rows)[0])
        return Scheduler(
            self.rollout,
            self.sampler,
            lambda number, _: prompt._replace(row=number % len(self.rows)),
            detokenize=self.tokenizer.decode,
            partner=EpisodeRunner([self._script], self.rollout, len(prompt.token_ids) + 64),
        )

    def _turn(self, identity, number):
        turns = self._turns(identity) if callable(self._turns) else self._turns
        turn = turns[min(number, len(turns) - 1)]
        is_text = isinstance(turn, str)
        return [*self.tokenizer.plain_ids(turn), self.tokenizer.eos] if is_text else turn

    def play(self):
        """The first response."""
        self.group, *_ = self.scheduler.take(self.rollout.prompts)
        return self.group.responses[0]

    def texts(self, response, *, written):
        spans = self.tokenizer.spans(response.token_ids, response.written)
        return [text for text, is_written in spans if is_written == written]


def results(response):
    return [message["content"] for message in response.messages if message["role"] != "assistant"]
