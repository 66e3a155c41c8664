"""Removes the nulls with which Arrow pads conversations and tool schemas.

Parquet files and `datasets` give every object in a column the keys of all the others, as null.
A chat template would write those keys out. In JSON a null is the author's, and it stays.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rljax.data.columns import key
from rljax.data.messages import is_conversation
from rljax.data.tool_calls import function_of

_TEMPLATE_COLUMNS = ("tools", "functions", "template_kwargs", "chat_template_kwargs")
_ALL_FIELDS = "all"

# Where a value has padding: by field for a struct, `_ALL_FIELDS` if unknown, or None for nowhere.
Layout = dict[str, Any] | str | None


class _ArrowRecord(dict[str, Any]):
    """A record as Arrow gave it. A run's fingerprint of its data is of these, with their nulls."""

    layout: dict[str, Layout]


def from_arrow(records: Iterable[Any], schema: Any) -> Iterator[Any]:
    """Notes on each record which of its objects are structs of the `pyarrow.Schema`."""
    layout = {column.name: _layout(column.type) for column in schema}
    for record in records:
        noted = _ArrowRecord(record)
        noted.layout = layout
        yield noted


def from_dataset(records: Iterable[Any]) -> Iterable[Any]:
    """Does the same for a data set of the `datasets` library, and leaves other records alone."""
    schema = getattr(getattr(records, "features", None), "arrow_schema", None)
    return records if schema is None else from_arrow(records, schema)


def removed(record: Any) -> Any:
    """Returns the record without padding in the columns that a chat template is given."""
    if not isinstance(record, Mapping):
        return record
    cleaned = {}
    for name, cell in record.items():
        if isinstance(cell, str | int | float | None):
            continue
        is_array = hasattr(cell, "tolist")  # pandas gives Arrow's lists as arrays.
        if isinstance(record, _ArrowRecord):
            layout = record.layout.get(name)
        elif is_array or _has_padded_schema(record.get("tools")):
            layout = _ALL_FIELDS
        else:
            continue
        if key(name) in _TEMPLATE_COLUMNS or is_conversation(cell.tolist() if is_array else cell):
            cleaned[name] = _without_nulls(cell, layout)
    return {**record, **cleaned} if cleaned else record


def _layout(arrow_type: Any) -> Layout:
    import pyarrow

    if pyarrow.types.is_struct(arrow_type):
        return {field.name: _layout(field.type) for field in arrow_type}
    if isinstance(arrow_type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        return _layout(arrow_type.value_type)  # All the items have one layout.
    return None


def _has_padded_schema(tools: Any) -> bool:
    """No author describes a parameter as null, so such a record was copied out of Arrow."""
    for tool in tools if isinstance(tools, list) else ():
        parameters = function_of(tool).get("parameters") if isinstance(tool, Mapping) else None
        properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
        if isinstance(properties, Mapping) and None in properties.values():
            return True
    return False


def _without_nulls(value: Any, layout: Layout) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if layout is None:
        return value
    if isinstance(value, list):
        return [_without_nulls(item, layout) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        name: _without_nulls(item, layout.get(name) if isinstance(layout, dict) else layout)
        for name, item in value.items()
        if item is not None
    }
