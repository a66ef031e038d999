"""Regenerate the tables of docs/accuracy.md, each between its two marks.

Usage: python -m refit.tables
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from placesim import files, words
from refit import ROOT, experiments, run
from refit.experiments import Pair

PAGE = ROOT / "docs" / "accuracy.md"
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_ERRORS = ("Timings", "placesim", "Plain roofline", "In 90% interval")
_TIMES = ("Measured", "placesim", "90% interval", "Plain roofline")


def tables() -> dict[str, str]:
    """Markdown, by the name in the marks."""
    by_workload, by_chip, by_benchmark = map(experiments.apple, ("workload", "chip", "benchmark"))
    cpu_ops, cpu_models = experiments.cpu_ops(), experiments.cpu_models()
    model_ops = experiments.cpu_model_ops()
    ane = _ops(by_workload)
    models = [each for each in by_workload if each.sample.is_model]
    summary = {
        "CPU, whole models | All of them": cpu_models,
        "CPU, ops of real models | All of them": model_ops,
        "CPU, ops of the calibration | Their network": cpu_ops,
        "ANE, single ops | Their benchmark on that chip": ane,
        "ANE, whole models | That model's export on that chip": models,
        "**All of these** | ": [*cpu_models, *model_ops, *cpu_ops, *by_workload],
        "ANE, single ops | Their chip": _ops(by_chip),
        "ANE, single ops | Their benchmark on every chip": _ops(by_benchmark),
    }
    mobilenets = {
        f"{each.sample.chip} | {left_out}": each
        for left_out, pairs in (("The chip", by_chip), ("Both chips' timings", by_benchmark))
        for each in pairs
        if each.sample.workload.startswith("MobileNet")
    }
    exports = (each for each in models if not each.sample.workload.startswith("MobileNet"))
    worst = max(_error(each) for each in cpu_models)
    shares = experiments.estimator()
    return {
        "summary": _errors(("What", "Left out of the fit"), summary),
        "cpu-models": _times(("Model",), {each.sample.name: each for each in cpu_models})
        + f"\nplacesim's worst error is {words.fraction(worst)}.\n",
        "cpu-ops": _errors(("Kind",), _grouped(cpu_ops, "kind")),
        "ane-kinds": _errors(("Kind",), _grouped(ane, "kind")),
        "ane-chips": _errors(("Chip",), _grouped(ane, "chip")),
        "mobilenet": _times(("Chip", "Left out"), mobilenets),
        "exports": _times(("Workload", "Size"), _by_size(exports)),
        "other-devices": _times(("Workload", "Size"), _by_size(experiments.other_devices())),
        "estimator": _table(
            ("Plan", "Shares", "Median error", "Worst error"),
            1,
            (
                (name, f"{each.shares}", f"{each.median_error:.2%}", f"{each.worst_error:.2%}")
                for name, each in shares.items()
            ),
        ),
    }


def page() -> str:
    """The page with its tables renewed."""
    new = tables()
    return _MARKED.sub(lambda mark: mark[1] + new[mark[2]] + mark[3], PAGE.read_text())


def _ops(pairs: Iterable[Pair]) -> list[Pair]:
    return [each for each in pairs if not each.sample.is_model]


def _grouped(pairs: Sequence[Pair], field: str) -> dict[str, list[Pair]]:
    keys = sorted({getattr(each.sample, field) for each in pairs})
    return {key: [each for each in pairs if getattr(each.sample, field) == key] for key in keys}


def _by_size(pairs: Iterable[Pair]) -> dict[str, Pair]:
    needless = re.compile(r"whisper-| encoder.*|static Llama 1B | 1x256.*")
    return {
        f"{each.sample.workload} | {needless.sub('', each.sample.name)}": each for each in pairs
    }


def _error(pair: Pair) -> float:
    return pair.estimate.error(pair.sample.measured_ms)


def _errors(labels: Sequence[str], groups: Mapping[str, Sequence[Pair]]) -> str:
    def cells(pairs: Sequence[Pair]) -> Iterable[str]:
        plain = median(abs((each.plain_ms or 0) / each.sample.measured_ms - 1) for each in pairs)
        covered = sum(each.estimate.covers(each.sample.measured_ms) for each in pairs) / len(pairs)
        return f"{len(pairs):,}", *map(words.fraction, (median(map(_error, pairs)), plain, covered))

    rows = ((name, *cells(pairs)) for name, pairs in groups.items())
    return _table((*labels, *_ERRORS), len(labels), rows)


def _times(labels: Sequence[str], pairs: Mapping[str, Pair]) -> str:
    def cells(pair: Pair) -> Iterable[str]:
        measured_ms = pair.sample.measured_ms
        ours, plain = (
            f"{words.figure(ms)} ({ms / measured_ms:.2f}x)" if ms else ""
            for ms in (pair.estimate.time_ms, pair.plain_ms)
        )
        interval = " to ".join(words.figure(end, 2) for end in pair.estimate.interval_ms)
        interval = interval if pair.estimate.covers(measured_ms) else f"**{interval}**"
        return words.figure(measured_ms), ours, interval, *filter(None, [plain])

    columns = _TIMES if any(each.plain_ms for each in pairs.values()) else (*_TIMES[:2], "Interval")
    rows = ((name, *cells(pair)) for name, pair in pairs.items())
    return _table((*labels, *columns), len(labels), rows)


def _table(header: Sequence[str], labels: int, rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


if __name__ == "__main__":
    run(lambda: files.write_text(PAGE, page()))
