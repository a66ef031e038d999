"""A sweep's CSV file, which is whole at every moment and which a later run takes up again."""

import csv
import io
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields
from hashlib import sha256
from pathlib import Path
from typing import Any

from placesim import files, words
from placesim.analysis.plain import as_dict
from placesim.analysis.running import setup_of
from placesim.analysis.scenario import Scenario, settings_of
from placesim.analysis.whatifs.outcomes import Outcome
from placesim.errors import PlacesimError
from placesim.formats import plan
from placesim.version import __version__

_LEAST_PAUSE_S = 0.5
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = tuple("=+-@")
_READERS: dict[str, Any] = {
    **dict.fromkeys(("latency_ms", "low_ms", "high_ms", "fallback_pct"), float),
    "basis": {name: name for name in ("measured", "fitted", "spec", "relative")}.__getitem__,
    "fits": {"true": True, "false": False}.__getitem__,
    "peak_bytes": int,
    "warning": lambda text: text[1:] if _cell(text[1:]) == text else text,
}


class Journal:
    """Each row ends in an `id`: a digest of the model, the chip, the settings and the release."""

    def __init__(
        self, path: str | Path, base: Scenario, points: Sequence[Mapping[str, Any]]
    ) -> None:
        files.check_writable(path)
        self.path, self.points = path, points
        timed = (base.total_ms, base._timed and (base._timed.total_ms, settings_of(base._timed)))
        model = _digest(
            [*map(plan.write, filter(None, (base.graph, base.graph.anchor)))],
            timed,
            __version__,
        )
        chips: dict[str, str] = {}
        self.ids = []
        for point in points:
            scenario = base.set(point)
            if (chip := repr((scenario._chip, scenario.kernels))) not in chips:
                chips[chip] = _chip_digest(scenario)
            self.ids.append(_digest(model, chips[chip], settings_of(scenario)))
        self.strangers = 0
        """The rows of the old file that are of no scenario here."""
        self._next_s = 0.0

    def read(self) -> dict[int, Outcome]:
        """The finished rows of an earlier run, by their place. Those that failed are run again."""
        if not files.is_file(Path(self.path)):
            return {}
        try:
            old = list(csv.DictReader(io.StringIO(files.read_text(self.path))))
        except (PlacesimError, csv.Error):
            return {}
        wanted = set(self.ids)
        self.strangers = sum(row.get("id") not in wanted for row in old if row.get("id"))
        found = {row.get("id"): _outcome(row) for row in old}
        return {at: done for at, key in enumerate(self.ids) if (done := found.get(key))}

    def keep(self, outcomes: Mapping[int, Outcome]) -> None:
        """Write the rows so far, unless that was done a moment ago."""
        if (start_s := time.monotonic()) >= self._next_s:
            self.write(outcomes)
            end_s = time.monotonic()
            self._next_s = end_s + max(_LEAST_PAUSE_S, 10 * (end_s - start_s))

    def write(self, outcomes: Mapping[int, Outcome], front: Sequence[bool] = ()) -> None:
        """Replace the file in one step."""
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        names = (*self.points[0], *(each.name for each in fields(Outcome)), "pareto", "id")
        table.writerow(map(_cell, names))
        for at in sorted(outcomes):
            values = (*self.points[at].values(), *as_dict(outcomes[at]).values())
            table.writerow(map(_cell, (*values, front[at] if front else None, self.ids[at])))
        files.write_text(self.path, text.getvalue())


def _digest(*parts: object) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    return "s" + sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:12]


def _chip_digest(scenario: Scenario) -> str:
    try:
        family = setup_of(Scenario(scenario.graph, scenario._chip, kernels=scenario.kernels)).family
    except PlacesimError:
        return ""
    return _digest(family.profile.model_dump_json(), getattr(family, "catalog", None))


def _cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    text = words.printable(str(value).lower() if isinstance(value, bool) else str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _outcome(row: Mapping[str, Any]) -> Outcome | None:
    try:
        known = {key: read(row[key]) for key, read in _READERS.items() if row[key]}
    except (KeyError, ValueError):
        return None
    is_sane = all(0 <= each < 1e300 for each in known.values() if not isinstance(each, str))
    return Outcome(**known) if is_sane and "basis" in known else None
