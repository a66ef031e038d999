"""The `placesim` command: arguments in, one library call, a report out."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

import typer

from placesim.cli.commands import app
from placesim.errors import PlacesimError
from placesim.words import clipped, printable

_BAD_INPUT = 2
_LONGEST_MESSAGE = 3000
# A command keeps most of what it makes, so searching for garbage often, or at exit, only slows it.
_OBJECTS_PER_COLLECTION = 100_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    if arguments is None:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    try:
        status = app(given or ["--help"], prog_name="placesim", standalone_mode=False)
        sys.stdout.flush()
    except PlacesimError as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("there is not enough memory for this model")
    except typer.Abort:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python must not flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        return _fail(f"cannot write the output: {error.strerror}")
    except Exception as error:
        # Typer's usage errors are Click's in some releases and its own in others.
        if not hasattr(error, "format_message"):
            raise
        return _fail(f"{error.format_message()} See --help.")
    return status if isinstance(status, int) else 0


def _fail(message: str) -> int:
    print(f"placesim: error: {printable(clipped(message, _LONGEST_MESSAGE))}", file=sys.stderr)
    return _BAD_INPUT
