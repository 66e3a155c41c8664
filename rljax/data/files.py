"""The files that a path, a folder or a glob names."""

import glob
import os
import re
from pathlib import Path

from rljax.errors import RljaxError

_NOT_DATA = re.compile(
    r"[._~]|.*\.dropped\.jsonl$|"
    r"(readme|licen[cs]e)\b|(dataset_infos?|state)\.json$|.*\.(md|py|ya?ml|ipynb)$",
    re.I,
)
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])")


def find(source: str) -> list[Path]:
    """In natural order, so part 2 comes before part 10. Empty if nothing has that name."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        inside = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        names = [name for name in inside if not any(map(_NOT_DATA.match, name.parts))]
        if len({bool(_HELD_OUT.search(str(name).lower())) for name in names}) > 1:
            raise RljaxError(
                f"{source} holds several splits, which would be mixed. "
                "Name one split's file or folder, or a glob of its files."
            )
        found = [path / name for name in names]
    elif os.path.exists(path):
        return [path]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    return sorted(filter(Path.is_file, found), key=_natural)


def _natural(path: Path) -> list[str | int]:
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))
    ]
