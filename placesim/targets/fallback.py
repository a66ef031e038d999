"""Placement by a runtime that has no planner."""

from collections.abc import Sequence

from placesim.errors import PlacesimError
from placesim.hardware import Profile
from placesim.ir import Graph, Op
from placesim.lowering.kernels import Reason


class FirstAble:
    """The part of a `Target` that puts each op on the first device that supports it."""

    profile: Profile

    def usable_devices(self, compute_units: str | None) -> tuple[str, ...]:
        """The accelerator, and then the others."""
        if compute_units is not None:
            raise PlacesimError(
                f"--compute-units is Core ML's setting, and {self.profile.name} is no Apple chip"
            )
        return tuple(dict.fromkeys((self.profile.runtime.accelerator, *self.profile.devices)))

    def recorded_refusal(self, op: Op, device: str) -> Reason:
        """A file gives no reason."""
        return Reason(f"the file says that the {device} does not support it")

    def vendor_placement(self, graph: Graph, candidates: Sequence[Sequence[str]]) -> list[str]:
        """Each op's best candidate."""
        return [devices[0] for devices in candidates]

    def not_chosen(self, graph: Graph, devices: Sequence[str], run: range, device: str) -> Reason:
        """Only a file puts an op elsewhere."""
        return Reason("the file says so")
