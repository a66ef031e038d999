"""A kernel's terms at a device's peak rates."""

from placesim.hardware import Profile
from placesim.lowering.counters import KernelCounters, Terms


def terms(profile: Profile, device: str, counters: KernelCounters) -> Terms:
    """Return the compute, traffic and dispatch terms of a kernel on one of a profile's devices.

    Each cache serves as much of the activations as it holds. Weights are read once a run, so no
    cache has them.
    """
    rates = profile.devices[device]
    flops_per_ms, bytes_per_ms = rates.matrix_tflops * 1e9, rates.bandwidth_gb_per_s * 1e6
    matrix_ms = counters.matrix_flops / flops_per_ms
    matrix = {"matrix_compute": matrix_ms, "padding": counters.padding_flops / flops_per_ms}
    vector = {}
    if vector_gflops := rates.vector_gflops:
        vector["vector_compute"] = counters.vector_flops / (vector_gflops * 1e6)
    traffic, served_bytes, size_bytes, best_bytes_per_ms = {}, 0, counters.bytes, bytes_per_ms
    for name, cache in sorted(rates.caches.items(), key=lambda item: item[1].capacity_bytes):
        capacity_bytes, cache_bytes_per_ms = cache.capacity_bytes, cache.bandwidth_gb_per_s * 1e6
        held_bytes = min(counters.activation_bytes, capacity_bytes)
        traffic[f"{name}_traffic"] = (held_bytes - served_bytes) / cache_bytes_per_ms
        served_bytes = held_bytes
        if capacity_bytes >= size_bytes and cache_bytes_per_ms > best_bytes_per_ms:
            best_bytes_per_ms = cache_bytes_per_ms
    traffic["memory_traffic"] = (counters.activation_bytes - served_bytes) / bytes_per_ms
    traffic["weight_streaming"] = counters.weight_bytes / bytes_per_ms
    traffic["refetching"] = counters.refetched_bytes / bytes_per_ms
    lanes = (matrix, vector, traffic) if rates.overlaps else (matrix | vector | traffic,)
    dispatch = {"dispatch": counters.launches * profile.runtime.kernel_ms.get(device, 0.0)}
    return Terms(lanes, dispatch, max(matrix_ms, size_bytes / best_bytes_per_ms))
