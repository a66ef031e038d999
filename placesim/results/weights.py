"""What a model's parameters alone say: their room on each device, and a floor under its time."""

from collections.abc import Iterator
from dataclasses import replace

from placesim.formatting import format_bytes
from placesim.ir import Graph
from placesim.lowering.kernels import KernelCounters, Target
from placesim.results.simulation import Result, Weights


def on_each_device(graph: Graph, family: Target) -> Iterator[Weights]:
    """Nothing for a graph without weights."""
    weights, profile = graph.weights, family.profile
    for name, device in profile.devices.items() if weights else ():
        stored_bytes = sum(family.weight_bytes(tensor, name) for tensor in weights)
        capacity_bytes = profile.memories[device.memory].capacity_bytes
        yield Weights(
            device=name,
            stored_bytes=stored_bytes,
            capacity_bytes=capacity_bytes,
            fits=stored_bytes <= capacity_bytes,
            stream_ms=family.terms(name, KernelCounters(weight_bytes=stored_bytes)).limit_ms,
        )


def bounded(result: Result, family: Target) -> Result:
    """The result of a file that is cut off: what its ops or its weights need, whichever is more."""
    bound_ms, memory, notes = result.latency_ms or 0.0, list(result.memory), result.notes
    for weights in (each for each in result.weights if each.device == result.target):
        level = family.profile.memories[family.profile.devices[result.target].memory].level
        at = [each.level for each in memory].index(level)
        peak_bytes = max(memory[at].peak_bytes or 0, weights.stored_bytes)
        # What is cut off may need more room, so only a refusal is certain.
        fits = None if peak_bytes <= weights.capacity_bytes else False
        memory[at] = replace(memory[at], peak_bytes=peak_bytes, fits=fits)
        if weights.stream_ms > bound_ms:
            bound_ms = weights.stream_ms
            notes += (
                f"The latency is a lower bound: the least time for the {result.target_label} to "
                f"read {format_bytes(weights.stored_bytes)} of weights once. Compute and "
                "activations come on top. `placesim inspect` lists the weights.",
            )
    return replace(
        result,
        latency_ms=bound_ms,
        lower_bound_ms=bound_ms,
        basis="spec",
        memory=tuple(memory),
        notes=notes,
    )
