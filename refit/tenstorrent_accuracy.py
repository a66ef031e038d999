"""Held-out predictions of Tenstorrent's kernels and models, and their tables in the manual."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
from refit import markdown, tenstorrent, tenstorrent_collectives, tenstorrent_models
from refit import tenstorrent_data as data
from refit.experiments import Prediction, profiles_of, profiles_without, work_key

_GEMM_FOLDS = 3
# Where the plain roofline's fit starts from.
_PLAIN_MS_PER_FLOP, _PLAIN_MS_PER_BYTE = 1e-9, 1e-7

_ARCHITECTURES = {"tt-p150": "Blackhole", "tt-n150": "Wormhole"}
_CLOSE = 1.1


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


def predict_unseen(sample: Sample) -> Prediction:
    """Predict a sample by the fit that has seen nothing of its family."""
    profile = tenstorrent.outcome().without[sample.workload, sample.chip]
    return Prediction(sample, predict(profile, sample))


@cache
def predict_ops() -> list[Prediction]:
    """Predict the models' distinct kernels, each with its family left out."""
    outcome = tenstorrent.outcome()
    chips = {
        name: Chip(each.profile, each.groups, 1.0) for name, each in tenstorrent.chips().items()
    }
    cases = [(sample, estimate) for sample, estimate in outcome.cases if not sample.is_model]
    plain = [_to_roofline(sample) for sample, _ in cases]
    plain_cases = holdout.cross_validate(chips, plain, [each.workload for each in plain])
    pairs = zip(cases, plain_cases, strict=True)
    return [Prediction(*case, other.time_ms) for case, (_, other) in pairs]


@cache
def predict_ops_without_cores() -> list[Prediction]:
    """Predict the same kernels, with no word of how many cores each ran on."""
    unhinted: dict[object, Sample] = {}
    for path, samples in tenstorrent.kernels().items():
        for sample, bare in zip(samples, tenstorrent.kernels(with_cores=False)[path], strict=True):
            unhinted.setdefault(work_key(sample), bare)
    samples = [sample for sample, _ in tenstorrent.outcome().cases if not sample.is_model]
    return [predict_unseen(replace(each, parts=unhinted[work_key(each)].parts)) for each in samples]


def predict_models(path: str) -> list[Prediction]:
    """Predict the whole models of one file, each with its family left out."""
    return list(map(predict_unseen, tenstorrent.models()[path]))


def predict_trace(family: str, file: str) -> list[Prediction]:
    """Predict every row of a trace, with its family left out."""
    samples = tenstorrent.kernels().get(f"traces/{file}.csv.gz")
    return list(map(predict_unseen, samples or tenstorrent.read_trace(file, family).sample()))


def compare_total(pairs: Sequence[Prediction]) -> float:
    """Return the sum of the predicted times over that of the measured ones."""
    predicted_ms = sum(each.estimate.time_ms for each in pairs)
    return predicted_ms / sum(each.sample.measured_ms for each in pairs)


@cache
def predict_halves(family: str, file: str) -> list[Prediction]:
    """Predict each half of a trace's distinct kernels, after a fit to the other half.

    The fit starts from a profile that has not seen the family, as a user's would.
    """
    samples = distinct(tenstorrent.kernels()[f"traces/{file}.csv.gz"])
    chip, pairs = samples[0].chip, []
    for half in (0, 1):
        chips = {chip: Chip(tenstorrent.outcome().without[family, chip])}
        profile = profiles_of(chips, samples[half::2])[chip]
        pairs += [Prediction(each, predict(profile, each)) for each in samples[1 - half :: 2]]
    return pairs


@cache
def predict_collectives() -> dict[str, list[Prediction]]:
    """Predict the benchmarks of collectives on each system, with that system left out."""
    samples, found = tenstorrent.kernels()[tenstorrent_collectives.PATH], {}
    for system in sorted({each.workload for each in samples}):
        profiles = fitted_without(lambda each, left_out=system: each.workload == left_out)  # type: ignore[misc]
        own = (each for each in samples if each.workload == system)
        found[system] = [Prediction(each, predict(profiles[each.chip], each)) for each in own]
    return found


