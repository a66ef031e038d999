"""Figures of a profile that a family works out from its other figures."""

from math import isclose

from placesim.hardware import Profile
from placesim.ir.diagnostics import Diagnostic, warning


def warn_of_replaced(given: Profile, derived: Profile) -> tuple[Diagnostic, ...]:
    """Return a warning for each figure that a user wrote and that its derived value replaced.

    A figure that cites a source came with the chip, and a difference of 1% is only rounding.
    """
    if given is derived:
        return ()
    return tuple(
        warning("figure_replaced", key=key, given=old.value, derived=new)
        for key, old in given.figures.items()
        if old.source is None
        and (new := derived.figures[key].value) != old.value
        and not isclose(new, old.value, rel_tol=0.01)
    )
