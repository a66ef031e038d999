"""The ops that CANN runs as one kernel, whose inner results stay in the unified buffer (UB)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from placesim.frontends.cann.layouts import usual_c0
from placesim.ir import ConvDims, Graph, Op, Tensor
from placesim.ir.use_def import UseDef
from placesim.passes import fusion, patterns
from placesim.passes.fusion import (
    CONV_OR_MATMUL,
    MATMUL,
    SCALE,
    Fusion,
    FusionGroup,
    epilogue,
    is_scale_or_bias,
    is_unary,
)
from placesim.passes.patterns import Match, Pattern
from placesim.targets.ascend.dispatch import Dispatcher
from placesim.targets.ascend.rules import CUBE, VECTOR
from placesim.targets.ascend.tensor_formats import SMALL_C0

_POINTWISE = frozenset(("activation", "batch_norm", "cast", "elementwise", "transcendental"))
# These have kernels of their own, though each result depends on few inputs.
_WHOLE_KERNELS = ("band_part", "dropout", "rotary_embedding")
# The limit of AutomaticUbFusion, in CANN's reference.
_MOST_OPS = 29
# The limit of TbeReduceElemwiseFusionPass, likewise.
_MOST_OPS_AFTER_REDUCTION = 5
_STEM_KERNELS, _MOST_STEM_CHANNELS, _WIDEST_STEM = ((3, 3), (5, 5), (7, 7)), 64, 800
# These two join kernels that are already fused, so `fuse` applies them after the others.
_QUANTISATION = Fusion("output_quantisation", patterns.op("quantize"), CUBE)
_CONCAT = Fusion("concat_in_place", patterns.op("concat"), CUBE)
# What the fixpipe can apply to results, where the cube has no vector unit beside it.
_RELUS = "clamped_relu clip leaky_relu prelu relu relu6"


@dataclass(frozen=True)
class _Region(Pattern):
    """Connected elementwise ops of one shape, the first of which may be of another kind."""

    is_fusable: Callable[[Op], bool]
    first_kinds: tuple[str, ...] = ()
    roots = _POINTWISE

    def extend(self, match: Match, value: Tensor, index: UseDef) -> Iterator[Match]:
        """Yield the regions that end at a tensor, the largest first."""
        positions, waiting = list[int](), {index.producers[value.name]}
        while waiting and len(positions) < _MOST_OPS:
            waiting.remove(at := max(waiting))
            op = index.ops[at]
            if not patterns.is_closed((*positions, at), index):
                continue
            if [each.shape for each in op.outputs] != [value.shape]:
                continue
            if positions and op.kind in self.first_kinds:
                yield Match((*positions, at))
                return
            if _is_pointwise(op) and self.is_fusable(op):
                positions.append(at)
                waiting.update(
                    index.producers[t.name] for t in op.inputs if t.name in index.producers
                )
        for count in () if self.first_kinds else range(len(positions), 1, -1):
            yield Match(tuple(positions[:count]))


def list_fusions(dispatcher: Dispatcher) -> tuple[Fusion, ...]:
    """Return the fusions of both modes. An op that needs a Cast or a binary stays apart."""

    def is_fusable(op: Op) -> bool:
        route = dispatcher.route(op)
        return not (route.input_dtypes or route.miss or dispatcher.lookup.find_configs(op))

    def is_fusable_scale(op: Op) -> bool:
        return is_scale_or_bias(op) and is_fusable(op)

    def is_link(op: Op) -> bool:
        return _is_pointwise(op) and is_unary(op) and is_fusable(op)

    scale = epilogue(" ".join(SCALE.names - {"batch_norm"}), is_fusable_scale)
    scaled = patterns.chain(CONV_OR_MATMUL, scale)
    link = patterns.op(" ".join(_POINTWISE), where=is_link, any_order=True)
    reduce = patterns.op("reduce", where=lambda op: op.operator != "cumsum" and is_fusable(op))
    reduced = patterns.either(reduce.of(link), reduce)
    attention = patterns.op("attention", where=lambda op: op.sources and len(op.outputs) == 1)
    heads = patterns.either(patterns.chain(MATMUL, scale), attention)
    stem = patterns.op("conv", where=lambda op: dispatcher.rules.has_small_channel and _is_stem(op))
    stem_output = patterns.chain(stem, epilogue("leaky_relu relu", is_fusable))
    return (
        Fusion("bias", epilogue("add", is_fusable_scale).of(CONV_OR_MATMUL), CUBE),
        Fusion("scale_and_bias", scale.of(scaled), CUBE),
        Fusion("activation", epilogue(_RELUS, is_fusable).of(scaled), CUBE),
        Fusion("cube_elementwise", _Region(is_fusable, ("conv", "matmul")), CUBE),
        Fusion("cube_transpose", patterns.op("merge_heads split_heads", heads), CUBE),
        Fusion("stem_pool", patterns.op("max_pool", stem_output, where=_halves_image), CUBE),
        Fusion("reduction", patterns.chain(reduced, link, _MOST_OPS_AFTER_REDUCTION), CUBE),
        Fusion("elementwise_chain", _Region(is_fusable), CUBE),
        _QUANTISATION,
        _CONCAT,
    )


def fuse(graph: Graph, devices: Sequence[str], fusions: Sequence[Fusion]) -> list[FusionGroup]:
    """Return the fusion groups, in which the cube and the vector unit work together."""
    chains = [each for each in fusions if each not in (_QUANTISATION, _CONCAT)]
    groups = fusion.fuse(graph, devices, chains, unit_of=_get_unit)
    if graph.recording or not graph.has_edges:
        return groups
    if _QUANTISATION in fusions:
        groups = _fuse_quantisation(graph, groups)
    if _CONCAT in fusions and (concats := [g for g in groups if g.head.operator == "concat"]):
        writers = {name: group.head.kind for group in groups for name in group.writes}
        for group in concats:
            group.is_written_in_place = _is_written_in_place(graph, group.head, writers)
    return groups


def _get_unit(device: str) -> str:
    """Return the device that fusion goes by. The cube's fixpipe joins it to the vector unit."""
    return CUBE if device == VECTOR else device


