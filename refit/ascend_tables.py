"""The tables of docs/accuracy.md that are about Ascend."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from scipy.stats import spearmanr

from placesim.cost.fitting import holdout
from placesim.cost.fitting.samples import Sample
from placesim.formatting import format_number, format_ratio
from refit import ascend, markdown
from refit import ascend_data as data
from refit import ascend_experiments as experiments
from refit.experiments import Prediction

_ERRORS = ("placesim", "Plain roofline")


def tables() -> dict[str, str]:
    """Return Ascend's Markdown tables, by the names in their marks."""
    gemms = experiments.gemms()
    gemms = gemms | {"**Both**": [each for pairs in gemms.values() for each in pairs]}
    return {
        "ascend-gemm": markdown.table(
            ("Sweep", "Rows", *_ERRORS),
            1,
            ((name, *markdown.compared(some)) for name, some in gemms.items()),
        ),
        "ascend-a2": workloads(),
        "ascend-910a": _totals(),
        "ascend-ladders": markdown.table(
            ("Ladder", "Cases", "Rank correlation", "Median error"),
            1,
            (
                (
                    name,
                    f"{len(pairs)}",
                    f"{rank_correlation(pairs):.2f}",
                    markdown.median_error(pairs),
                )
                for name, pairs in experiments.ladders().items()
            ),
        ),
        "ascend-folds": markdown.table(
            ("Timings", "Cases", "Median error", "In 90% interval"), 1, _folds()
        ),
    }


def workloads() -> str:
    """Return the table of the A2 traces."""
    header = ("Workload left out", "Distinct kernels", *_ERRORS, "Every row", "Total")
    return markdown.table(header, 1, _workloads())


def rank_correlation(pairs: Sequence[Prediction]) -> float:
    """Return Spearman's correlation between the predicted and the measured times."""
    times = ((each.estimate.time_ms, each.sample.measured_ms) for each in pairs)
    return float(spearmanr(*zip(*times, strict=True))[0])


def ratios(pairs: Sequence[Prediction]) -> tuple[float, float]:
    """Return placesim's and the plain roofline's total time, each over the measured one."""
    measured_ms = sum(each.sample.measured_ms for each in pairs)
    ours = sum(each.estimate.time_ms for each in pairs)
    return ours / measured_ms, sum(each.plain_ms or 0 for each in pairs) / measured_ms


def of_chips(is_first: bool) -> list[str]:
    """Return the workloads of the first 910, or those of the A2 chips."""
    return [name for name, (chip, _) in data.WORKLOADS.items() if (chip == data.FIRST) == is_first]


def _workloads() -> Iterator[Sequence[str]]:
    names = of_chips(is_first=False)
    for title, some in {**{name: [name] for name in names}, "**All**": names}.items():
        kernels = [each for name in some for each in experiments.kernels(name)]
        rows = [
            each for name in some for pairs in experiments.rows(name).values() for each in pairs
        ]
        total = f"{ratios(rows)[0]:.2f}x" if len(some) == 1 else ""
        yield title, *markdown.compared(kernels), markdown.median_error(rows), total


def _totals() -> str:
    runs = {
        Path(path).name.partition(".")[0]: pairs
        for name in of_chips(is_first=True)
        for path, pairs in experiments.rows(name).items()
    }
    rows = [
        (
            name,
            format_number(sum(each.sample.measured_ms for each in pairs)),
            *(f"{each:.2f}x" for each in ratios(pairs)),
            markdown.median_error(pairs),
        )
        for name, pairs in runs.items()
    ]
    means = (
        fmean(abs(each - 1) for each in side)
        for side in zip(*map(ratios, runs.values()), strict=True)
    )
    rows.append(("**Mean error**", "", *map(format_ratio, means), ""))
    header = ("Run", "Measured, ms", "placesim", "Plain roofline", "Median error of a row")
    return markdown.table(header, 1, rows)


def _folds() -> Iterator[Sequence[str]]:
    outcome = ascend.outcome()
    groups: dict[str, Callable[[Sample], bool]] = {
        "A2 workloads": lambda s: s.chip == data.B2 and s.workload in data.WORKLOADS,
        "A2 framework ops": lambda s: s.workload == ascend.FRAMEWORK,
        "A2 convs with their TransData, as graphs": lambda s: s.workload == ascend.CONVS,
        "910 workloads": lambda s: s.chip == data.FIRST,
        "950PR framework ops, each op left out": lambda s: s.chip == data.PR950,
        "**All**": lambda s: True,
    }
    found = {
        name: [case for case in outcome.cases if is_in(case[0])] for name, is_in in groups.items()
    }
    found["950PR, with all of its timings left out"] = [
        case for case in outcome.chip_cases if case[0].chip == data.PR950
    ]
    for name, cases in found.items():
        figures = holdout.median_error(cases), holdout.coverage(cases)
        yield name, f"{len(cases):,}", *map(format_ratio, figures)
