"""Device families: what each supports, how it lowers ops to kernels, and what kernels cost."""

from collections.abc import Callable

from placesim.devices.apple import Apple
from placesim.devices.family import Family, Kernel, Lowered, Terms, Why, Work
from placesim.errors import located, unknown_name
from placesim.hardware import Profile

__all__ = ["FAMILIES", "Family", "Kernel", "Lowered", "Terms", "Why", "Work", "family_of"]

FAMILIES: dict[str, Callable[[Profile], Family]] = {"apple": Apple}


def family_of(profile: Profile) -> Family:
    """The profile's family, which checks the sections that only it understands."""
    with located(profile.name):
        if profile.family not in FAMILIES:
            raise unknown_name("family", profile.family, FAMILIES)
        return FAMILIES[profile.family](profile)
