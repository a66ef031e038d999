"""Fit the figures of an LLM stack to timed requests, and score them with each family left out."""

import atexit
import csv
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from math import exp, log
from operator import getitem
from pathlib import Path
from shutil import rmtree
from statistics import fmean, median
from tempfile import mkdtemp
from typing import Any, Literal, NamedTuple

import tomlkit
from scipy.optimize import least_squares

from placesim import files
from placesim.api.llm.deployment import Deployment, Workload
from placesim.api.llm.sizing import read_model
from placesim.config.llm import Chips
from placesim.cost.fitting.intervals import find_interval
from placesim.formatting import format_ratio
from placesim.hardware import Profile, writer
from placesim.hardware.schema import Uncertainty
from placesim.ir.decoder import Decoder, Split
from refit import DATA, ROOT, markdown

FOLDER = DATA / "llm"
Metric = Literal["token_ms", "ttft_ms", "prefill_ms", "total_ms"]
Figures = dict[str, float]
"""Values of a profile's `llm` table, by their keys in it. They change no kernel."""
KernelFit = Callable[[str, str], Profile | None]
"""Returns a chip's profile as fitted without a family, or None if no kernel was of that family."""

# A miss of more than this logarithm counts linearly, as some published figures are far off.
_OUTLIER = 0.1
# A figure that is e times its start costs as much as one timing that is missed by this logarithm.
_PRIOR = 0.05
_UNKNOWN = Uncertainty(low=0.5, high=2)


@dataclass(frozen=True, eq=False, kw_only=True)
class Timed:
    """One published figure of one request."""

    name: str
    family: str
    group: str
    """The row of the accuracy table that it is counted in."""
    decoder: Decoder
    chip: str
    work: Workload
    split: Split = Split()  # noqa: RUF009
    overrides: Mapping[str, Any] = field(default_factory=dict)
    metric: Metric
    measured_ms: float
    is_fitted: bool = True


class Scored(NamedTuple):
    """A prediction for which nothing was fitted to the timing's own family."""

    timed: Timed
    predicted_ms: float

    @property
    def ratio(self) -> float:
        """The prediction over the measurement."""
        return self.predicted_ms / self.timed.measured_ms

    def is_within(self, factors: Uncertainty) -> bool:
        """Return whether the measurement is in an interval round the prediction."""
        return factors.low <= 1 / self.ratio <= factors.high


def read_table(name: str) -> list[dict[str, str]]:
    """Return the rows of one of the tables of LLM timings."""
    return list(csv.DictReader((FOLDER / name).read_text().splitlines()))


@cache
def read_config(name: str) -> Decoder:
    """Return the model of a config, by its name without the publisher, such as 'Qwen3-14B'."""
    [path] = (FOLDER / "configs").glob(f"*--{name}.config.json")
    return read_model(path).decoder


def predict_ms(timed: Timed, figures: Figures, hw: str | Path | None = None) -> float:
    """Return what `llm` gives for a timing under some figures, by default on the built-in chip."""
    deployment = _deploy(timed, hw or timed.chip)
    deployment.stack.rules = deployment.stack.rules.model_copy(update=figures)
    work = timed.work._replace(batch=1) if timed.metric == "ttft_ms" else timed.work
    if timed.metric == "token_ms":
        return deployment.time_decode(work).time_ms
    steps = work.output - 1 if timed.metric == "total_ms" else 0
    decode_ms = steps * deployment.time_decode(work).time_ms if steps else 0.0
    return deployment.time_prefill(work).time_ms + decode_ms


