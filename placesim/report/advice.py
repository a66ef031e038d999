"""The changes that would save most, as the end of a page."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import format_ms
from placesim.report.layout import table, text, unwrapped
from placesim.results.simulation import Advice, Result

NOTHING = "None of the changes that this runtime allows would save 2% or more."


def what_to_change(result: Result) -> Iterator[RenderableType]:
    """Yield the section of advice, or nothing if none was looked for."""
    if result.advice:
        width = max(len(saving(each)) for each in result.advice)
        parts = (part for each in result.advice for part in _describe(each, result, width))
        yield Group(Text(), text("What to change, each simulated alone", "bold"), *parts)
    elif result.advice is not None:
        yield Group(Text(), text(NOTHING))


def saving(advice: Advice) -> str:
    """Return '-12%', or '+3%' or '0%' for a change that is only there to make the model fit."""
    return f"{-advice.saved_pct:+.0f}%" if round(advice.saved_pct) else "0%"


def outcome(advice: Advice, result: Result) -> str:
    """Return a clause such as 'saves 1.20 ms, to 3.40 ms'."""
    fits = {True: ", and fits", None: ", and may fit", False: ", and still does not fit"}
    fit = fits[advice.fits] if result.fits is False else ""
    before, after = format_ms(advice.latency_ms + advice.saved_ms), format_ms(advice.latency_ms)
    verb = "saves" if advice.saved_ms >= 0 else "costs"
    change = f"{verb} {format_ms(abs(advice.saved_ms))}, to" if after != before else "stays at"
    caveat = f" ({advice.caveat})" if advice.caveat else ""
    return f"{change} {after}{fit}{caveat}"


def _describe(advice: Advice, result: Result, width: int) -> Iterator[RenderableType]:
    """Yield a change, its outcome, and its flags on one line of any length, so that they paste."""
    head = text(f"  {saving(advice):>{width}}", "bold green")
    yield table("lw", [(head, advice.change), ("", outcome(advice, result))])
    if advice.flags:
        yield unwrapped(advice.flags, len(head) + 2)
