"""A kernel's time from peak rates: arithmetic and memory traffic overlap, so the longer counts."""

from placesim.devices.family import Terms, Work
from placesim.hardware import Profile


def terms(profile: Profile, device: str, work: Work) -> Terms:
    """The terms of some work on one of the profile's devices."""
    rates = profile.devices[device]
    traffic_ms = (work.weight_bytes + work.activation_bytes) / (rates.bandwidth_gb_per_s * 1e6)
    traffic = "weight streaming" if work.weight_bytes > work.activation_bytes else "memory traffic"
    overlapping_ms = {
        "matrix compute": work.matrix_flops / (rates.matrix_tflops * 1e9),
        traffic: traffic_ms,
    }
    if rates.vector_gflops:
        overlapping_ms["vector compute"] = work.vector_flops / (rates.vector_gflops * 1e6)
    return Terms(
        overlapping_ms, {"dispatch": work.launches * profile.runtime.kernel_ms.get(device, 0.0)}
    )
