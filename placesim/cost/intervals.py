"""How far a modelled time can be trusted: its basis, its interval, and what the fit lacks."""

from collections.abc import Iterator

from placesim.cost import kernel_time
from placesim.cost.kernel_time import Cost
from placesim.cost.timing import PINNED_BASIS, Timing
from placesim.formatting import list_names
from placesim.hardware import Profile
from placesim.lowering.kernels import Kernel

_NOTABLE_SHARE = 0.1
_DOUBTS = {
    "unmeasured": "is in kernels of a kind or dtype that the fit never saw",
    "extrapolated": "is in kernels far outside the sizes of the fit",
}


def basis(timing: Timing) -> str:
    """What most of the kernels' time rests on."""
    costs = (cost for _, cost in _costed(timing) if cost.basis != PINNED_BASIS)
    return kernel_time.basis([(cost, cost.duration_ms) for cost in costs])


def interval_ms(profile: Profile, timing: Timing, latency_ms: float) -> tuple[float, float]:
    """The interval around a modelled latency."""
    kernels = ((kernel.device, cost, 1) for kernel, cost in _costed(timing))
    low, high = kernel_time.model_interval(profile, kernels)
    return low * latency_ms, high * latency_ms


def notes(profile: Profile, timing: Timing) -> Iterator[str]:
    """What the fit is of, and the parts of the time that it does not cover."""
    costed = sorted(_costed(timing), key=lambda pair: -pair[1].duration_ms)
    total_ms = sum(cost.duration_ms for _, cost in costed)
    if profile.fit and profile.fit.note and any(cost.basis == "fitted" for _, cost in costed):
        yield profile.fit.note
    for doubt, finding in _DOUBTS.items():
        doubted = [(kernel, cost) for kernel, cost in costed if cost.doubt == doubt]
        doubted_ms = sum(cost.duration_ms for _, cost in doubted)
        if doubted_ms > _NOTABLE_SHARE * total_ms:
            names = dict.fromkeys(kernel.work.cost_class for kernel, _ in doubted)
            yield (
                f"{doubted_ms / total_ms:.0%} of the kernels' time {finding} "
                f"({list_names(list(names))}), and has a wider interval."
            )


def _costed(timing: Timing) -> list[tuple[Kernel, Cost]]:
    pairs = zip(timing.kernels, timing.costs, strict=True)
    return [(kernel, cost) for kernel, cost in pairs if cost]
