"""The stages from a request to a schedule, in their order. No other module chains them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from placesim.config.request import Request
from placesim.config.saved_settings import describe_replay
from placesim.config.setup import Setup, set_up
from placesim.cost import anchoring
from placesim.cost.anchoring import Estimate
from placesim.cost.timing import Timing, cost_kernels
from placesim.errors import located
from placesim.gc_paused import gc_paused
from placesim.hardware import Profile
from placesim.ir import Graph, Uncounted
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.ir.folding import fold
from placesim.ir.repeats import NotSteadyError
from placesim.loading.sizing import at_sizes
from placesim.lowering.conversion import count_spelt_out
from placesim.lowering.driver import Lowering, lower_without_shapes
from placesim.lowering.placement import Placement, place
from placesim.lowering.program import KernelProgram
from placesim.lowering.routes import Routed
from placesim.lowering.search_space import Remedies, TilingSpace
from placesim.memory.plans import Failure, MemoryPlan
from placesim.memory.usage import MemoryUse, account_memory
from placesim.on_demand import evolve, postpone
from placesim.passes.completeness import hides_memory, uncounted_in
from placesim.passes.pins import REWRITTEN, pinned_times, split_pins
from placesim.schedule import Schedule

T = TypeVar("T")

# Enough for a scenario and the variants that advice or a batch of a sweep tries.
_MOST_CACHED = 48


@dataclass(frozen=True)
class Compiled:
    """A placed graph as kernels, with the verdict of the target's allocator."""

    program: KernelProgram
    memory_plan: MemoryPlan
    lowering: Lowering | None = None

    @cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """What the driver and the target have to say about the program."""
        if self.lowering is None:
            return ()
        target, program = self.lowering.target, self.program
        remarks = (
            *self.lowering.report_ignored(program.sequences),
            *target.diagnose(program),
            *self.memory_plan.diagnostics,
        )
        if not program.graph.is_op_table:
            return remarks
        return (note("op_table" if target.keeps_table_order else "op_table_by_device"), *remarks)


