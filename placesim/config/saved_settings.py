"""Decide which settings of a saved plan apply on the chip that it is replayed on."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from placesim.errors import PlacesimError
from placesim.hardware.loader import hardware_name, is_system, keys_of
from placesim.ir import Graph
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.ir.settings import Settings
from placesim.lowering.runtime_options import RuntimeOptions
from placesim.passes.pins import split_pins
from placesim.passes.precision import Precision, is_precision_key
from placesim.targets import load_target


def portable_settings(saved: Settings, hw: str | Path) -> Settings:
    """Return the part of a plan's settings that holds on some hardware.

    On the plan's own hardware that is all of it. Another chip keeps a precision that it has, and
    within the family also the runtime's settings, rewrites and kernel configs. Figures of the
    silicon and timings describe one chip, so they never carry over.
    """
    if hardware_name(hw) == saved.hardware:
        return saved
    if is_system(hw):
        types = {
            key: value
            for key, value in saved.overrides.items()
            if is_precision_key(key) and not key.startswith("fidelity")
        }
        return Settings(hardware=saved.hardware, family=saved.family, overrides=types)
    target = load_target(hw)
    options, is_related = target.options, target.profile.family == saved.family
    runtime_keys = {
        key
        for key in keys_of(target.profile)
        if key in options.runtime_settings or key.startswith(f"{target.fusions_key}.")
    }
    # The plan of one rank of a system has its member's name before such a key.
    named = {
        own if (own := key.partition(".")[2]) in runtime_keys else key: value
        for key, value in saved.overrides.items()
    }
    overrides = {
        key: value
        for key, value in named.items()
        if (is_related and key in runtime_keys) or _has_precision(options, key, value)
    }
    if not is_related:
        return Settings(hardware=saved.hardware, family=saved.family, overrides=overrides)
    return replace(saved, overrides=overrides, pins=split_pins(saved.pins)[0], timing=None)


def describe_replay(graph: Graph, hw: str | Path, family: str) -> Iterator[Diagnostic]:
    """Yield what a user should know about which of a plan's saved settings are in use."""
    if (saved := graph.settings) is None:
        return
    has_settings = saved != Settings(hardware=saved.hardware, family=saved.family)
    if (here := hardware_name(hw)) == saved.hardware:
        if has_settings:
            yield note("replay", saved=saved)
        return
    choices = graph.choices
    if choices or has_settings:
        kept = portable_settings(saved, hw)
        args = {"saved": saved, "kept": kept, "chip": here, "choices": choices, "family": family}
        yield warning("replay_elsewhere", (), **args)


def _has_precision(options: RuntimeOptions, key: str, value: object) -> bool:
    try:
        name = key.partition(":")[0]
        return is_precision_key(key) and any(options.own(Precision.of({name: value})))
    except PlacesimError:
        return False
