"""A graph as jobs: each step with all that its kernels depend on, and no names.

Equal layers make equal jobs, so each is worked out once.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from placesim.ir import Attribute, Choice, Dims, Graph, Op, Tensor
from placesim.lowering import cost_classes
from placesim.lowering.kernels import KernelCounters
from placesim.passes.fusion import FusionGroup, work_of
from placesim.targets.tenstorrent import fusion, sliding_window, storage
from placesim.targets.tenstorrent.channels_last import ChannelsLast, Form, LayoutTransform
from placesim.targets.tenstorrent.conv import Window
from placesim.targets.tenstorrent.rules import HOST, MOST_CORES_A_SIDE, Chip
from placesim.targets.tenstorrent.storage import SYSTEM, TensorSpec

FREE, RECORDED, TRACED = "free", "recorded", "traced"
"""A framework's op, a call of TT-NN with its layouts, or one kernel out of a trace."""

# An assumption: a function such as exp or GELU takes this many passes of a simple one.
_SMOOTH_PASSES = 4
_SETTINGS = frozenset(
    """act_block_h_ntiles act_block_h_override core_count core_grid deallocate_activation
    config_tensors_in_dram enable_act_double_buffer fp32_dest_acc_en functions in0_block_w is_causal
    kernel_name math_fidelity num_groups num_slices op_type out_block_h out_block_w per_core_m
    per_core_n program shard_layout slice_type""".split()  # noqa: SIM905
)


class Operand(NamedTuple):
    """An input of a job."""

    home: TensorSpec
    """As its file has it, or else tiled in DRAM, in the shape that the kernel takes."""
    is_fixed: bool = False
    """It is prepared before the run, in whatever layout is needed."""
    transform: LayoutTransform = ()


class OpSignature(NamedTuple):
    """One step."""

    operator: str
    kind: str
    cost_class: str
    mode: str
    inputs: tuple[Operand, ...]
    outputs: tuple[TensorSpec, ...]
    dims: Dims | None = None
    window: Window | None = None
    settings: tuple[tuple[str, Attribute], ...] = ()
    transform: LayoutTransform = ()
    """Those of an output that the model returns."""
    has_bias: bool = False
    activation: str | None = None
    """The operator that is fused onto its output."""
    is_free: bool = False
    """It only gives its input another name."""
    host_work: KernelCounters | None = None

    def setting(self, key: str) -> Attribute | None:
        """What its file says."""
        return next((value for name, value in self.settings if name == key), None)

    @property
    def vector_passes(self) -> int:
        """For a fused activation. The packer applies a ReLU for nothing."""
        recorded = self.setting("functions") or self.setting("op_type")
        name = self.activation or (recorded[0] if isinstance(recorded, tuple) else recorded)
        return 0 if name in (None, "relu") else vector_passes(str(name))

    def count(self, key: str) -> int:
        """A setting that is a count or a flag, or 0."""
        value = self.setting(key)
        return min(max(int(value), 0), 2**24) if isinstance(value, int) else 0


class Task(NamedTuple):
    """A job in its graph."""

    group: FusionGroup
    signature: OpSignature
    reads: tuple[str, ...]
    writes: tuple[str, ...]


def vector_passes(function: str) -> int:
    """What a function takes of the vector engine, beside a simple one."""
    is_smooth = cost_classes.is_smooth("inverse" if function == "recip" else function)
    return _SMOOTH_PASSES if is_smooth else 1


