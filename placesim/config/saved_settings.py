"""Decide which settings of a saved plan apply on the chip that it is replayed on."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from placesim.errors import PlacesimError
from placesim.formatting import format_ms, format_value, pluralise
from placesim.hardware.loader import hardware_name, is_system, keys_of
from placesim.ir import Graph
from placesim.ir.settings import Settings
from placesim.lowering.runtime_options import RuntimeOptions
from placesim.passes.pins import split_pins
from placesim.passes.precision import Precision
from placesim.targets import load_target, runtime_options_of


def portable_settings(saved: Settings, hw: str | Path) -> Settings:
    """Return the part of a plan's settings that holds on some hardware.

    On the plan's own hardware that is all of it. Another chip keeps a precision that it has, and
    within the family also the runtime's settings, rewrites and kernel configs. Figures of the
    silicon and timings describe one chip, so they never carry over.
    """
    if hardware_name(hw) == saved.hardware:
        return saved
    if is_system(hw):
        types = {k: v for k, v in saved.overrides.items() if k in ("weights", "activations")}
        return Settings(hardware=saved.hardware, family=saved.family, overrides=types)
    family = load_target(hw)
    whatifs, is_related = runtime_options_of(family), family.profile.family == saved.family
    runtime_keys = whatifs.runtime_settings.intersection(keys_of(family.profile))
    overrides = {
        key: value
        for key, value in saved.overrides.items()
        if (is_related and key in runtime_keys) or _has_precision(whatifs, key, value)
    }
    if not is_related:
        return Settings(hardware=saved.hardware, family=saved.family, overrides=overrides)
    return replace(saved, overrides=overrides, pins=split_pins(saved.pins)[0], timing=None)


def describe_replay(graph: Graph, hw: str | Path, family: str) -> tuple[list[str], list[str]]:
    """Return the notes and the warnings that say which saved settings are in use."""
    if (saved := graph.settings) is None:
        return [], []
    flags, here = list(_flags(saved)), hardware_name(hw)
    if here == saved.hardware:
        return [f"The plan was saved with {', '.join(flags)}."] if flags else [], []
    kept = list(_flags(portable_settings(saved, hw)))
    dropped = [flag for flag in flags if flag not in kept]
    if graph.choices:
        choices = f"the choices for {pluralise(len(graph.choices.ops), 'op')}"
        (kept if graph.choices.family == family else dropped).append(choices)
    if not (kept or dropped):
        return [], []
    return [], [
        f"The plan was saved for {saved.hardware}. Kept on {here}: {', '.join(kept) or 'nothing'}. "
        f"Dropped: {', '.join(dropped) or 'nothing'}."
    ]


def _has_precision(whatifs: RuntimeOptions, key: str, value: object) -> bool:
    try:
        return key in Precision._fields and bool(
            getattr(whatifs.own(Precision.of({key: value})), key)
        )
    except PlacesimError:
        return False


def _flags(settings: Settings) -> Iterator[str]:
    for key, value in settings.overrides.items():
        yield shlex.join(("--set", f"{key}={format_value(value)}"))
    for pattern, choice in settings.pins.items():
        yield shlex.join(("--pin", f"{pattern}={choice}"))
    if settings.compute_units:
        yield f"--compute-units {settings.compute_units}"
    if settings.kernels:
        yield f"--kernels ({pluralise(len(settings.kernels), 'config')})"
    if settings.timing:
        yield f"your timing of {format_ms(settings.timing.measured_ms)}"
