"""`simulate`: where each op of a model runs, how long that takes, and whether it fits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from placesim.api.build_result import build_result
from placesim.api.place.optimal import SearchingPipeline
from placesim.config.narrowing import narrow
from placesim.config.request import Request
from placesim.gc_paused import gc_paused
from placesim.ir import Graph
from placesim.lowering.placement import OPTIMAL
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
    request = Request(
        graph,
        hw,
        overrides=overrides or {},
        pins=pins or {},
        policy=policy,
        compute_units=compute_units,
        kernels=kernels,
        total_ms=total_ms,
    )
    return simulate_request(request, advise)


def simulate_request(request: Request, advise: bool | None = False) -> Result:
    """Return the result of a request on a chip, on a system or of a task graph."""
    request = narrow(request)
    # The searches and the advice are imported on demand, to keep start-up short.
    if request.policy == OPTIMAL and not request.graph.job:
        from placesim.api.place.search import simulate_optimal

        return simulate_optimal(request)
    with gc_paused():
        result = build_result(SearchingPipeline().run(request))
    if advise is False:
        return result
    from placesim.api.advise import add_advice

    return add_advice(result, is_bounded=advise is None)
