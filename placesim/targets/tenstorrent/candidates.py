"""The configs that are worth trying for a signature."""

from collections.abc import Sequence

from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent import kernel_selection
from placesim.targets.tenstorrent.conv_candidates import propose_windows
from placesim.targets.tenstorrent.knobs import TtnnConfig
from placesim.targets.tenstorrent.matmul_candidates import propose_matmuls
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.signatures import TRACED, OpSignature
from placesim.targets.tenstorrent.storage import (
    IN_DRAM,
    L1,
    SYSTEM,
    MemoryConfig,
    TensorSpec,
)


def list_candidates(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], is_movable: bool
) -> list[TtnnConfig]:
    """Return configs without a fidelity. Only a movable output may leave its default memory."""
    if (
        signature.host_counters
        or len(signature.outputs) != 1
        or not inputs
        or signature.kind == "update"
    ):
        return []
    if signature.mode == TRACED and signature.setting("kernel_name") != "matmul":
        return []
    out = signature.outputs[0]
    interleaved: list[MemoryConfig | None] = [IN_DRAM, MemoryConfig(L1)] if is_movable else [None]
    if kernel_selection.is_matmul(signature):
        configs = propose_matmuls(chip, signature, inputs, interleaved)
    elif signature.window:
        configs = propose_windows(chip, signature, signature.window, inputs[0], interleaved)
    elif not is_movable:
        return []
    elif kernel_selection.only_renames(signature):
        return [
            KernelConfig(each)
            for each in (inputs[0].memory_config, IN_DRAM)
            if each.memory != SYSTEM
        ]
    else:
        layouts = list(interleaved)
        if signature.kind in kernel_selection.SHARDING_KINDS:
            layouts += [
                each.memory_config for each in inputs if each.is_local and each.tiles == out.tiles
            ]
        configs = map(KernelConfig, layouts)
    return list(dict.fromkeys(configs))
