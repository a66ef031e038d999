"""Fit the host's share of tt-transformers' steps, and score the stack with each family left out."""

from dataclasses import replace
from functools import cache

from placesim.hardware import Profile
from placesim.hardware.schema import Uncertainty
from placesim.targets.tenstorrent.llm.mesh import LONGEST_SIDE
from refit import llm, run, tenstorrent
from refit.experiments import profiles_without
from refit.llm import Scored
from refit.llm_tenstorrent_timings import IMAGES, PHASES, SWEEP, TUNED, list_timings
from refit.tenstorrent_layers import name_family

STACK = "tt-transformers"
ALL_TUNED = "The first two, with the sweep and the vision demos"
SHIPPED = "The first two, by the built-in profiles"
_START = {"host_ms": 1.0, "million_logits_ms": 1.0, "dispatch_ms": 0.05}
_INTERVALS = {"decode": "token_interval", "first token": "ttft_interval"}
_timings = cache(list_timings)


@cache
def _fit_kernels(family: str) -> dict[str, Profile]:
    samples = tenstorrent.samples()
    return profiles_without(tenstorrent.chips(), samples, lambda each: each.workload == family)


def fit_kernels_without(family: str, board: str) -> Profile:
    """Return a board's profile, fitted to no kernel and no whole model of a family."""
    [first] = (boards[0] for boards in tenstorrent.BOARDS.values() if board in boards)
    fitted = _fit_kernels(name_family(family))[first]
    return tenstorrent.published(board).profile.model_copy(update={"fit": fitted.fit})


@cache
def held_out() -> list[Scored]:
    """Return each timing as it is predicted with its family left out, group by group."""
    groups = [*dict.fromkeys(each.group for each in _timings())]
    groups.sort(key=lambda group: (not group.startswith(TUNED), group))
    scored = llm.hold_out(_timings(), _START, fit_kernels_without)
    return sorted(scored, key=lambda each: groups.index(each.timed.group))


@cache
def intervals() -> dict[str, Uncertainty]:
    """Return the interval of each phase on one to eight chips, by its key."""
    return {
        key: llm.find_held_out_interval(
            s for s in held_out() if s.timed.group == f"{TUNED}, {phase}"
        )
        for phase, key in _INTERVALS.items()
    }


def find_factors(scored: Scored) -> Uncertainty:
    """Return the interval that `llm` gives with a prediction."""
    if scored.timed.split.chips > LONGEST_SIDE:
        return Uncertainty(**tenstorrent.published("tt-n150").profile.llm["untimed_interval"])
    return intervals()[_INTERVALS[PHASES[scored.timed.metric]]]


def text() -> str:
    """Return the stack's file with its fitted figures."""
    return llm.write_stack(STACK, llm.fit(_timings(), _START), intervals())


def tables() -> dict[str, str]:
    """Return the table of held-out errors, by the name of its mark."""
    together = [
        each._replace(timed=replace(each.timed, group=f"{ALL_TUNED}, {PHASES[each.timed.metric]}"))
        for each in held_out()
        if each.timed.group.startswith((TUNED, SWEEP, IMAGES))
    ]
    shipped = [
        Scored(replace(each, group=f"{SHIPPED}, {PHASES[each.metric]}"), llm.predict_ms(each, {}))
        for each in _timings()
        if each.group.startswith(TUNED)
    ]
    return {"llm-tenstorrent": llm.tabulate([*held_out(), *together, *shipped], find_factors)}


if __name__ == "__main__":
    run(lambda: llm.save_stack(STACK, text()))
