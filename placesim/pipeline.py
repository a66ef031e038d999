"""A scenario through every stage: convert, place, lower, cost and schedule."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from placesim import schedule
from placesim.api.scenario import Scenario
from placesim.config.setup import Setup, set_up
from placesim.cost import anchoring, basis, intervals, timing
from placesim.cost.basis import Before, Timed
from placesim.cost.timing import Timing
from placesim.errors import located
from placesim.formatting import format_ms
from placesim.hardware import Profile
from placesim.ir import Graph, Uncounted
from placesim.loading.sizing import at_sizes
from placesim.lowering.kernels import KernelProgram
from placesim.lowering.placement import OPTIMAL, Placement, place
from placesim.memory import uses as memory
from placesim.passes import porting
from placesim.passes.completeness import hides_memory, uncounted_in
from placesim.passes.pins import pinned_times, split_pins
from placesim.results.simulation import MemoryUse
from placesim.schedule import Schedule


@dataclass(frozen=True)
class Run:
    """What each stage gave."""

    scenario: Scenario
    profile: Profile
    sized: Graph
    """The user's graph, at the scenario's dimensions."""
    graph: Graph
    """That graph as the chip runs it."""
    placement: Placement
    lowered: KernelProgram
    modelled: Timing
    """The cost model's times with any pinned ones, before a measurement scales them."""
    timed: Timed
    done: Schedule

    @property
    def is_modelled(self) -> bool:
        """Whether the cost model has a part in its times."""
        return self.timed.basis in ("spec", "fitted")

    @property
    def latency_ms(self) -> float | None:
        """None where there are only shares."""
        return self.done.latency_ms if self.is_modelled else self.timed.total_ms

    @cached_property
    def uncounted(self) -> tuple[Uncounted, ...]:
        """The work that the latency lacks. A timing of this very run includes every op."""
        has_total = self.timed.total_ms is not None
        timed_ops = {op.name for op in self.graph.ops} if has_total else self.pinned_ops
        return uncounted_in(self.graph, timed_ops, self.timed.measured_ops)

    @property
    def pinned_ops(self) -> Collection[str]:
        """The ops whose time the user gave."""
        return pinned_times(self.graph, self.scenario.pins)

    @property
    def interval_ms(self) -> tuple[float, float] | None:
        """Around the latency. A lower bound has none."""
        if self.graph.costs or self.uncounted:
            return None
        if self.is_modelled:
            return intervals.interval_ms(self.profile, self.timed.timing, self.done.latency_ms)
        return self.timed.interval_ms

    @cached_property
    def memory(self) -> tuple[MemoryUse, ...]:
        """How full each memory gets. None is said to suffice unless all that it holds is known."""
        known = self.graph.has_shapes or self.graph.costs is not None
        uses = memory.uses(self.profile, self.lowered, self.timed.timing, self.done, known)
        has_run = self.timed.basis == "measured"
        lacks_tensors = self.graph.structure == "bag" or hides_memory(self.graph)
        if self.uncounted or (lacks_tensors and not has_run):
            return tuple(replace(use, fits=use.fits and None) for use in uses)
        return uses

    @property
    def fits(self) -> bool | None:
        """Whether the runtime would get through it. None where that is not known."""
        return fitting(self.memory, bool(self.lowered.failures))

    @property
    def main_level(self) -> str:
        """The target's main memory. Its peak is a sweep's measure of memory."""
        return self.profile.memories[self.profile.devices[self.placement.target].memory].level

    @property
    def peak_bytes(self) -> int | None:
        """The most that the main memory holds."""
        return next(use.peak_bytes for use in self.memory if use.level == self.main_level)

    @property
    def fallback_pct(self) -> float | None:
        """The share of the time that kernels take off the target."""
        times = ((task.device, task.duration_ms) for task in self.timed.timing.problem.tasks)
        return fallback_pct(self.profile, self.placement.target, times, self.done.latency_ms)


def fitting(uses: Sequence[MemoryUse], has_failed: bool) -> bool | None:
    """Whether all memories suffice, and nothing else stops the run."""
    verdicts = {use.fits for use in uses}
    return False if has_failed or False in verdicts else None if None in verdicts else True


