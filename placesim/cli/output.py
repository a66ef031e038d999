"""What a command prints."""

import json
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import typer
from pydantic_core import to_json
from rich.console import Console, RenderableType

from placesim.cli.status import CHECK_FAILED
from placesim.formatting import printable
from placesim.report import layout
from placesim.results.checks import Check

_PAGE_WIDTH = 100
_LONG_LIST = 2000
_compact = json.JSONEncoder(allow_nan=False).encode


def show(output: Mapping[str, Any] | RenderableType) -> None:
    """Print JSON, a page, or text as it is."""
    if isinstance(output, Mapping):
        entries = (f"  {_compact(key)}: {_indent(value)}" for key, value in output.items())
        print("{", ",\n".join(entries), "}", sep="\n")
        return
    page, encoding = output if isinstance(output, str) else _lay_out(output), sys.stdout.encoding
    print(page.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8"))


def save_plot(name: str, result: object, path: str | None, height: float) -> None:
    """Write one of `placesim.plots` to the path of a `--plot`, if there is one."""
    if path is not None:
        from placesim import plots

        plots.style.save(partial(getattr(plots, name), result), path, (8, height))


def exit_if_failed(checks: Iterable[Check]) -> None:
    """Name each check that failed on standard error, and then exit with 1."""
    failed = [check for check in checks if not check.passed]
    for check in failed:
        print(f"placesim: --{check.name} failed: {printable(check.message)}", file=sys.stderr)
    if failed:
        raise typer.Exit(CHECK_FAILED)


def _lay_out(page: RenderableType) -> str:
    console = Console()
    if not console.is_terminal:
        return layout.as_string(page, _PAGE_WIDTH)
    with console.capture() as capture:
        console.print(page, width=min(console.width, _PAGE_WIDTH + 20), crop=False)
    return capture.get().removesuffix("\n")


def _indent(value: Any) -> str:
    """Return a value as JSON, with a line for each item of a list, as indenting them is slow."""
    if value and isinstance(value, list | tuple):
        items = map(_encode_quickly if len(value) > _LONG_LIST else _compact, value)
        return "[\n    " + ",\n    ".join(items) + "\n  ]"
    return json.dumps(value, indent=2, allow_nan=False).replace("\n", "\n  ")


def _encode_quickly(item: Any) -> str:
    """Return JSON from pydantic's faster encoder, unless that would leave something unescaped."""
    try:
        text = to_json(item, inf_nan_mode="null").decode()
    except ValueError:
        return _compact(item)
    return text if text.isascii() and "\x7f" not in text else _compact(item)
