"""Held-out predictions of Tenstorrent's kernels, and their tables in docs/accuracy.md."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import median

from placesim.api.tile.rows import tie_fraction
from placesim.api.validation import sampling
from placesim.cost.fitting import holdout
from placesim.cost.fitting.samples import Chip, Part, Sample, distinct, predict
from placesim.formatting import format_ratio
from placesim.frontends.traces import Row
from placesim.hardware import Figure, Profile
from placesim.hardware.loader import changed_profile
from placesim.ir import Op
from placesim.lowering import cost_classes
from placesim.lowering.counters import KernelCounters, Terms
from placesim.lowering.search_space import Option
from placesim.search.tiling import Threshold
from placesim.targets import target_of
from placesim.targets.tenstorrent.counters import TensixCounters
from refit import markdown, tenstorrent
from refit import tenstorrent_data as data
from refit.experiments import Prediction, profiles_of, profiles_without, work_key

_GEMM_FOLDS = 5
# Where the plain roofline's fit starts from.
_PLAIN_MS_PER_FLOP, _PLAIN_MS_PER_BYTE = 1e-9, 1e-7

_ARCHITECTURES = {"tt-p150": "Blackhole", "tt-n150": "Wormhole"}
_CLOSE = 1.1


@dataclass(frozen=True, slots=True)
class Total:
    """How the predicted sum of some rows compares with the measured sum."""

    seen_ratio: float
    """Predicted over measured, for the classes of kernel that the fit had."""
    excluded_share: float
    ratio: float


@dataclass(frozen=True, slots=True)
class TimedConfigs:
    """The times of one matmul's timed configs, and of the one that the planner chooses."""

    choices: int
    chosen_ms: float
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
def predict_ops(model: str) -> list[Prediction]:
    """Predict a model's distinct kernels, with its files left out."""
    intervals = {work_key(sample): each for sample, each in tenstorrent.outcome().cases}
    chips = {
        name: Chip(chip.profile, chip.groups, 1.0) for name, chip in tenstorrent.chips().items()
    }
    others = (each for each in tenstorrent.outcome().samples if each.workload != model)
    plain, pairs = profiles_of(chips, [_to_roofline(each) for each in others if each.is_scored]), []
    for sample in distinct(
        each for file in data.MODELS[model] for each in tenstorrent.traces()[file]
    ):
        estimate, theirs = predict(without(model)[sample.chip], sample), intervals[work_key(sample)]
        low, high = (end / theirs.time_ms * estimate.time_ms for end in theirs.interval_ms)
        plain_ms = predict(plain[sample.chip], _to_roofline(sample)).time_ms
        pairs.append(Prediction(sample, replace(estimate, interval_ms=(low, high)), plain_ms))
    return pairs


def predict_rows(model: str, files: Iterable[str]) -> list[Prediction]:
    """Predict every row of some of a model's files, with the model left out."""
    own = (each for file in files for each in tenstorrent.traces()[file])
    return [Prediction(each, predict(without(model)[each.chip], each)) for each in own]


def compare_totals(model: str, files: Iterable[str]) -> Total:
    """Compare the predicted and measured sums of a model's files, with the model left out."""
    seen = {
        each.parts[0].work.cost_class for each in tenstorrent.samples() if each.workload != model
    }
    every = predict_rows(model, files)
    known = [each for each in every if each.sample.parts[0].work.cost_class in seen]
    measured_ms, known_ms = (
        sum(each.sample.measured_ms for each in some) for some in (every, known)
    )
    predicted_ms, seen_ms = (sum(each.estimate.time_ms for each in some) for some in (every, known))
    return Total(seen_ms / known_ms, 1 - known_ms / measured_ms, predicted_ms / measured_ms)


def predict_old_rows(model: str) -> list[Prediction]:
    """Predict a trace of 2024, by profiles that have seen no file of its model."""
    found = (each for file in data.OLD_MODELS[model] for each in data.trace(file))
    samples = tenstorrent.samples_of(list(found), model)
    return [Prediction(each, predict(without(model)[each.chip], each)) for each in samples]


@cache
def predict_halves(model: str, file: str) -> list[Prediction]:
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
def predict_gemms() -> list[Prediction]:
    """Predict each row of the GEMM report, with its shape left out in every dtype and config."""
    samples = tenstorrent.benchmarks()[data.GEMM]
    folds, pairs = holdout.folds_by(samples, lambda each: each.name, _GEMM_FOLDS), []
    for fold in range(_GEMM_FOLDS):
        own = [each for each, its in zip(samples, folds, strict=True) if its == fold]
        profiles = fitted_without(lambda each, names={s.name for s in own}: each.name in names)  # type: ignore[misc]
        pairs += [Prediction(each, predict(profiles[each.chip], each)) for each in own]
    return pairs


@cache
def score_choices() -> dict[str, TimedConfigs]:
    """Return the planner's config for each matmul, whose rows are left out of the fit."""
    cases: dict[str, list[tuple[Row, bool]]] = defaultdict(list)
    for path in data.DRAM_SHARDED[:3]:
        for cells in data.table(path):
            for row in data.decode_matmuls(cells):
                assert isinstance(row.subject, Op)
                sweep = path.removeprefix("sweeps/dram_sharded_").rpartition("_")[0]
                name = f"{sweep} | {row.name} {row.subject.inputs[1].dtype}"
                cases[name].append((row, cells.get("is_compiler_choice") == "True"))
    found = {
        name: _choose_config(_fit_without_shape(timed[0][0].name), timed)
        for name, timed in cases.items()
    }
    reported = [
        (row, "DRAM out=DRAM core_grid=none" in row.name) for row in data.reported_matmuls("56976")
    ]
    profile = changed_profile(tenstorrent.profile("tt-p150"), {"rules.grid": Figure("12x10")})
    return found | {"tt-metal#56976 | 1024x5376x5376 bf16": _choose_config(profile, reported)}


