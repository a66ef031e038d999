"""Hardware profiles as a user reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from placesim.devices import load_family
from placesim.hardware import ALIASES, profile_names


def list_hardware() -> list[dict[str, Any]]:
    """`describe_hardware` of each built-in profile."""
    return [describe_hardware(name) for name in profile_names()]


def describe_hardware(
    hw: str | Path, *, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A checked profile as plain data, with the source of each figure."""
    profile = load_family(hw, overrides).profile
    cited = {figure.source for figure in profile.figures.values()}
    return {
        "name": profile.name,
        "aliases": [alias for alias, name in ALIASES.items() if name == profile.name],
        "description": profile.description,
        "family": profile.family,
        "accelerator": profile.runtime.accelerator,
        "devices": {name: device.model_dump() for name, device in profile.devices.items()},
        "memories": {name: memory.model_dump() for name, memory in profile.memories.items()},
        "figures": {
            key: {"value": _copied(figure.value), "source": figure.source, "note": figure.note}
            for key, figure in profile.figures.items()
        },
        "fit": profile.fit.model_dump() if profile.fit else None,
        "sources": {key: text for key, text in profile.sources.items() if key in cited},
    }


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value
