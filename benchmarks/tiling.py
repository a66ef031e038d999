"""Time and peak memory of `placesim tile` on a chip, for some models.

    python benchmarks/tiling.py tt-n150 resnet50.mlir resnet50.onnx torch_sdxl_unet_fp16.mlir.gz

Each figure is the best of three whole processes, reading the file included. On a busy machine, the
CPU time is the steadier one.
"""

import resource
import sys
from pathlib import Path

from loading import RUNS, measure


def measure_tile(file: str, chip: str) -> tuple[float, float, float, int]:
    """Return the seconds, CPU seconds, peak megabytes and number of ops of one run."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, peak_mb, output = measure("tile", file, "--hw", chip)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, cpu_seconds, peak_mb, output.count(b'"verdict"')


if __name__ == "__main__":
    print("| Input | Ops planned | Time | CPU time | Peak memory |\n|---|--:|--:|--:|--:|")
    for file in sys.argv[2:]:
        runs = [measure_tile(file, sys.argv[1]) for _ in range(RUNS)]
        seconds, cpu_seconds, peak_mb, ops = map(min, zip(*runs, strict=True))
        times = f"{seconds:.2f} s | {cpu_seconds:.2f} s"
        print(f"| {Path(file).name} | {ops:,} | {times} | {peak_mb:.0f} MB |")
