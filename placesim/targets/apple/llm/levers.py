"""The changes to a package or to its app that advice and the search try."""

from collections.abc import Iterator, Mapping
from typing import Any

from placesim.lowering.runtime_options import CHECK_ACCURACY, Lever
from placesim.targets.apple.llm.package import USUAL_BITS, Package, count_bits
from placesim.targets.apple.llm.rules import CoreMlRules
from placesim.targets.apple.load_limits import ENTITLED, ENTITLEMENT
from placesim.targets.apple.rules import Rules

_DEVICE, _RUNTIME = "llm.device", "llm.gpu_runtime"


def list_exports(package: Package, given: Mapping[str, Any]) -> Iterator[Lever]:
    """Yield the other exports that leave what the user has given as it is."""
    is_on_ane = package.device == "ane"
    if package.follows_checkpoint and count_bits(package.layers) > USUAL_BITS:
        dtype = f"palette{USUAL_BITS}_group{package.palette_group}" if is_on_ane else "int4"
        yield Lever(
            f"Compress the weights to {USUAL_BITS} bits", {"weights": dtype}, CHECK_ACCURACY
        )
    if is_on_ane and _DEVICE not in given and not _asks_for_palettes(package):
        caveat = "it draws more power, and its weights are integers; " + CHECK_ACCURACY
        yield Lever("Export the model for the GPU", {_DEVICE: "gpu"}, caveat)


def list_settings(
    package: Package, rules: CoreMlRules, chip_rules: Rules, given: Mapping[str, Any]
) -> Iterator[Lever]:
    """Yield the changes that the search does not try."""
    if chip_rules.platform == "ios" and not chip_rules.increased_memory_limit:
        yield Lever(f"Give the app {ENTITLEMENT}", {ENTITLED: True})
    if rules.cache_length:
        yield Lever("Compile the cache for just these requests", {"llm.cache_length": 0})
    if package.precision.weights and count_bits(package.layers) > USUAL_BITS:
        dtype = f"palette{USUAL_BITS}" if package.device == "ane" else "int4"
        yield Lever(
            f"Compress the weights to {USUAL_BITS} bits", {"weights": dtype}, CHECK_ACCURACY
        )
    if _asks_for_palettes(package) or _RUNTIME in given:
        return
    if not package.is_core_ai:
        change = "Export the model for the GPU with Apple's coreai-models"
        caveat = f"it needs a system with Core AI; {CHECK_ACCURACY}"
        yield Lever(change, {_DEVICE: "gpu", _RUNTIME: "coreai"}, caveat)
    if package.device == "gpu" and not package.obstacle:
        yield Lever("Export the model for the ANE", {_DEVICE: "ane"}, CHECK_ACCURACY)


def _asks_for_palettes(package: Package) -> bool:
    asked = (each.weights or "" for each in (package.precision, *package.op_precisions))
    return any(each.startswith("palette") for each in asked)
