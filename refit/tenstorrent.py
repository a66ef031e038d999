"""One fit of Wormhole and Blackhole, in which each borrows from the other."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from placesim.api.validation import sampling
from placesim.cost.fitting import holdout
from placesim.cost.fitting.holdout import Outcome
from placesim.cost.fitting.samples import Chip, Sample
from placesim.frontends.traces import Row
from placesim.hardware import Profile
from placesim.hardware.loader import published_profile
from placesim.ir import Op, Recording
from placesim.lowering.target import Target
from placesim.names import by_name
from placesim.targets import target_of
from placesim.targets.tenstorrent.counters import TensixCounters
from refit import tenstorrent_collectives, tenstorrent_data, tenstorrent_layers, tenstorrent_models
from refit.experiments import profiles_without
from refit.shipping import shipped
from refit.tenstorrent_layers import name_family, record_run

BOARDS = {"wormhole": ("tt-n150", "tt-n300"), "blackhole": ("tt-p150", "tt-p100a")}
"""The boards of each architecture. The first is fitted, and the others share its factors."""
BENCHMARKS = "benchmarks"
# An assumption: the two architectures run the same kernels, on cores that differ.
_UNLIKENESS = 0.3
_HARDWARE_TERMS = by_name(
    {
        "matrix_compute noc_traffic dram_traffic dram_latency dram_write_latency l1_latency": True,
        "ethernet ethernet_latency": False,
        """unpacking noc_requests row_addressing dram_pages dram_writing read_congestion
        write_congestion dram_write_congestion""": False,
    }
)
"""The terms that only the hardware sets, each with whether the profile cites its rate."""


@cache
def published(board: str) -> Target:
    """Return the target for a board at its published rates."""
    return target_of(published_profile(board))


def chips() -> dict[str, Chip]:
    """Return the chips that the fit starts from."""
    return {
        board: Chip(
            published(board).profile,
            ("tenstorrent",),
            _UNLIKENESS,
            _HARDWARE_TERMS,
            has_many_models=True,
        )
        for board, *_ in BOARDS.values()
    }


class Timings(NamedTuple):
    """Some timed kernels of one file."""

    path: str
    family: str
    rows: Sequence[Row]
    recording: Recording | None = None
    is_of_a_model: bool = True
    """A benchmark's rows are fitted, but they set no interval and no error."""

    def sample(self, with_cores: bool = True) -> list[Sample]:
        """Return a sample for each row, with its place among them as its `row`.

        Without cores, no kernel is told how many it ran on.
        """
        rows = tenstorrent_data.with_unique_names(self.rows)
        own = [replace(r if with_cores else _drop_cores(r), workload=self.family) for r in rows]
        found = (
            sample
            for chip, (board, *_) in BOARDS.items()
            if (some := [row for row in own if row.chip == chip])
            for sample in sampling.sample_ops(published(board), some, self.recording)
        )
        if self.path == tenstorrent_data.GEMM:
            found = (_leave_out_last_write(each) for each in found)
        return [replace(each, is_scored=self.is_of_a_model) for each in found]


def _leave_out_last_write(sample: Sample) -> Sample:
    """Return a GEMM's sample as its report timed it: until the engine ends, not the writer."""
    [part] = sample.parts
    work = part.work
    assert isinstance(work, TensixCounters)
    work = replace(work, drained_bytes=work.drained_bytes * work.restarts / (work.restarts + 1))
    terms = published(sample.chip).terms(part.device, work)
    return replace(sample, parts=(replace(part, work=work, terms=terms),))


def _drop_cores(row: Row) -> Row:
    assert isinstance(row.subject, Op)
    attrs = {key: value for key, value in row.subject.attrs.items() if key != "core_count"}
    return replace(row, subject=replace(row.subject, attrs=attrs))


def read_trace(file: str, family: str) -> Timings:
    """Return the kernels of a model's trace, with the grid that it ran on."""
    trace = tenstorrent_data.read_trace(path := f"traces/{file}.csv.gz")
    return Timings(path, family, trace.rows, trace.run.recording if trace.run else None)


def _list_timings() -> Iterator[Timings]:
    for family, files in tenstorrent_data.MODELS.items():
        yield from (read_trace(file, family) for file in files)
    for run, rows in tenstorrent_layers.matmuls().items():
        yield Timings(f"layers/matmuls/{run}.csv", name_family(run), rows, record_run(run))
    for run, rows in tenstorrent_layers.other_ops().items():
        yield Timings(tenstorrent_layers.OPS, name_family(run), rows, record_run(run))
    for path, rows in tenstorrent_data.benchmarks().items():
        yield Timings(path, BENCHMARKS, rows, is_of_a_model=False)
    for system, row in tenstorrent_collectives.read_collectives():
        yield Timings(tenstorrent_collectives.PATH, system, [row], is_of_a_model=False)


@cache
def kernels(with_cores: bool = True) -> dict[str, list[Sample]]:
    """Return the samples of single kernels, by their file."""
    found: dict[str, list[Sample]] = defaultdict(list)
    for timings in _list_timings():
        found[timings.path] += timings.sample(with_cores)
    return found


@cache
def _fit_kernels_without(family: str) -> dict[str, Profile]:
    every = [each for some in kernels().values() for each in some]
    return profiles_without(chips(), every, lambda each: each.workload == family)


@cache
def models() -> dict[str, list[Sample]]:
    """Return the samples of whole models, by their file.

    A tuned model is planned with a profile that has seen no timing of its family.
    """
    found = {tenstorrent_models.GRAPHS: list(tenstorrent_models.sample_graphs())}
    for path in (tenstorrent_models.PUBLISHED, tenstorrent_models.LLMS):
        tuned = tenstorrent_models.sample_tuned(
            path, lambda family, board: _fit_kernels_without(family)[board]
        )
        found[path] = list(tuned)
    return found


def samples_by_file() -> dict[str, list[Sample]]:
    """Return all the samples, by their file."""
    return kernels() | models()


def samples() -> list[Sample]:
    """Return all the samples."""
    return [each for some in samples_by_file().values() for each in some]


@cache
def outcome() -> Outcome:
    """Return the fit, with each family of models left out in turn."""
    return holdout.fit(chips(), samples(), most_folds=len(samples()))


@cache
def profile(board: str) -> Profile:
    """Return a board's profile as it is shipped."""
    [first] = (boards[0] for boards in BOARDS.values() if board in boards)
    fitted = {path: [s for s in some if s.is_fitted] for path, some in samples_by_file().items()}
    return shipped(published(board).profile, outcome().profiles[first], fitted)
