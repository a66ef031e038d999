"""A search's trade of tokens a second for each chip against those for each user."""

from collections import defaultdict
from itertools import cycle

from placesim.formatting import pluralise
from placesim.plots import style
from placesim.plots.style import LITERAL, Axes
from placesim.results.llm import LlmOption, LlmSearch

_COLOURS = (style.BLUE, style.ORANGE, style.GREEN, style.PINK, style.SKY, style.RED, style.INK)


def throughput(search: LlmSearch, ax: Axes | None = None) -> Axes:
    """Draw each option of a search, with a line through each kind of chip's best ones."""
    ax = style.axes_of(ax, 8, 4.6)
    if not search.options:
        return style.blank(ax, style.label(search.model), "No option fits and meets the limits.")
    by_chip = defaultdict[str, list[LlmOption]](list)
    for option in search.options:
        by_chip[option.chip].append(option)
    keys = []
    for (chip, options), colour in zip(by_chip.items(), cycle(_COLOURS)):
        points = [(each.tokens_per_s_per_user, each.tokens_per_s_per_chip) for each in options]
        ax.scatter(*zip(*points, strict=True), 9, color=colour, alpha=0.2, lw=0)
        front = points[:1]
        for point in points:
            front += [point] if point[0] > front[-1][0] else []
        look = {"color": colour, "ms": 4, "label": style.label(chip, 24)}
        keys += ax.plot(*zip(*front, strict=True), "o-", **look)
    ax.set(xscale="log", yscale="log")
    ax.margins(0.17, 0.1)
    style.plain_ticks(ax.xaxis)
    style.plain_ticks(ax.yaxis)
    ends = [each for each in search.options if each.pareto]
    for option in [ends[0], *ends[1:][-1:]]:
        name = f"{pluralise(option.chips, 'chip')}, batch {option.batch:,}"
        place = option.tokens_per_s_per_user, option.tokens_per_s_per_chip
        look = {"textcoords": "offset points", "size": 7.5, **LITERAL}
        ax.annotate(name, place, (2, 6), **look).set_in_layout(False)
    ax.grid(alpha=0.2)
    style.legend(ax, {}, keys)
    title = f"{style.label(search.model)}: {search.prompt:,} tokens in, {search.output:,} out"
    return style.titled(ax, title, "tokens/s for each user", "tokens/s for each chip")
