"""A graph's summary for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from placesim import words
from placesim.analysis.inspection import Summary
from placesim.report.layout import remarks, table, text

_MOST_PORTS = 6


def page(summary: Summary) -> RenderableType:
    """What `placesim inspect` prints."""
    facts = table("lw", _facts(summary))
    return Group(
        text(summary.model, "bold"), Text(), facts, *remarks(summary.notes, summary.warnings)
    )


def _facts(summary: Summary) -> Iterator[tuple[str, str]]:
    types = (name for name, n in summary.op_types.items() for _ in range(n))
    yield "Format", summary.format or "built in Python"
    yield "Ops", f"{summary.op_count:,}: {words.tally(types, 12)}"
    if summary.parameter_elements is None or summary.parameter_bytes is None:
        return
    flops = {group: total for group, total in summary.flops.items() if total}
    parts = ", ".join(f"{group} {words.metric(total)}" for group, total in flops.items())
    yield "FLOPs", f"{words.metric(sum(flops.values()))}: {parts}" if flops else "0"
    stored = words.size(summary.parameter_bytes)
    yield "Parameters", f"{summary.parameter_elements:,}, stored in {stored}"
    for title, ports in (("Inputs", summary.inputs), ("Outputs", summary.outputs)):
        for index, port in enumerate(ports[:_MOST_PORTS]):
            yield "" if index else title, f"{port.name}: {port.dtype} {words.shape(port.shape)}"
        if len(ports) > _MOST_PORTS:
            yield "", f"and {len(ports) - _MOST_PORTS} more"
