"""Ladders of sizes. Arrays take their shapes from these, so few programs are ever compiled."""

from collections.abc import Sequence


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def round_up_by_doubling(smallest: int, size: int) -> int:
    """The first of smallest, 2·smallest, 4·smallest, ... that holds `size`."""
    return smallest << (max(ceil_div(size, smallest), 1) - 1).bit_length()


def bucket_sizes(smallest: int, largest: int) -> list[int]:
    """smallest, 2·smallest, 4·smallest, ..., ending with `largest`."""
    rungs = []
    while smallest < largest:
        rungs.append(smallest)
        smallest *= 2
    return [*rungs, largest]


def bucket_for(rungs: Sequence[int], size: int) -> int:
    return next(rung for rung in rungs if rung >= size)


def prompt_bucket(room: int, prompt_tokens: int) -> int:
    """Returns `room` if the prompt fits in it, or else the first of 64, 128, ... that holds it."""
    return room if prompt_tokens <= room else round_up_by_doubling(64, prompt_tokens)
