"""The plain fitted roofline: max(FLOPs / rate, bytes / bandwidth) for each op, and an overhead.

It has one set of constants for all kinds of op, and knows nothing of fusion, caches, tiling or the
host's copies. It is fitted by the same solver, on the same splits.
"""

from collections import Counter
from dataclasses import replace

from placesim.cost.fitting.samples import Part, Sample
from placesim.hardware import Profile
from placesim.ir import Graph, Op
from placesim.lowering import cost_classes
from placesim.lowering.kernels import KernelCounters, Terms


def plain(profile: Profile, sample: Sample, subject: Op | Graph | str) -> Sample:
    """Return a sample with the plain roofline's terms in the place of its own."""
    assert not isinstance(subject, str)
    ops = subject.ops if isinstance(subject, Graph) else (subject,)
    device, runtime = sample.device, profile.runtime
    rates = profile.devices[device]
    sizes = Counter(
        (0, 0) if op.kind == "view" else (op.flops, op.read_bytes + op.written_bytes) for op in ops
    )
    # An accelerator pays its overhead once a call, and a CPU once an op.
    launch_ms, parts = runtime.launch_ms.get(device), []
    each_op = {} if launch_ms else {"dispatch": runtime.kernel_ms[device]}
    for (flops, size_bytes), count in sizes.items():
        lanes = (
            {"compute": flops / (rates.matrix_tflops * 1e9)},
            {"traffic": size_bytes / (rates.bandwidth_gb_per_s * 1e6)},
        )
        work = KernelCounters(flops, activation_bytes=size_bytes, cost_class=cost_classes.ANY)
        parts.append(Part(device, work, Terms(lanes, each_op), count))
    if launch_ms:
        parts.append(
            Part(
                device, KernelCounters(cost_class=cost_classes.HOST), Terms((), {"call": launch_ms})
            )
        )
    return replace(sample, parts=tuple(parts), fixed_ms=0.0)