class Pipeline:
    """Runs requests, and keeps each stage's result for later requests with the same inputs."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, Any] = {}

    @gc_paused()
    def run(self, request: Request, *, may_fold: bool = True) -> Run:
        """Take a request for one chip through every stage.

        Repeated blocks are simulated once, unless `may_fold` is false or they would not behave
        alike. `Run.unrolled` then has every op.
        """
        anchoring.check_total(request.total_ms)
        setup, sized = self.set_up(request), self.bind_sizes(request)
        with located(sized.name):
            if may_fold and _can_fold(request, setup):
                with suppress(NotSteadyError):
                    return self._run_graph(request, setup, sized, self._stage(fold, sized))
            return self._run_graph(request, setup, sized, sized)

    def set_up(self, request: Request) -> Setup:
        """Return the request's chip, with the user's figures, precision and kernel configs."""
        hw, overrides, kernels = request.chip, request.overrides, request.kernel_configs
        key = str(hw), repr(overrides), _Same(kernels) if isinstance(kernels, tuple) else kernels
        setup = self._stage(set_up, key=key, hw=hw, overrides=overrides, kernels=kernels)
        return setup.for_graph(request.graph)

    def port(self, request: Request) -> Graph:
        """Return the request's graph, with every op, as its chip's runtime would be given it."""
        setup, sized = self.set_up(request), self.bind_sizes(request)
        with located(sized.name):
            return self._port(sized, setup, request.placement_pins)

    def run_placed(self, run: Run, placement: Placement) -> Run:
        """Return the run of the same request with another placement of the same graph."""
        assert run.setup
        compiled = _compile(run.graph, placement, run.setup)
        return self._finish(run.request, run.setup, run.sized, placement, compiled)

    def lower(self, request: Request) -> Lowering:
        """Take a request as far as its unrolled nodes, for a search that selects their kernels."""
        setup, sized = self.set_up(request), self.bind_sizes(request)
        with located(sized.name):
            graph, placement = self._place(sized, setup, request)
            return Lowering(setup.target, graph, placement.choices, placement.target)

    def run_plan(self, request: Request, lowering: Lowering) -> Run:
        """Return the run of a request whose graph is that of a lowering but for its choices."""
        setup, plan = self.set_up(request), request.graph
        graph = evolve(lowering.graph, choices=plan.choices)
        with located(plan.name):
            placement = place(
                graph, setup.target, None, request.compute_units, request.placement_pins
            )
            lowering = lowering.with_choices(graph, placement.choices)
            compiled = Compiled(*lowering.compile(), lowering)
            return self._finish(request, setup, plan, placement, compiled)

    def compile(
        self, graph: Graph, setup: Setup, request: Request | None
    ) -> tuple[Placement, Compiled]:
        """Port, place and lower a graph. Without a request, ops stay where they were recorded."""
        graph, placement = self._place(graph, setup, request)
        # Pins and policies that come to the same choices share one program.
        first_device = placement.target if graph.is_op_table else None
        key = setup.lowering_key, _Equal(placement.choices, first_device)
        return placement, self._stage(_compile, graph, key=key, placement=placement, setup=setup)

    def bind_sizes(self, request: Request) -> Graph:
        """Return the request's graph at its sizes."""
        return self._stage(at_sizes, request.graph, key=repr(request.dims), dims=request.dims)

    def _port(self, graph: Graph, setup: Setup, pins: Mapping[str, str]) -> Graph:
        graph = self._stage(_port, graph, key=setup.lowering_key, setup=setup)
        if not isinstance(target := setup.target, Routed):
            return graph
        rewritten = tuple(pattern for pattern, text in pins.items() if text == REWRITTEN)
        key = setup.lowering_key, rewritten
        return self._stage(_partition, graph, key=key, target=target, rewritten=rewritten)

    def _place(
        self, graph: Graph, setup: Setup, request: Request | None
    ) -> tuple[Graph, Placement]:
        policy, units = (request.policy, request.compute_units) if request else ("recorded", None)
        pins, chip = request.placement_pins if request else {}, setup.lowering_key
        graph = self._port(graph, setup, pins)
        settings: dict[str, Any] = {"policy": policy, "compute_units": units, "pins": pins}
        key = chip, repr(settings)
        return graph, self._stage(place, graph, key=key, target=setup.target, **settings)

    def _run_graph(self, request: Request, setup: Setup, sized: Graph, graph: Graph) -> Run:
        return self._finish(request, setup, sized, *self.compile(graph, setup, request))

    def _finish(
        self, request: Request, setup: Setup, sized: Graph, placement: Placement, compiled: Compiled
    ) -> Run:
        """Cost the kernels, and anchor their times to any measurement."""
        pinned_ms = pinned_times(compiled.program.graph, request.pins)
        modelled = cost_kernels(setup.cost_model, compiled.program, pinned_ms)
        estimate = self._anchor(request, setup, sized, placement, modelled)
        profile = setup.target.profile
        return Run(
            request=request,
            profile=profile,
            sized=sized,
            placement=placement,
            compiled=compiled,
            modelled=modelled,
            estimate=estimate,
            setup=setup,
            pipeline=self,
            replay=tuple(describe_replay(request.graph, request.chip, profile.family)),
        )

    def _anchor(
        self, request: Request, setup: Setup, sized: Graph, placement: Placement, modelled: Timing
    ) -> Estimate:
        """Use the user's timing, or else the file's, or else the cost model alone."""
        graph, timed = modelled.program.graph, sized.anchor or sized
        if (base := request.timed_base) and graph.has_shapes:
            return self._anchor_to_base(base, setup, modelled)
        if request.total_ms is not None:
            return anchoring.from_total(modelled, placement, request.total_ms)
        if saved := request.saved_timing:
            source = note("saved_timing", time_ms=saved.measured_ms)
            return anchoring.from_ratio(modelled, source, saved.modelled_ms)
        recording = timed.recording
        if not (recording and recording.family == setup.target.profile.family and timed.is_timed):
            return anchoring.from_model(modelled, placement)
        is_moved = bool(request.pins or graph.choices or placement.policy != "recorded")
        if recording.measured:
            is_moved = anchoring.has_moved(graph, placement)
        is_edited = not setup.is_stock or bool(sized.anchor or split_pins(request.pins)[1])
        is_changed, stock, before = is_moved or is_edited, setup.stock, None
        if is_changed and graph.has_shapes and anchoring.was_measured_on(recording, stock.profile):
            before = cost_kernels(stock.cost_model, self.compile(timed, stock, None)[1].program)
        return anchoring.from_recording(
            timed, stock.profile, modelled, placement, is_changed, before
        )

    def _anchor_to_base(self, base: Request, setup: Setup, modelled: Timing) -> Estimate:
        """Scale the times as the user's own timing of an earlier request is to the model's."""
        before = self.run(replace(base, total_ms=None)).modelled
        chip, source = self.set_up(base).profile.name, note("own_timing", time_ms=base.total_ms)
        if chip != setup.profile.name or not before.program.graph.has_shapes:
            unused = warning("own_timing_of_other_chip", time_ms=base.total_ms, chip=chip)
            return Estimate(modelled, modelled.basis, (unused,))
        return anchoring.from_ratio(modelled, source, before.schedule.latency_ms)

    def _stage(
        self, stage: Callable[..., T], *graphs: Graph, key: Hashable = None, **settings: Any
    ) -> T:
        """Run a stage, unless it has run on these very graphs with settings of the same key."""
        key = stage, key, *map(_Same, graphs)
        result: T = self._cache.pop(key) if key in self._cache else stage(*graphs, **settings)
        self._cache[key] = result
        if len(self._cache) > _MOST_CACHED:
            del self._cache[next(iter(self._cache))]
        return result


