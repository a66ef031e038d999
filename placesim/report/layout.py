"""The pieces that terminal pages are made of. Text from a user's file never becomes markup."""

import io
import re
from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

# Control characters, and the marks that reorder or break lines in Unicode.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Cell = str | Text


def printable(words: str) -> str:
    """The text with each character that could steer a terminal spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], words)


def text(words: str, style: str = "") -> Text:
    """Literal text."""
    return Text(printable(words), style=style)


def clipped(words: str, width: int) -> str:
    """A long name with its middle left out, since both ends of a name tell something."""
    keep = (width - 3) // 2
    return words if len(words) <= width else f"{words[: width - 3 - keep]}...{words[-keep:]}"


def table(aligns: str, rows: Iterable[Sequence[Cell]], header: Sequence[str] = ()) -> Table:
    """A borderless table. A column is 'l'eft or 'r'ight, or left and may 'w'rap or be 'c'ut."""
    grid = Table(
        box=None, padding=(0, 2, 0, 0), pad_edge=False, show_header=bool(header), header_style="dim"
    )
    for index, align in enumerate(aligns):
        grid.add_column(
            text(header[index]) if header else "",
            justify="right" if align == "r" else "left",
            no_wrap=align in "lr",
            overflow="crop" if align == "c" else "fold",
        )
    for row in rows:
        grid.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


def section(title: str, *body: RenderableType) -> Group:
    """A heading with indented contents, after a blank line."""
    return Group(Text(), text(title, "bold"), Padding(Group(*body), (0, 0, 0, 2), expand=False))


def remarks(notes: Iterable[str], warnings: Iterable[str]) -> list[RenderableType]:
    """Notes and warnings, after a blank line. Nothing if there are none."""
    rows = [(text("Note", "dim"), note) for note in notes]
    rows += [(text("Warning", "yellow"), warning) for warning in warnings]
    return [Text(), table("lw", rows)] if rows else []


def as_string(page: RenderableType, width: int) -> str:
    """A page as plain text."""
    buffer = io.StringIO()
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(page)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
