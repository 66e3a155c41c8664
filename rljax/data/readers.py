"""Files to records, each with its place in the file for error messages."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rljax.errors import RljaxError


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Reads JSON Lines, gzipped or not."""
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        text = content.decode(json.detect_encoding(content))
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise RljaxError(f"Can't read {path} as JSON Lines in UTF-8: {error}") from error
    # Not splitlines(), which also cuts at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            yield f"{path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise RljaxError(
                f"{path}, line {number} isn't JSON ({getattr(error, 'msg', error)}). Each line "
                'must be one object, such as {"prompt": "What is 2 + 3?", "answer": "5"}.'
            ) from error