def tasks(chip: Chip, graph: Graph, choices: Mapping[str, Choice], weights: str) -> Iterator[Task]:
    """The graph's steps in order. `weights` is the dtype of a framework's weights."""
    images, is_bag = ChannelsLast({each.name for each in graph.outputs}), graph.structure == "bag"
    padded = fusion.padded_by_halos(graph)
    for group in fusion.steps_of(graph, choices):
        op = group.head
        has_layouts = any(each.layout for each in (*op.inputs, *op.outputs))
        mode = TRACED if "kernel_name" in op.attrs else RECORDED if has_layouts else FREE
        is_open = mode == FREE and group.device != HOST
        taken, given, axis = images.forms(group) if is_open else (*images.plain(group), None)
        is_renamed = (op.kind == "transpose" and axis is not None) or (op.kind == "view" and is_bag)
        signature = _job(chip, group, mode, axis, given)
        read = [at for at in range(len(op.inputs)) if _is_read(op, at, mode)]
        signature = signature._replace(
            inputs=tuple(
                _operand(chip, signature, op.inputs[at], taken[at], at, weights, is_bag)
                for at in read
            ),
            is_free=is_open and (is_renamed or op.name in padded),
        )
        reads = tuple(op.inputs[at].name for at in read)
        yield Task(group, signature, reads, tuple(each.name for each in group.outputs))


def _is_read(op: Op, at: int, mode: str) -> bool:
    """A lone number is an argument of the kernel, and a view's other operands are sizes."""
    tensor = op.inputs[at]
    if at == 0 or (op.dims and at < 3):
        return True
    is_number = mode == FREE and tensor.constant and prod(tensor.held_shape) == 1
    return op.kind != "view" and not is_number


def _job(
    chip: Chip, group: FusionGroup, mode: str, axis: int | None, given: Sequence[Form]
) -> OpSignature:
    op, fused = group.head, group.ops[1:]
    outputs = [
        TensorSpec(form.shape, each.dtype)
        if mode == FREE
        else storage.recorded(each, chip, _cores(op))
        for each, form in zip(group.outputs, given, strict=True)
    ]
    activations = [each.operator for each in fused if each.kind == "activation"]
    host_work = None
    if group.device == HOST:
        outputs = [TensorSpec(each.shape, each.dtype, memory=SYSTEM).in_rows() for each in outputs]
        host_work = work_of(op, 0, op.read_bytes + op.written_bytes)
    return OpSignature(
        op.operator,
        op.kind,
        cost_classes.of(op),
        mode,
        (),
        tuple(outputs),
        op.dims,
        sliding_window.window_of(op, axis)
        if op.kind in ("conv", "pool") and op.inputs and op.outputs
        else None,
        tuple(item for item in op.attrs.items() if item[0] in _SETTINGS),
        given[0].transform if given else (),
        has_bias=len(op.inputs) > 2 or len(fused) > len(activations),
        activation=activations[0] if activations else None,
        host_work=host_work,
    )


def _cores(op: Op) -> int | None:
    cores = op.attrs.get("core_count")
    return min(cores, MOST_CORES_A_SIDE**2) if isinstance(cores, int) and cores > 0 else None


def _operand(
    chip: Chip,
    signature: OpSignature,
    tensor: Tensor,
    form: Form,
    at: int,
    weights: str,
    is_alone: bool,
) -> Operand:
    home = TensorSpec(form.shape, tensor.dtype)
    if signature.mode != FREE:
        home = storage.recorded(tensor, chip, signature.count("core_count"))
    is_weight = at == 1 and signature.kind in ("conv", "matmul") and signature.host_work is None
    if (
        is_weight
        and signature.mode == FREE
        and (tensor.constant or is_alone)
        and tensor.dtype[0] in "bf"
    ):
        home = home._replace(dtype=weights)
    if (
        signature.window
        and signature.kind == "conv"
        and at
        and signature.mode != TRACED
        and signature.host_work is None
    ):
        shape = signature.window.weight_shape if is_weight else (1, signature.window.out_channels)
        return Operand(TensorSpec(shape, home.dtype), is_fixed=True)
    if signature.host_work and (tensor.constant or is_alone):
        home = TensorSpec(home.shape, home.dtype, memory=SYSTEM).in_rows()
    elif signature.kind == "gather" and at == 0 and signature.mode == FREE and tensor.constant:
        home = home.in_rows()
    is_fixed = tensor.constant or is_alone
    return Operand(home, is_fixed, () if is_fixed else form.transform)
