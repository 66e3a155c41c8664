"""What would make a run go wrong, though every row can be read.

The reader only reports these, since it doesn't know what the rows are for. A run refuses them, and
`rljax data show` prints them above the rows.
"""

from typing import Literal, NamedTuple

FaultKind = Literal[
    "media",  # The question needs an image, a video or a sound.
    "unseen column",  # A part of the question wouldn't reach the model.
    "doubtful reading",  # The file can be read in two ways, and nothing in it says which.
    "answer among no options",
]


class Fault(NamedTuple):
    kind: FaultKind
    message: str  # It names the cause and the fix.
