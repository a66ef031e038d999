"""The time of a whole `placesim simulate` on 5,000 rows of CANN's traces.

    python benchmarks/replay.py ascend-910a vit128.kernel_details.csv.gz

A longer trace is cut, and a shorter one repeated. Each figure is the best of three processes.
"""

import compileall
import gzip
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import placesim
from loading import RUNS, measure

ROWS = 5_000
MOST_SECONDS = 2.0


def main(hw: str, traces: list[str]) -> int:
    """Print the table. The status is 1 if a replay takes over `MOST_SECONDS`."""
    # pip compiles what it installs, but not a checkout in editable mode.
    compileall.compile_dir(Path(placesim.__file__).parent, quiet=1)
    print("| Trace | Replayed | With a changed clock | Peak memory |\n|---|--:|--:|--:|")
    slowest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for source in map(Path, traces):
            data = source.read_bytes()
            header, *rows = (gzip.decompress(data) if source.suffix == ".gz" else data).splitlines()
            path = Path(folder, "kernel_details.csv")
            path.write_bytes(b"\n".join([header, *islice(cycle(rows), ROWS)]))
            (replayed, peak_mb, _), (changed, _, _) = (
                min(measure("simulate", str(path), "--hw", hw, *more) for _ in range(RUNS))
                for more in ((), ("--set", "rules.clock_ghz=1.2"))
            )
            name, slowest = source.name.partition(".")[0], max(slowest, replayed)
            print(f"| {name} | {replayed:.2f} s | {changed:.2f} s | {peak_mb:.0f} MB |")
    return int(slowest > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]) if len(sys.argv) > 2 else __doc__)
