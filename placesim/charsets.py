"""Decoding the bytes of a user's file."""

from math import inf
from typing import NamedTuple

# A table has too few words to tell one code page from a hundred others, so only those that the
# vendors' tools and spreadsheets write compete. Latin-1 decodes any bytes at all.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "gbk", "latin_1"]


class Decoded(NamedTuple):
    """A file's text, and how it was encoded."""

    text: str
    encoding: str
    has_byte_order_mark: bool


def decode(data: bytes) -> Decoded:
    """Return the text of any bytes, without a byte order mark. Valid UTF-8 is read as UTF-8."""
    from charset_normalizer import from_bytes

    # Data looks like noise to a detector that is made for prose, so no reading is too noisy.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False)
    best = max(matches, key=lambda match: match.encoding == "utf_8")
    return Decoded(str(best).lstrip("\ufeff"), best.encoding, best.bom)
