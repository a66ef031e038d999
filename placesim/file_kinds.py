"""The kinds of file that placesim writes, told apart by content and never by name."""

import csv
import json
import re
import tomllib
from enum import Enum

from placesim import charsets

_SWEEP_COLUMNS = {"latency_ms", "basis", "pareto", "id"}
_TIMINGS_COLUMNS = {"workload", "op", "input_shapes", "output_shapes", "dtype", "time_us"}
_LONGEST_HEADER = 2**16
_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
# Most PDF files are documents. The comment on the second line is how matplotlib starts a plot.
_PDF_PLOT = re.compile(rb"%PDF-\d\.\d\n%\xac\xdc \xab\xba")
_SVG = re.compile(r"(?s)(?>\s+|<\?.*?\?>|<!--.*?-->|<!DOCTYPE svg.*?>)*<svg\b")
_SUMMARY = re.compile(r"### .* on .*\s+\*\*Verdict\b")


class FileKind(Enum):
    """A kind of output. Its value is what a message calls it."""

    PLAN = "a placesim plan"
    PROFILE = "a chip's profile"
    PAGE = "a page of `placesim report`"
    SUMMARY = "a summary of `placesim report`"
    TIMELINE = "a timeline of `placesim report`"
    SWEEP = "a sweep's CSV file"
    TIMINGS = "a table of timings from `placesim calibrate`"
    PNG = "a PNG picture"
    SVG = "an SVG picture"
    PDF = "a plot in PDF"


def identify(data: bytes) -> FileKind | None:
    """Return the kind of output that a file's bytes are, or None if they are anything else."""
    if data.startswith(_PNG_MAGIC):
        return FileKind.PNG
    if _PDF_PLOT.match(data):
        return FileKind.PDF
    text = charsets.decode(data).text.lstrip()
    if text.startswith("{"):
        return _identify_json(text)
    if text.startswith("<"):
        is_page = re.match(r"(?i)<!doctype html", text) and "<footer>Simulated by placesim" in text
        return FileKind.PAGE if is_page else FileKind.SVG if _SVG.match(text) else None
    if _SUMMARY.match(text):
        return FileKind.SUMMARY
    if sweep_delimiter(text):
        return FileKind.SWEEP
    if _delimiter(text, _TIMINGS_COLUMNS):
        return FileKind.TIMINGS
    return FileKind.PROFILE if _is_profile(text) else None


def sweep_delimiter(text: str) -> str | None:
    """Return the delimiter of a sweep's CSV file, or None if the text is not such a file."""
    return _delimiter(text, _SWEEP_COLUMNS)


def _delimiter(text: str, columns: set[str]) -> str | None:
    lines = text[:_LONGEST_HEADER].lstrip().splitlines()
    for delimiter in ",;\t|":
        header = next(csv.reader(lines, delimiter=delimiter), [])
        if columns <= {name.strip() for name in header}:
            return delimiter
    return None


def _identify_json(text: str) -> FileKind | None:
    # A plan as placesim writes it is known by its start, however large it is.
    if re.match(r'\{\s*"format"\s*:\s*"placesim-plan"', text):
        return FileKind.PLAN
    if '"traceEvents"' in text and re.search(r'"name"\s*:\s*"[^\n]* \(simulated, ', text[:4096]):
        return FileKind.TIMELINE
    try:
        is_plan = '"placesim-plan"' in text and json.loads(text).get("format") == "placesim-plan"
    except (ValueError, RecursionError):
        return None
    return FileKind.PLAN if is_plan else None


def _is_profile(text: str) -> bool:
    try:
        table = tomllib.loads(text) if "format_version" in text else {}
    except (ValueError, RecursionError):
        return False
    is_system = table.get("family") == "system" or "members" in table
    return (
        "format_version" in table and bool({"family", "extends"} & table.keys()) and not is_system
    )
