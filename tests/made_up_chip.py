"""Timings of a chip whose true costs are known, from formulas of their own."""

import random

PROFILE = """format_version = 1
extends = "roofline"
devices.npu.matrix_tflops = 10
devices.npu.bandwidth_gb_per_s = 100
memories.dram.capacity_bytes = 8e9
"""
HEADER = "workload,op,input_shapes,dtype,time_ms"
SLOWNESS = {"matmul": 2.0, "relu": 1.5, "softmax": 6.0, "copy": 1.2}
DISPATCH_MS = 0.004


def true_ms(op, m, k, n):
    if op == "matmul":
        peak_ms = max(2 * m * k * n / 1e10, 2 * (m * k + k * n + m * n) / 1e8)
    else:
        peak_ms = 2 * 2 * m * k / 1e8
    return peak_ms * SLOWNESS[op] + DISPATCH_MS


def table(rows, ops=tuple(SLOWNESS), noise=0.0, seed=0, workloads=8, scale=1.0):
    draw, lines = random.Random(seed), [HEADER]
    for at in range(rows):
        op, (m, k, n) = ops[at % len(ops)], (int(2 ** draw.uniform(5, 12)) for _ in range(3))
        shapes = f"{m}x{k};{k}x{n}" if op == "matmul" else f"{m}x{k}"
        time_ms = true_ms(op, m, k, n) * draw.lognormvariate(0, noise) * scale
        lines.append(f"model{draw.randrange(workloads)},{op},{shapes},fp16,{time_ms:.6g}")
    return "\n".join(lines) + "\n"
