"""Device families: what each supports, how it lowers ops to kernels, and what kernels cost."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from placesim.errors import located, unknown_name
from placesim.hardware import Profile, load_profile
from placesim.lowering.kernels import Family, Kernel, Lowered, Terms, Why, Work
from placesim.lowering.runtime_options import WhatIfs
from placesim.targets.apple import Apple
from placesim.targets.roofline import Roofline

__all__ = ["FAMILIES", "Family", "Kernel", "Lowered", "Terms", "Why", "Work", "load_family"]


def _tenstorrent(profile: Profile) -> Family:
    from placesim.targets.tenstorrent import Tenstorrent

    return Tenstorrent(profile)


def _ascend(profile: Profile) -> Family:
    from placesim.targets.ascend import Ascend

    return Ascend(profile)


FAMILIES: dict[str, Callable[[Profile], Family]] = {
    "apple": Apple,
    "ascend": _ascend,
    "roofline": Roofline,
    "tenstorrent": _tenstorrent,
}


def load_family(hw: str | Path, overrides: Mapping[str, Any] | None = None) -> Family:
    """A profile in the hands of its family, which checks the sections that only it understands."""
    profile = load_profile(hw, overrides)
    with located(f"{hw} with --set" if overrides else str(hw)):
        return family_of(profile)


def whatifs_of(family: Family) -> WhatIfs:
    """What a user of the family's runtime can change."""
    kind: type[WhatIfs] = getattr(family, "whatifs", WhatIfs)
    return kind(family.profile)


def family_of(profile: Profile) -> Family:
    """The family that a profile names, set up from it."""
    if profile.family not in FAMILIES:
        raise unknown_name("family", profile.family, FAMILIES)
    return FAMILIES[profile.family](profile)
