"""A scenario through every stage: convert, place, lower, cost and schedule."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from placesim import schedule, words
from placesim.analysis import anchoring, basis, memory, porting, timing, trust
from placesim.analysis.basis import Before, Timed
from placesim.analysis.loading import at_sizes
from placesim.analysis.placement import OPTIMAL, Placement, place
from placesim.analysis.result import MemoryUse
from placesim.analysis.scenario import Scenario
from placesim.analysis.setups import Setup, set_up
from placesim.devices import Lowered
from placesim.errors import located
from placesim.graph import Graph
from placesim.hardware import Profile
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
    lowered: Lowered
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

    @property
    def interval_ms(self) -> tuple[float, float] | None:
        """Around the latency."""
        if self.graph.costs:
            return None
        if self.is_modelled:
            return trust.interval_ms(self.profile, self.timed.timing, self.done.latency_ms)
        return self.timed.interval_ms

    @cached_property
    def memory(self) -> tuple[MemoryUse, ...]:
        """How full each memory gets."""
        known = self.graph.has_shapes or self.graph.costs is not None
        return memory.uses(self.profile, self.lowered, self.timed.timing, self.done, known)

    @property
    def fits(self) -> bool | None:
        """Whether the runtime would get through it. None without shapes."""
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
    return set_up(scenario._chip, scenario.overrides, scenario.kernels)


def run_of(scenario: Scenario, setup: Setup | None = None, like: Run | None = None) -> Run:
    """`like` is a run of the same graph at the same sizes, whose work may be of use again."""
    basis.check_total(scenario.total_ms)
    setup = setup or setup_of(scenario)
    if scenario.policy == OPTIMAL:
        from placesim.analysis.placing.optimising import optimal_run

        return optimal_run(scenario, setup)
    family, sized = setup.family, like.sized if like else at_sizes(scenario.graph, scenario.dims)
    is_alike = like is not None and like.scenario.overrides == scenario.overrides
    with located(sized.name):
        graph = like.graph if like and is_alike else setup.ported(sized)
        placement = place(graph, family, scenario.policy, scenario.compute_units, scenario.pins)
        is_unmoved = like and is_alike and like.placement.choices == placement.choices
        lowered = like.lowered if like and is_unmoved else basis.lowered(graph, family, placement)
        timed = _timed(scenario, setup, sized, graph, placement, lowered)
    done = timed.done or schedule.run(timed.timing.problem)
    return Run(scenario, family.profile, sized, graph, placement, lowered, timed, done)


def moved(run: Run, setup: Setup, placement: Placement) -> Run:
    """The same scenario with another placement."""
    lowered = basis.lowered(run.graph, setup.family, placement)
    timed = _timed(run.scenario, setup, run.sized, run.graph, placement, lowered)
    done = timed.done or schedule.run(timed.timing.problem)
    return replace(run, placement=placement, lowered=lowered, timed=timed, done=done)


def _timed(
    scenario: Scenario,
    setup: Setup,
    sized: Graph,
    graph: Graph,
    placement: Placement,
    lowered: Lowered,
) -> Timed:
    """From the user's timing, or else the file's, or else the model alone."""
    family, as_timed = setup.family, sized.anchor or sized
    if (base := scenario._timed) and graph.has_shapes:
        return _from_total(base, setup, lowered)
    is_its_own = as_timed.recording and as_timed.recording.family == family.profile.family
    if scenario.total_ms is not None or not (is_its_own and as_timed.is_timed):
        return basis.timed(graph, family, placement, lowered, scenario.total_ms)
    is_edited = bool(scenario.overrides or sized.anchor)
    original = porting.for_family(as_timed, setup.as_shipped) if is_edited else graph
    before = Before(original, setup.as_shipped, is_edited)
    if as_timed.recording and (measured := as_timed.recording.measured):
        return basis.anchored(graph, family, before, placement, lowered, measured)
    is_changed = is_edited or scenario.pins or graph.choices or placement.policy != "recorded"
    return anchoring.timed(graph, family, before._replace(is_edited=bool(is_changed)), lowered)


def _from_total(base: Scenario, setup: Setup, lowered: Lowered) -> Timed:
    """The model's times, scaled as the user's own timing of `base` is to the model's."""
    modelled, total_ms = timing.modelled(setup.family, lowered), base.total_ms or 0.0
    before = run_of(replace(base, total_ms=None))
    fact = f"your {words.milliseconds(total_ms)}"
    if before.profile.name != setup.family.profile.name or not before.graph.has_shapes:
        unused = f"{fact.capitalize()} on {before.profile.name} says nothing of this chip."
        return Timed(modelled, trust.basis(modelled), warnings=(unused,))
    before_ms = schedule.run(timing.modelled(setup_of(base).family, before.lowered).problem)
    return basis.rescaled(modelled, total_ms, before_ms.latency_ms, fact)
