"""Bucket sizes. Arrays are padded to one of a few sizes, so that few programs are compiled."""

from collections.abc import Sequence


def bucket_sizes(smallest: int, largest: int) -> list[int]:
    """Returns smallest, 2·smallest, 4·smallest, ... while below `largest`, and then `largest`."""
    sizes = []
    size = smallest
    while size < largest:
        sizes.append(size)
        size *= 2
    return [*sizes, largest]


def bucket_for(sizes: Sequence[int], size: int) -> int:
    """Returns the smallest bucket that holds `size`. The bucket sizes must be ascending."""
    return next(bucket for bucket in sizes if bucket >= size)


def ceil_div(size: int, unit: int) -> int:
    """Returns size / unit, rounded up."""
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    """Returns the smallest multiple of `unit` that is at least `size`."""
    return size + -size % unit


def round_up_by_doubling(smallest: int, size: int) -> int:
    """Returns the first of smallest, 2·smallest, 4·smallest, ... that is at least `size`."""
    multiple = max(ceil_div(size, smallest), 1)
    doublings = (multiple - 1).bit_length()
    return smallest << doublings


def prompt_bucket(room: int, prompt_tokens: int) -> int:
    """Returns `room` if the prompt fits in it, or else the first of 64, 128, ... that holds it."""
    return room if prompt_tokens <= room else round_up_by_doubling(64, prompt_tokens)
