"""What CANN leaves to its user beside tilings: dtypes, quantising, graph mode and formats."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError
from placesim.ir import ConvDims, Graph, Tensor
from placesim.ir.diagnostics import Diagnostic, note
from placesim.lowering.runtime_options import CHECK_ACCURACY, UNPACKED_FREE, Lever, RuntimeOptions
from placesim.passes import precision
from placesim.passes.precision import Precision
from placesim.targets.ascend.dtypes import find_embedding_and_head, quantise_inputs
from placesim.targets.ascend.signatures import is_traced
from placesim.targets.ascend.tensor_formats import SMALL_C0

_NEEDS_VLLM = "vLLM must support its architecture"


class CannOptions(RuntimeOptions):
    """The cube multiplies int8 by int8. Narrow weights alone are unpacked on their way in."""

    weights = ("fp16", "bf16", "fp32", "int8", "int4")
    activations = ("fp16", "bf16", "fp32", "int8")
    rates = (
        *RuntimeOptions.rates,
        "rules.clock_ghz",
        "rules.pcie.*",
        "rules.loop_call_ms",
    )
    runtime_settings = frozenset(
        {
            "rules.mode",
            "rules.group_size",
            "rules.small_channel",
            "rules.slices_batch",
            "rules.fused_layers",
            "rules.converted_float",
            "rules.hf32_convs",
            "rules.hf32_matmuls",
            "rules.weight_format",
        }
    )

    def own(self, asked: Precision) -> Precision:
        """Return a precision in the chip's own types, with fp16 for one that it lacks."""
        lacking = self.profile.rules["lacking_dtypes"]
        weights, activations, _, kv_cache, _ = (
            "fp16" if each in lacking else each for each in super().own(asked)
        )
        if activations == "int8" and weights not in (None, "int8"):
            raise PlacesimError("--set activations=int8: the weights must then be int8 too")
        return Precision("int8" if activations == "int8" else weights, activations, None, kv_cache)

    def at_precision(self, graph: Graph, wanted: Precision) -> Graph:
        """Apply a precision. What CANN cannot hold in 8 bits or fewer is held in 16."""
        if wanted.activations == "int8":
            fuses = self.profile.rules["mode"] == "graph"
            graph = quantise_inputs(precision.narrow_floats(graph), fuses=fuses)
        elif wanted.activations:
            graph = precision.with_floats(graph, wanted.activations)
        if not wanted.weights:
            return graph
        return _with_weights(graph, wanted.weights, None, find_embedding_and_head(graph))

    def with_weights(self, graph: Graph, dtype: str, among: Collection[str] | None = None) -> Graph:
        """Return the graph with weights in a type. A conv of floats cannot take quantised ones."""
        return _with_weights(graph, dtype, among, ())

    def remarks(self, wanted: Precision) -> Iterator[Diagnostic]:
        """Yield which tensors are narrow. The fit has no timing of narrow weights alone."""
        if wanted.activations == "int8":
            yield note("ascend.int8_inputs")
        elif wanted.weights in ("int8", "int4"):
            yield note("ascend.narrow_weights")

    def usual(self, graph: Graph) -> Mapping[str, Any]:
        """Return fp16 for a wider model, since eager mode would keep its types."""
        is_wide = precision.mainly(graph)[0] in ("fp32", "fp64")
        return {"activations": "fp16"} if is_wide and not graph.recording else {}

    def dispatch_of(self, graph: Graph, devices: tuple[str, ...]) -> str:
        """Return the profile's mode, or 'kernels only' for a trace, whose times have no gaps."""
        is_trace = not graph.has_shapes or (graph.recording and any(map(is_traced, graph.ops)))
        return "kernels only" if is_trace else str(self.profile.rules["mode"])

    def levers(self, graph: Graph, devices: tuple[str, ...]) -> Iterator[Lever]:
        """Yield graph mode, fused layers, the cube's formats, and one step down in precision."""
        mode, (activations, weights) = self.dispatch_of(graph, devices), precision.mainly(graph)
        if mode == "eager":
            yield Lever("Compile the model as one graph", {"rules.mode": "graph"})
        if mode == "eager" and _could_use_layers(graph, self.profile.rules):
            change = "Run the model with vllm-ascend's fused layers"
            yield Lever(change, {"rules.fused_layers": True}, _NEEDS_VLLM)
        has_matmuls = any(op.kind == "matmul" for op in graph.ops)
        if mode != "kernels only" and has_matmuls and self.profile.rules["weight_format"] == "ND":
            change = "Convert the matmuls' weights to FRACTAL_NZ once"
            yield Lever(change, {"rules.weight_format": "FRACTAL_NZ"})
        if mode == "graph" and _has_padded_image(graph, self.profile.rules):
            change = "Compile the first conv with --enable_small_channel=1"
            yield Lever(change, {"rules.small_channel": "always"})
        if activations in ("fp32", "fp64"):
            yield Lever("Run the model in fp16", {"activations": "fp16"}, CHECK_ACCURACY)
        elif weights in precision.FLOATS and mode != "kernels only":
            change = "Quantise the weights and activations to int8"
            yield Lever(change, {"activations": "int8"}, CHECK_ACCURACY)
            if has_matmuls:
                yield Lever(
                    "Quantise the matmuls' weights to int8", {"weights": "int8"}, UNPACKED_FREE
                )


def _with_weights(
    graph: Graph, dtype: str, among: Collection[str] | None, spared: Collection[str]
) -> Graph:
    as_floats = {*spared} | {
        each.name
        for op in graph.ops
        if op.kind not in ("matmul", "gather")
        and not (op.kind == "conv" and op.inputs and op.inputs[0].dtype == "int8")
        for each in op.inputs
    }

    def convert(weight: Tensor) -> Tensor:
        if dtype in precision.QUANTISED and weight.name in as_floats:
            return precision.narrow_float(weight)
        return replace(weight, dtype=dtype, compression=None)

    return precision.with_weights(graph, convert, "matmul", "conv", "recurrent", among=among)


def _could_use_layers(graph: Graph, rules: Mapping[str, Any]) -> bool:
    """Return whether a transformer runs without vllm-ascend's layers on a chip that has them."""
    if rules["fused_layers"] or not rules["layer_patterns"] or graph.recording:
        return False
    # Attention that is spelt out shows as matmuls without weights.
    return any(
        op.kind == "attention" or (op.kind == "matmul" and not any(t.constant for t in op.inputs))
        for op in graph.ops
    )


def _has_padded_image(graph: Graph, rules: Mapping[str, Any]) -> bool:
    """Return whether a conv of few channels has them padded to a whole fractal."""
    if rules["small_channel"] == "always" or rules["conv_format"] == "ND":
        return False
    return any(
        isinstance(op.dims, ConvDims) and op.dims.in_channels <= SMALL_C0 for op in graph.ops
    )
