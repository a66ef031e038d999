"""A progress bar on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

_REDRAW_S = 0.1


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Show a progress bar on standard error, and yield the function that updates it.

    Where that is no terminal, a line is printed for each quarter.
    """
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    is_live, drawn_s = console.is_terminal, 0.0
    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # A thread that redraws the bar would disturb the timings.
    bar = progress.Progress(*columns, console=console, transient=True, auto_refresh=False)
    task, logged = bar.add_task("", total=1.0), set()

    def update(doing: str, done: float) -> None:
        nonlocal drawn_s
        if is_live and time.monotonic() > drawn_s + _REDRAW_S:
            bar.update(task, description=doing, completed=done, refresh=True)
            drawn_s = time.monotonic()
        if not is_live and int(done * 4) not in logged:
            logged.add(int(done * 4))
            print(f"{done:.0%} {doing}", file=sys.stderr)

    with bar if is_live else nullcontext():
        yield update