def fallback_pct(
    profile: Profile, target: str, times_ms: Iterable[tuple[str, float]], latency_ms: float
) -> float | None:
    """From the times of kernels by their device."""
    home = profile.runtime.with_partners(target)
    away_ms = sum(time_ms for device, time_ms in times_ms if device not in home)
    return min(100 * away_ms / latency_ms, 100.0) if latency_ms else None


def setup_of(scenario: Scenario) -> Setup:
    """Its chip."""
    return set_up(scenario._chip, scenario.overrides, scenario._kernel_configs)


def run_of(scenario: Scenario, setup: Setup | None = None, like: Run | None = None) -> Run:
    """`like` is a run of the same graph at the same sizes, whose work may be of use again."""
    basis.check_total(scenario.total_ms)
    setup = setup or setup_of(scenario)
    if scenario.policy == OPTIMAL:
        from placesim.api.place.single_chip import optimal_run

        return optimal_run(scenario, setup)
    family, sized = setup.family, like.sized if like else at_sizes(scenario.graph, scenario.dims)
    is_alike = like is not None and like.scenario.overrides == scenario.overrides
    with located(sized.name):
        graph = like.graph if like and is_alike else setup.ported(sized)
        pins = scenario._placement_pins
        placement = place(graph, family, scenario.policy, scenario.compute_units, pins)
        is_unmoved = like and is_alike and like.placement.choices == placement.choices
        lowered = like.lowered if like and is_unmoved else basis.lowered(graph, family, placement)
        return _costed(scenario, setup, sized, graph, placement, lowered)


def moved(run: Run, setup: Setup, placement: Placement) -> Run:
    """The same scenario with another placement."""
    lowered = basis.lowered(run.graph, setup.family, placement)
    return _costed(run.scenario, setup, run.sized, run.graph, placement, lowered)


def _costed(
    scenario: Scenario,
    setup: Setup,
    sized: Graph,
    graph: Graph,
    placement: Placement,
    lowered: KernelProgram,
) -> Run:
    modelled = timing.modelled(setup.family, lowered, pinned_times(graph, scenario.pins))
    timed = _timed(scenario, setup, sized, graph, placement, modelled)
    done = timed.done or schedule.run(timed.timing.problem)
    profile = setup.family.profile
    return Run(scenario, profile, sized, graph, placement, lowered, modelled, timed, done)


def _timed(
    scenario: Scenario,
    setup: Setup,
    sized: Graph,
    graph: Graph,
    placement: Placement,
    modelled: Timing,
) -> Timed:
    """From the user's timing, or else the file's, or else the model alone."""
    family, as_timed = setup.family, sized.anchor or sized
    if (base := scenario._timed) and graph.has_shapes:
        return _from_total(base, setup, modelled)
    if (saved := scenario._saved_timing) and scenario.total_ms is None:
        fact = f"the plan's {format_ms(saved.measured_ms)}"
        return basis.rescaled(modelled, saved.measured_ms, saved.modelled_ms, fact)
    is_its_own = as_timed.recording and as_timed.recording.family == family.profile.family
    if scenario.total_ms is not None or not (is_its_own and as_timed.is_timed):
        return basis.timed(graph, placement, modelled, scenario.total_ms)
    is_edited = bool(not setup.is_stock or sized.anchor or split_pins(scenario.pins)[1])
    original = porting.for_family(as_timed, setup.stock) if is_edited else graph
    before = Before(original, setup.stock, is_edited)
    if as_timed.recording and (measured := as_timed.recording.measured):
        return basis.anchored(graph, before, placement, modelled, measured)
    is_changed = is_edited or scenario.pins or graph.choices or placement.policy != "recorded"
    return anchoring.timed(graph, before._replace(is_edited=bool(is_changed)), modelled)


def _from_total(base: Scenario, setup: Setup, modelled: Timing) -> Timed:
    """The model's times, scaled as the user's own timing of `base` is to the model's."""
    total_ms, before = base.total_ms or 0.0, run_of(replace(base, total_ms=None))
    fact = f"your {format_ms(total_ms)}"
    if before.profile.name != setup.family.profile.name or not before.graph.has_shapes:
        unused = f"{fact.capitalize()} on {before.profile.name} says nothing of this chip."
        return Timed(modelled, intervals.basis(modelled), warnings=(unused,))
    before_ms = schedule.run(before.modelled.problem).latency_ms
    return basis.rescaled(modelled, total_ms, before_ms, fact)
