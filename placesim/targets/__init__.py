"""Device families: what each supports, how it lowers ops to kernels, and what kernels cost."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from placesim.errors import located, unknown_name
from placesim.hardware import Profile, load_profile
from placesim.lowering.kernels import Target
from placesim.lowering.runtime_options import RuntimeOptions
from placesim.targets.apple import Apple
from placesim.targets.roofline import Roofline


def _tenstorrent(profile: Profile) -> Target:
    from placesim.targets.tenstorrent import Tenstorrent

    return Tenstorrent(profile)


def _ascend(profile: Profile) -> Target:
    from placesim.targets.ascend import Ascend

    return Ascend(profile)


TARGETS: dict[str, Callable[[Profile], Target]] = {
    "apple": Apple,
    "ascend": _ascend,
    "roofline": Roofline,
    "tenstorrent": _tenstorrent,
}


def load_target(hw: str | Path, overrides: Mapping[str, Any] | None = None) -> Target:
    """A profile in the hands of its family, which checks the sections that only it understands."""
    profile = load_profile(hw, overrides)
    with located(f"{hw} with --set" if overrides else str(hw)):
        return target_of(profile)


def runtime_options_of(family: Target) -> RuntimeOptions:
    """What a user of the family's runtime can change."""
    kind: type[RuntimeOptions] = getattr(family, "whatifs", RuntimeOptions)
    return kind(family.profile)


def target_of(profile: Profile) -> Target:
    """The family that a profile names, set up from it."""
    if profile.family not in TARGETS:
        raise unknown_name("family", profile.family, TARGETS)
    return TARGETS[profile.family](profile)
