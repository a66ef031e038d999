"""`place` and `--policy optimal` on one chip. The simulator itself judges every placement."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import inf

from placesim import schedule
from placesim.api.place import surrogate, workloads
from placesim.api.place.constraints import Allowed
from placesim.api.place.device_limits import Forbidden
from placesim.api.saving import with_choices, with_settings
from placesim.api.scenario import Scenario
from placesim.api.simulate import result_of
from placesim.config.setup import Setup
from placesim.errors import PlacesimError, located
from placesim.formatting import pluralise
from placesim.lowering.search_space import TunableTarget
from placesim.pipeline import Run, moved, run_of, setup_of
from placesim.results.checks import fit_in_words
from placesim.results.placement import Searched
from placesim.results.simulation import Load, Result
from placesim.schedule.workload import Assignment
from placesim.search import refinement
from placesim.search.budget import DEFAULT_S, Budget
from placesim.search.refinement import Refiner, Trial
from placesim.search.solution import Solution

_STEPS_PER_KERNEL = 150
_STEPS_PER_TRIAL = 1000


def optimal_run(scenario: Scenario, setup: Setup) -> Run:
    """The run with the least latency that the default limit finds."""
    return _Chip(scenario, setup, {}, "latency").search(Budget(DEFAULT_S), 0)[0]


def searched(
    scenario: Scenario, forbidden: Forbidden, objective: str, budget: Budget, seed: int
) -> Searched:
    """The best placement that the budget finds."""
    chip = _Chip(scenario, setup := setup_of(scenario), forbidden, objective)
    (run, found), usual = chip.search(budget, seed), chip.usual
    result, baseline = (chip.result(each) for each in (run, usual))
    plan = with_choices(run.sized, run.profile.family, run.placement.choices)
    return Searched(
        result=result,
        baseline=replace(baseline, policy="saved") if usual.graph.choices else baseline,
        plan=with_settings(plan, run, setup),
        bound_ms=found.bound_ms,
        method=found.method,
        notes=tuple(_notes(run, usual, setup, found, objective)),
        warnings=tuple(_warnings(result, baseline, run)),
    )


class _Chip:
    def __init__(self, scenario: Scenario, setup: Setup, forbidden: Forbidden, goal: str) -> None:
        self.scenario, self.setup, self.objective = scenario, setup, goal
        graph = scenario.graph
        if not graph.has_shapes or graph.cut_off or graph.catalog:
            whole = "the whole model, and this is cut off" if graph.cut_off else "a model"
            need = whole if graph.has_shapes else f"shapes. {graph.shapes_from}"
            raise PlacesimError(f"{graph.name}: a search needs {need}")
        self.usual = run_of(replace(scenario, policy=None, total_ms=None), setup)
        with located(graph.name):
            self.allowed = Allowed(self.usual, setup.family, forbidden)
        self.scale = self._scale()
        self.last: Run | None = None

    def search(self, budget: Budget, seed: int) -> tuple[Run, Solution]:
        usual = self.usual
        floor = surrogate.floor_of(usual, self.setup.family, self.allowed.options)
        if self.objective == "throughput":
            goal = refinement.pipeline_period(seed)
        else:
            goal = (
                refinement.concurrent_latency(seed)
                if usual.profile.runtime.concurrent
                else refinement.serial_latency()
            )
        steps = _STEPS_PER_TRIAL + _STEPS_PER_KERNEL * len(usual.lowered.kernels)
        starts = list(self.allowed.starts())
        budget.spend(3 * steps)
        found = Refiner(floor, goal, self._trial, steps).search(starts, budget)
        placement = self.allowed.placement(found.assignment)
        is_known = self.scenario.total_ms is None and self.last and self.last.placement == placement
        run = replace(self.last if is_known and self.last else usual, scenario=self.scenario)
        run = run if is_known else moved(run, self.setup, placement)
        part = min(found.bound_ms / found.value_ms, 1.0) if found.value_ms else 1.0
        return run, found._replace(bound_ms=part * self._value_ms(run))

    def result(self, run: Run) -> Result:
        result = result_of(run, self.setup)
        if self.objective == "latency":
            return result
        loads = tuple(_loads(run))
        return replace(result, loads=loads, period_ms=self._value_ms(run))._of(run)

    def _trial(self, assignment: Assignment) -> Trial:
        """In the model's own times, without the scale of any measurement."""
        placement, usual = self.allowed.placement(assignment), self.usual
        try:
            is_usual = placement.choices == usual.placement.choices
            run = (
                replace(usual, placement=placement)
                if is_usual
                else moved(usual, self.setup, placement)
            )
        except PlacesimError:
            return Trial(True, inf)  # A saved layout does not go with this placement.
        rank = (run.fits is False, self._value_ms(run))
        if self.last is None or rank < (self.last.fits is False, self._value_ms(self.last)):
            self.last = run
        times_ms = workloads.op_times_ms(run.modelled, placement.ops)
        return Trial(rank[0], rank[1] / self.scale, list(times_ms.values()))

    def _value_ms(self, run: Run) -> float:
        if self.objective == "latency":
            return run.latency_ms or 0.0
        return max(load.load_ms for load in _loads(run))

    def _scale(self) -> float:
        """The least factor by which measurements scale the model's times."""
        usual = self.usual
        if usual.is_modelled and not usual.timed.is_anchored:
            return 1.0
        own = usual.modelled.problem
        if usual.timed.timing.op_times:
            return (usual.latency_ms or 1.0) / (schedule.run(own).latency_ms or 1.0)
        pairs = zip(usual.timed.timing.problem.tasks, own.tasks, strict=True)
        ratios = [
            a.duration_ms / b.duration_ms for a, b in pairs if a.duration_ms and b.duration_ms
        ]
        is_even = max(ratios, default=1.0) < min(ratios, default=1.0) * (1 + 1e-9)
        return ratios[0] if ratios and is_even else min([1.0, *ratios])


