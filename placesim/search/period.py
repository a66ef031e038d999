"""The least period of a pipeline: contiguous stages first, then any split, and then proof."""

from collections.abc import Sequence
from math import inf
from random import Random

from placesim.schedule.workload import Assignment, Workload
from placesim.search import bounds
from placesim.search.annealing import Annealer
from placesim.search.branching import Splits
from placesim.search.budget import Budget
from placesim.search.found import Found, is_better
from placesim.search.groups import contracted, expanded
from placesim.search.orders import Orders
from placesim.search.stages import Stages

MOST_BRANCHED = 48
_SURELY_BRANCHED = 12
_HEATS = (0.003, 0.02, 0.001, 0.0003)
_ORDERS_PER_BLOCK = 4


def fastest(
    work: Workload, starts: Sequence[Assignment], budget: Budget, seed: int, *, any_split: bool
) -> tuple[Found | None, Found | None]:
    """The best contiguous split if one fits, and with `any_split` the best of all.

    That is no slower than any of `starts`, which fit.
    """
    (units, unit_of), random = contracted(work), Random(seed)
    prices = bounds.prices(units)
    bound_ms = bounds.period_ms(units, prices, budget.part(0.1))

    def period_ms(assignment: Assignment) -> float:
        return max(units.loads_ms(assignment))

    def found(assignment: Assignment, method: str) -> Found:
        return Found(expanded(assignment, unit_of), period_ms(assignment), bound_ms, method)

    orders = Orders(work, unit_of)
    staged = _staged(units, orders, bound_ms, budget.part(0.25 if any_split else 1), random)
    contiguous = found(staged, "dynamic programming") if staged else None
    if not any_split:
        return contiguous, None
    known = [[each[group] for group in work.members] for each in starts]
    best, method = min([*filter(None, [staged]), *known], key=period_ms), "annealing"
    count, annealer = len(units.tasks), Annealer(units, random)
    share = 0.01 if count <= _SURELY_BRANCHED else 0.7 if count <= MOST_BRANCHED else 1
    annealing = budget.part(share)
    for turn, heat in enumerate(_HEATS):
        after = annealer.annealed(best, heat, bound_ms, annealing.part(1 / (len(_HEATS) - turn)))
        best = after if is_better(period_ms(after), period_ms(best)) else best
    if count <= MOST_BRANCHED and is_better(bound_ms, period_ms(best)):
        tree = Splits(units, prices, budget)
        is_proven = tree.search(period_ms(best))
        best = tree.best or best
        if is_proven:
            bound_ms, method = period_ms(best), "branch and bound"
    if best is staged and method == "annealing":
        method = "dynamic programming"
    return contiguous, found(best, method)


def _staged(
    units: Workload, orders: Orders, bound_ms: float, budget: Budget, random: Random
) -> Assignment | None:
    """The best stages of many orders. Most keep the best stages so far, and shift their edges."""
    stages, steps = Stages(units), 2 * len(units.flows) + orders.steps()
    best, best_ms, best_stages = None, inf, list[int]()
    for turn in range(_ORDERS_PER_BLOCK * len(orders.blocks)):
        kept = best_stages if turn > 4 and turn % 4 else ()
        if split := stages.split(orders.drawn(random, kept) if turn else orders.as_listed()):
            period_ms = max(units.loads_ms(split[0]))
            if not is_better(best_ms, period_ms) and units.allows(split[0]):
                (best, best_stages), best_ms = split, period_ms
        if not (budget.spend(steps + stages.steps()) and is_better(bound_ms, best_ms)):
            break
    return best
