"""The warnings of `sweep`."""

from placesim.formatting import pluralise
from placesim.ir.diagnostics import Message


def _failed(count: int, total: int, first: str) -> str:
    return f"{count:,} of {pluralise(total, 'scenario')} failed. First: {first}"


def _in_rows(count: int, total: int, text: str) -> str:
    return text if count == total else f"In {pluralise(count, 'scenario')}: {text}"


def _other_rows(path: str, count: int) -> str:
    return (
        f"{path} also keeps {pluralise(count, 'row')} of another model, chip or grid, or of "
        "another release."
    )


MESSAGES: dict[str, Message] = {
    "failed": _failed,
    "in_rows": _in_rows,
    "more_warnings": "The rows have {count:,} more, under `warning`.",
    "other_rows": _other_rows,
}
