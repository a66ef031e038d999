"""The screens of `llm` and of its search."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import (
    format_bytes,
    format_ms,
    format_number,
    name_hardware,
    pluralise,
)
from placesim.report.advice import NOTHING
from placesim.report.layout import Cell, remarks, section, table, text, uncounted, unwrapped
from placesim.results.llm import LlmAdvice, LlmFigures, LlmOption, LlmSearch, LlmSizing

_MOST_OPTIONS = 12
_LEAST_SHARE = 0.005
_BASES = {
    "fitted": "kernel times learnt from measurements",
    "spec": "peak rates and stated assumptions, not fitted",
}
_FITS = {
    True: ("fits", "green"),
    False: ("does not fit", "bold red"),
    None: ("may not fit", "yellow"),
}


def page(sizing: LlmSizing) -> RenderableType:
    """Return the screen of one sizing."""
    title = text(f"{sizing.model} on {name_hardware(sizing.hardware, sizing.product)}", "bold")
    workload = (
        f"{pluralise(sizing.batch, 'user')}, {sizing.prompt:,} tokens in, {sizing.output:,} out"
    )
    title.append_text(text(f"  {workload}", "not bold dim"))
    stops = [(text("Stop", "red"), f"{each.message}.") for each in sizing.failures]
    return Group(
        title,
        Text(),
        table("lw", _list_headlines(sizing)),
        *uncounted(sizing.uncounted),
        *([section("Why it does not fit", table("lw", stops))] if stops else []),
        _tabulate_parts(sizing),
        *remarks(sizing.notes, sizing.warnings),
        *_list_advice(sizing),
    )


def search_page(search: LlmSearch) -> RenderableType:
    """Return the screen of a search: its Pareto front, and the best option of each other chip."""
    title = text(search.model, "bold")
    lengths = f"{search.prompt:,} tokens in, {search.output:,} out"
    counts = f"{len(search.options):,} of {pluralise(search.simulated, 'option')} meet the limits"
    title.append_text(text(f"  {lengths}; {counts}", "not bold dim"))
    parts: list[RenderableType] = [title, Text(), text(search.verdict, "bold")]
    if search.options:
        header = ("Hardware", "Split", "Precision", "Batch", "Tok/s/chip", "Tok/s/user", "First")
        rows = map(_describe_option, _choose_shown(search))
        parts += [unwrapped(search.options[0].flags), Text(), table("llwrrrr", rows, header)]
    return Group(*parts, *remarks(search.notes, search.warnings))


def _list_headlines(sizing: LlmSizing) -> Iterator[tuple[Cell, Cell]]:
    memory, at_least = sizing.memory, "" if sizing.complete else "at least "
    yield "First token", _describe_time(at_least, sizing.ttft_ms, sizing.ttft_interval_ms)
    yield "Each token", _describe_time(at_least, sizing.token_ms, sizing.token_interval_ms)
    rate = f"{format_number(sizing.tokens_per_s_per_user)} tokens/s a user"
    rate += f", {format_number(sizing.tokens_per_s)} in all" if sizing.batch > 1 else ""
    rate += f", {format_number(sizing.tokens_per_s_per_chip)} a chip" if sizing.chips > 1 else ""
    yield "Decode", text(rate if sizing.complete else f"at most {rate}", "bold")
    total, prefill = _format_time(sizing.total_ms), _format_time(sizing.prefill_ms)
    yield "In all", f"{at_least}{total}, of which the prefill takes {prefill}"
    yield "Stack", f"{sizing.stack}, in {sizing.precision}"
    if sizing.chips > 1:
        share = f"communication takes {sizing.communication_pct:.0f}% of a token"
        yield "Split", f"{_format_split(sizing)} on {sizing.chips} chips; {share}"
    yield "Basis", f"{sizing.basis}: {_BASES[sizing.basis]}"
    used_bytes = memory.capacity_bytes - memory.free_bytes
    used = f"{format_bytes(used_bytes)} of {format_bytes(memory.capacity_bytes)}"
    where = " on the fullest chip" if sizing.chips > 1 else ""
    yield "Memory", text(f"{used}{where}: ").append_text(text(*_FITS[sizing.fits]))
    sizes = {
        "weights": memory.weights_bytes,
        "KV cache": memory.kv_cache_bytes,
        "activations": memory.activation_bytes,
        "reserved": memory.reserved_bytes,
    }
    yield "", ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size)
    if sizing.max_batch or sizing.max_context:
        users = f"{pluralise(sizing.max_batch, 'user')} of {sizing.prompt + sizing.output:,} tokens"
        yield "Room for", f"{users}, or {sizing.batch:,} of {sizing.max_context:,}"


def _format_time(time_ms: float) -> str:
    return format_ms(time_ms) if time_ms < 10_000 else f"{format_number(time_ms / 1e3)} s"


def _describe_time(prefix: str, time_ms: float, interval_ms: tuple[float, float] | None) -> Text:
    shown = text(prefix + _format_time(time_ms), "bold")
    if interval_ms is None:
        return shown
    scale, unit = (1, "ms") if time_ms < 10_000 else (1e3, "s")
    low, high = (format_number(each / scale, 2) for each in interval_ms)
    return shown.append(f"  (interval {low} to {high} {unit})", "not bold")


def _format_split(figures: LlmFigures) -> str:
    degrees = {"tp": figures.tp, "pp": figures.pp, "ep": figures.ep}
    return " ".join(f"{key}={degree}" for key, degree in degrees.items() if degree > 1)


def _tabulate_parts(sizing: LlmSizing) -> RenderableType:
    rows = []
    for part in sizing.by_part:
        shares = part.token_ms / sizing.token_ms, part.ttft_ms / sizing.ttft_ms
        if max(shares) >= _LEAST_SHARE:
            times = _format_time(part.token_ms), _format_time(part.ttft_ms)
            rows.append((part.name, times[0], f"{shares[0]:.0%}", times[1], f"{shares[1]:.0%}"))
    header = ("Part", "Each token", "", "First token", "")
    return section("Where the time goes", table("lrrrr", rows, header))


def _list_advice(sizing: LlmSizing) -> Iterator[RenderableType]:
    if sizing.advice:
        yield Group(Text(), text("What to change, each simulated alone", "bold"))
        for each in sizing.advice:
            head = "fits" if sizing.fits is False else f"{-each.saved_pct:+.0f}%"
            rows: list[tuple[Cell, Cell]] = [
                (text(f"  {head:>4}", "bold green"), each.change),
                ("", _describe_outcome(each)),
            ]
            yield Group(table("lw", rows), unwrapped(each.flags, 8))
    elif sizing.advice is not None:
        nothing = "None of the changes that were tried makes it fit. --search tries more."
        yield Group(Text(), text(nothing if sizing.fits is False else NOTHING))


def _describe_outcome(advice: LlmAdvice) -> str:
    caveat = f" ({advice.caveat})" if advice.caveat else ""
    rate, first = format_number(1e3 / advice.token_ms), _format_time(advice.ttft_ms)
    return f"{rate} tokens/s a user, the first after {first}{caveat}"


def _choose_shown(search: LlmSearch) -> list[LlmOption]:
    """Return each chip's best option, and an even selection from the Pareto front."""
    chips = {each.chip: each for each in reversed(search.options)}
    front = [each for each in search.options if each.pareto]
    count = min(len(front), max(_MOST_OPTIONS - len(chips) + 1, 2))
    spread = (front[round(at * (len(front) - 1) / max(count - 1, 1))] for at in range(count))
    shown = {id(each) for each in (*chips.values(), *spread)}
    return [each for each in search.options if id(each) in shown]


def _describe_option(option: LlmOption) -> tuple[Cell, ...]:
    rates = map(format_number, (option.tokens_per_s_per_chip, option.tokens_per_s_per_user))
    hardware = option.chip if option.chips == 1 else option.hardware
    how = (hardware, _format_split(option), option.precision, f"{option.batch:,}")
    return (*how, *rates, _format_time(option.ttft_ms))