def _loads(run: Run) -> Iterator[Load]:
    """Devices that are one accelerator take turns, so they have one load."""
    runtime = run.profile.runtime
    home = runtime.with_partners(runtime.accelerator)
    unit = {name: home[0] if name in home else name for name in run.profile.devices}
    own_ms, extra_ms = defaultdict[str, float](float), defaultdict[str, float](float)
    for kernel, slot in zip(run.lowered.kernels, run.done.slots, strict=True):
        (extra_ms if kernel.work.crosses_bus else own_ms)[unit[kernel.device]] += (
            slot.end_ms - slot.start_ms
        )
        extra_ms[unit[kernel.device]] += slot.overhead_ms
    for copy in run.done.transfers:
        extra_ms[unit[copy.target]] += copy.end_ms - copy.start_ms
    counts = Counter(unit[placed.choice.device] for placed in run.placement.ops.values())
    for name in dict.fromkeys(unit.values()):
        load_ms = own_ms[name] + extra_ms[name]
        yield Load(device=name, op_count=counts[name], load_ms=load_ms, copies_ms=extra_ms[name])


def _notes(run: Run, usual: Run, setup: Setup, found: Solution, objective: str) -> Iterator[str]:
    if run.profile.estimator and run.placement.choices != usual.placement.choices:
        yield (
            "Core ML takes no device for a single op. To get this placement, cut the model where "
            "the device changes, and load each part with its own compute units."
        )
    if objective == "throughput":
        yield "The period needs several inputs in flight, and devices that do not slow each other."
    if isinstance(setup.family, TunableTarget) and found.bound_ms < 0.999 * (run.latency_ms or 0.0):
        yield (
            "The bound has each kernel at the chip's physical limit, so most of the gap is not a "
            "matter of placement. `placesim tile` looks for better layouts."
        )


def _warnings(result: Result, baseline: Result, run: Run) -> Iterator[str]:
    if result.fits is False:
        yield f"No placement that fits was found, so this is the fastest. {fit_in_words(result)}"
    before = {op.name: op.device for op in baseline.ops}
    unfitted = [
        op
        for op in result.ops
        if before.get(op.name, op.device) != op.device and not run.profile.fitted(op.device)
    ]
    if any(op.duration_ms for op in unfitted) and run.profile.fit:
        devices = " and ".join(dict.fromkeys(op.device for op in unfitted))
        yield (
            f"{pluralise(len(unfitted), 'op')} moved to the {devices}, where times are from peak "
            "rates and not fitted. That flatters them, so time the change before you rely on it."
        )
