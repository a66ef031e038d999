"""A job, its inputs as they are, and a pick, to the kernels that TT-NN runs."""

from collections.abc import Sequence

from placesim.targets.tenstorrent import (
    conv_selection,
    knobs,
    matmul_selection,
    single_kernels,
    streaming,
)
from placesim.targets.tenstorrent.knobs import KernelConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.sequence import KernelSequence
from placesim.targets.tenstorrent.signatures import FREE, RECORDED, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import DRAM, SYSTEM, MemoryConfig, TensorSpec

SHARDING_KINDS = ("elementwise", "activation", "transcendental", "cast")
"""Those that work on shards where they lie, beside products and pools."""
_NAMES = {
    "elementwise": "binary",
    "activation": "unary",
    "transcendental": "unary",
    "cast": "typecast",
}


def arrange(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], config: KernelConfig
) -> KernelSequence:
    """The recipe. A pick that TT-NN would refuse raises."""
    sequence = KernelSequence(
        chip, list(inputs), len(inputs), asked=config, is_conv=signature.kind == "conv"
    )
    slots = [
        sequence.transform(at, operand.transform) for at, operand in enumerate(signature.inputs)
    ]
    wanted = [each.at(config.place, chip) if config.place else each for each in signature.outputs]
    if signature.host_work:
        made, wanted = _on_host(sequence, signature, slots), list(signature.outputs)
    elif only_renames(signature):
        made = [
            _renamed(sequence, signature, _as_recorded(sequence, signature, slots)[0], wanted[0])
        ]
        if signature.mode == FREE and not config.place and not signature.transform:
            wanted = [sequence.slots[made[0]]]
    else:
        made = _on_device(
            sequence, signature, _as_recorded(sequence, signature, slots), wanted, config
        )
    if (signature.mode != TRACED or config.lays_out) and signature.kind != "update":
        made = [sequence.convert(slot, each) for slot, each in zip(made, wanted, strict=True)]
    sequence.is_inserting = True
    sequence.results = (
        *(sequence.transform(slot, signature.transform) for slot in made[:1]),
        *made[1:],
    )
    if not sequence.config.is_set and made:
        sequence.config = KernelConfig(sequence.slots[made[0]].place, fidelity=config.fidelity)
    return sequence


def is_matmul(signature: OpSignature) -> bool:
    """Whether TT-NN runs it as a matmul."""
    if len(signature.inputs) < 2 or not (signature.dims and signature.dims.macs):
        return False
    is_pointwise = (
        bool(signature.window and signature.window.is_pointwise) and signature.mode != TRACED
    )
    return signature.kind == "matmul" or is_pointwise


def only_renames(signature: OpSignature) -> bool:
    """Whether all its work is to bring one tensor into another shape or layout."""
    is_one_to_one = (
        bool(signature.inputs) and len(signature.outputs) == 1 and signature.mode != TRACED
    )
    return is_one_to_one and (
        signature.is_free or signature.operator == "relayout" or signature.kind == "view"
    )


def _as_recorded(sequence: KernelSequence, signature: OpSignature, slots: list[int]) -> list[int]:
    """A call that keeps its file's config needs its inputs as the file has them."""
    if signature.mode != RECORDED or sequence.asked.lays_out or signature.operator == "relayout":
        return slots
    return [
        sequence.convert(slot, each.home)
        for slot, each in zip(slots, signature.inputs, strict=True)
    ]


def _on_host(sequence: KernelSequence, signature: OpSignature, slots: list[int]) -> list[int]:
    assert signature.host_work
    reads = [
        sequence.convert(
            slot, sequence.slots[slot].at(MemoryConfig(SYSTEM), sequence.chip).in_rows()
        )
        for slot in map(sequence.interleave, slots)
    ]
    sequence.is_inserting = False
    sequence.add(signature.operator, signature.host_work, tuple(reads), *signature.outputs)
    return list(sequence.calls[-1].writes)


