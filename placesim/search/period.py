"""Minimising a pipeline's period: contiguous stages, then annealing, then branch and bound."""

from collections.abc import Sequence
from math import inf
from random import Random

from placesim.schedule.workload import Assignment, Workload
from placesim.search import bounds
from placesim.search.annealing import Annealer
from placesim.search.branch_and_bound import AssignmentTree
from placesim.search.budget import Budget
from placesim.search.coarsening import coarsen, contract, expand
from placesim.search.pipeline_stages import StageSplitter, TopologicalOrders
from placesim.search.solution import Solution, is_better

MOST_BRANCHED = 48
_SURELY_BRANCHED = 12
_TEMPERATURES = (0.003, 0.02, 0.001, 0.0003)
_ORDERS_PER_BLOCK = 4
_CLUSTER_PARTS = (0.5, 0.3, 0.2, 0.1)
"""The most that a cluster may take, as parts of the period."""
_CLUSTER_TEMPERATURE = 0.1


def minimise_period(
    work: Workload, starts: Sequence[Assignment], budget: Budget, seed: int, *, any_split: bool
) -> tuple[Solution | None, Solution | None]:
    """Return the best contiguous split if one fits, and with `any_split` also the best of all.

    The latter is no slower than any of `starts`, which fit.
    """
    (units, unit_of), random = contract(work), Random(seed)
    prices = bounds.prices(units)
    bound_ms = bounds.period_ms(units, prices, budget.part(0.1))

    def period_ms(assignment: Assignment) -> float:
        return max(units.loads_ms(assignment))

    def solution_of(assignment: Assignment, method: str) -> Solution:
        return Solution(expand(assignment, unit_of), period_ms(assignment), bound_ms, method)

    orders = TopologicalOrders(work, unit_of)
    staged = _split_into_stages(
        units, orders, bound_ms, budget.part(0.25 if any_split else 1), random
    )
    contiguous = solution_of(staged, "dynamic programming") if staged else None
    if not any_split:
        return contiguous, None
    known = [[each[group] for group in work.members] for each in starts]
    best = min([*filter(None, [staged]), *known], key=period_ms)
    count, annealer = len(units.tasks), Annealer(units, random)
    share = 0.01 if count <= _SURELY_BRANCHED else 0.7 if count <= MOST_BRANCHED else 1
    annealing = budget.part(share)
    if count > MOST_BRANCHED:
        best = _anneal_coarsened(units, best, bound_ms, annealing.part(0.5), random)
    for attempt, temperature in enumerate(_TEMPERATURES):
        after = annealer.anneal(
            best, temperature, bound_ms, annealing.part(1 / (len(_TEMPERATURES) - attempt))
        )
        best = after if is_better(period_ms(after), period_ms(best)) else best
    if count <= MOST_BRANCHED and is_better(bound_ms, period_ms(best)):
        tree = AssignmentTree(units, prices, budget)
        is_proven = tree.search(period_ms(best))
        best = tree.best or best
        if is_proven:
            bound_ms = period_ms(best)
            return contiguous, solution_of(best, "branch and bound")
    return contiguous, solution_of(best, "dynamic programming" if best is staged else "annealing")


def _anneal_coarsened(
    units: Workload, best: Assignment, bound_ms: float, budget: Budget, random: Random
) -> Assignment:
    """Anneal a coarsened workload, in which a far better split is only a few moves away."""
    best_ms = max(units.loads_ms(best))
    for attempt, part in enumerate(_CLUSTER_PARTS):
        if not (budget.spend(30 * (len(best) + len(units.flows))) and is_better(bound_ms, best_ms)):
            break
        clusters, cluster_of = coarsen(units, best, part * best_ms, random)
        start = [device for _, device in sorted(set(zip(cluster_of, best, strict=True)))]
        share = budget.part(1 / (len(_CLUSTER_PARTS) - attempt))
        after = Annealer(clusters, random).anneal(start, _CLUSTER_TEMPERATURE, bound_ms, share)
        if is_better(after_ms := max(clusters.loads_ms(after)), best_ms):
            best, best_ms = expand(after, cluster_of), after_ms
    return best


def _split_into_stages(
    units: Workload, orders: TopologicalOrders, bound_ms: float, budget: Budget, random: Random
) -> Assignment | None:
    """Return the best contiguous split over many orders, most of which vary the best so far."""
    stages, steps = StageSplitter(units), 2 * len(units.flows) + orders.steps()
    best, best_ms, best_stages = None, inf, list[int]()
    for attempt in range(_ORDERS_PER_BLOCK * len(orders.blocks)):
        kept = best_stages if attempt > 4 and attempt % 4 else ()
        if split := stages.split(orders.draw(random, kept) if attempt else orders.in_task_order()):
            period_ms = max(units.loads_ms(split[0]))
            if not is_better(best_ms, period_ms) and units.allows(split[0]):
                (best, best_stages), best_ms = split, period_ms
        if not (budget.spend(steps + stages.steps()) and is_better(bound_ms, best_ms)):
            break
    return best
