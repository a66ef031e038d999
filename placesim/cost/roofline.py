"""A kernel's terms at a device's peak rates."""

from placesim.hardware import Profile
from placesim.hardware.schema import Device
from placesim.lowering.counters import KernelCounters, Terms


def terms(profile: Profile, device: str, work: KernelCounters) -> Terms:
    """The terms of some work on one of the profile's devices."""
    rates = profile.devices[device]
    flops_per_ms, bytes_per_ms = rates.matrix_tflops * 1e9, rates.bandwidth_gb_per_s * 1e6
    matrix = {
        "matrix_compute": work.matrix_flops / flops_per_ms,
        "padding": work.padding_flops / flops_per_ms,
    }
    vector = {}
    if rates.vector_gflops:
        vector["vector_compute"] = work.vector_flops / (rates.vector_gflops * 1e6)
    traffic = {
        **_activation_traffic(rates, work.activation_bytes),
        "weight_streaming": work.weight_bytes / bytes_per_ms,
        "refetching": work.refetched_bytes / bytes_per_ms,
    }
    lanes = (matrix, vector, traffic) if rates.overlaps else (matrix | vector | traffic,)
    dispatch = {"dispatch": work.launches * profile.runtime.kernel_ms.get(device, 0.0)}
    holding = (each for each in rates.caches.values() if each.capacity_bytes >= work.bytes)
    fastest = max([bytes_per_ms, *(each.bandwidth_gb_per_s * 1e6 for each in holding)])
    return Terms(lanes, dispatch, max(matrix["matrix_compute"], work.bytes / fastest))


def _activation_traffic(rates: Device, size_bytes: int) -> dict[str, float]:
    """Each cache serves what it can hold. Weights are read once a run, so no cache has them."""
    traffic, served = {}, 0
    for name, cache in sorted(rates.caches.items(), key=lambda item: item[1].capacity_bytes):
        held = min(size_bytes, cache.capacity_bytes)
        traffic[f"{name}_traffic"] = (held - served) / (cache.bandwidth_gb_per_s * 1e6)
        served = held
    return traffic | {"memory_traffic": (size_bytes - served) / (rates.bandwidth_gb_per_s * 1e6)}
