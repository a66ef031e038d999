"""A kernel's terms at a device's peak rates."""

from placesim.hardware import Profile
from placesim.lowering.counters import KernelCounters, Terms


class Rates:
    """One device's peak rates, for each millisecond."""

    def __init__(self, profile: Profile, device: str) -> None:
        peaks = profile.devices[device]
        self.matrix_flops, self.bytes = peaks.matrix_tflops * 1e9, peaks.bandwidth_gb_per_s * 1e6
        self.vector_flops = (peaks.vector_gflops or 0.0) * 1e6
        self.overlaps, self.kernel_ms = peaks.overlaps, profile.runtime.kernel_ms.get(device, 0.0)
        self.caches = [
            (f"{name}_traffic", cache.capacity_bytes, cache.bandwidth_gb_per_s * 1e6)
            for name, cache in sorted(peaks.caches.items(), key=lambda it: it[1].capacity_bytes)
        ]

    def terms(self, counters: KernelCounters) -> Terms:
        """Return the compute, traffic and dispatch terms of a kernel.

        Each cache serves as much of the activations as it holds. Weights are read once a run, so
        no cache has them.
        """
        matrix_ms = counters.matrix_flops / self.matrix_flops
        matrix = {
            "matrix_compute": matrix_ms,
            "padding": counters.padding_flops / self.matrix_flops,
        }
        vector = {}
        if self.vector_flops:
            vector["vector_compute"] = counters.vector_flops / self.vector_flops
        activation_bytes, size_bytes = counters.activation_bytes, counters.bytes
        traffic, served_bytes, best_rate = {}, 0, self.bytes
        for term, capacity_bytes, rate in self.caches:
            held_bytes = activation_bytes if activation_bytes < capacity_bytes else capacity_bytes
            traffic[term], served_bytes = (held_bytes - served_bytes) / rate, held_bytes
            if capacity_bytes >= size_bytes and rate > best_rate:
                best_rate = rate
        traffic["memory_traffic"] = (activation_bytes - served_bytes) / self.bytes
        traffic["weight_streaming"] = counters.weight_bytes / self.bytes
        traffic["refetching"] = counters.refetched_bytes / self.bytes
        lanes = (matrix, vector, traffic) if self.overlaps else (matrix | vector | traffic,)
        dispatch = {"dispatch": counters.launches * self.kernel_ms}
        return Terms(lanes, dispatch, max(matrix_ms, size_bytes / best_rate))
