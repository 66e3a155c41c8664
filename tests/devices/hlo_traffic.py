"""Counts the bytes that a GPU program's operations read and write, from its optimized HLO."""

import math
import re
from collections import Counter
from typing import NamedTuple

BITS = {"pred": 8, "bf16": 16}
MOVES_NOTHING = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant"}
ELEMENTWISE = {"bitcast", "select", "subtract", "exponential", "multiply", "divide", "convert"}
READS_A_PART = {"gather", "dynamic-slice", "slice"}
# The operand that has the new values. The first is updated in place.
UPDATES = {"scatter": 2, "dynamic-update-slice": 1}


class Operation(NamedTuple):
    name: str
    types: str
    kind: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self):
        arrays = re.findall(r"(\w+)\[([\d,]*)\]", self.types)
        if "__cublas" in self.attributes:  # The second is a workspace.
            arrays = arrays[:1]
        return (
            sum(
                math.prod(map(int, filter(None, shape.split(","))))
                * (BITS.get(dtype) or int(dtype[1:]))
                for dtype, shape in arrays
            )
            // 8
        )

    def called(self, role):
        return re.search(rf"{role}=%([\w.-]+)", self.attributes)[1]


def parse(text):
    """Returns each computation's operations by name, with its root last."""
    computations = {}
    for body in re.split(r"\n(?=(?:ENTRY )?%)", text)[1:]:
        lines = re.findall(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", body)
        computations[re.search(r"%(\S+)", body)[1]] = {
            name: Operation(
                name, types, kind, re.findall(r"%([\w.-]+)", operands) or [operands], rest
            )
            for name, types, kind, operands, rest in lines
        }
    return computations


def of_decode_step(text):
    """Returns the bytes of one step by kind of operation, without attention's cache reads."""
    computations = parse(text)
    (step,) = (
        operations
        for operations in computations.values()
        if any(
            "paged_attention" in x.attributes and x.kind == "custom-call"
            for x in operations.values()
        )
    )
    return traffic(computations, step)


def traffic(computations, operations):
    moved = Counter()
    for operation in (x for x in operations.values() if x.kind not in MOVES_NOTHING):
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
    *_, root = operations.values()

    def uses(name):
        """Yields each user of the value, past any elementwise ones, with its operand."""
        for user in (x for x in operations.values() if name in x.operands):
            yield from (
                uses(user.name) if user.kind in ELEMENTWISE and user != root else [(user, name)]
            )

    def read(parameter):
        parts = 0
        for user, name in uses(parameter.name):
            if user.operands[0] != name or user.kind not in {*READS_A_PART, *UPDATES}:
                return parameter.bytes
            parts += user.bytes if user.kind in READS_A_PART else 0
        return min(parts, parameter.bytes) if any(uses(parameter.name)) else parameter.bytes

    def written(result):
        if result.kind in ("tuple", "bitcast"):
            return sum(written(operations[name]) for name in result.operands)
        if result.kind in UPDATES:
            return operations[result.operands[UPDATES[result.kind]]].bytes
        return result.bytes

    return sum(read(x) for x in operations.values() if x.kind == "parameter") + written(root)
