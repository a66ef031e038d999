"""Held-out predictions of Ascend's kernels, beside those of the plain roofline."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from placesim.cost.fitting import holdout
from placesim.cost.fitting.samples import Chip, Sample, distinct, predict
from placesim.hardware import Profile
from placesim.ir import MatmulDims, Op
from refit import ascend, baseline
from refit import ascend_data as data
from refit.experiments import Prediction, profiles_of, profiles_without

_GEMM_FOLDS = 5


@cache
def rows(workload: str) -> dict[str, list[Prediction]]:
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


def kernels(workload: str) -> list[Prediction]:
    """Predict each distinct kernel of a workload that is left out, at the median of its repeats."""
    every = [each for pairs in rows(workload).values() for each in pairs]
    by_parts = {each.sample.parts[0].work: each for each in every}
    return [
        replace(by_parts[sample.parts[0].work], sample=sample)
        for sample in distinct(each.sample for each in every)
    ]


@cache
def gemms() -> dict[str, list[Prediction]]:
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
def ladders() -> dict[str, list[Prediction]]:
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
    return [baseline.plain(profile, each, subjects[each.row]) for each in samples]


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
