"""What Core ML leaves to its user: the compute units, the float type, and weight compression."""

from collections.abc import Iterator
from dataclasses import replace

from placesim.ir import Graph
from placesim.lowering.runtime_options import CHECK_ACCURACY, Lever, RuntimeOptions
from placesim.passes import precision
from placesim.passes.precision import Precision

COMPUTE_UNITS = {
    "all": ("ane", "gpu", "cpu"),
    "cpu-and-ne": ("ane", "cpu"),
    "cpu-and-gpu": ("gpu", "cpu"),
    "cpu-only": ("cpu",),
}


class CoreML(RuntimeOptions):
    """The types are those of coremltools.optimize."""

    weights = ("fp16", "fp32", "int8", "int4", "palette8", "palette6", "palette4", "palette2")
    activations = ("fp16", "fp32", "int8")
    runtime_settings = frozenset({"rules.converted_float"})

    def at_precision(self, graph: Graph, wanted: Precision) -> Graph:
        """What a file says of support holds for the types that it had."""
        if wanted.activations not in (None, precision.mainly(graph)[0]) and graph.recording:
            graph = replace(graph, ops=tuple(replace(op, recorded=None) for op in graph.ops))
        return super().at_precision(graph, wanted)

    def remarks(self, wanted: Precision) -> Iterator[str]:
        """ANEForge 0.4.0 has the timings, in compress_speedup_bench.json."""
        if wanted.weights and wanted.weights not in precision.FLOATS:
            yield (
                "Compressed weights stream at their stored size, and unpacking is taken as free. "
                "On single layers ANEForge measured up to 1.7x from 4 bits, and no gain from int8."
            )
        if wanted.activations == "int8":
            yield "int8 activations take half the bytes. Faster int8 arithmetic is not modelled."

    def dispatch_of(self, graph: Graph, devices: tuple[str, ...]) -> str:
        """The compute units."""
        return next((k for k, v in COMPUTE_UNITS.items() if set(v) == set(devices)), "recorded")

    def levers(self, graph: Graph, devices: tuple[str, ...]) -> Iterator[Lever]:
        """Other compute units, fp16, and a palette."""
        flops = sum(2 * op.macs for op in graph.ops)
        for setting, allowed in COMPUTE_UNITS.items():
            if set(allowed) != set(devices):
                fastest = max(
                    self.profile.devices[each].matrix_tflops / self.profile.floor(each)
                    for each in allowed
                )
                change = f"Load the model with the compute units {setting}"
                yield Lever(change, {"compute_units": setting}, None, flops / (fastest * 1e9))
        activations, weights = precision.mainly(graph)
        if activations == "fp32":
            change = "Convert the model with compute_precision=FLOAT16"
            yield Lever(change, {"activations": "fp16"}, CHECK_ACCURACY)
        if weights and precision.BITS.get(weights, 0) > 4:
            change = "Palettise the weights to 4 bits, with coremltools.optimize"
            caveat = f"measured layers gained 1.7x at most; {CHECK_ACCURACY}"
            yield Lever(change, {"weights": "palette4"}, caveat)
