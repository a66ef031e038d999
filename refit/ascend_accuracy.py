"""Held-out predictions of Ascend's kernels, and their tables in docs/accuracy.md."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

from scipy.stats import spearmanr

from placesim.cost.fitting import holdout
from placesim.cost.fitting.samples import Chip, Sample, distinct, predict
from placesim.formatting import format_number, format_ratio
from placesim.hardware import Profile
from placesim.ir import MatmulDims, Op
from refit import ascend, experiments, markdown
from refit import ascend_data as data
from refit.experiments import Prediction, profiles_of, profiles_without

_GEMM_FOLDS = 5

_ERRORS = ("placesim", "Plain roofline")


@cache
def predict_rows(workload: str) -> dict[str, list[Prediction]]:
    """Predict each row of each of a workload's files, with the workload left out."""
    chip, paths = data.WORKLOADS[workload]
    others = (
        each
        for name, (other, its_paths) in data.WORKLOADS.items()
        if name != workload and ascend.FITTED_AS[other] == ascend.FITTED_AS[chip]
        for path in its_paths
        for each in _plain(other, path)
    )
    ours, plain = _without(lambda each: each.workload == workload), _roofline(others)
    return {path: _paired(ours, plain, ascend.traces()[path], _plain(chip, path)) for path in paths}


def predict_kernels(workload: str) -> list[Prediction]:
    """Predict each distinct kernel of a workload that is left out, at the median of its repeats."""
    every = [each for pairs in predict_rows(workload).values() for each in pairs]
    by_parts = {each.sample.parts[0].work: each for each in every}
    return [
        replace(by_parts[sample.parts[0].work], sample=sample)
        for sample in distinct(each.sample for each in every)
    ]


@cache
def predict_gemms() -> dict[str, list[Prediction]]:
    """Predict each row of the two GEMM sweeps, with the shape of its weights left out of both."""
    every = [
        (name, each) for name, path in data.GEMMS.items() for each in ascend.benchmarks()[path]
    ]
    shapes = {id(each): _weights(data.GEMMS[name], each) for name, each in every}
    folds = holdout.folds_by([each for _, each in every], lambda s: shapes[id(s)], _GEMM_FOLDS)
    fold_of = {id(each): fold for (_, each), fold in zip(every, folds, strict=True)}
    found: dict[str, list[Prediction]] = {name: [] for name in data.GEMMS}
    for fold in range(_GEMM_FOLDS):
        ours = _without(lambda each, fold=fold: fold_of.get(id(each)) == fold)  # type: ignore[misc]
        for name, path in data.GEMMS.items():
            pairs = list(zip(ascend.benchmarks()[path], _plain(data.B2, path), strict=True))
            plain = _roofline(other for each, other in pairs if fold_of[id(each)] != fold)
            own, others = zip(
                *(pair for pair in pairs if fold_of[id(pair[0])] == fold), strict=True
            )
            found[name] += _paired(ours, plain, own, others)
    return found


@cache
def predict_ladders() -> dict[str, list[Prediction]]:
    """Predict each ladder's cases, by a fit that has seen no ladder."""
    profiles, adds = (
        _without(lambda s: s.workload == ascend.LADDERS),
        ascend.benchmarks()[data.ADD_LADDER],
    )
    found = {
        "Add on a 910B1": [each for each in adds if each.chip == data.B2],
        "Add on a 950PR": [each for each in adds if each.chip == data.PR950],
        "Matmul on a 910B1": ascend.benchmarks()[data.MATMUL_LADDER],
    }
    return {
        name: [Prediction(each, predict(profiles[each.chip], each)) for each in samples]
        for name, samples in found.items()
    }


def _without(is_left_out: Callable[[Sample], bool]) -> dict[str, Profile]:
    return profiles_without(ascend.chips(), ascend.samples(), is_left_out)


def _weights(path: str, sample: Sample) -> str:
    op = data.trace(path)[sample.row - 1].subject
    assert isinstance(op, Op)
    assert isinstance(op.dims, MatmulDims)
    return f"{op.dims.n:06} {op.dims.k:06}"


@cache
def _plain(chip: str, path: str) -> list[Sample]:
    subjects = {row.number: row.subject for row in data.trace(path)}
    samples, profile = (ascend.traces() | ascend.benchmarks())[path], ascend.published(chip).profile
    return [experiments.with_roofline_terms(profile, each, subjects[each.row]) for each in samples]


def _roofline(samples: Iterable[Sample]) -> dict[str, Profile]:
    chips = {name: Chip(chip.profile) for name, chip in ascend.chips().items()}
    return profiles_of(chips, distinct(samples))


def _paired(
    ours: dict[str, Profile],
    plain: dict[str, Profile],
    samples: Sequence[Sample],
    others: Sequence[Sample],
) -> list[Prediction]:
    return [
        Prediction(each, predict(ours[each.chip], each), predict(plain[each.chip], other).time_ms)
        for each, other in zip(samples, others, strict=True)
    ]


def tables() -> dict[str, str]:
    """Return Ascend's Markdown tables, by the names in their marks."""
    gemms = predict_gemms()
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
                for name, pairs in predict_ladders().items()
            ),
        ),
        "ascend-folds": markdown.table(
            ("Timings", "Cases", "Median error", "In 90% interval"), 1, _folds()
        ),
    }


def workloads() -> str:
    """Return the table of the A2 traces."""
    header = ("Workload left out", "Distinct kernels", *_ERRORS, "Every row", "Total")
    return markdown.table(header, 1, _workload_rows())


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


def _workload_rows() -> Iterator[Sequence[str]]:
    names = of_chips(is_first=False)
    for title, some in {**{name: [name] for name in names}, "**All**": names}.items():
        kernels = [each for name in some for each in predict_kernels(name)]
        rows = [each for name in some for pairs in predict_rows(name).values() for each in pairs]
        total = f"{ratios(rows)[0]:.2f}x" if len(some) == 1 else ""
        yield title, *markdown.compared(kernels), markdown.median_error(rows), total


def _totals() -> str:
    runs = {
        Path(path).name.partition(".")[0]: pairs
        for name in of_chips(is_first=True)
        for path, pairs in predict_rows(name).items()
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
