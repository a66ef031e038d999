"""Running a command, and turning each way that it can end into an exit status."""

import atexit
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from placesim import files
from placesim.cli import status
from placesim.errors import PlacesimError
from placesim.formatting import clip, printable

_LONGEST_MESSAGE = 3000
# A command keeps most of what it makes, so searching for garbage often, or at exit, only slows it.
_OBJECTS_PER_COLLECTION = 100_000
_RETRY_S = 0.05


def run_as_program() -> int:
    """Run the command of `sys.argv`, and handle Ctrl-C until the process ends."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if sys.argv[1:2] == ["tile"]:  # It makes one plan, and needs nearly all of it until it prints.
        gc.disable()
    atexit.register(gc.freeze)
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        return run(sys.argv[1:])
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = _repeat_lost_interrupt
    try:
        return run(sys.argv[1:], lambda: bool(received))
    finally:
        # Nothing is left to save, and an exception in an exit handler would print a traceback.
        signal.signal(signal.SIGINT, lambda *_: os._exit(status.INTERRUPTED))


def run(arguments: Sequence[str], was_interrupted: Callable[[], bool] = lambda: False) -> int:
    """Run a command and return its exit status.

    `was_interrupted` tells whether Ctrl-C was pressed. The exception cannot tell, as a library that
    is interrupted while it loads raises an error of its own.
    """
    with _tolerate_closed_streams(), files.protect_inputs():
        try:
            from placesim.cli.commands import app

            code = app(list(arguments) or ["--help"], prog_name="placesim", standalone_mode=False)
            sys.stdout.flush()
        except BaseException as error:
            if was_interrupted() or isinstance(error, KeyboardInterrupt):
                return status.INTERRUPTED
            if not isinstance(error, Exception | SystemExit):
                raise
            return _report(error)
    if was_interrupted():
        return status.INTERRUPTED
    return code if isinstance(code, int) else status.OK


def _report(error: BaseException) -> int:
    """Print what went wrong on standard error, and return the exit status for it."""
    if isinstance(error, PlacesimError):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = "there is not enough memory for this model"
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename or 'cannot write the output'}: {error.strerror}"
    elif hasattr(error, "format_message"):
        # Typer's usage errors are Click's in some releases and its own in others.
        message = f"{error.format_message()} See --help."
    else:
        traceback.print_exception(error)
        print("placesim: internal error: this is a fault in placesim itself", file=sys.stderr)
        return status.INTERNAL_ERROR
    print(f"placesim: error: {printable(clip(message, _LONGEST_MESSAGE))}", file=sys.stderr)
    return status.BAD_INPUT


def _repeat_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Send Ctrl-C again if it arrived in a finalizer, where Python would only print it."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(_RETRY_S, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


@contextmanager
def _tolerate_closed_streams() -> Iterator[None]:
    """Let a command run on to its checks when its streams are closed, or `head` stops reading."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: PTH123, SIM115
    with (
        redirect_stdout(_TolerantStream(sys.stdout, BrokenPipeError)),
        redirect_stderr(_TolerantStream(sys.stderr, OSError)),
    ):
        yield


class _TolerantStream:
    """A text stream that discards all further output after an error of the class `ignored`."""

    def __init__(self, stream: TextIO, ignored: type[OSError]) -> None:
        self._stream, self._ignored = stream, ignored

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discard_on_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_on_error():
            self._stream.flush()

    @contextmanager
    def _discard_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes the stream again at exit, and that must not fail.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not isinstance(error, self._ignored):
                raise
