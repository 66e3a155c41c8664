"""A plug-in's state as JSON, and back bit for bit. Nothing is pickled.

`like` is the state as it began. It supplies the classes that aren't Python's own.
"""

import base64
import contextlib
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax import redaction
from rljax.errors import RljaxError

# A plug-in's state as JSON, and back bit for bit. Nothing is pickled.
#
# `like` is the state as it began. It supplies the classes that aren't Python's own.

_COLLECTIONS: dict[str, Any] = {x.__name__: x for x in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {x.__name__: x for x in (dict, Counter, OrderedDict)}
_FACTORIES: dict[str, Any] = {x.__name__: x for x in (int, float, list, dict, set)}


def encode(value: Any, like: Any, owner: str, path: str = "state") -> Any:
    def inner(item: Any, key: Any) -> Any:
        return encode(item, _at(like, key), owner, f"{path}[{key!r}]")

    kind = type(value).__name__
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {
            "key": inner(jax.random.key_data(value), 0),
            "impl": str(jax.random.key_impl(value)),
        }
    if isinstance(value, np.ndarray | np.generic | jax.Array) and _is_numeric(value.dtype):
        content = base64.b64encode(np.asarray(value).tobytes()).decode()
        kind = "jax" if isinstance(value, jax.Array) else kind
        return {"array": content, "dtype": value.dtype.name, "shape": value.shape, "kind": kind}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (*_COLLECTIONS.values(), deque):
        items = [inner(item, index) for index, item in enumerate(value)]
        return {"items": items, "kind": kind, "most": getattr(value, "maxlen", None)}
    factory = getattr(value, "default_factory", None)
    has_factory = factory in _FACTORIES.values() or isinstance(like, defaultdict)
    if type(value) in _MAPPINGS.values() or (type(value) is defaultdict and has_factory):
        pairs = [(encode(key, None, owner, path), inner(x, key)) for key, x in value.items()]
        return {"pairs": pairs, "kind": kind, "factory": getattr(factory, "__name__", None)}
    leaves, structure = jax.tree.flatten(value)
    if any(leaf is value for leaf in leaves) or isinstance(value, dict):
        found = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {kind}"
        raise RljaxError(
            f"{owner} has {found} in its state, at {path}, which can't be saved. Use numbers, "
            "text, arrays of numbers, and Python's or JAX's containers of those."
        )
    if structure != jax.tree.structure(like):  # type: ignore[operator]
        raise RljaxError(
            f"{owner} has a {kind} at {path} that its first state didn't have in that form, so a "
            "resume couldn't rebuild it. Put it there from the start, or use a dict."
        )
    return {"leaves": [encode(leaf, None, owner, path) for leaf in leaves]}


def decode(saved: Any, like: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    if "key" in saved:
        return jax.random.wrap_key_data(decode(saved["key"], None), impl=saved["impl"])
    if "array" in saved:
        flat = np.frombuffer(base64.b64decode(saved["array"]), jnp.dtype(saved["dtype"]))
        array = flat.reshape(saved["shape"]).copy()
        if saved["kind"] == "jax":
            return jnp.asarray(array)
        return array if saved["kind"] == "ndarray" else array[()]
    if "items" in saved:
        items = [decode(item, _at(like, index)) for index, item in enumerate(saved["items"])]
        return (
            deque(items, saved["most"])
            if saved["kind"] == "deque"
            else _COLLECTIONS[saved["kind"]](items)
        )
    if "pairs" in saved:
        keyed = ((decode(key, None), x) for key, x in saved["pairs"])
        values = {key: decode(x, _at(like, key)) for key, x in keyed}
        if saved["kind"] in _MAPPINGS:
            return _MAPPINGS[saved["kind"]](values)
        return defaultdict(_FACTORIES.get(saved["factory"]) or like.default_factory, values)
    if like is None:
        raise RljaxError("The saved state holds a pytree. Pass one of its structure as `like`.")
    return jax.tree.unflatten(jax.tree.structure(like), [decode(x, None) for x in saved["leaves"]])


def into(old: Any, new: Any) -> Any:
    """`new`, in the containers of `old` where it fits, so that other names for those still hold."""
    if type(old) is not type(new):
        return new
    if (
        isinstance(old, np.ndarray)
        and old.flags.writeable
        and (old.shape, old.dtype) == (new.shape, new.dtype)
    ):
        old[...] = new
    elif isinstance(old, dict | set):
        values: Any = (
            {key: into(old.get(key), x) for key, x in new.items()} if isinstance(old, dict) else new
        )
        old.clear()
        old.update(values)
    elif isinstance(old, list | deque):
        values = [into(_at(old, index), x) for index, x in enumerate(new)]
        old.clear()
        old.extend(values)
    else:
        return new
    return old


def _is_numeric(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_


def _at(like: Any, key: Any) -> Any:
    if isinstance(like, dict):
        return like.get(key)
    return like[key] if isinstance(like, list | tuple) and key in range(len(like)) else None


# Checkpoints what an object plug-in changes on itself, outside its `state`.

_LONGEST_WITH_A_KEY = 10_000  # Characters of JSON. Searching more at every step would be slow.


class Attributes:
    """Tracks the attributes that are made of what `plain_state` can hold.

    Args:
        ignored: objects that are too large to compare at every step, such as the rows.
    """

    def __init__(self, part: Any, ignored: Collection[Any] = ()) -> None:
        self._part = part
        self._ignored = {id(value) for value in ignored}
        self._first = self._encoded()

    def changed(self) -> dict[str, Any]:
        """Returns, as JSON, the attributes that are new or differ from when tracking began."""
        return {
            name: json.loads(text)
            for name, text in self._encoded().items()
            if text != self._first.get(name) and not self._holds_secret(name, text)
        }

    def restore(self, changed: dict[str, Any]) -> None:
        """Puts the object back as it was when `changed` was taken."""
        for name in self.changed().keys() | changed.keys():
            if name not in changed and name not in self._first:
                delattr(self._part, name)
                continue
            saved = changed[name] if name in changed else json.loads(self._first[name])
            value = decode(saved, None)
            setattr(self._part, name, into(getattr(self._part, name, None), value))

    def _holds_secret(self, name: str, text: str) -> bool:
        """A key is never saved, so a resume leaves the plug-in to fetch today's."""
        if len(text) > _LONGEST_WITH_A_KEY:
            return False
        return redaction.REDACTED in repr(redaction.redacted(getattr(self._part, name), name))

    def _encoded(self) -> dict[str, str]:
        encoded = {}
        for name, value in getattr(self._part, "__dict__", {}).items():
            if name != "state" and id(value) not in self._ignored:
                with contextlib.suppress(RljaxError):  # A function, a client or an open file.
                    encoded[name] = json.dumps(encode(value, None, ""))
        return encoded
