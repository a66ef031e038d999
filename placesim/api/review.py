"""`review`: all that is known of one scenario, as a page, as Markdown, or as a timeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from placesim import files
from placesim.api.advise import add_advice
from placesim.api.build_result import build_result
from placesim.api.place.optimal import SearchingPipeline
from placesim.api.scenario import Scenario
from placesim.api.tile.planning import plan_tiling
from placesim.config.narrowing import narrow
from placesim.errors import PlacesimError
from placesim.file_kinds import FileKind
from placesim.report import markdown, page, perfetto, summary
from placesim.results.checks import Check, checks_of
from placesim.results.plain_data import as_dict
from placesim.results.simulation import Result
from placesim.results.tiling import Tiling

_KINDS = {
    **dict.fromkeys((".html", ".htm", ""), FileKind.PAGE),
    **dict.fromkeys((".md", ".markdown"), FileKind.SUMMARY),
    ".json": FileKind.TIMELINE,
}


@dataclass(frozen=True, slots=True, repr=False)
class Review:
    """A simulation with its advice, its layouts, and any checks."""

    result: Result
    tiling: Tiling | None
    """None where there are no shapes or no ops, and for a job."""
    checks: tuple[Check, ...]

    def __repr__(self) -> str:
        return f"<Review: {self.verdict}>"

    @property
    def verdict(self) -> str:
        """The outcome in a few sentences."""
        return summary.verdict(self.result)

    @property
    def passed(self) -> bool:
        """Whether every check that was asked for holds."""
        return all(check.passed for check in self.checks)

    def to_html(self) -> str:
        """Return one page that needs no other file and no network."""
        return page.html(self.result, self.tiling, self.checks)

    def to_markdown(self) -> str:
        """Return a short form, for a pull request."""
        return markdown.text(self.result, self.checks)

    def to_trace(self) -> str:
        """Return the timeline as JSON, which Perfetto opens."""
        return perfetto.text(self.result)

    def to_dict(self) -> dict[str, Any]:
        """Return what `placesim report --json` prints: the result, the verdict and the checks."""
        checks = tuple(map(as_dict, self.checks))
        return {"verdict": self.verdict, **self.result.to_dict(), "checks": checks}

    def save(self, path: str | Path) -> None:
        """Write the page to an .html file, Markdown to a .md file, or the timeline to a .json file.

        Raises:
            PlacesimError: For any other ending, or if the file exists and is of another kind.
        """
        forms = {
            FileKind.PAGE: self.to_html,
            FileKind.SUMMARY: self.to_markdown,
            FileKind.TIMELINE: self.to_trace,
        }
        files.write_text(path, forms[kind_for(path)]())


def kind_for(path: str | Path) -> FileKind:
    """Return the form of a review that a name's ending asks for. No ending asks for the page."""
    if (ending := Path(path).suffix.lower()) in _KINDS:
        return _KINDS[ending]
    if files.is_stream(path):
        return FileKind.PAGE
    raise PlacesimError(f"{path}: a review is written as .html, .md or .json, not as {ending}")


def review(
    scenario: Scenario,
    *,
    max_ms: float | None = None,
    require_fit: bool = False,
    require_device: str | None = None,
) -> Review:
    """Simulate a scenario, plan its layouts, look for advice, and hold it to any limits.

    Args:
        scenario: The model, the chip or the system, and the settings.
        max_ms: The most that the latency may be.
        require_fit: Whether the model must fit.
        require_device: A device that every op must run on.

    Raises:
        PlacesimError: For any bad input.
    """
    graph, request = scenario.graph, narrow(scenario)
    if graph.costs:
        raise PlacesimError(f"{graph.name}: it has no shapes. {graph.shapes_from}")
    run = SearchingPipeline().run(request, may_fold=False)
    result = build_result(run)
    checks = tuple(checks_of(result, max_ms, require_fit, require_device))
    has_plan = run.graph.has_shapes and run.graph.ops and not graph.job
    plan = plan_tiling(request, run.pipeline) if has_plan else None
    return Review(add_advice(result, plan=plan), plan[0] if plan else None, checks)
