"""`simulate`: run a scenario, and roll its schedule up to ops."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from placesim.api.scenario import Scenario
from placesim.config.saved_settings import describe_replay
from placesim.config.setup import Setup
from placesim.cost import intervals
from placesim.gc_paused import gc_paused
from placesim.hardware.loader import is_system
from placesim.ir import Graph
from placesim.lowering.placement import OPTIMAL, Placement
from placesim.pipeline import Run, fitting, run_of, setup_of
from placesim.results import weights
from placesim.results.rollup import Rollup
from placesim.results.simulation import Result


def simulate(
    graph: Graph,
    hw: str | Path | None = None,
    *,
    policy: str | None = None,
    compute_units: str | None = None,
    total_ms: float | None = None,
    pins: Mapping[str, str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    kernels: str | Path | None = None,
    advise: bool | None = False,
) -> Result:
    """Simulate one run of a graph.

    Args:
        graph: What `load` returns.
        hw: The name or path of a chip's or a system's profile. A task graph needs none.
        policy: 'recorded', 'vendor', 'optimal' or a device. By default 'recorded' where the file
            says where ops ran, else 'vendor'. A task graph or a system takes 'heft' and 'fill'.
        compute_units: Core ML's setting: 'all', 'cpu-and-ne', 'cpu-and-gpu' or 'cpu-only'.
        total_ms: Your own timing of the whole model, to be dealt out by share.
        pins: Devices by a pattern of op names, types, kinds or modules, such as {'softmax': 'gpu'}.
            On Tenstorrent and Ascend also layouts and tilings, such as {'conv': 'height_sharded'}.
            A time, such as {'my_op': '2.5ms'}, replaces the cost model's for each such op.
        overrides: Values of the profile by dotted key, such as {'devices.ane.matrix_tflops': 30},
            and 'weights', 'activations' and 'fidelity', such as {'weights': 'int8'}.
        kernels: CANN's kernel configs, a file or a folder. They decide for the ops that they cover.
        advise: Whether to simulate the changes that might save time too, for `advice`. None, as on
            the command line, does so unless the graph is large.

    Raises:
        PlacesimError: For any bad input.
    """
    scenario = Scenario(
        graph,
        hw,
        overrides=overrides or {},
        pins=pins or {},
        policy=policy,
        compute_units=compute_units,
        kernels=kernels,
        total_ms=total_ms,
    )
    return simulated(scenario, advise)


def simulated(scenario: Scenario, advise: bool | None = False) -> Result:
    """The result of a scenario."""
    if scenario.policy == OPTIMAL:
        from placesim.api.place.search import as_simulated

        return as_simulated(scenario)
    with gc_paused():
        if has_peers(scenario):
            from placesim.api.place import multi_device

            return multi_device.simulated(scenario)
        setup = setup_of(scenario)
        result = result_of(run_of(scenario, setup), setup)
    if advise is False:
        return result
    from placesim.api import advise as advising

    return advising.advised(result, setup, is_bounded=advise is None)


def has_peers(scenario: Scenario) -> bool:
    """Whether it is of a task graph or on a system, and not on one chip."""
    return bool(scenario.graph.costs) or is_system(scenario._chip)


def result_of(run: Run, setup: Setup | None) -> Result:
    """A run, op by op and in sums. Only a run on one chip has a setup."""
    graph, placement, lowered, timed, done = (
        run.graph,
        run.placement,
        run.lowered,
        run.timed,
        run.done,
    )
    notes = [*graph.notes, *lowered.notes, *timed.notes, *(setup.notes() if setup else ())]
    notes += _replay_remarks(run)[0]
    if run.is_modelled and not graph.costs:
        notes += intervals.notes(run.profile, timed.timing)
    rollup = Rollup(graph, placement, timed.timing, done, run.latency_ms is not None)
    result = Result(
        model=graph.name,
        hardware=run.profile.name,
        structure=graph.structure,
        policy=placement.policy,
        target=placement.target,
        latency_ms=run.latency_ms,
        interval_ms=run.interval_ms,
        basis=timed.basis,
        vendor_estimate_ms=_vendor_estimate_ms(graph, placement) if graph.ops else None,
        longest_chain_ms=done.longest_chain_ms if graph.structure in ("dag", "tasks") else None,
        by_device=rollup.by_device(),
        by_kind=rollup.by_kind(),
        by_module=rollup.by_module(),
        by_bound=rollup.by_bound(),
        islands=tuple(rollup.islands()),
        segments=tuple(rollup.segments()),
        notes=tuple(notes),
        warnings=warnings_in(run, setup),
        ops=tuple(rollup.ops()),
        critical_path=rollup.critical_path(),
        memory=run.memory,
        fits=run.fits,
        fallback_pct=run.fallback_pct,
        failures=lowered.failures,
        target_label=run.profile.runtime.label_of(placement.target),
        conversions=rollup.conversions(),
        activity=graph.recording.activity if graph.recording else None,
        weights=tuple(weights.on_each_device(graph, setup.family)) if setup else (),
        complete=not run.uncounted,
        uncounted=run.uncounted,
        cut_off=graph.cut_off,
        lower_bound_ms=run.latency_ms if run.uncounted else None,
    )
    if setup and graph.cut_off and run.is_modelled and graph.structure == "dag":
        result = weights.bounded(result, setup.family)
        result = replace(result, fits=fitting(result.memory, bool(result.failures)))
    return result._of(run)


def warnings_in(run: Run, setup: Setup | None) -> tuple[str, ...]:
    """Those of every stage."""
    stages = (run.placement.warnings, run.lowered.warnings, run.timed.warnings)
    asked = setup.warnings() if setup else ()
    later = (each for stage in stages for each in stage)
    return (*run.graph.warnings, *_replay_remarks(run)[1], *later, *asked)


def _replay_remarks(run: Run) -> tuple[list[str], list[str]]:
    hw = run.scenario.hw
    return describe_replay(run.scenario.graph, hw, run.profile.family) if hw else ([], [])


def _vendor_estimate_ms(graph: Graph, placement: Placement) -> float | None:
    """The sum of the vendor's own estimates for this placement, if the file has them all."""
    total_ms = 0.0
    for op in graph.ops:
        device = placement.ops[op.name].choice.device
        if op.recorded is None or not (estimates := op.recorded.estimates_on(device)):
            return None
        total_ms += estimates.get(op.recorded.backend, min(estimates.values()))
    return total_ms
