"""The `placesim` command: arguments in, one library call, a report out.

This file runs before Ctrl-C is handled, so `main` does the slow imports.
"""

from __future__ import annotations

from placesim.cli import status

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without arguments, it takes over the process."""
    try:
        from placesim.cli import process

        return process.run_as_program() if arguments is None else process.run(arguments)
    except KeyboardInterrupt:
        return status.INTERRUPTED
