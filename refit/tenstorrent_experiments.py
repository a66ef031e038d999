"""Held-out predictions of Tenstorrent's kernels, and the planner's picks among timed choices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from placesim.api.tile import rows as choosing
from placesim.api.validation import sampling
from placesim.cost.fitting import holdout
from placesim.cost.fitting.samples import Chip, Part, Sample, distinct, predict
from placesim.frontends.traces import Row
from placesim.hardware import Figure, Profile
from placesim.hardware.loader import changed_profile
from placesim.ir import Op
from placesim.lowering import cost_classes
from placesim.lowering.kernels import KernelCounters, Terms
from placesim.lowering.search_space import Option
from placesim.search.tiling import Bar
from placesim.targets import target_of
from placesim.targets.tenstorrent.counters import TensixCounters
from refit import tenstorrent
from refit import tenstorrent_data as data
from refit.experiments import Prediction, profiles_of, profiles_without, work_key

_GEMM_FOLDS = 5
# Where the plain roofline's fit starts from.
_PLAIN_MS_PER_FLOP, _PLAIN_MS_PER_BYTE = 1e-9, 1e-7


@dataclass(frozen=True, slots=True)
class Total:
    """How the predicted sum of some rows compares with the measured sum."""

    seen_ratio: float
    """Predicted over measured, for the classes of kernel that the fit had."""
    excluded_share: float
    ratio: float


@dataclass(frozen=True, slots=True)
class TimedConfigs:
    """The times of one matmul's timed configs, and of the one that the planner picks."""

    choices: int
    picked_ms: float
    fastest_ms: float
    slowest_ms: float


def fitted_without(is_left_out: Callable[[Sample], bool]) -> dict[str, Profile]:
    """Return each board's profile, fitted without some samples."""
    return profiles_without(tenstorrent.chips(), tenstorrent.samples(), is_left_out)


@cache
def without(model: str) -> dict[str, Profile]:
    """Return the profiles that have seen none of a model's files."""
    return fitted_without(lambda sample: sample.workload == model)


@cache
def ops(model: str) -> list[Prediction]:
    """Predict a model's distinct kernels, with its files left out."""
    intervals = {work_key(sample): each for sample, each in tenstorrent.outcome().cases}
    chips = {
        name: Chip(chip.profile, chip.groups, 1.0) for name, chip in tenstorrent.chips().items()
    }
    others = (each for each in tenstorrent.outcome().samples if each.workload != model)
    plain, pairs = profiles_of(chips, [_plain(each) for each in others if each.is_scored]), []
    for sample in distinct(
        each for file in data.MODELS[model] for each in tenstorrent.traces()[file]
    ):
        estimate, theirs = predict(without(model)[sample.chip], sample), intervals[work_key(sample)]
        low, high = (end / theirs.time_ms * estimate.time_ms for end in theirs.interval_ms)
        plain_ms = predict(plain[sample.chip], _plain(sample)).time_ms
        pairs.append(Prediction(sample, replace(estimate, interval_ms=(low, high)), plain_ms))
    return pairs


def rows(model: str, files: Iterable[str]) -> list[Prediction]:
    """Predict every row of some of a model's files, with the model left out."""
    own = (each for file in files for each in tenstorrent.traces()[file])
    return [Prediction(each, predict(without(model)[each.chip], each)) for each in own]


def total(model: str, files: Iterable[str]) -> Total:
    """Compare the predicted and measured sums of a model's files, with the model left out."""
    seen = {
        each.parts[0].work.cost_class for each in tenstorrent.samples() if each.workload != model
    }
    every = rows(model, files)
    known = [each for each in every if each.sample.parts[0].work.cost_class in seen]
    measured_ms, known_ms = (
        sum(each.sample.measured_ms for each in some) for some in (every, known)
    )
    predicted_ms, seen_ms = (sum(each.estimate.time_ms for each in some) for some in (every, known))
    return Total(seen_ms / known_ms, 1 - known_ms / measured_ms, predicted_ms / measured_ms)


def old_rows(model: str) -> list[Prediction]:
    """Predict a trace of 2024, by profiles that have seen no file of its model."""
    found = (each for file in data.OLD_MODELS[model] for each in data.trace(file))
    samples = tenstorrent.samples_of(list(found), model)
    return [Prediction(each, predict(without(model)[each.chip], each)) for each in samples]


