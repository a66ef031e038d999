"""Time and peak memory of `placesim tile` on a chip, for some models.

    python benchmarks/tiling.py tt-n150 resnet50.mlir resnet50.onnx torch_sdxl_unet_fp16.mlir.gz

Each figure is the best of three fresh processes. The call is `placesim.tile` on a loaded graph. The
command also starts Python, reads the file and prints the plan as JSON.
"""

import subprocess
import sys
from pathlib import Path

from loading import RUNS, measure

CALL = """
import sys, time, placesim
graph, tile = placesim.load(sys.argv[1]), placesim.tile
start = time.perf_counter()
tile(graph, sys.argv[2]).ops
print(time.perf_counter() - start)
"""


def measure_tile(file: str, chip: str) -> tuple[float, float, float, int]:
    """Return the seconds of the call and of the command, the peak megabytes and the ops."""
    call_seconds = float(subprocess.check_output([sys.executable, "-c", CALL, file, chip]))
    seconds, peak_mb, output = measure("tile", file, "--hw", chip)
    return call_seconds, seconds, peak_mb, output.count(b'"verdict"')


if __name__ == "__main__":
    chip = sys.argv[1]
    print("| Input | Chip | Ops planned | Call | Command | Peak memory |")
    print("|---|---|--:|--:|--:|--:|")
    for file in sys.argv[2:]:
        runs = [measure_tile(file, chip) for _ in range(RUNS)]
        call_seconds, seconds, peak_mb, ops = map(min, zip(*runs, strict=True))
        times = f"{call_seconds:.2f} s | {seconds:.2f} s"
        print(f"| {Path(file).name} | `{chip}` | {ops:,} | {times} | {peak_mb:.0f} MB |")
