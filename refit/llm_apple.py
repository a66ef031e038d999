"""Fit hw_profiles/llm/coreml.toml, and score it with each family of models left out.

No kernel's factor is fitted to a timed decoder, so a fold refits only the stack's figures. The one
figure of the chips that rests on these timings is `rules.kernels.palette_ms`, which only the row
with a table for each channel uses. That row is counted, and docs/accuracy.md says so.

Usage: python -m refit.llm_apple
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

from placesim.hardware.schema import Uncertainty
from refit import llm, markdown, run
from refit import llm_apple_timings as published
from refit.llm import Figures, Scored

_STACK = "coreml"
_START = {"host_ms": 1.0, "coreai_kernel_ms": 0.003}
_INTERVALS = {
    "token_interval": (published.ANE_DECODE,),
    "ttft_interval": (published.ANE_PREFILL,),
    "gpu_token_interval": (published.COREML_DECODE, published.COREAI_DECODE),
    "gpu_ttft_interval": (published.COREML_PREFILL, published.COREAI_PREFILL),
}


@cache
def figures() -> Figures:
    """Return the stack's figures as they are shipped."""
    return llm.fit(published.timings(), _START)


@cache
def held_out() -> list[Scored]:
    """Return each timing with the prediction of a fit that saw none of its family."""
    scored = llm.hold_out(published.timings(), _START, lambda _family, _chip: None)
    return sorted(scored, key=lambda each: published.GROUPS.index(each.timed.group))


@cache
def intervals() -> dict[str, Uncertainty]:
    """Return the 90% intervals, by their keys."""
    return {
        key: llm.find_held_out_interval(each for each in held_out() if each.timed.group in groups)
        for key, groups in _INTERVALS.items()
    }


def find_factors(scored: Scored) -> Uncertainty:
    """Return the interval of a timing's device and phase."""
    device = "gpu_" if scored.timed.overrides["llm.device"] == "gpu" else ""
    return intervals()[f"{device}{scored.timed.metric.removesuffix('_ms')}_interval"]


def text() -> str:
    """Return the stack's file with its fitted figures."""
    return llm.write_stack(_STACK, figures(), intervals())


def tables() -> dict[str, str]:
    """Return the tables of docs/accuracy.md by the names in their marks."""
    decode = [each for each in held_out() if each.timed.group == published.ANE_DECODE]
    return {
        "llm-apple": llm.tabulate(held_out(), find_factors),
        "llm-apple-runtimes": llm.tabulate(
            [*_group_by_runtime(decode), *_pick_one_of_each(decode)], find_factors
        ),
    }


def _group_by_runtime(rows: Iterable[Scored]) -> list[Scored]:
    regrouped = (
        each._replace(timed=replace(each.timed, group=published.name_runtime(each.timed)))
        for each in rows
    )
    return sorted(regrouped, key=lambda each: each.timed.group)


def _pick_one_of_each(rows: Iterable[Scored]) -> Iterator[Scored]:
    """Yield the middle timing of each runtime, model, chip and stated length of cache."""

    def name(row: Scored) -> str:
        timed, length = row.timed, row.timed.overrides.get("llm.cache_length")
        return f"{published.name_runtime(timed)} {timed.decoder.name} {timed.chip} {length}"

    for alike in markdown.group(rows, name).values():
        middle = sorted(alike, key=lambda each: each.ratio)[len(alike) // 2]
        yield middle._replace(timed=replace(middle.timed, group="All, with repeats counted once"))


def main() -> None:
    llm.save_stack(_STACK, text())


if __name__ == "__main__":
    run(main)
