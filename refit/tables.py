"""Regenerate the tables of docs/accuracy.md, each between its two marks.

Usage: python -m refit.tables [cpu] [apple] [tenstorrent] [ascend]
"""

import re
from collections.abc import Iterable, Sequence

from placesim import files
from placesim.formatting import format_ratio
from refit import (
    FAMILIES,
    ROOT,
    ascend_accuracy,
    experiments,
    markdown,
    run_for_families,
    tenstorrent_accuracy,
)
from refit.experiments import Prediction

PAGE = ROOT / "docs" / "accuracy.md"
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def tables() -> dict[str, str]:
    """Return the Markdown tables of Apple's chips and the CPU, by the names in their marks."""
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
    worst = max(markdown.error(each) for each in cpu_models)
    shares = experiments.estimator()
    return {
        "summary": markdown.errors(("What", "Left out of the fit"), summary),
        "cpu-models": markdown.times(("Model",), {each.sample.name: each for each in cpu_models})
        + f"\nplacesim's worst error is {format_ratio(worst)}.\n",
        "cpu-ops": markdown.errors(("Kind",), _grouped(cpu_ops, "kind")),
        "ane-kinds": markdown.errors(("Kind",), _grouped(ane, "kind")),
        "ane-chips": markdown.errors(("Chip",), _grouped(ane, "chip")),
        "mobilenet": markdown.times(("Chip", "Left out"), mobilenets),
        "exports": markdown.times(("Workload", "Size"), _by_size(exports)),
        "other-devices": markdown.times(
            ("Workload", "Size"), _by_size(experiments.other_devices())
        ),
        "estimator": markdown.table(
            ("Plan", "Shares", "Median error", "Worst error"),
            1,
            (
                (name, f"{each.shares}", f"{each.median_error:.2%}", f"{each.worst_error:.2%}")
                for name, each in shares.items()
            ),
        ),
    }


def page(families: Sequence[str] = FAMILIES) -> str:
    """Return the page with some families' tables renewed. The CPU's and Apple's go together."""
    makers = {"tenstorrent": tenstorrent_accuracy.tables, "ascend": ascend_accuracy.tables}
    new: dict[str, str] = {}
    for make in dict.fromkeys(makers.get(family, tables) for family in families):
        new |= make()
    return _MARKED.sub(
        lambda mark: mark[1] + new[mark[2]] + mark[3] if mark[2] in new else mark[0],
        PAGE.read_text(),
    )


def _ops(pairs: Iterable[Prediction]) -> list[Prediction]:
    return [each for each in pairs if not each.sample.is_model]


def _grouped(pairs: Sequence[Prediction], field: str) -> dict[str, list[Prediction]]:
    keys = sorted({getattr(each.sample, field) for each in pairs})
    return {key: [each for each in pairs if getattr(each.sample, field) == key] for key in keys}


def _by_size(pairs: Iterable[Prediction]) -> dict[str, Prediction]:
    needless = re.compile(r"whisper-| encoder.*|static Llama 1B | 1x256.*")
    return {
        f"{each.sample.workload} | {needless.sub('', each.sample.name)}": each for each in pairs
    }


if __name__ == "__main__":
    run_for_families(lambda families: files.write_text(PAGE, page(families)))
