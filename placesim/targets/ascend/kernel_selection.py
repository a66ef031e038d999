"""The kernels of one job. A trace's row, a simulation and the search all come through here."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from placesim.frontends.cann.layouts import ND, NZ
from placesim.ir import AttentionDims
from placesim.lowering.kernels import KernelCounters
from placesim.targets.ascend import (
    attention,
    cube,
    matmul_shapes,
    signatures,
    tensor_formats,
    vector,
)
from placesim.targets.ascend.counters import Transfer, moved_bytes
from placesim.targets.ascend.cube import Blocks
from placesim.targets.ascend.dispatch import Route
from placesim.targets.ascend.knobs import KernelConfig
from placesim.targets.ascend.rules import AICPU, CUBE, HOST, VECTOR, Chip
from placesim.targets.ascend.signatures import Operand, OpSignature, TensorFormat
from placesim.targets.ascend.vector import Tiles

_NO_WORK = KernelCounters(launches=0, cost_class="view")


class Call(NamedTuple):
    """One kernel."""

    signature: OpSignature
    device: str
    work: KernelCounters
    cut: Blocks | Tiles | None = None
    needs: Mapping[str, int] = {}
    """The bytes in each of a core's buffers."""


class Order(NamedTuple):
    """All that a job's kernels depend on, beside its inputs' forms and the user's pick."""

    signature: OpSignature
    device: str
    route: Route
    dtypes: tuple[str, ...]
    """Those that its kernel takes the inputs in."""
    leaves_plain: tuple[bool, ...]
    """For each output, whether it goes back to its own dtype and to ND at once."""
    is_view: bool = False
    is_alone: bool = False
    """It stands for an op amid others that agree on formats."""


class KernelSequence(NamedTuple):
    """A job's own kernel, and the conversions of each of its inputs and outputs."""

    before: tuple[tuple[Call, ...], ...]
    main: Call
    after: tuple[tuple[Call, ...], ...]
    format: str
    formats: tuple[str, ...]
    """All that it could work in."""
    ignored: tuple[str, ...] = ()
    """The parts of the pick that mean nothing to it."""

    @property
    def calls(self) -> list[Call]:
        """In the order that they run."""
        return [call for some in (*self.before, (self.main,), *self.after) for call in some]

    @property
    def made(self) -> tuple[TensorFormat, ...]:
        """The forms that its outputs are left in."""
        pairs = zip(self.main.signature.outputs, self.after, strict=True)
        return tuple(
            (calls[-1].signature.outputs[0] if calls else each).form for each, calls in pairs
        )


def recipe_of(
    chip: Chip, order: Order, given: Sequence[TensorFormat], config: KernelConfig
) -> KernelSequence:
    """Weights are converted once, when the model is loaded, unless it runs eagerly."""
    signature, is_core = order.signature, order.device in (CUBE, VECTOR)
    if signature.is_traced:
        main = call_of(chip, signature, order.device, dict(config.tiling))
        [name] = tensor_formats.formats_of(chip.rules, signature)
        none = ((),) * len(signature.inputs), ((),) * len(signature.outputs)
        return KernelSequence(
            none[0], main, none[1], name, (name,), _ignored(config, main, (name,))
        )
    stored = signature._replace(inputs=_in_forms(signature.inputs, given))
    formats = tuple(tensor_formats.formats_of(chip.rules, stored)) if is_core else (ND,)
    name = config.format if config.format and config.format in formats else formats[0]
    taken = _as_taken(chip, order, stored, name)
    before = tuple(
        () if _is_ready(chip, order, have, want) else tuple(_conversions(chip, have, want.form))
        for have, want in zip(stored.inputs, taken.inputs, strict=True)
    )
    inputs = (
        each._replace(cold=_just_written(chip, each)) if calls else each
        for each, calls in zip(taken.inputs, before, strict=True)
    )
    taken = taken._replace(inputs=tuple(inputs))
    main = Call(taken, order.device, _NO_WORK)
    if not order.is_view:
        main = call_of(chip, taken, order.device, dict(config.tiling))
    after = tuple(
        tuple(_conversions(chip, made._replace(cold=_just_written(chip, made)), own.form))
        if leaves_plain and not made.form.is_on_host
        else ()
        for made, own, leaves_plain in zip(
            taken.outputs, signature.outputs, order.leaves_plain, strict=True
        )
    )
    return KernelSequence(before, main, after, name, formats, _ignored(config, main, formats))


