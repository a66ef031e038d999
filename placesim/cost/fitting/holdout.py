"""Cross-validated fitting: every timing is also predicted by a fit that did not see it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from placesim.cost.fitting.factors import FittedCorrections
from placesim.cost.fitting.intervals import Residuals
from placesim.cost.fitting.samples import Chips, Estimate, Sample, distinct, predict
from placesim.hardware import Profile
from placesim.hardware.schema import HeldOut

MOST_FOLDS = 10
# An assumption: shapes of one workload are alike, so other workloads miss by this much more.
_WITHIN_ONE_WORKLOAD = 1.2

Case = tuple[Sample, Estimate]


@dataclass(frozen=True, slots=True)
class Outcome:
    """The fitted profiles by name, and how such fits did on what they had not seen."""

    profiles: dict[str, Profile]
    samples: list[Sample]
    left_out: str | None
    """What the folds left out: 'workloads', 'shapes' for a single workload, or None for one timing.
    """
    cases: list[Case]
    chip_cases: list[Case]
    """The held-out cases with each chip left out in turn, if there are several."""
    without: dict[tuple[str, str], Profile]
    """By workload and chip, the profile that has not seen it, if workloads were left out."""


def fit(chips: Chips, timings: Iterable[Sample], most_folds: int = MOST_FOLDS) -> Outcome:
    """Fit the chips' profiles to the timings."""
    samples = distinct(timings)
    chip_cases = []
    if len({sample.chip for sample in samples}) > 1:
        chip_cases = cross_validate(
            chips, samples, folds_by(samples, lambda each: each.chip, len(chips))
        )
    borrowed = Residuals(chip_cases)
    left_out: str | None = "workloads"
    folds, widening = folds_by(samples, lambda each: each.workload, most_folds), 1.0
    if len(set(folds)) == 1:
        left_out = "shapes" if len(samples) > 1 else None
        folds, widening = folds_by(samples, _kind_and_size, MOST_FOLDS), _WITHIN_ONE_WORKLOAD
    unseen = _fit_folds(chips, samples, folds, widening, borrowed) if left_out else []
    cases = [(sample, predict(profile, sample)) for sample, profile in unseen]
    without = {(each.workload, each.chip): it for each, it in unseen if left_out == "workloads"}
    fitted, own = FittedCorrections(chips, samples), Residuals(cases, widening)
    profiles = {
        name: _add_errors(fitted.profile(name, own, borrowed), left_out, cases, chip_cases)
        for name in chips
    }
    return Outcome(profiles, samples, left_out, cases, chip_cases, without)


def cross_validate(
    chips: Chips, samples: Sequence[Sample], folds: Sequence[Hashable]
) -> list[Case]:
    """Predict each sample by a fit of the other folds, with an interval from their residuals."""
    return [(each, predict(profile, each)) for each, profile in _fit_folds(chips, samples, folds)]


def _fit_folds(
    chips: Chips,
    samples: Sequence[Sample],
    folds: Sequence[Hashable],
    widening: float = 1.0,
    borrowed: Residuals | None = None,
) -> list[tuple[Sample, Profile]]:
    """Return each scored sample with a profile whose factors and intervals are from other folds."""
    pairs = list(zip(samples, folds, strict=True))
    scored = [(sample, fold) for sample, fold in pairs if sample.is_scored]
    fits = {
        fold: FittedCorrections(chips, [sample for sample, other in pairs if other != fold])
        for fold in dict.fromkeys(fold for _, fold in scored)
    }

    def build(residuals_of: Callable[[Hashable], Residuals]) -> list[tuple[Sample, Profile]]:
        residuals = {fold: residuals_of(fold) for fold in fits}
        profiles = {
            (fold, chip): fits[fold].profile(chip, residuals[fold], borrowed or residuals[fold])
            for fold, chip in {(fold, sample.chip) for sample, fold in scored}
        }
        return [(sample, profiles[fold, sample.chip]) for sample, fold in scored]

    cases = ((each, predict(profile, each)) for each, profile in build(lambda _: Residuals()))
    bare = list(zip(cases, (fold for _, fold in scored), strict=True))
    return build(lambda fold: Residuals((case for case, its in bare if its != fold), widening))


def median_error(cases: Iterable[Case]) -> float:
    """Return the median error, as a fraction of the measured time."""
    return median(estimate.error(sample.measured_ms) for sample, estimate in cases)


def coverage(cases: Iterable[Case]) -> float:
    """Return the fraction of timings inside their intervals."""
    return fmean(estimate.covers(sample.measured_ms) for sample, estimate in cases)


def folds_by(samples: Sequence[Sample], key: Callable[[Sample], str], most: int) -> list[int]:
    """Return each sample's fold. Groups with one `key` are dealt out in sorted order."""
    keys = list(map(key, samples))
    places = {each: at % most for at, each in enumerate(sorted(set(keys)))}
    return [places[each] for each in keys]


def _kind_and_size(sample: Sample) -> str:
    return f"{sample.kind} {sample.limit_ms:024.12f} {sample.parts[0].work}"


def _add_errors(
    profile: Profile, left_out: str | None, cases: Sequence[Case], chip_cases: Sequence[Case]
) -> Profile:
    """Return the profile with its held-out errors. A chip with no timings gets those of others."""
    assert profile.fit
    devices = dict(profile.fit.devices)
    for device in {sample.device for sample, _ in cases} & devices.keys():
        errors = {}
        for key, is_model in (("op_error", False), ("model_error", True)):
            mine, others = (
                [case for case in some if (case[0].device, case[0].is_model) == (device, is_model)]
                for some in (cases, chip_cases)
            )
            mine = [case for case in mine if case[0].chip == profile.name]
            if chosen := mine or others:
                errors[key] = HeldOut(
                    left_out=str(left_out) if mine else "other chips",
                    cases=len(chosen),
                    median_error=round(median_error(chosen), 3),
                    coverage=round(coverage(chosen), 3),
                )
        devices[device] = devices[device].model_copy(update=errors)
    return profile.model_copy(update={"fit": profile.fit.model_copy(update={"devices": devices})})
