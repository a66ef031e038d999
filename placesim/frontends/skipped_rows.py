"""Records of the work that the readers of tables and traces could not count."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from placesim.formatting import clip, list_names
from placesim.ir.uncounted import Uncounted

MEND_ROW = "Correct each such row, or delete it if it stands for no work."

_MOST_CAUSES = 5
_MOST_PLACES = 8
_LONGEST_CAUSE = 1000


def report_skipped(rows: Iterable[tuple[str, str]], fix: str = MEND_ROW) -> Iterator[Uncounted]:
    """Yield a record for each cause, from pairs of a place and a cause. Late causes share one."""
    places_of = defaultdict(list)
    for place, cause in rows:
        places_of[cause].append(place)
    groups = list(places_of.items())
    if rest := [place for _, places in groups[_MOST_CAUSES:] for place in places]:
        first_cause = groups[_MOST_CAUSES][0]
        cause = first_cause if len(groups) == _MOST_CAUSES + 1 else f"for the first, {first_cause}"
        groups[_MOST_CAUSES:] = [(cause, rest)]
    for cause, places in groups:
        where = list_names(places, _MOST_PLACES)
        why = clip(cause.rstrip("."), _LONGEST_CAUSE)
        yield Uncounted(code="skipped_row", message=f"Skipped {where}: {why}.", fix=fix)


def report_cut(place: str | None) -> Iterator[Uncounted]:
    """Yield the record of a file that ends within the row at `place`, or nothing for None."""
    if place is not None:
        yield Uncounted(
            code="cut_off",
            message=f"The file is cut off in {place}, so whatever followed is missing.",
            fix="Copy or export the whole file again.",
        )


def may_be_wanted(model: str | None, wanted: str | None) -> bool:
    """Return whether a row of `model` may be among those that --model selects.

    None is any model.
    """
    return not (model and wanted) or f"/{model}".lower().endswith(f"/{wanted}".lower())


def report_missing_shares(total_pct: float) -> Iterator[Uncounted]:
    """Yield a record if the ops of a compute plan add up to less than the whole model."""
    if 0 < total_pct < 99:
        yield Uncounted(
            code="skipped_row",
            message=f"The ops' costs add up to {total_pct:.4g}%, not 100%, so work is missing.",
            fix="Export the whole plan again, or add --graph with the model.",
        )