def call_of(chip: Chip, signature: OpSignature, device: str, asked: Mapping[str, int]) -> Call:
    """One kernel, cut as asked and otherwise as usual."""
    if device in (AICPU, HOST):
        flops = 2 * signature.dims.macs if signature.dims else 0, vector.flops_of(signature)
        moved = moved_bytes((*signature.inputs, *signature.outputs))
        work = KernelCounters(
            *flops, activation_bytes=moved, cost_class=signature.kind, dtype=signature.dtype
        )
        return Call(signature, device, work)
    if isinstance(signature.dims, AttentionDims):
        return Call(signature, device, attention.load(chip, signature, signature.dims))
    if signature.dims:
        matmul = matmul_shapes.matmul_in_fractals(chip.rules, signature)
        blocks = cube.blocks_of(chip, matmul, asked)
        load = cube.load(chip, signature, matmul, blocks)
        return Call(signature, device, load, blocks, cube.needs(matmul, blocks))
    tiles = vector.tiles_of(chip, signature, asked)
    return Call(
        signature,
        device,
        vector.load(chip, signature, tiles),
        tiles,
        vector.needs(signature, tiles),
    )


def _in_forms(operands: Sequence[Operand], wanted: Sequence[TensorFormat]) -> tuple[Operand, ...]:
    return tuple(each._replace(form=form) for each, form in zip(operands, wanted, strict=True))


def _as_taken(chip: Chip, order: Order, stored: OpSignature, name: str) -> OpSignature:
    """The job with its tensors as its kernel takes and leaves them."""
    own, dtype = order.signature.dtype, order.route.dtype or order.signature.dtype
    dtypes, is_on_host = order.dtypes, order.device == HOST
    if order.is_view and stored.inputs:  # It passes on whatever it is given.
        first = stored.inputs[0].form
        dtypes, dtype, is_on_host = (first.dtype, *dtypes[1:]), first.dtype, first.is_on_host
    made = [dtype if each.form.dtype == own else each.form.dtype for each in stored.outputs]
    typed = stored._replace(
        dtype=dtype,
        inputs=tuple(
            each._replace(form=each.form._replace(dtype=wanted))
            for each, wanted in zip(stored.inputs, dtypes, strict=True)
        ),
        outputs=_in_forms(stored.outputs, [TensorFormat(each) for each in made]),
    )
    inputs, outputs = (
        _in_forms(
            side,
            [TensorFormat(t.form.dtype, x, is_on_host) for t, x in zip(side, found, strict=True)],
        )
        for side, found in zip(
            (typed.inputs, typed.outputs),
            tensor_formats.layouts_in(chip.rules, typed, name),
            strict=True,
        )
    )
    return typed._replace(inputs=inputs, outputs=outputs)


def _is_ready(chip: Chip, order: Order, have: Operand, want: Operand) -> bool:
    """Whether an input needs no kernel to become what is wanted."""
    if have.constant:
        is_cast_once = want.form.format == NZ == chip.rules.weight_format
        is_small = want.form.is_on_host or len(have.shape) < 2
        return chip.rules.mode == "graph" or is_cast_once or is_small
    return order.is_alone and have.form.dtype == want.form.dtype and not want.form.is_on_host


def _just_written(chip: Chip, operand: Operand) -> float:
    return float(operand.size_bytes > chip.rules.l2_bytes / 2)


def _conversions(chip: Chip, operand: Operand, wanted: TensorFormat) -> Iterator[Call]:
    for form in tensor_formats.steps_between(operand.form, wanted):
        signature = signatures.conversion(operand, form)
        if form.is_on_host != operand.form.is_on_host:
            copy = Transfer(activation_bytes=operand.size_bytes, cost_class="copy")
            yield Call(signature._replace(kernel="Memcpy"), HOST, copy)
        else:
            yield call_of(chip, signature, VECTOR, {})
        operand = operand._replace(form=form, cold=_just_written(chip, operand))


def _ignored(config: KernelConfig, main: Call, formats: Sequence[str]) -> tuple[str, ...]:
    keys = (key for key, _ in config.tiling if main.cut is None or key not in main.cut._fields)
    return (*keys, *([config.format] if config.format and config.format not in formats else []))
