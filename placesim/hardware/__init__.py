"""Hardware profiles: their schema, and loading them with `extends` and overrides."""

from placesim.hardware.loader import ALIASES, load_profile, profile_names
from placesim.hardware.schema import Figure, Profile

__all__ = ["ALIASES", "Figure", "Profile", "load_profile", "profile_names"]
