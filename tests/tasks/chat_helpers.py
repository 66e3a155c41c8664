"""Builds chat messages, and shows the text that SFT would train on, without loading weights."""

import functools

import rljax
from rljax.config.validation import validate
from rljax.tasks import demonstrations
from rljax.tasks.loading import load_tasks


@functools.cache
def sft_config():
    return validate(rljax.recipe("sft"))


def trained_texts(tokenizer, data, config=None):
    """Returns the text of each row, with the trained tokens in «»."""
    tasks = load_tasks(config or sft_config(), data=data)
    limits = demonstrations.LengthLimits(prompt=10**6, reply=10**6, context=10**6)
    encoded = demonstrations.encode_split(tokenizer, tasks, "train", limits, print)
    texts = []
    for prompt in encoded.prompts:
        reply = encoded.replies[prompt.task, prompt.row]
        spans = tokenizer.spans(reply.token_ids.tolist(), reply.written.tolist())
        marked = "".join(f"«{text}»" if is_trained else text for text, is_trained in spans)
        texts.append(tokenizer.decode_verbatim(prompt.token_ids) + marked)
    return texts


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def tool_result(content, **keys):
    return {"role": "tool", "content": content, **keys}


def tool_call(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool_schema(name, /, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": "Looks it up.", "parameters": parameters}
    return {"type": "function", "function": function}
