"""Whether a model fits, and where it stops if not."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from placesim import words
from placesim.analysis.result import MemoryUse
from placesim.devices.family import Failure
from placesim.report.layout import Cell, section, table, text

_MOST_FAILURES = 3


def verdict(fits: bool | None) -> Text:
    """'fits', or a warning in red."""
    return text("fits", "green") if fits else text("DOES NOT FIT", "bold red")


def memory_line(use: MemoryUse) -> Text:
    """One memory's peak against its size."""
    line = text(
        f"{use.device} {use.level}: peak {words.size(use.peak_bytes or 0)} of "
        f"{words.size(use.capacity_bytes)}{' a core' * use.per_core}, "
    )
    return line.append_text(verdict(use.fits))


def failures(found: Sequence[Failure]) -> Iterator[RenderableType]:
    """The first few, each with its way out."""
    rows: list[tuple[Cell, Cell]] = []
    for failure in found[:_MOST_FAILURES]:
        rows.append(
            ("At", text(failure.op, "bold").append_text(text(f": {failure.message}.", "not bold")))
        )
        rows += [(text("Try", "green"), failure.change)] if failure.change else []
    if more := len(found[_MOST_FAILURES:]):
        rows.append(("", f"{more:,} more {'is' if more == 1 else 'are'} in --json."))
    if rows:
        yield section("Where the runtime would stop", table("lw", rows))
