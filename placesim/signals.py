"""Handling and deferring Ctrl-C and other signals."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handle_signal(number: int, handler: Any) -> Iterator[None]:
    """Install a signal handler for the block. Outside the main thread it does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    old = signal.signal(number, handler) if is_main else None
    try:
        yield
    finally:
        if old is not None:
            signal.signal(number, old)


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. Processes that start in it never receive Ctrl-C."""
    received: list[int] = []
    try:
        with (
            handle_signal(signal.SIGINT, lambda number, _: received.append(number)),
            _block_interrupt(),
        ):
            yield
    finally:
        if received:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _block_interrupt() -> Iterator[None]:
    """Block SIGINT in this thread. New threads and processes inherit that."""
    if sys.platform == "win32":
        yield
        return
    old = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, old)
