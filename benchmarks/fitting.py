"""The time of a whole `placesim fit` on a table of distinct ops, with its ten held-out folds.

Usage: python benchmarks/fitting.py [ROWS]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_SECONDS = 30.0
PROFILE = """format_version = 1
extends = "roofline"
devices.npu = { matrix_tflops = 10, bandwidth_gb_per_s = 100 }
memories.dram.capacity_bytes = 8e9
"""
# A made-up chip: how many times slower than its peak it runs each op.
SLOWNESS = {"matmul": 1.6, "conv": 2.5, "add": 1.3, "relu": 1.2, "softmax": 4, "layer_norm": 6}


def row(draw: random.Random) -> str:
    """Return one timing, with a tenth of noise."""
    op = draw.choice(list(SLOWNESS))
    m, k, n = (int(2 ** draw.uniform(4, 12)) for _ in range(3))
    shapes, flops, elements = f"{m}x{k}x{n % 9 + 1}", 0, 2 * m * k * (n % 9 + 1)
    if op == "matmul":
        shapes, flops, elements = f"{m}x{k};{k}x{n}", 2 * m * k * n, m * k + k * n + m * n
    elif op == "conv":
        side = m // 64 + 7
        shapes, flops = f"1x{k}x{side}x{side};{n}x{k}x3x3", 18 * k * n * side**2
        elements = (k + n) * side**2 + 9 * k * n
    time_ms = max(flops / 1e10, 2 * elements / 1e8) * SLOWNESS[op] + 0.005
    return f"model{draw.randrange(40)},{op},{shapes},fp16,{time_ms * draw.lognormvariate(0, 0.1)}"


def main(rows: int) -> int:
    """Print the time. The status is 1 if it is over `MOST_SECONDS`."""
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        lines = ["workload,op,input_shapes,dtype,time_ms", *(row(draw) for _ in range(rows))]
        Path(folder, "trace.csv").write_text("\n".join(lines))
        Path(folder, "npu.toml").write_text(PROFILE)
        command = ["-m", "placesim", "fit", "trace.csv", "--hw=npu.toml", "-o", "o.toml", "--json"]
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, *command], cwd=folder)
        seconds = time.perf_counter() - start
    report = json.loads(output)
    print(f"rows      {report['rows']:,}, of which {report['distinct_rows']:,} distinct")
    print(f"time      {seconds:.1f} s")
    print(f"held out  {report['median_error']:.1%} error, {report['coverage']:.1%} in interval")
    return int(seconds > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 20_000))
