"""Counts the bytes that a GPU program's operations read and write, from its optimized HLO."""

import math
import re
from collections import Counter
from typing import NamedTuple

BITS = {"pred": 8, "bf16": 16}  # Any other type is named by a letter and its bits, like f32.
MOVES_NOTHING = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant"}
ELEMENTWISE = {"bitcast", "select", "subtract", "exponential", "multiply", "divide", "convert"}
READS_A_PART = {"gather", "dynamic-slice", "slice"}
# These update their first operand in place. For each, the index of the operand with the new values.
UPDATES = {"scatter": 2, "dynamic-update-slice": 1}


class Operation(NamedTuple):
    """One line of HLO."""

    name: str
    types: str  # Of its results, such as "bf16[8,128]".
    kind: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self):
        """The size of its results."""
        arrays = re.findall(r"(\w+)\[([\d,]*)\]", self.types)
        if "__cublas" in self.attributes:  # The second is a workspace.
            arrays = arrays[:1]
        bits = 0
        for dtype, shape in arrays:
            elements = math.prod(int(size) for size in shape.split(",") if size)
            bits += elements * (BITS.get(dtype) or int(dtype[1:]))
        return bits // 8

    def called(self, role):
        """Returns the name of the computation that an attribute, such as "body", refers to."""
        return re.search(rf"{role}=%([\w.-]+)", self.attributes)[1]


def decode_step_traffic(text):
    """Returns the bytes of one step by kind of operation, without attention's cache reads."""
    computations = parse(text)
    (step,) = filter(calls_paged_attention, computations.values())
    return traffic(computations, step)


def parse(text):
    """Returns each computation's operations by name, with its root last."""
    computations = {}
    for body in re.split(r"\n(?=(?:ENTRY )?%)", text)[1:]:
        operations = {}
        lines = re.findall(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", body)
        for name, types, kind, arguments, attributes in lines:
            # A parameter or a constant has a literal in place of operands.
            operands = re.findall(r"%([\w.-]+)", arguments) or [arguments]
            operations[name] = Operation(
                name=name, types=types, kind=kind, operands=operands, attributes=attributes
            )
        computations[re.search(r"%(\S+)", body)[1]] = operations
    return computations


def calls_paged_attention(operations):
    return any(
        operation.kind == "custom-call" and "paged_attention" in operation.attributes
        for operation in operations.values()
    )


def traffic(computations, operations):
    """Returns the bytes that one computation reads and writes, by kind of operation."""
    moved = Counter()
    for operation in operations.values():
        if operation.kind in MOVES_NOTHING:
            continue
        label = re.sub(r"\.\d+$", "", operation.name)
        sizes = [operations[name].bytes for name in operation.operands if name in operations]
        if operation.kind == "while":
            trips = int(re.search(r'known_trip_count":\{"n":"(\d+)', operation.attributes)[1])
            body = traffic(computations, computations[operation.called("body")])
            moved[label] += trips * body.total()
        elif operation.kind == "fusion":
            moved[label] += fusion_traffic(computations[operation.called("calls")])
        elif 'name = "paged_attention"' in operation.attributes:
            queries, _keys, _values, *tables = sizes
            moved[label] += queries + sum(tables) + operation.bytes
        else:
            moved[label] += sum(sizes) + operation.bytes
    return moved


def fusion_traffic(operations):
    """Returns the bytes that a fusion reads of its parameters and writes of its results."""
    *_, root = operations.values()

    def uses(name):
        """Yields each user of the value, past any elementwise ones, with its operand."""
        for user in operations.values():
            if name not in user.operands:
                continue
            if user.kind in ELEMENTWISE and user != root:
                yield from uses(user.name)
            else:
                yield user, name

    def bytes_read(parameter):
        """A parameter is read whole, unless it is only sliced, gathered from or updated."""
        all_uses = list(uses(parameter.name))
        if not all_uses:
            return parameter.bytes
        parts = 0
        for user, operand in all_uses:
            if user.operands[0] != operand or user.kind not in {*READS_A_PART, *UPDATES}:
                return parameter.bytes
            if user.kind in READS_A_PART:
                parts += user.bytes
        return min(parts, parameter.bytes)

    def bytes_written(result):
        if result.kind in ("tuple", "bitcast"):
            return sum(bytes_written(operations[name]) for name in result.operands)
        if result.kind in UPDATES:
            return operations[result.operands[UPDATES[result.kind]]].bytes
        return result.bytes

    parameters = [operation for operation in operations.values() if operation.kind == "parameter"]
    return sum(map(bytes_read, parameters)) + bytes_written(root)