@cache
def predict_gemms() -> list[Prediction]:
    """Predict each row of the GEMM report, with its shape left out in every dtype and config."""
    samples = tenstorrent.kernels()[data.GEMM]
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
    collectives = (
        (system, f"{len(pairs)}", markdown.median_error(pairs), _format_worst(pairs))
        for system, pairs in predict_collectives().items()
    )
    return {
        "tt-graphs": tabulate_graphs(),
        "tt-tuned": tabulate_tuned(),
        "tt-ops": tabulate_ops(),
        "tt-totals": markdown.table(
            ("Family", "File", "Rows", "Median error", "Total", "After `fit`"),
            2,
            _list_total_rows(),
        ),
        "tt-gemm": markdown.table(
            ("Chip", "Config", "Rows", "Median error", "Against host time"), 2, _list_gemm_rows()
        ),
        "tt-picks": _tabulate_choices(),
        "tt-collectives": markdown.table(
            ("System", "Rows", "Median error", "Worst"), 1, collectives
        ),
    }


def tabulate_graphs() -> str:
    """Return the table of the timed graphs, and their errors against every timing of them."""
    pairs, times = predict_models(tenstorrent_models.GRAPHS), tenstorrent_models.list_graph_times()
    every = [
        replace(each, sample=replace(each.sample, measured_ms=time_ms))
        for each in pairs
        for time_ms in times[each.sample.name]
    ]
    return markdown.times(("Graph",), {each.sample.name: each for each in pairs}) + (
        f"\nThe median error is {markdown.median_error(pairs)}, and the worst is "
        f"{_format_worst(pairs)}.\nAgainst all {len(every)} timings of these graphs, on three "
        f"dates and by two optimisers, they are {markdown.median_error(every)} and "
        f"{_format_worst(every)}.\n"
    )


def tabulate_tuned() -> str:
    """Return the table of the hand-tuned models, and how many intervals of all models hold."""
    files = (tenstorrent_models.PUBLISHED, tenstorrent_models.LLMS)
    pairs = [each for path in files for each in predict_models(path)]
    rows = {f"{each.sample.name} | {each.sample.chip}": each for each in pairs}
    every = [*pairs, *predict_models(tenstorrent_models.GRAPHS)]
    scored = [each for each in every if each.sample.is_scored]
    return markdown.times(("Model", "Board"), rows) + (
        f"\nThe intervals hold {count_covered(every)} of the {len(every)} rows of these two "
        f"tables, and {count_covered(scored)} of the {len(scored)} that run as "
        "the vendor's code does.\n"
    )


def count_covered(pairs: Sequence[Prediction]) -> int:
    """Return how many timings are within their intervals."""
    return sum(each.estimate.covers(each.sample.measured_ms) for each in pairs)


def tabulate_ops() -> str:
    """Return the table of the kernels' median errors, by chip and family."""
    pairs = list(zip(predict_ops(), predict_ops_without_cores(), strict=True))
    rows = []
    for chip, name in _ARCHITECTURES.items():
        own = [each for each in pairs if each[0].sample.chip == chip]
        groups = {
            f"{name} | {family}": [each for each in own if each[0].sample.workload == family]
            for family in sorted({each.sample.workload for each, _ in own})
        }
        for label, some in (groups | {f"**{name}** | **All**": own}).items():
            hinted, bare = zip(*some, strict=True)
            count, ours, plain = markdown.compared(hinted)
            held = count_covered(hinted) / len(hinted)
            rows.append(
                (label, count, ours, markdown.median_error(bare), plain, format_ratio(held))
            )
    errors = ("placesim", "Without `CORE COUNT`", "Plain roofline", "In 90% interval")
    return markdown.table(("Chip", "Family left out", "Timings", *errors), 2, rows)


def _format_worst(pairs: Sequence[Prediction]) -> str:
    ratios = (each.estimate.time_ms / each.sample.measured_ms for each in pairs)
    return f"{max(ratios, key=lambda ratio: max(ratio, 1 / ratio)):.2f}x"


def _list_total_rows() -> Iterator[Sequence[str]]:
    for models in (data.MODELS, data.OLD_MODELS):
        for family, file in ((key, each) for key, files in models.items() for each in files):
            rows = predict_trace(family, file)
            halves = predict_halves(family, file) if models is data.MODELS else ()
            errors = markdown.median_error(rows), f"{compare_total(rows):.2f}x"
            yield (
                family,
                file,
                f"{len(rows):,}",
                *errors,
                markdown.median_error(halves) if halves else "",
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
