"""Time and peak memory of `placesim inspect` on a large MLIR file, and on ten times as much.

    python benchmarks/loading.py torch_sdxl_unet_fp16.mlir.gz

The larger input is ten renamed copies of the file's module, which one function calls in turn. A
third is the file with 200 MB of inline weights. Each figure is the best of three processes.
"""

import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COPIES = 10
RUNS = 3


def repeated(text: str) -> str:
    """Return a module with `COPIES` of the text's globals and functions."""
    body = text[text.index("\n", text.index("module")) : text.rindex("}")]
    [(entry, arguments)] = re.findall(r"func\.func @(\w+)\(([^)]*)\)", body)[:1]
    values = ", ".join(re.findall(r"%\w+", arguments))
    copies = (re.sub(r"@(?=\w)", f"@copy{n}_", body) for n in range(COPIES))
    calls = "".join(f"call @copy{n}_{entry}({values}) : () -> ()\n" for n in range(COPIES))
    return f"module {{{''.join(copies)}func.func @main({arguments}) {{\n{calls}return\n}}\n}}\n"


def with_weights(text: str) -> str:
    """Return the text with hex blobs in the place of its first parameters' names."""
    blob = f'dense<"0x{"3C00" * 2_500_000}">'
    return re.sub(r"#stream\.parameter\.named<[^>]*>", lambda _: blob, text, count=20)


def measure(*arguments: str) -> tuple[float, float, bytes]:
    """Return the seconds, peak megabytes and JSON of one command."""
    command = [sys.executable, "-m", "placesim", *arguments, "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: placesim {' '.join(arguments)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak_bytes / 1e6, output


def write_inputs(source: Path, folder: Path) -> None:
    """Write the three inputs, named for the table's rows."""
    data = source.read_bytes()
    text = (gzip.decompress(data) if source.suffix == ".gz" else data).decode()
    (folder / "1 The file").write_text(text)
    (folder / "2 Ten copies").write_text(repeated(text))
    (folder / "3 With inline weights").write_text(with_weights(text))


def main(source: str) -> None:
    """Print the table."""
    with tempfile.TemporaryDirectory() as folder:
        # A child starts with its parent's peak memory, so this process must stay small.
        subprocess.run([sys.executable, __file__, source, folder], check=True)
        print("| Input | Text | Ops | Time | Peak memory |\n|---|--:|--:|--:|--:|")
        for path in sorted(Path(folder).iterdir()):
            seconds, peak_mb, output = min(measure("inspect", str(path)) for _ in range(RUNS))
            ops = json.loads(output)["op_count"]
            size = f"{path.stat().st_size / 1e6:.1f} MB"
            print(f"| {path.name[2:]} | {size} | {ops:,} | {seconds:.2f} s | {peak_mb:.0f} MB |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        write_inputs(Path(sys.argv[1]), Path(sys.argv[2]))
    else:
        main(sys.argv[1])