def _is_pointwise(op: Op) -> bool:
    is_plain = op.operator not in _WHOLE_KERNELS and "axis" not in op.attrs
    return op.kind in _POINTWISE and (is_plain or op.operator in ("batch_norm", "prelu"))


def _is_stem(conv: Op) -> bool:
    """Return whether a conv is a first layer that TbeAippConvReluMaxpoolingFusion takes."""
    dims = conv.dims
    if not isinstance(dims, ConvDims) or dims.transposed or dims.groups > 1:
        return False
    is_narrow = dims.in_channels <= SMALL_C0 and dims.out_channels <= _MOST_STEM_CHANNELS
    return is_narrow and dims.kernel in _STEM_KERNELS and dims.in_size[-1] <= _WIDEST_STEM


def _halves_image(pool: Op) -> bool:
    is_small = pool.attrs.get("kernel_sizes") in ((2, 2), (3, 3)) and len(pool.outputs) == 1
    return is_small and pool.attrs.get("strides") == (2, 2)


def _is_written_in_place(graph: Graph, concat: Op, writers: Mapping[str, str]) -> bool:
    """Return whether convs can write their channels straight into a concat's result.

    `writers` has the kind of the kernel that writes each tensor.
    """
    parts = concat.inputs
    if concat.attrs.get("axis") not in (1, -3) or any(len(each.shape) != 4 for each in parts):
        return False
    kinds = {writers.get(each.name) for each in parts}
    return (
        "conv" in kinds
        and kinds <= {"conv", "pool", *_POINTWISE}
        and len({each.name for each in parts}) == len(parts)
        and all(graph.use_def.sole_reader(each) is not None for each in parts)
        and all(each.shape[1] % usual_c0(each.dtype) == 0 for each in parts[:-1])
    )


def _fuse_quantisation(graph: Graph, groups: list[FusionGroup]) -> list[FusionGroup]:
    """Let a kernel write the int8 copy of its result too, where other ops need that as floats."""
    if not any(group.head.operator == "quantize" for group in groups):
        return groups
    writers, kept = {name: group for group in groups for name in group.writes}, []
    for group in groups:
        writer = writers.get(group.reads[0]) if len(group.reads) == len(group.ops) == 1 else None
        if (
            writer
            and group.head.operator == "quantize"
            and writer.segment == group.segment
            and (writer.head.kind in ("conv", "matmul", "pool") or _is_pointwise(writer.head))
        ):
            writer.absorb(graph, (*writer.positions, *group.positions), writer.outputs)
        else:
            kept.append(group)
    return kept
