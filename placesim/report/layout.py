"""The pieces that terminal pages are made of. Text from a user's file never becomes markup."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from placesim.formatting import printable
from placesim.ir import Uncounted

Cell = str | Text
_MOST_GAPS = 5


def text(words: str, style: str = "") -> Text:
    """Return text in which nothing is markup or a control character."""
    return Text(printable(words), style=style)


def unwrapped(flags: str, indent: int = 0) -> Text:
    """Return flags on one line of any length, so that they paste."""
    line = text(" " * indent).append_text(text(flags, "cyan"))
    line.no_wrap, line.overflow = True, "ignore"
    return line


def table(aligns: str, rows: Iterable[Sequence[Cell]], header: Sequence[str] = ()) -> Table:
    """Return a table without borders. `aligns` has 'l'eft, 'r'ight, 'w'rap or 'c'ut by column."""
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
    """Return a heading with indented contents, after a blank line."""
    return Group(Text(), text(title, "bold"), Padding(Group(*body), (0, 0, 0, 2), expand=False))


def remarks(notes: Iterable[str], warnings: Iterable[str]) -> list[RenderableType]:
    """Return notes and warnings after a blank line, or nothing if there are none."""
    rows = [(text("Note", "dim"), note) for note in notes]
    rows += [(text("Warning", "yellow"), warning) for warning in warnings]
    return [Text(), table("lw", rows)] if rows else []


def uncounted(gaps: Sequence[Uncounted]) -> list[RenderableType]:
    """Return a section on the work that a result lacks, or nothing if it is complete."""
    rows: list[tuple[Cell, Cell]] = []
    for gap in gaps[:_MOST_GAPS]:
        rows += [(text("Gap", "yellow"), gap.message), (text("Fix", "green"), gap.fix)]
    if more := len(gaps[_MOST_GAPS:]):
        rows.append(("", f"{more:,} more {'is' if more == 1 else 'are'} in --json."))
    return [section("Not counted", table("lw", rows))] if rows else []


def wrote(*paths: str | None) -> list[RenderableType]:
    """Return a line that names the files that a command wrote, or nothing if there are none."""
    return [Text(), text(f"Wrote {', '.join(filter(None, paths))}")] if any(paths) else []


def as_string(page: RenderableType, width: int) -> str:
    """Return a page as plain text."""
    buffer = io.StringIO()
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(
        page, crop=False
    )
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
