"""Standard streams that may be closed, or whose reader may stop early, as `head` does."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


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


@contextmanager
def tolerate_closed_streams() -> Iterator[None]:
    """Let a command run on to its checks when nobody reads what it prints."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: PTH123, SIM115
    with (
        redirect_stdout(_TolerantStream(sys.stdout, BrokenPipeError)),
        redirect_stderr(_TolerantStream(sys.stderr, OSError)),
    ):
        yield
