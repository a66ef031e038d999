"""One fit of Wormhole and Blackhole, in which each borrows from the other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from placesim.api.validation import sampling
from placesim.cost.fitting import holdout
from placesim.cost.fitting.holdout import Outcome
from placesim.cost.fitting.samples import Chip, Sample
from placesim.frontends.traces import Row
from placesim.hardware import Profile
from placesim.hardware.loader import published_profile
from placesim.lowering.target import Target
from placesim.names import by_name
from placesim.targets import target_of
from refit import tenstorrent_data
from refit.shipping import shipped

BOARDS = {"wormhole": ("tt-n150", "tt-n300"), "blackhole": ("tt-p150", "tt-p100a")}
"""The boards of each architecture. The first is fitted, and the others share its factors."""
BENCHMARKS = "benchmarks"
# An assumption: the two architectures run the same kernels, on cores that differ.
_UNLIKENESS = 0.3
_HARDWARE_TERMS = by_name(
    {
        "matrix_compute noc_traffic dram_traffic dram_latency dram_write_latency l1_latency": True,
        """unpacking noc_requests row_addressing dram_pages dram_writing read_congestion
        write_congestion""": False,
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
        board: Chip(published(board).profile, ("tenstorrent",), _UNLIKENESS, _HARDWARE_TERMS)
        for board, *_ in BOARDS.values()
    }


def samples_of(rows: Sequence[Row], workload: str) -> list[Sample]:
    """Return the samples of some rows, each with its place among them as its `row`."""
    own = [replace(row, workload=workload) for row in tenstorrent_data.with_unique_names(rows)]
    return [
        sample
        for chip, (board, *_) in BOARDS.items()
        if (some := [row for row in own if row.chip == chip])
        for sample in sampling.sample_ops(published(board), some)
    ]


@cache
def traces() -> dict[str, list[Sample]]:
    """Return the samples of each model's file."""
    return {
        file: samples_of(tenstorrent_data.trace(file), model)
        for model, files in tenstorrent_data.MODELS.items()
        for file in files
    }


@cache
def benchmarks() -> dict[str, list[Sample]]:
    """Return the benchmarks' samples by file. They set no interval and no error."""
    return {
        path: [replace(each, is_scored=False) for each in samples_of(rows, BENCHMARKS)]
        for path, rows in tenstorrent_data.benchmarks().items()
    }


def samples() -> list[Sample]:
    """Return all the samples that are fitted."""
    return [each for some in (*traces().values(), *benchmarks().values()) for each in some]


@cache
def outcome() -> Outcome:
    """Return the fit, with its held-out cases."""
    return holdout.fit(chips(), samples())


@cache
def profile(board: str) -> Profile:
    """Return a board's profile as it is shipped."""
    [first] = (boards[0] for boards in BOARDS.values() if board in boards)
    files = {f"traces/{file}.csv.gz": some for file, some in traces().items()} | benchmarks()
    return shipped(published(board).profile, outcome().profiles[first], files)