def _renamed(
    sequence: KernelSequence, signature: OpSignature, slot: int, wanted: TensorSpec
) -> int:
    sequence.is_inserting = False
    if signature.is_free or signature.operator in ("relayout", "broadcast"):
        return sequence.view(slot, wanted.shape)
    return sequence.transform(slot, (("reshape", wanted.shape),))


def _on_device(
    sequence: KernelSequence,
    signature: OpSignature,
    slots: list[int],
    wanted: list[TensorSpec],
    config: KernelConfig,
) -> list[int]:
    window, has_operands = (
        signature.window,
        len(slots) >= (2 if signature.dims else 1) and len(wanted) >= 1,
    )
    if has_operands and window and signature.mode == TRACED:
        return conv_selection.traced(sequence, signature, window, slots, config)
    if has_operands and len(wanted) == 1:
        if is_matmul(signature):
            return [matmul_selection.arrange(sequence, signature, slots, wanted[0], config)]
        if window:
            return [conv_selection.arrange(sequence, signature, window, slots, wanted[0], config)]
    return _streamed(sequence, signature, slots, wanted, config)


def _streamed(
    sequence: KernelSequence,
    signature: OpSignature,
    slots: list[int],
    wanted: list[TensorSpec],
    config: KernelConfig,
) -> list[int]:
    chip, outputs = sequence.chip, wanted
    if signature.mode == FREE or (config.place and signature.mode == RECORDED):
        slots, outputs = _made_legal(sequence, signature, slots, wanted)
    sequence.is_inserting = False
    inputs = [sequence.slots[slot] for slot in slots]
    fidelity = config.fidelity or knobs.fidelity_of(signature.setting("math_fidelity"))
    work = single_kernels.load(chip, signature, inputs, outputs, fidelity or chip.matmul_fidelity)
    name = str(signature.setting("kernel_name") or _NAMES.get(signature.kind, signature.operator))
    name = "unary" if name == "binary" and len(inputs) == 1 else name
    buffer_bytes = streaming.buffer_bytes([*inputs, *outputs])
    if signature.kind == "update" and slots:
        sequence.add(name, work, tuple(slots), buffer_bytes=buffer_bytes)
        return [sequence.view(slots[0], each.shape) for each in outputs]
    sequence.add(name, work, tuple(slots), *outputs, buffer_bytes=buffer_bytes)
    return list(sequence.calls[-1].writes)


def _made_legal(
    sequence: KernelSequence, signature: OpSignature, slots: list[int], wanted: list[TensorSpec]
) -> tuple[list[int], list[TensorSpec]]:
    """Elementwise kernels run in one sharding, and all others on interleaved tiles."""
    chip, place = sequence.chip, None
    alike = [slot for slot in slots if wanted and sequence.slots[slot].shape == wanted[0].shape]
    if signature.kind in SHARDING_KINDS and alike:
        candidates = (wanted[0], *(sequence.slots[slot] for slot in alike))
        place = next((each.place for each in candidates if each.is_local), None)
    legal = {}
    for slot in dict.fromkeys(slots):
        is_table = (
            signature.kind == "gather" and slot == slots[0] and not sequence.slots[slot].tiled
        )
        tiled = slot if is_table and sequence.slots[slot].memory == DRAM else sequence.tilize(slot)
        has_shards = any(sequence.slots[each].place == place for each in alike)
        if (
            place
            and slot in alike
            and (sequence.slots[tiled].is_local or (slot == alike[0] and not has_shards))
        ):
            legal[slot] = sequence.place(tiled, place)
        else:
            legal[slot] = sequence.interleave(tiled)
    outputs = [
        each.at(place or (MemoryConfig() if each.is_sharded else each.place), chip)._replace(
            tiled=True
        )
        for each in wanted
    ]
    if signature.kind == "gather" and slots and not sequence.slots[legal[slots[0]]].tiled:
        outputs = [each.in_rows() for each in outputs]
    return list(legal.values()), outputs
