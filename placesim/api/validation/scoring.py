"""Predictions against timings and shares, summed up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median

from placesim.api.validation.evidence import Evidence
from placesim.cost.fitting import shares
from placesim.cost.fitting.holdout import Case, coverage, median_error
from placesim.cost.fitting.samples import predict
from placesim.formatting import format_number, list_names, pluralise
from placesim.hardware import Profile
from placesim.ir import Graph
from placesim.results.validation import KindError, Prediction, ShareError, Validation

_ROWS_THAT_TEST_AN_INTERVAL = 5


def validation(evidence: Evidence) -> Validation:
    """Every timing beside its prediction."""
    profile = evidence.family.profile
    by_file = {
        file: [(sample, predict(profile, sample)) for sample in samples]
        for file, samples in evidence.samples.items()
    }
    cases = [case for some in by_file.values() for case in some]
    ops = tuple(_prediction(file, case) for file, some in by_file.items() for case in some)
    measured_ms = sum(op.measured_ms for op in ops)
    return Validation(
        hardware=profile.name,
        complete=not evidence.uncounted,
        uncounted=tuple(evidence.uncounted),
        other_chips=tuple(dict.fromkeys(evidence.other_chips)),
        median_error=median_error(cases) if ops else None,
        total_error=abs(sum(op.predicted_ms for op in ops) / measured_ms - 1) if ops else None,
        coverage=coverage(cases) if ops else None,
        by_kind=by_kind(cases),
        estimator=share_error(profile, evidence.plans.values()),
        notes=(*evidence.notes, *_notes(evidence, cases)),
        warnings=(*evidence.warnings, *mismatch(profile, cases)),
        ops=ops,
    )


def by_kind(cases: Sequence[Case], before: Sequence[Case] = ()) -> tuple[KindError, ...]:
    """The kinds, by their measured time. `before` has the same samples, as first predicted."""
    groups, old = _grouped(cases), _grouped(before)
    ranked = sorted(groups.items(), key=lambda item: -sum(s.measured_ms for s, _ in item[1]))
    return tuple(
        KindError(
            kind=kind,
            rows=len(some),
            median_error=median_error(some),
            coverage=coverage(some),
            median_error_before=median_error(old[kind]) if before else None,
        )
        for kind, some in ranked
    )


def share_error(profile: Profile, plans: Iterable[Graph]) -> ShareError | None:
    """The estimator's error on the plans, if there are any."""
    errors = [
        (abs(predicted / share - 1), op.label or op.name)
        for plan in plans
        for (op, _, share), predicted in zip(
            shares.priced(plan), shares.predicted_pct(profile, plan), strict=True
        )
    ]
    if not errors:
        return None
    worst, name = max(errors)
    middle = median(error for error, _ in errors)
    return ShareError(shares=len(errors), median_error=middle, worst_error=worst, worst_op=name)


def mismatch(profile: Profile, cases: Sequence[Case]) -> Iterator[str]:
    """A warning where most timings lie on one side of a fitted profile's intervals."""
    fitted = [(s.measured_ms, each) for s, each in cases if each.basis == "fitted" and each.time_ms]
    slower = sum(time_ms > each.interval_ms[1] for time_ms, each in fitted)
    faster = sum(time_ms < each.interval_ms[0] for time_ms, each in fitted)
    if len(fitted) >= _ROWS_THAT_TEST_AN_INTERVAL and 2 * max(slower, faster) > len(fitted):
        ratio = format_number(median(time_ms / each.time_ms for time_ms, each in fitted), 2)
        yield (
            f"Most timings are outside the intervals of {profile.name}, at about {ratio} times its "
            "predictions. They may be from another chip, runtime or number of threads."
        )


def in_sample(evidence: Evidence) -> Iterator[str]:
    """A note where the profile seems to have been fitted to this very evidence."""
    fit = evidence.family.profile.fit
    fitted_to = {Path(source.path).name for source in fit.data} if fit and fit.enabled else set()
    for name in (Path(file).name for file in (*evidence.samples, *evidence.plans)):
        if {name, name.removesuffix(".gz")} & fitted_to:
            yield f"The profile was fitted to a file called {name}, so these errors are in sample."


def _grouped(cases: Iterable[Case]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[case[0].kind].append(case)
    return groups


def _prediction(file: str, case: Case) -> Prediction:
    sample, estimate = case
    return Prediction(
        file=file,
        row=sample.row,
        name=sample.name,
        kind=sample.kind,
        measured_ms=sample.measured_ms,
        predicted_ms=estimate.time_ms,
        interval_ms=estimate.interval_ms,
        basis=estimate.basis,
        error=estimate.error(sample.measured_ms),
        covered=estimate.covers(sample.measured_ms),
    )


def _notes(evidence: Evidence, cases: Sequence[Case]) -> Iterator[str]:
    fit = evidence.family.profile.fit
    yield from in_sample(evidence)
    if fit and fit.note and any(estimate.basis == "fitted" for _, estimate in cases):
        yield fit.note
    if unfitted := sum(estimate.basis == "spec" for _, estimate in cases):
        yield f"Predicted from peak rates alone (spec): {pluralise(unfitted, 'row')}."
    if kinds := [sample.kind for sample, each in cases if each.doubt == "unmeasured"]:
        yield f"Of a kind or dtype that the fit never saw: {list_names(kinds)}."