def fit(
    timings: Iterable[Timed],
    start: Figures,
    find_hw: Callable[[Timed], str | Path | None] = lambda _: None,
) -> Figures:
    """Return the figures that fit best in log space. One model's timings share a weight."""
    rows = [each for each in timings if each.is_fitted]
    alike = Counter((each.decoder.name, each.chip, each.metric) for each in rows)
    weights = [alike[each.decoder.name, each.chip, each.metric] ** -0.5 for each in rows]

    def scale(logs: Iterable[float]) -> Figures:
        return {key: value * exp(by) for (key, value), by in zip(start.items(), logs, strict=True)}

    def find_residuals(logs: Sequence[float]) -> list[float]:
        figures = scale(logs)
        misses = (log(predict_ms(each, figures, find_hw(each)) / each.measured_ms) for each in rows)
        return [
            *(w * miss for w, miss in zip(weights, misses, strict=True)),
            *(_PRIOR * by for by in logs),
        ]

    if not (rows and start):
        return dict(start)
    best = least_squares(find_residuals, [0.0] * len(start), loss="soft_l1", f_scale=_OUTLIER)
    return {key: float(f"{value:.3g}") for key, value in scale(best.x).items()}


def hold_out(timings: Sequence[Timed], start: Figures, kernel_fit: KernelFit) -> list[Scored]:
    """Predict each timing by the stack's figures and the kernels' factors of other families."""
    scored: list[Scored] = []
    for family in dict.fromkeys(each.family for each in timings):

        def find_hw(timed: Timed, family: str = family) -> Path | None:
            return _write_profile(kernel_fit, family, timed.chip)

        figures = fit((each for each in timings if each.family != family), start, find_hw)
        own = (each for each in timings if each.family == family)
        scored += (Scored(each, predict_ms(each, figures, find_hw(each))) for each in own)
    return scored


def find_held_out_interval(scored: Iterable[Scored]) -> Uncertainty:
    """Return the 90% interval of some held-out predictions."""
    return find_interval([-log(each.ratio) for each in scored], _UNKNOWN)


def tabulate(scored: Sequence[Scored], find_factors: Callable[[Scored], Uncertainty]) -> str:
    """Return a Markdown table with the errors of each group. `find_factors` gives an interval."""
    groups: dict[str, list[Scored]] = {}
    for each in scored:
        groups.setdefault(each.timed.group, []).append(each)
    rows = (
        (
            name,
            str(len(some)),
            format_ratio(median(abs(each.ratio - 1) for each in some)),
            *markdown.describe_range([each.ratio for each in some]),
            format_ratio(fmean(each.is_within(find_factors(each)) for each in some)),
        )
        for name, some in groups.items()
    )
    header = ("What", "Timings", "Median error", "Median ratio", "Range", "In 90% interval")
    return markdown.table(header, 1, rows)


def write_stack(stack: str, figures: Figures, intervals: Mapping[str, Uncertainty]) -> str:
    """Return the text of a file of hw_profiles/llm with new values, and all else as it is."""
    document: Any = tomlkit.parse((ROOT / "hw_profiles" / "llm" / f"{stack}.toml").read_text())
    ends = {f"{key}.{end}": value for key, each in intervals.items() for end, value in each}
    for key, value in (figures | ends).items():
        reduce(getitem, key.split("."), document["llm"])["value"] = value
    return tomlkit.dumps(document)


def save_stack(stack: str, text: str) -> None:
    """Replace a file of hw_profiles/llm."""
    files.write_text(ROOT / "hw_profiles" / "llm" / f"{stack}.toml", text)
    print(f"Wrote hw_profiles/llm/{stack}.toml")


@cache
def _deploy(timed: Timed, hw: str | Path) -> Deployment:
    return _deploy_model(timed.decoder, hw, timed.split, tuple(timed.overrides.items()))


@cache
def _deploy_model(
    decoder: Decoder, hw: str | Path, split: Split, overrides: tuple[tuple[str, Any], ...]
) -> Deployment:
    return Deployment(decoder, Chips.of(hw, dict(overrides)), split)


@cache
def _write_profile(kernel_fit: KernelFit, family: str, chip: str) -> Path | None:
    if (profile := kernel_fit(family, chip)) is None:
        return None
    path = Path(mkdtemp()) / f"{chip}.toml"
    atexit.register(rmtree, path.parent)
    path.write_text(writer.write(profile, ""))
    return path
