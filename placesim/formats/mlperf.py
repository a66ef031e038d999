"""Xcode's performance report, X.mlperf/report.json."""

from placesim.errors import PlacesimError
from placesim.formats.source import Source
from placesim.graph import Graph


def recognises(source: Source) -> bool:
    """Whether the text is JSON with a report's results."""
    return "deviceResults" in (source.json or {})


def read(source: Source) -> Graph:
    """The report's ops as a chain, with its measured latency."""
    raise PlacesimError("performance reports are not read")
