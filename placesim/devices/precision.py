"""A graph at another precision, in words that hold for every chip."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from placesim.errors import PlacesimError, unknown_name
from placesim.graph import Compression, Graph, Op, Tensor
from placesim.graph.builder import make_op
from placesim.graph.rewriting import rewritten, without_idle_cast
from placesim.integers import ceil_div
from placesim.tables import by_name

BITS = by_name(
    {
        "fp32": 32,
        "fp16 bf16": 16,
        "int8 palette8 bfp8_b": 8,
        "palette6": 6,
        "int4 palette4 bfp4_b": 4,
        "palette2": 2,
    }
)
FLOATS = ("fp16", "bf16", "fp32", "fp64")
# The defaults of coremltools.optimize: its weight_threshold, and its block_size.
_LEAST_COMPRESSED, _BLOCK = 2048, 32
_SCALE_BYTES = 2


class Precision(NamedTuple):
    """What a user asks for. None leaves it as it is."""

    weights: str | None = None
    activations: str | None = None
    fidelity: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Precision":
        """From those of some settings that are about precision."""
        return cls(**{key: str(settings[key]) for key in cls._fields if key in settings})


def nearest(key: str, asked: str | None, own: Sequence[str]) -> str | None:
    """The type that a chip has for the one asked: that one, or else its first of that width."""
    if asked is None:
        return None
    name = asked.lower()
    if name not in BITS:
        raise PlacesimError(f"--set {key}: {unknown_name('type', asked, own)}")
    alike = [each for each in own if BITS[each] == BITS[name]]
    if not alike:
        raise PlacesimError(f"--set {key}={asked}: this chip has {', '.join(own)}")
    return name if name in own else alike[0]


def weight_of(op: Op, is_alone: bool) -> Tensor | None:
    """The weights of a conv or a matmul. A bag marks none, and any lone matrix is taken for one."""
    if op.kind not in ("conv", "matmul", "recurrent") or len(op.inputs) < 2:
        return None
    tensor = op.inputs[op.roles.index("weight") if "weight" in op.roles else 1]
    is_lone = op.kind == "conv" or prod(tensor.shape[:-2]) == 1
    return tensor if tensor.constant or (is_alone and is_lone) else None


def with_weights(graph: Graph, change: Callable[[Tensor], Tensor], *kinds: str) -> Graph:
    """The graph with a change to each float matrix that is the weights of an op of these kinds."""
    is_alone = graph.structure == "bag"
    ops = [op for op in graph.ops if op.kind in kinds]
    found = [weight_of(op, is_alone) for op in ops if op.kind != "gather"]
    found += (op.inputs[0] for op in ops if op.kind == "gather" and op.inputs[0].constant)
    names = {each.name for each in (*found, *graph.parameters) if each and len(each.shape) > 1}
    if not names:
        warning = "--set weights changes nothing, as the file marks no op's operand as weights."
        return replace(graph, warnings=(*graph.warnings, warning))
    return rewritten(
        graph,
        lambda tensor, _: change(tensor) if tensor.name in names and is_float(tensor) else tensor,
        lambda op: op,
    )


def with_floats(graph: Graph, dtype: str, only: Callable[[Tensor], object] = bool) -> Graph:
    """The graph with its floats, or `only` some of them, in another type."""
    return rewritten(
        graph,
        lambda each, _: replace(each, dtype=dtype) if is_float(each) and only(each) else each,
        without_idle_cast,
    )


def quantised(graph: Graph) -> Graph:
    """The graph with the input of each product with weights quantised to int8 just before it."""
    is_alone, made = graph.structure == "bag", dict[str, Tensor]()

    def ops() -> Iterator[Op]:
        for op in graph.ops:
            if not (weight_of(op, is_alone) and is_float(x := op.inputs[0])) or x.constant:
                yield op
                continue
            if x.name not in made:
                made[x.name] = replace(x, name=f"{x.name}:int8", dtype="int8", strides=None)
                if not is_alone:
                    name, result = made[x.name].name, [made[x.name]]
                    yield make_op(
                        name, "quantize", "quantize", [("x", x)], result, module=op.module
                    )
            yield replace(op, inputs=(made[x.name], *op.inputs[1:]))

    return replace(graph, ops=tuple(ops()))


def compressed(tensor: Tensor, name: str) -> Tensor:
    """A weight as it is stored in one of the types of `BITS`, and unpacked for use."""
    bits = BITS[name]
    if bits >= 16 or tensor.elements <= _LEAST_COMPRESSED:
        return replace(tensor, compression=None) if bits >= 16 else tensor
    scheme, scales = "affine", tensor.shape[0]
    if name.startswith("palette"):
        scheme, scales = "palette", 2**bits
    elif bits < 8:
        scheme, scales = "blockwise", ceil_div(tensor.elements, _BLOCK)
    stored_bytes = ceil_div(tensor.elements * bits, 8) + _SCALE_BYTES * scales
    return replace(tensor, compression=Compression(schemes=(scheme,), stored_bytes=stored_bytes))


def is_float(tensor: Tensor) -> bool:
    """Whether it holds real numbers, as opposed to indices or values that are quantised."""
    return tensor.dtype in FLOATS or tensor.dtype.startswith("bfp")


def mainly(graph: Graph) -> tuple[str | None, str | None]:
    """The types of the activations and of the weights that most of the arithmetic is in."""
    activations, weights = Counter[str](), Counter[str]()
    for op in (each for each in graph.ops if each.inputs):
        activations[op.inputs[0].dtype] += op.macs or 1
        if weight := weight_of(op, graph.structure == "bag"):
            weights[_stored_as(weight)] += weight.elements
    first, second = (
        max(each, key=each.__getitem__, default=None) for each in (activations, weights)
    )
    return first, second


def _stored_as(weight: Tensor) -> str:
    if not weight.compression or not weight.elements:
        return weight.dtype
    bits = 8 * weight.stored_bytes // weight.elements
    return f"{'palette' if 'palette' in weight.compression.schemes else 'int'}{bits}"
