"""The tables of docs/accuracy.md that are about Tenstorrent."""

from collections.abc import Iterator, Sequence
from statistics import median

from placesim.formatting import format_ratio
from refit import markdown
from refit import tenstorrent_data as data
from refit import tenstorrent_experiments as experiments
from refit.experiments import Prediction

_ARCHITECTURES = {"tt-p150": "Blackhole", "tt-n150": "Wormhole"}
_CLOSE = 1.1


def tables() -> dict[str, str]:
    """Return Tenstorrent's Markdown tables, by the names in their marks."""
    by_model = {model: experiments.ops(model) for model in data.MODELS}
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
        "tt-totals": markdown.table(header, 2, _totals()),
        "tt-old": markdown.table(("Model", "Rows", "Median error", "Total"), 1, _old()),
        "tt-halves": markdown.table(("File", "Distinct kernels", "Median error"), 1, _halves()),
        "tt-gemm": markdown.table(
            ("Chip", "Config", "Rows", "Median error", "Against host time"), 2, _gemms()
        ),
        "tt-picks": _picks(),
    }


def _totals() -> Iterator[Sequence[str]]:
    for model, files in data.MODELS.items():
        sets = {file: (file,) for file in files} | ({"All three": files} if len(files) > 1 else {})
        for name, some in sets.items():
            rows, total = experiments.rows(model, some), experiments.total(model, some)
            ratios = (
                f"{total.seen_ratio:.2f}x",
                f"{total.excluded_share:.0%}",
                f"{total.ratio:.2f}x",
            )
            yield model, name, f"{len(rows):,}", markdown.median_error(rows), *ratios


def _old() -> Iterator[Sequence[str]]:
    for model in data.OLD_MODELS:
        rows = experiments.old_rows(model)
        ratio = sum(each.estimate.time_ms for each in rows) / sum(
            each.sample.measured_ms for each in rows
        )
        yield model, f"{len(rows):,}", markdown.median_error(rows), f"{ratio:.2f}x"


def _halves() -> Iterator[Sequence[str]]:
    found = {f: experiments.halves(model, f) for model, files in data.MODELS.items() for f in files}
    found["**All**"] = [each for pairs in found.values() for each in pairs]
    return (
        (file, f"{len(pairs):,}", markdown.median_error(pairs)) for file, pairs in found.items()
    )


def _gemms() -> Iterator[Sequence[str]]:
    records, pairs = data.table(data.GEMM), experiments.gemms()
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


def _picks() -> str:
    picks = experiments.picks()
    rows = (
        (
            name,
            f"{each.choices}",
            f"{each.picked_ms / each.fastest_ms:.2f}x",
            f"{each.slowest_ms / each.fastest_ms:.2f}x",
        )
        for name, each in picks.items()
    )
    close = sum(each.picked_ms <= _CLOSE * each.fastest_ms for each in picks.values())
    header = ("Source", "Product", "Choices", "The pick", "The slowest")
    summary = f"\nThe pick is within 10% of the fastest in {close} of {len(picks)} cases.\n"
    return markdown.table(header, 2, rows) + summary
