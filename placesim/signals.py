"""Ctrl-C and other signals."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handling(number: int, handler: Any) -> Iterator[None]:
    """Another handler of a signal for a while. Only the main thread can set one."""
    is_main = threading.current_thread() is threading.main_thread()
    old = signal.signal(number, handler) if is_main else None
    try:
        yield
    finally:
        if old is not None:
            signal.signal(number, old)
