"""Which ops the ANE and the GPU take, and why not the others. The limits are the profile's."""

from collections.abc import Iterator
from typing import Literal

from placesim.formatting import format_shape
from placesim.hardware.schema import Count
from placesim.ir import ConvDims, MatmulDims, Op, Tensor
from placesim.ir.dtypes import is_float
from placesim.lowering.kernels import Reason
from placesim.strict_models import Record
from placesim.targets.apple import rewrites

_RUN_TIME_ROLES = ("begin", "end", "pad", "reps", "shape", "size")
_USUAL_CAUSES = {
    "gather": "its indices are known only at run time",
    "slice": "its bounds are known only at run time",
    "conv": "its kernel is too wide or an axis too long",
    "cast": "it reads or writes integers",
}


class Rules(Record):
    """The `[rules]` section of an Apple profile."""

    max_rank: Count
    dtypes: list[str]
    cast_dtypes: list[str]
    max_axis: Count
    max_channels: Count
    max_matmul_inner: Count
    max_kernel_width: Count
    max_kernel_height: Count
    max_square_kernel: Count
    max_pool_width: Count
    io_alignment_bytes: Count
    streamed_compression: list[str]
    unsupported_ops: list[str]
    ops_of_later_chips: list[str]
    gpu_unsupported_ops: list[str]
    converted_float: Literal["fp16", "fp32"] = "fp16"


def refusal(rules: Rules, op: Op, device: str) -> Reason | None:
    """Every rule that keeps an op off a device, since mending one alone would not move it."""
    if device == "cpu":
        return None
    if op.kind == "unknown":
        reason = f"placesim has no {device.upper()} rule for {op.type}, so assumes the CPU"
        return Reason(reason, rewrites.for_op(op.operator))
    if op.kind == "collective":
        return Reason("Core ML runs on one chip, so this is simulated as a copy on the CPU")
    if device == "gpu":
        lacking = op.operator in rules.gpu_unsupported_ops
        return (
            Reason(f"the GPU has no {op.operator}", rewrites.for_op(op.operator))
            if lacking
            else None
        )
    if op.operator in rules.unsupported_ops:
        return Reason(f"the ANE has no {op.operator}", rewrites.for_op(op.operator))
    if op.operator in rules.ops_of_later_chips:
        return Reason(
            f"this generation of the ANE has no {op.operator}", rewrites.for_op(op.operator)
        )
    broken = [
        *(list(_run_time(op)) or _dtypes(rules, op)),
        *_windows(rules, op),
        *_sizes(rules, op),
    ]
    if not broken:
        return None
    fixes = dict.fromkeys(why.rewrite for why in broken if why.rewrite)
    return Reason("; ".join(why.reason for why in broken), "; ".join(fixes))


def recorded_refusal(rules: Rules, op: Op, device: str) -> Reason:
    """Why Core ML may have found an op unsupported, quoting it where it said."""
    ours = refusal(rules, op, device) if op.kind != "unknown" else None
    rewrite = ours.rewrite if ours else rewrites.for_op(op.operator)
    if op.recorded and (quote := op.recorded.rejections.get(device)):
        return Reason(f"Core ML says: {quote.rstrip('.')}", rewrite)
    if ours:
        return ours
    reason = f"Core ML lists no {device.upper()} support for this {op.type}"
    if op.inputs or op.outputs:
        return Reason(f"{reason}, though it breaks no rule that placesim knows", rewrite)
    usual = _USUAL_CAUSES.get(op.kind) if device == "ane" else None
    return Reason(f"{reason}, usually because {usual}" if usual else reason, rewrite)


def _variables(op: Op) -> list[Tensor]:
    return [tensor for tensor in (*op.inputs, *op.outputs) if not tensor.constant]


def _run_time(op: Op) -> Iterator[Reason]:
    computed = [role for role, each in zip(op.roles, op.inputs, strict=False) if not each.constant]
    if op.operator in ("gather", "embedding_bag") and "indices" in computed:
        yield Reason("its indices are known only at run time", rewrites.for_op(op.operator))
    elif role := next((role for role in computed if role in _RUN_TIME_ROLES), None):
        yield Reason(f"its '{role}' is known only at run time", f"export with a constant '{role}'")
    elif any(tensor.dynamic for tensor in _variables(op)):
        yield Reason("its shape depends on the data", "pad to a fixed size and mask the rest")


def _dtypes(rules: Rules, op: Op) -> Iterator[Reason]:
    allowed = rules.cast_dtypes if op.operator == "cast" else rules.dtypes
    dtype = next((each.dtype for each in _variables(op) if each.dtype not in allowed), None)
    if dtype and is_float(dtype):
        yield Reason(
            f"the ANE does not compute in {dtype}", "convert with compute_precision=FLOAT16"
        )
    elif dtype:
        yield Reason(f"the ANE takes no {dtype} tensor", "do this step in the app, or in fp16")


def _windows(rules: Rules, op: Op) -> Iterator[Reason]:
    if isinstance(op.dims, ConvDims):
        height, width = (1, *op.dims.kernel)[-2:]
        if height == width <= rules.max_square_kernel:
            return
        for size, limit, way in (
            (width, rules.max_kernel_width, "wide"),
            (height, rules.max_kernel_height, "high"),
        ):
            if size > limit:
                yield Reason(
                    f"its kernel is {size} {way}, and the ANE's limit is {limit}",
                    "stack smaller convs, or fold the stride into channels",
                )
    window = op.attrs.get("kernel_sizes") if op.operator == "max_pool" else None
    across = window[-1] if isinstance(window, tuple) and window else None
    if isinstance(across, int) and across > rules.max_pool_width:
        yield Reason(
            f"its window is {across} wide, and the ANE's limit is {rules.max_pool_width}",
            rewrites.for_op(op.operator),
        )


def _sizes(rules: Rules, op: Op) -> Iterator[Reason]:
    tensors = _variables(op)
    rank = max((len(tensor.shape) for tensor in tensors), default=0)
    if rank > rules.max_rank:
        yield Reason(
            f"it has a tensor of rank {rank}, and the ANE's limit is {rules.max_rank}",
            "merge axes that stay together",
        )
    if op.kind == "view":
        return  # Real plans list reshapes of 480,000 samples as supported.
    if isinstance(op.dims, MatmulDims) and op.dims.k > rules.max_matmul_inner:
        yield Reason(
            f"it sums over {op.dims.k:,} values, and the ANE's limit is {rules.max_matmul_inner:,}",
            "split the inner axis and add the partial products",
        )
    for tensor in tensors:
        if too_long := _long_axis(rules, op, tensor):
            size, limit = too_long
            yield Reason(
                f"{format_shape(tensor.shape)} has an axis of {size:,}, "
                f"and the ANE's limit is {limit:,}",
                "fold the long axis into rows, or work in chunks",
            )
            return


def _long_axis(rules: Rules, op: Op, tensor: Tensor) -> tuple[int, int] | None:
    rank = len(tensor.shape)
    # A product with a constant runs as a 1x1 conv, whose features are channels.
    as_conv = op.kind == "matmul" and any(operand.constant for operand in op.inputs[:2])
    channels = rank - 1 if as_conv else 1 if op.kind == "conv" else rank - 3
    for axis, size in enumerate(tensor.shape):
        limit = rules.max_channels if axis == channels else rules.max_axis
        if size > limit:
            return size, limit
    return None
