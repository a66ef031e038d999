"""Regenerates the built-in profiles and the accuracy tables. Run its modules from a checkout."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("PLACESIM_DATA", ROOT.parent / "shared")) / "data"
"""The folder of public measurements, which are not ours to ship."""
TIMINGS = ROOT / "refit" / "timings"
"""The folder of the timings that this project took itself."""
FAMILIES = ("cpu", "apple", "tenstorrent", "ascend")


def origin(path: str) -> dict[str, Any]:
    """Return the repository, path and commit that a file under `DATA` was published at."""
    lines = (line.split("\t") for line in (DATA / "SOURCES.tsv").read_text().splitlines())
    found = next(cells[1:4] for cells in lines if cells[0] == path)
    if found[1] == "see rows":  # A table that was put together names a source in each row.
        return {"repository": found[0], "path": f"the sources in the rows of {Path(path).name}"}
    return dict(zip(("repository", "path", "commit"), found, strict=True))


def run(main: Callable[[], None]) -> None:
    """Run a command, if the public measurements are there."""
    if not (DATA / "apple").is_dir():
        print(f"{DATA}: no measurements here. Set PLACESIM_DATA.", file=sys.stderr)
        raise SystemExit(2)
    main()


def run_for_families(main: Callable[[Sequence[str]], None]) -> None:
    """Run a command for the families that its arguments name, or for all if they name none."""
    if unknown := [each for each in sys.argv[1:] if each not in FAMILIES]:
        print(f"{unknown[0]}: not one of {', '.join(FAMILIES)}", file=sys.stderr)
        raise SystemExit(2)
    run(lambda: main(sys.argv[1:] or FAMILIES))
