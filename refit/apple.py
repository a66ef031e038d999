"""One fit of all of Apple's chips, in which each borrows from its generation and from the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from placesim import load
from placesim.api.validation import refining, sampling
from placesim.cost.fitting import holdout
from placesim.cost.fitting.holdout import Outcome
from placesim.cost.fitting.samples import Chip, Sample
from placesim.hardware import Profile
from placesim.hardware.loader import published_profile
from placesim.hardware.schema import DataSource
from placesim.ir import Graph
from placesim.lowering.target import Target
from placesim.targets import target_of
from refit import DATA, apple_data
from refit.apple_data import Timing

PLAN = "whisper-medium.AudioEncoder.mlcomputeplan.json"
_PLAN_SOURCE = DataSource(
    repository="amraboelela/EnglishSubtitles",
    path="EnglishSubtitles/Models/openai_whisper-medium/AudioEncoder.mlcomputeplan.json",
    commit="2f2e24e213bfc365ac81e1502d85ed60f893adbb",
    rows=511,
)
_BORROWED = (
    "No single op has been timed on this chip. Its costs are borrowed from its generation, so the "
    "interval is wide."
)

timings = cache(apple_data.timings)


@cache
def published(chip: str) -> Target:
    """Return the target for a chip at its published rates."""
    return target_of(published_profile(chip))


def chips() -> dict[str, Chip]:
    """Return the chips that the fit starts from."""
    return {
        chip: Chip(published(chip).profile, ("apple", generation))
        for generation, members in apple_data.GENERATIONS.items()
        for chip in members
    }


@cache
def outcome() -> Outcome:
    """Return the fit, with its held-out cases."""
    return holdout.fit(chips(), map(_make_sample, timings()))


@cache
def plan() -> Graph:
    """Return the compute plan that the estimator is fitted to."""
    return load(DATA / "apple" / "plans" / PLAN)


@cache
def profile(chip: str) -> Profile:
    """Return a chip's profile as it is shipped."""
    has_ops = any(each.chip == chip and not each.is_model for each in outcome().samples)
    sources, note = [*_list_sources(timings()), _PLAN_SOURCE], None if has_ops else _BORROWED
    fitted = refining.with_sources(outcome().profiles[chip], sources, note)
    return refining.with_estimator(fitted, {PLAN: plan()})


def _make_sample(timing: Timing) -> Sample:
    target, row = published(timing.chip), timing.row
    if isinstance(row.subject, Graph):
        sample = sampling.sample_model(target, row, row.subject)
    else:
        [sample] = sampling.sample_ops(target, [row])
    return replace(sample, is_fitted=timing.is_fitted, is_scored=timing.is_scored)


def _list_sources(used: Sequence[Timing]) -> list[DataSource]:
    return [
        DataSource(repository=repository, path=path, commit=commit or None, rows=rows)
        for (repository, path, commit), rows in sorted(Counter(t.source for t in used).items())
    ]