def _can_fold(request: Request, setup: Setup) -> bool:
    """Return whether equal blocks run alike. Pins name single ops, and devices may overlap."""
    return not (request.names_ops or setup.profile.runtime.concurrent or setup.profile.links)


def _port(graph: Graph, setup: Setup) -> Graph:
    return setup.port(graph)


def _partition(graph: Graph, target: Routed, rewritten: Collection[str]) -> Graph:
    return target.partition(graph, rewritten)


def _compile(graph: Graph, placement: Placement, setup: Setup) -> Compiled:
    if not (graph.has_shapes and graph.ops):
        return Compiled(lower_without_shapes(graph, placement.choices), MemoryPlan())
    lowering = Lowering(setup.target, graph, placement.choices, placement.target)
    return Compiled(*lowering.compile(), lowering)


@dataclass(frozen=True, eq=False)
class _Same:
    """A key that stands for one object, and keeps it alive so that its id stays its own."""

    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


@dataclass(frozen=True)
class _Equal:
    """A key for a placement's choices, which can be compared but not hashed."""

    choices: Mapping[str, object] = field(hash=False)
    first_device: str | None


@dataclass(frozen=True, kw_only=True)
class Run:
    """What each stage made of one request. If its graph is folded, totals count every repeat."""

    request: Request
    profile: Profile
    sized: Graph
    """The user's graph, at the request's sizes."""
    placement: Placement
    compiled: Compiled
    modelled: Timing
    """The cost model's times with any pinned ones, before a measurement scales them."""
    estimate: Estimate
    setup: Setup | None = None
    """A run on several chips, or of a task graph, has none."""
    pipeline: Pipeline = field(default_factory=Pipeline)
    replay: tuple[Diagnostic, ...] = ()
    """Which settings of a saved plan are in use."""

    @property
    def program(self) -> KernelProgram:
        """The kernels and their buffers."""
        return self.compiled.program

    @property
    def graph(self) -> Graph:
        """The graph as the chip runs it."""
        return self.program.graph

    @property
    def schedule(self) -> Schedule:
        """When each kernel runs, by the best estimate."""
        return self.estimate.timing.schedule

    @cached_property
    @gc_paused()
    def unrolled(self) -> Run:
        """The same run with every op of the model, for rows and plots."""
        if not (self.graph.repeats and self.setup):
            return self
        with located(self.sized.name):
            return self.pipeline._run_graph(self.request, self.setup, self.sized, self.sized)

    @property
    def is_modelled(self) -> bool:
        """Whether the cost model has a part in the times."""
        return self.estimate.basis in ("spec", "fitted")

    @property
    def latency_ms(self) -> float | None:
        """The time of one run, or None where there are only shares."""
        return self.schedule.latency_ms if self.is_modelled else self.estimate.total_ms

    @property
    def interval_ms(self) -> tuple[float, float] | None:
        """The 90% interval around the latency. A lower bound has none."""
        if self.graph.costs or self.uncounted:
            return None
        if self.is_modelled:
            return self.estimate.timing.interval_ms(self.profile)
        return self.estimate.interval_ms

    @property
    def pinned_ops(self) -> Collection[str]:
        """The ops whose time the user gave."""
        return pinned_times(self.graph, self.request.pins)

    @cached_property
    def uncounted(self) -> tuple[Uncounted, ...]:
        """The work that the latency lacks. A timing of this very run includes every op."""
        has_total = self.estimate.total_ms is not None
        timed_ops = self.placement.choices if has_total else self.pinned_ops
        gaps = uncounted_in(self.graph, timed_ops, self.estimate.measured_ops)
        return self.unrolled.uncounted if gaps and self.graph.repeats else gaps

    @cached_property
    def memory(self) -> tuple[MemoryUse, ...]:
        """How full each memory gets. None is said to suffice unless all that it holds is known."""
        graph, plan, problem = self.graph, self.compiled.memory_plan, self.estimate.timing.problem
        is_known = graph.has_shapes or graph.costs is not None
        uses = list(account_memory(self.profile, plan, problem, self.schedule, is_known))
        lacks_tensors = graph.is_op_table or hides_memory(graph)
        if self.uncounted or (lacks_tensors and self.estimate.basis != "measured"):
            uses = [evolve(use, fits=use.fits and None) for use in uses]
        for at, use in enumerate(uses if graph.repeats else ()):
            uses[at] = postpone(use, timeline=partial(self._unrolled_timeline, at))
        return tuple(uses)

    @property
    def fits(self) -> bool | None:
        """Whether the runtime would get through the model, or None if that is not known."""
        return judge_fit(self.memory, bool(self.compiled.memory_plan.failures))

    @property
    def main_level(self) -> str:
        """The level of the target device's main memory."""
        return self.profile.memories[self.profile.devices[self.placement.target].memory].level

    @property
    def peak_bytes(self) -> int | None:
        """The most that the main memory holds."""
        return next(use.peak_bytes for use in self.memory if use.level == self.main_level)

    @property
    def fallback_pct(self) -> float | None:
        """The share of the time that kernels take off the target device."""
        home = self.profile.runtime.with_partners(self.placement.target)
        tasks = zip(self.estimate.timing.problem.tasks, self.program.counts, strict=True)
        away_ms = sum([task.duration_ms * n for task, n in tasks if task.device not in home])
        latency_ms = self.schedule.latency_ms
        return min(100 * away_ms / latency_ms, 100.0) if latency_ms else None

    @cached_property
    def failures(self) -> tuple[tuple[Failure, Diagnostic | None], ...]:
        """Where the runtime would stop, each with a remedy if the target searches for one."""
        program, plan, lowering = self.program, self.compiled.memory_plan, self.compiled.lowering
        if plan.failures and self.graph.repeats:
            return self.unrolled.failures
        if plan.failures and lowering and self.setup and isinstance(lowering.target, Remedies):
            space = TilingSpace(lowering, {}, self.setup.cost_model.time_ms)
            return tuple(lowering.target.find_remedies(space, program))
        return tuple((failure, None) for failure in plan.failures)

    @cached_property
    def spelt_out(self) -> Mapping[str, int]:
        """How often each pattern runs op by op, of those for which the runtime has a fused op."""
        try:
            return count_spelt_out(self.graph, self.setup.target) if self.setup else {}
        except NotSteadyError:
            return self.unrolled.spelt_out

    @cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """What every stage has to say, in the order of the stages."""
        return tuple(self._diagnose())

    def _diagnose(self) -> Iterator[Diagnostic]:
        yield from self.graph.diagnostics
        runtime = self.profile.runtime
        for name, count in self.spelt_out.items():
            pattern = {"name": name, "count": count, "fused_op": runtime.fused_ops[name]}
            yield note("spelt_out", (), runtime=runtime.name, **pattern)
        yield from (each for each in self.replay if each.severity == "warning")
        yield from self.placement.diagnostics
        yield from self.compiled.diagnostics
        yield from self.estimate.diagnostics
        yield from self.setup.diagnose() if self.setup else ()
        yield from (each for each in self.replay if each.severity == "note")
        if self.is_modelled and not self.graph.costs:
            yield from self.estimate.timing.diagnose_fit(self.profile)

    def _unrolled_timeline(self, at: int) -> tuple[tuple[float, int], ...]:
        return self.unrolled.memory[at].timeline


def judge_fit(uses: Collection[MemoryUse], has_failed: bool) -> bool | None:
    """Return whether all memories suffice and nothing else stops the run, or None if unknown."""
    verdicts = {use.fits for use in uses}
    return False if has_failed or False in verdicts else None if None in verdicts else True
