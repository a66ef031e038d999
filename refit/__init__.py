"""Regenerates the built-in profiles and the accuracy tables. Run its modules from a checkout."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("PLACESIM_DATA", ROOT.parent / "shared")) / "data"
"""The folder of public measurements, which are not ours to ship."""
TIMINGS = ROOT / "refit" / "timings"
"""The folder of the timings that this project took itself."""


def origin(path: str) -> dict[str, Any]:
    """Return the repository, path and commit that a file under `DATA` was published at."""
    lines = (line.split("\t") for line in (DATA / "SOURCES.tsv").read_text().splitlines())
    found = next(cells[1:4] for cells in lines if cells[0] == path)
    return dict(zip(("repository", "path", "commit"), found, strict=True))


def run(main: Callable[[], None]) -> None:
    """Run a command, if the public measurements are there."""
    if not (DATA / "apple").is_dir():
        print(f"{DATA}: no measurements here. Set PLACESIM_DATA.", file=sys.stderr)
        raise SystemExit(2)
    main()
