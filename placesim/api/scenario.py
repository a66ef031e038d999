"""`Scenario`: a what-if that can be edited, simulated and tiled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from placesim.config.request import Request

if TYPE_CHECKING:
    from placesim.results.simulation import Result
    from placesim.results.tiling import Tiling


@dataclass(frozen=True, repr=False)
class Scenario(Request):
    """A graph on a chip. The fields are `simulate`'s arguments, and `load`'s `dims`.

    >>> import placesim
    >>> base = placesim.Scenario(placesim.load("zoo:resnet18"), "ane")
    >>> base.set(batch=8, weights="int8").pin("pool", "gpu")
    <Scenario of 'resnet18' on ane: --dim batch=8 --set weights=int8 --pin pool=gpu>
    """

    def simulate(self, *, advise: bool | None = False) -> Result:
        """Simulate one run, as `placesim.simulate` does."""
        from placesim.api.simulate import simulate_request

        return simulate_request(self, advise)

    def tile(self) -> Tiling:
        """Choose layouts and tilings, as `placesim.tile` does."""
        from placesim.api.tile.planning import plan_tiling

        return plan_tiling(self)[0]
