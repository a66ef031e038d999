"""A chip as a scenario sets it up: its family, with the user's figures, configs and precision."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from placesim.api.kernel_configs import with_kernels
from placesim.errors import PlacesimError, located, unknown_name
from placesim.hardware import Profile, load_profile
from placesim.hardware.loader import keys_of, stock_profile, with_overrides
from placesim.ir import Graph
from placesim.ir.kernel_catalog import Catalog
from placesim.lowering.kernels import Target
from placesim.passes import porting
from placesim.passes.precision import Precision
from placesim.targets import runtime_options_of, target_of


@dataclass(frozen=True)
class Setup:
    """`overrides` are as the user gave them, and `precision` is in the chip's own types."""

    family: Target
    hw: str | Path
    overrides: Mapping[str, Any]
    precision: Precision
    kernels: Catalog = ()

    @cached_property
    def stock(self) -> Target:
        """The chip that a file's timings are of: no figure is changed, by --set or by a profile.

        It has the user's fit, which describes the same chip better and does not change it.
        """
        return target_of(stock_profile(self.hw).model_copy(update={"fit": self.family.profile.fit}))

    @property
    def is_stock(self) -> bool:
        """Whether a model runs here just as it does on the stock chip."""
        changed = any(self.precision) or self.kernels
        return not changed and _behaviour(self.family.profile) == _behaviour(self.stock.profile)

    def ported(self, graph: Graph) -> Graph:
        """The graph as this chip is to run it."""
        graph = porting.for_family(graph, self.family)
        if not any(self.precision):
            return graph
        if not graph.has_shapes:
            raise PlacesimError(f"another precision needs shapes. {graph.shapes_from}")
        return runtime_options_of(self.family).at_precision(graph, self.precision)

    def notes(self) -> list[str]:
        """What was changed."""
        asked, notes = Precision.of(self.overrides), []
        if figures := [f"{k} = {v}" for k, v in self.overrides.items() if k not in asked._fields]:
            notes.append(f"The profile is changed: {', '.join(figures)}.")
        if any(self.precision):
            changes = ", ".join(
                f"{key} {own}"
                + f" (its type for {given})" * (str(given or own).lower() != own.lower())
                for key, given, own in zip(asked._fields, asked, self.precision, strict=True)
                if own
            )
            remarks = runtime_options_of(self.family).remarks(self.precision)
            notes.append(" ".join((f"The precision is changed: {changes}.", *remarks)))
        return notes

    def warnings(self) -> list[str]:
        """What was asked for in vain."""
        if "fidelity" in self.overrides and not self.precision.fidelity:
            return [
                f"--set fidelity is ignored, as {self.family.profile.name} has no such setting."
            ]
        return []


def _behaviour(profile: Profile) -> dict[str, Any]:
    """Return the figures that decide how a model runs, without those that only judge a result."""
    return {
        key: figure.value
        for key, figure in profile.figures.items()
        if not (key.startswith(("uncertainty.", "estimator.")) or key.endswith(".headroom"))
    }


def set_up(
    hw: str | Path, overrides: Mapping[str, Any], kernels: str | Path | Catalog | None
) -> Setup:
    """Load and check everything but the model. `kernels` are configs, or the path of some."""
    shipped = load_profile(hw)
    check_keys(shipped, overrides)
    figures = {key: value for key, value in overrides.items() if key not in Precision._fields}
    family = changed(hw, shipped, figures)
    whatifs = runtime_options_of(family)
    precision = whatifs.own(Precision.of(overrides))
    if implied := whatifs.figures(precision):
        family = changed(hw, shipped, {**figures, **implied})
    family, catalog = with_kernels(family, kernels)
    return Setup(family, hw, overrides, precision, catalog)


def changed(hw: str | Path, profile: Profile, figures: Mapping[str, Any]) -> Target:
    """The family of a profile with other figures."""
    profile = with_overrides(profile, figures) if figures else profile
    with located(f"{hw} with --set" if figures else str(hw)):
        return target_of(profile)


def check_keys(profile: Profile, overrides: Mapping[str, Any]) -> None:
    """Refuse a key that is neither a figure nor a precision."""
    for key in overrides:
        if key not in profile.figures and key not in (
            known := [*Precision._fields, *keys_of(profile)]
        ):
            raise PlacesimError(f"--set: {unknown_name('key', key, known)}")