@cache
def _fit_without_shape(shape: str) -> Profile:
    return fitted_without(lambda sample: sample.name == shape)["tt-p150"]


def _choose_config(profile: Profile, timed: Sequence[tuple[Row, bool]]) -> TimedConfigs:
    """Choose among timed configs as the search does, where a marked default wins a tie."""
    threshold = Threshold(tie_fraction(tenstorrent.profile("tt-p150")))
    samples = sampling.sample_ops(
        target_of(profile), list(data.with_unique_names([row for row, _ in timed]))
    )
    scores = [
        (
            threshold.score_ms(Option(predict(profile, each).time_ms, 0, (), (), is_default)),
            each.measured_ms,
        )
        for each, (_, is_default) in zip(samples, timed, strict=True)
    ]
    times_ms = [row.time_ms for row, _ in timed]
    # Of equal scores the slowest counts, so that no measurement helps.
    _, chosen_ms = min(scores, key=lambda each: (each[0], -each[1]))
    return TimedConfigs(len(timed), chosen_ms, min(times_ms), max(times_ms))


def _to_roofline(sample: Sample) -> Sample:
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


def tables() -> dict[str, str]:
    """Return Tenstorrent's Markdown tables, by the names in their marks."""
    by_model = {model: predict_ops(model) for model in data.MODELS}
    groups: dict[str, list[Prediction]] = {}
    for chip, name in _ARCHITECTURES.items():
        own = {model: pairs for model, pairs in by_model.items() if pairs[0].sample.chip == chip}
        groups |= {f"{name} | {model}": pairs for model, pairs in own.items()}
        groups[f"**{name}** | **All**"] = [each for pairs in own.values() for each in pairs]
    header = (
        "Model",
        "File",
        "Rows",
        "Median error",
        "Total, seen kernels",
        "Share left out",
        "Total, all",
    )
    return {
        "tt-ops": markdown.errors(("Chip", "Model left out"), groups),
        "tt-totals": markdown.table(header, 2, _list_total_rows()),
        "tt-old": markdown.table(
            ("Model", "Rows", "Median error", "Total"), 1, _list_old_model_rows()
        ),
        "tt-halves": markdown.table(
            ("File", "Distinct kernels", "Median error"), 1, _list_half_rows()
        ),
        "tt-gemm": markdown.table(
            ("Chip", "Config", "Rows", "Median error", "Against host time"), 2, _list_gemm_rows()
        ),
        "tt-picks": _tabulate_choices(),
    }


def _list_total_rows() -> Iterator[Sequence[str]]:
    for model, files in data.MODELS.items():
        sets = {file: (file,) for file in files} | ({"All three": files} if len(files) > 1 else {})
        for name, some in sets.items():
            rows, total = predict_rows(model, some), compare_totals(model, some)
            ratios = (
                f"{total.seen_ratio:.2f}x",
                f"{total.excluded_share:.0%}",
                f"{total.ratio:.2f}x",
            )
            yield model, name, f"{len(rows):,}", markdown.median_error(rows), *ratios


def _list_old_model_rows() -> Iterator[Sequence[str]]:
    for model in data.OLD_MODELS:
        rows = predict_old_rows(model)
        ratio = sum(each.estimate.time_ms for each in rows) / sum(
            each.sample.measured_ms for each in rows
        )
        yield model, f"{len(rows):,}", markdown.median_error(rows), f"{ratio:.2f}x"


def _list_half_rows() -> Iterator[Sequence[str]]:
    found = {f: predict_halves(model, f) for model, files in data.MODELS.items() for f in files}
    found["**All**"] = [each for pairs in found.values() for each in pairs]
    return (
        (file, f"{len(pairs):,}", markdown.median_error(pairs)) for file, pairs in found.items()
    )


def _list_gemm_rows() -> Iterator[Sequence[str]]:
    records, pairs = data.table(data.GEMM), predict_gemms()
    groups = {
        f"{name} | {config}": [
            each
            for each in pairs
            if (each.sample.chip, records[each.sample.row]["config"]) == (chip, config)
        ]
        for chip, name in _ARCHITECTURES.items()
        for config in ("default", "tuned")
    }
    for name, some in (groups | {"**All** | ": pairs}).items():
        timed = ((each.estimate.time_ms, records[each.sample.row]) for each in some)
        errors = (
            abs(time_ms / float(cells["host_time_avg_ns"]) * 1e6 - 1)
            for time_ms, cells in timed
            if cells["use_trace"] == "True"
        )
        yield (
            name,
            f"{len(some):,}",
            markdown.median_error(some),
            format_ratio(median(errors)),
        )


def _tabulate_choices() -> str:
    choices = score_choices()
    rows = (
        (
            name,
            f"{each.choices}",
            f"{each.chosen_ms / each.fastest_ms:.2f}x",
            f"{each.slowest_ms / each.fastest_ms:.2f}x",
        )
        for name, each in choices.items()
    )
    close = sum(each.chosen_ms <= _CLOSE * each.fastest_ms for each in choices.values())
    header = ("Source", "Product", "Choices", "The pick", "The slowest")
    summary = f"\nThe pick is within 10% of the fastest in {close} of {len(choices)} cases.\n"
    return markdown.table(header, 2, rows) + summary
