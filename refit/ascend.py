"""One fit of the first 910, the A2 chips and the 950, in which each borrows from the others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from placesim.api.validation import sampling
from placesim.cost.fitting import holdout
from placesim.cost.fitting.holdout import Outcome
from placesim.cost.fitting.samples import Chip, Sample
from placesim.frontends.traces import Row
from placesim.hardware import Figure, Profile
from placesim.hardware.loader import changed_profile, published_profile
from placesim.ir import Graph, Op
from placesim.lowering.target import Target
from placesim.names import by_name
from placesim.targets import target_of
from placesim.targets.ascend.knobs import KNOBS
from refit import ascend_data as data
from refit.ascend_data import B1, B2, B3, B4, FIRST, LLM_CHIP, PR950
from refit.shipping import shipped

BUILT_IN = (FIRST, B1, B2, B3, B4, PR950)
FITTED_AS = {FIRST: FIRST, PR950: PR950, **dict.fromkeys((B1, B2, B3, B4, LLM_CHIP), B2)}
"""The chip whose factors each chip shares. The A2 chips differ only in what the terms model."""
FRAMEWORK, GEMM, ATTENTION, LADDERS = "Framework ops", "GEMM sweep", "Attention sweep", "Ladders"
CONVS = "Framework convs"
# An assumption: each generation has kernels of its own.
_UNLIKENESS = 0.6
# The attention sweep has ten times the shapes of all the traces, and would outweigh them.
_EVERY_NTH = 11
_HARDWARE_TERMS = by_name(
    {
        "matrix_compute hbm_reads index_lookups scalar_compute bursts": True,
        """hbm_writes hbm_waits l2_traffic l0_loads core_reads core_writes core_starts
        aliased_rows pipeline_fill stalls""": False,
    }
)
"""The terms that only the hardware sets, each with whether the profile cites its rate."""


@cache
def published(chip: str, mode: str = "graph") -> Target:
    """Return the target for a chip at its published rates."""
    changes = {"rules.mode": Figure(mode)}
    if chip == LLM_CHIP:
        chip, changes = B4, changes | {"rules.clock_ghz": Figure(1.65)}
    profile = published_profile(chip)
    is_usual = len(changes) == 1 and mode == "graph"
    return target_of(profile if is_usual else changed_profile(profile, changes))


def chips() -> dict[str, Chip]:
    """Return the chips that the fit starts from."""
    return {
        name: Chip(published(name).profile, ("ascend",), _UNLIKENESS, _HARDWARE_TERMS)
        for name in dict.fromkeys(FITTED_AS.values())
    }


def samples_of(
    chip: str, rows: Iterable[Row], workload: str, is_scored: bool = True
) -> list[Sample]:
    """Return the samples of some rows that were timed on a chip."""
    return [
        replace(each, chip=FITTED_AS[chip], workload=workload, is_scored=is_scored)
        for each in sampling.sample_ops(published(chip), list(rows))
    ]


def pinned_samples(chip: str, cases: Iterable[tuple[Row, str]]) -> list[Sample]:
    """Return the samples of a ladder, each under the words of its pin."""
    rows = [replace(row, choice=KNOBS.parse(pin)) for row, pin in cases]
    return samples_of(chip, rows, LADDERS, is_scored=False)


def conv_with_conversions(row: Row) -> Sample:
    """Return the sample of a framework's conv on an A2, which is the sum of its kernels."""
    op = row.subject
    assert isinstance(op, Op)
    graph = Graph(op.name, (op,), op.inputs[:1], op.outputs)
    sample = sampling.sample_model(published(B2, "eager"), row, graph)
    parts = sorted(sample.parts, key=lambda part: part.device != sample.device)
    return replace(sample, kind=op.kind, workload=CONVS, parts=tuple(parts), fixed_ms=0.0)


@cache
def traces() -> dict[str, list[Sample]]:
    """Return the samples of each workload's file."""
    return {
        path: samples_of(chip, data.trace(path), workload)
        for workload, (chip, paths) in data.WORKLOADS.items()
        for path in paths
    }


@cache
def benchmarks() -> dict[str, list[Sample]]:
    """Return the benchmarks' samples by file. Sweeps and ladders set no interval and no error."""
    found = {path: samples_of(B2, data.trace(path), GEMM, False) for path in data.GEMMS.values()}
    for path in data.ATTENTION:
        found[path] = samples_of(B2, data.trace(path)[::_EVERY_NTH], ATTENTION, False)
    # They are all that the 950 has, so each op stands for a workload.
    newest = samples_of(
        PR950, (*data.framework_ops(PR950), *_cold(data.framework_convs(PR950))), ""
    )
    found[data.FRAMEWORK_OPS] = [
        *samples_of(B2, data.framework_ops(B2), FRAMEWORK),
        *map(conv_with_conversions, data.framework_convs(B2)),
        *(replace(each, workload=f"{PR950} {each.name}") for each in newest),
    ]
    found[data.ADD_LADDER] = [
        s for chip in (B1, PR950) for s in pinned_samples(chip, data.add_ladder(chip))
    ]
    found[data.MATMUL_LADDER] = pinned_samples(B1, data.matmul_ladder())
    return found


def samples() -> list[Sample]:
    """Return all the samples that are fitted."""
    return [each for some in (*traces().values(), *benchmarks().values()) for each in some]


@cache
def outcome() -> Outcome:
    """Return the fit, with its held-out cases."""
    return holdout.fit(chips(), samples())


@cache
def profile(chip: str) -> Profile:
    """Return a chip's profile as it is shipped."""
    fitted = outcome().profiles[FITTED_AS[chip]]
    return shipped(published(chip).profile, fitted, traces() | benchmarks())


def _cold(rows: Iterable[Row]) -> Sequence[Row]:
    return [
        replace(row, subject=replace(op, attrs={**op.attrs, "reuse_bytes": (-1,) * len(op.inputs)}))
        for row in rows
        if isinstance(op := row.subject, Op)
    ]
