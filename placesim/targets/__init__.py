"""Device families: what each supports, how it lowers ops to kernels, and what kernels cost."""

from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from placesim.errors import located, unknown_name
from placesim.hardware import Profile, load_profile
from placesim.ir import Graph
from placesim.lowering.target import Target

if TYPE_CHECKING:
    from placesim.lowering.llm_stack import LlmStack


def _apple(profile: Profile) -> Target:
    from placesim.targets.apple import Apple

    return Apple(profile)


def _route_apple(chip: Any, graph: Graph) -> Target:
    from placesim.targets.apple.onnx import choose_route

    return choose_route(chip, graph)


def _roofline(profile: Profile) -> Target:
    if profile.stack == "onnxruntime":
        from placesim.targets.roofline.ort import OnnxRuntime

        return OnnxRuntime(profile)
    from placesim.targets.roofline import Roofline

    return Roofline(profile)


def _tenstorrent(profile: Profile) -> Target:
    from placesim.targets.tenstorrent import Tenstorrent

    return Tenstorrent(profile)


def _ascend(profile: Profile) -> Target:
    if profile.rules.get("serves_llm") is True:
        from placesim.targets.ascend.llm.target import ServingAscend

        return ServingAscend(profile)
    from placesim.targets.ascend import Ascend

    return Ascend(profile)


TARGETS: dict[str, Callable[[Profile], Target]] = {
    "apple": _apple,
    "ascend": _ascend,
    "roofline": _roofline,
    "tenstorrent": _tenstorrent,
}
_ROUTERS = {"apple": _route_apple}
"""For a family whose chips a file can reach by several routes, the function that picks one."""


_LLM_STACKS = {
    "apple": "apple.llm.stack:CoreMlDecoder",
    "ascend": "ascend.llm.stack:VllmAscend",
    **dict.fromkeys(("ascend-310b", "ascend-910"), "ascend.llm.atc:AtcGraph"),
    "onnxruntime": "roofline.ort.genai:GenAi",
    "tenstorrent": "tenstorrent.llm.stack:TtTransformers",
}
"""The module and the class of each LLM stack, by architecture, family or a roofline's software."""


def load_target(hw: str | Path, overrides: Mapping[str, Any] | None = None) -> Target:
    """Load a profile and set up its family's target, which checks the family's own sections."""
    profile = load_profile(hw, overrides)
    with located(f"{hw} with --set" if overrides else str(hw)):
        return target_of(profile)


def target_of(profile: Profile) -> Target:
    """Return the target of the family that a profile names."""
    if profile.family not in TARGETS:
        raise unknown_name("family", profile.family, TARGETS)
    return TARGETS[profile.family](profile)


def find_llm_stack(profile: Profile) -> "type[LlmStack]":
    """Return the class of the software that serves a language model on a chip."""
    name = profile.stack if profile.family == "roofline" else profile.family
    name = profile.architecture if profile.architecture in _LLM_STACKS else name
    path = f"targets.{_LLM_STACKS[name]}" if name in _LLM_STACKS else "lowering.llm_stack:LlmStack"
    found: type[LlmStack] = resolve_name(f"placesim.{path}")
    return found


def route_target(target: Target, graph: Graph) -> Target:
    """Return a chip under the software that a graph goes by, which is usually the same target."""
    route = _ROUTERS.get(target.profile.family)
    return route(target, graph) if route else target