@cache
def halves(model: str, file: str) -> list[Prediction]:
    """Predict each half of a trace's distinct kernels, after a fit to the other half.

    The fit starts from profiles that have not seen the model, as a user's would.
    """
    samples = distinct(tenstorrent.traces()[file])
    chips, pairs = {samples[0].chip: Chip(without(model)[samples[0].chip])}, []
    for half in (0, 1):
        [profile] = profiles_of(chips, samples[half::2]).values()
        pairs += [Prediction(each, predict(profile, each)) for each in samples[1 - half :: 2]]
    return pairs


@cache
def gemms() -> list[Prediction]:
    """Predict each row of the GEMM report, with its shape left out in every dtype and config."""
    samples = tenstorrent.benchmarks()[data.GEMM]
    folds, pairs = holdout.folds_by(samples, lambda each: each.name, _GEMM_FOLDS), []
    for fold in range(_GEMM_FOLDS):
        own = [each for each, its in zip(samples, folds, strict=True) if its == fold]
        profiles = fitted_without(lambda each, names={s.name for s in own}: each.name in names)  # type: ignore[misc]
        pairs += [Prediction(each, predict(profiles[each.chip], each)) for each in own]
    return pairs


@cache
def picks() -> dict[str, TimedConfigs]:
    """Return the planner's pick for each matmul, whose rows are left out of the fit."""
    cases: dict[str, list[tuple[Row, bool]]] = defaultdict(list)
    for path in data.DRAM_SHARDED[:3]:
        for cells in data.table(path):
            for row in data.decode_matmuls(cells):
                assert isinstance(row.subject, Op)
                sweep = path.removeprefix("sweeps/dram_sharded_").rpartition("_")[0]
                name = f"{sweep} | {row.name} {row.subject.inputs[1].dtype}"
                cases[name].append((row, cells.get("is_compiler_choice") == "True"))
    found = {name: _pick(_without_shape(timed[0][0].name), timed) for name, timed in cases.items()}
    reported = [
        (row, "DRAM out=DRAM core_grid=none" in row.name) for row in data.reported_matmuls("56976")
    ]
    profile = changed_profile(tenstorrent.profile("tt-p150"), {"rules.grid": Figure("12x10")})
    return found | {"tt-metal#56976 | 1024x5376x5376 bf16": _pick(profile, reported)}


@cache
def _without_shape(shape: str) -> Profile:
    return fitted_without(lambda sample: sample.name == shape)["tt-p150"]


def _pick(profile: Profile, timed: Sequence[tuple[Row, bool]]) -> TimedConfigs:
    """Pick among timed configs as the search does, where a marked default wins a tie."""
    bar = Bar(choosing.tie_of(tenstorrent.profile("tt-p150")))
    samples = sampling.of_ops(
        target_of(profile), list(data.with_unique_names([row for row, _ in timed]))
    )
    scores = [
        (
            bar.score_ms(Option(predict(profile, each).time_ms, 0, (), (), is_default)),
            each.measured_ms,
        )
        for each, (_, is_default) in zip(samples, timed, strict=True)
    ]
    times_ms = [row.time_ms for row, _ in timed]
    # Of equal scores the slowest counts, so that no measurement helps.
    _, picked_ms = min(scores, key=lambda each: (each[0], -each[1]))
    return TimedConfigs(len(timed), picked_ms, min(times_ms), max(times_ms))


def _plain(sample: Sample) -> Sample:
    """Return a sample with the terms of a roofline that knows only its cores and DRAM bytes."""
    [work] = (part.work for part in sample.parts)
    assert isinstance(work, TensixCounters)
    lanes = (
        {"compute": work.matrix_flops / work.cores * _PLAIN_MS_PER_FLOP},
        {"core_traffic": work.bytes / work.cores * _PLAIN_MS_PER_BYTE},
        {"dram_traffic": work.dram_bytes * _PLAIN_MS_PER_BYTE / 10},
    )
    plain = KernelCounters(
        work.matrix_flops, activation_bytes=work.bytes, cost_class=cost_classes.ANY
    )
    return replace(sample, parts=(Part(sample.device, plain, Terms(lanes, {"dispatch": 1e-3})),))
