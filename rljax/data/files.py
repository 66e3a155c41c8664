"""The files that a path, a folder or a glob names."""

import glob
import re
from pathlib import Path

from rljax.errors import RljaxError

_NOT_DATA = re.compile(
    r"[._~]|(readme|licen[cs]e)\b|(dataset_infos?|state)\.json$|.*\.(md|py|ya?ml|ipynb)$", re.I
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


def find(source: str) -> list[Path]:
    """In natural order, so part 2 comes before part 10. Empty if nothing has that name."""
    path = Path(source).expanduser()
    if path.is_dir():
        found = [
            f for f in path.rglob("*") if not any(map(_NOT_DATA.match, f.relative_to(path).parts))
        ]
        splits = {name for f in found for name in _SPLIT.findall(str(f.relative_to(path)).lower())}
        if "train" in splits and len(splits) > 1:
            raise RljaxError(
                f"{source} holds several splits ({', '.join(sorted(splits))}). "
                f"Name one, as in '{path / '**' / '*train*'}'."
            )
    elif path.exists():
        return [path]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    return sorted(filter(Path.is_file, found), key=_natural)


def _natural(path: Path) -> list[str | int]:
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))
    ]
