"""A review as one HTML page. Its style, script, data and pictures are all inside it."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from importlib import resources
from typing import Any, NamedTuple

from placesim import formatting, plots
from placesim.config.narrowing import widen
from placesim.config.request import format_flags
from placesim.formatting import printable
from placesim.plots import style
from placesim.plots.structure import MOST_ROWS
from placesim.plots.tensors import sharded
from placesim.report import advice, islands, jobs, summary
from placesim.report.page import tables
from placesim.results.checks import Check
from placesim.results.multi_device_run import SystemRun
from placesim.results.simulation import Result
from placesim.results.tiling import Tiling
from placesim.version import __version__

_WIDE, _HALF = 10.5, 6.2


class _Picture(NamedTuple):
    name: str
    address: str
    is_wide: bool


def html(result: Result, tiling: Tiling | None, checks: Sequence[Check]) -> str:
    """Return the whole page."""
    import jinja2
    from markupsafe import Markup

    def part(name: str) -> str:
        return (resources.files(__name__) / name).read_text(encoding="utf-8")

    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    run, script = result.run, part("tables.js")
    cited = tables.cite(run)
    return environment.from_string(part("page.html")).render(
        result=result,
        checks=checks,
        verdict=summary.verdict(result),
        tone=summary.tone(result, checks),
        decision=summary.decision(result),
        facts=list(summary.facts(result)),
        settings=format_flags(widen(run.request)),
        islands=islands.described(result),
        pictures=list(_draw_pictures(result, tiling)),
        ops=tables.ops(result, tiling),
        tensors=tables.tensors(tiling) if tiling else None,
        figures=tables.figures(cited),
        cited=cited,
        fits=list(_list_fits(result)),
        configs=tables.configs(tiling) if tiling else [],
        tiling=tiling,
        sources=tables.sources(cited),
        summary=summary,
        advice=advice,
        jobs=jobs,
        formatting=formatting,
        version=__version__,
        css=Markup(part("page.css")),
        script=Markup(script),
        script_digest=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _list_fits(result: Result) -> Iterator[tuple[str, Any]]:
    """Yield each device or member that has work, with its fit if it has one."""
    if isinstance(run := result.run, SystemRun):
        for name, chip in run.busy_members.items():
            yield name, chip.profile.fitted(chip.profile.runtime.accelerator)
        return
    used = {part.name for part in result.by_device}
    yield from ((name, run.profile.fitted(name)) for name in run.profile.devices if name in used)


def _draw_pictures(result: Result, tiling: Tiling | None) -> Iterator[_Picture]:
    """Yield the pictures that have something to show."""
    run, ops = result.run, sum(bool(op.share_pct) for op in result.ops)
    if ops:
        lanes = sum(bool(part.op_count) for part in result.by_device)
        yield _embed(
            "Timeline by device", partial(plots.timeline, result), _WIDE, 1.9 + 0.4 * lanes
        )
    if result.ops:
        height = 1 + 0.24 * min(ops + len(result.islands), MOST_ROWS)
        yield _embed("The graph by device", partial(plots.dag, result), _WIDE, height)
    if run.setup and run.graph.has_shapes and ops:
        yield _embed("Roofline", partial(plots.roofline, result), _WIDE, 4.4)
    used = sorted(
        (use for use in result.memory if use.timeline),
        key=lambda use: (
            use.level != run.main_level,
            use.fits is not False,
            use.level not in ("l1", "sram"),
        ),
    )
    # A system's memories are not followed over time, and the table of devices has their peaks.
    for use in used[:2] if run.setup else ():
        draw = partial(plots.memory, result, level=use.level)
        yield _embed(f"Memory over time: {use.level}", draw, _HALF, 2.9)
    if tiling and any(each.padding_pct for each in tiling.default_tensors):
        yield _embed("Padding", partial(plots.padding, tiling, planned=False), _HALF, 4.2)
    if tiling and sharded((*tiling.default_tensors, *tiling.tensors)):
        draw = partial(plots.shards, tiling, planned=not sharded(tiling.default_tensors))
        yield _embed("Shards on the cores", draw, _HALF, 4.2)


def _embed(name: str, draw: Callable[[Any], Any], width: float, height: float) -> _Picture:
    """Return a plot as an SVG image, which unlike inline SVG can run no script."""
    data = b64encode(style.picture(draw, "svg", (width, height))).decode()
    return _Picture(name, f"data:image/svg+xml;base64,{data}", width == _WIDE)
