"""The ops that left the target device: why, at what cost, and what to try."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import clip, format_ms, format_pct, list_names, pluralise
from placesim.report.layout import section, table, text
from placesim.results.simulation import Island, OpResult, Result, whereabouts

_MOST_GROUPS = 6
_STYLES = {"unsupported": "red", "not_chosen": "yellow"}


def off_target(result: Result) -> RenderableType:
    """Return a section on the islands, merged where their reason is the same."""
    target = result.target_label
    if not result.islands:
        return Group(Text(), text(f"Every op runs on the {target}.", "green"))
    ranked = _ranked(result)
    # Unsupported ops come first, as they are why their neighbours are not chosen.
    shown = sorted(ranked[:_MOST_GROUPS], key=lambda group: group[0].cause != "unsupported")
    advised: set[str] = set()
    ops = {op.name: op for op in result.ops}
    rows = [row for group in shown for row in _rows(group, ops, advised)]
    if rest := [island for group in ranked[_MOST_GROUPS:] for island in group]:
        more = f"{_op_count(rest):,} more ops in {pluralise(len(rest), 'place')}: see --json"
        rows.append((text(_cost(rest)), text(more, "dim")))
    causes = [
        f"{n:,} {wording}"
        for cause, wording in (
            ("unsupported", "unsupported"),
            ("not_chosen", "supported but not chosen"),
            ("pinned", "pinned"),
        )
        if (n := _op_count([island for island in result.islands if island.cause == cause]))
    ]
    total = pluralise(_op_count(list(result.islands)), "op")
    return section(f"Off the {target}: {total} ({', '.join(causes)})", table("rw", rows))


def described(result: Result) -> list[tuple[str, str, str, str | None]]:
    """Return the cost, the ops, the reason and any rewrite of each cause, the costliest first."""
    ops = {op.name: op for op in result.ops}
    return [
        (_cost(group), "".join(_heading(group, ops)), group[0].reason, group[0].rewrite)
        for group in _ranked(result)
    ]


def _ranked(result: Result) -> list[list[Island]]:
    groups: dict[tuple[str, str], list[Island]] = defaultdict(list)
    for island in result.islands:
        groups[island.device, island.reason].append(island)
    return sorted(groups.values(), key=lambda group: -_share(group))


def _heading(group: list[Island], ops: Mapping[str, OpResult]) -> tuple[str, str]:
    members = [ops[name] for island in group for name in island.ops]
    where = f"{'at' if len(members) == 1 else 'from'} {clip(whereabouts(members[0]), 36)}"
    if len(group) > 1:
        where = f"in {len(group)} places {where}"
    types = list_names((op.type for op in members), 3)
    return f"{types} on the {group[0].device.upper()}", f", {where}"


def _rows(
    group: list[Island], ops: Mapping[str, OpResult], advised: set[str]
) -> Iterator[tuple[Text, Text]]:
    first, (what, where) = group[0], _heading(group, ops)
    yield text(_cost(group)), text(what).append_text(text(where, "dim"))
    overhead_ms = sum(island.overhead_ms or 0.0 for island in group)
    if overhead_ms >= 0.1 * sum(island.duration_ms or 0.0 for island in group) and overhead_ms:
        yield (
            Text(),
            text(f"of which launches and switches: {format_ms(overhead_ms)}"),
        )
    reason = text(first.reason)
    reason.stylize(_STYLES.get(first.cause, ""), 0, max(first.reason.find(":"), 0))
    yield Text(), reason
    if first.rewrite and first.rewrite not in advised:
        advised.add(first.rewrite)
        yield Text(), text(f"try: {first.rewrite}", "cyan")


def _op_count(islands: list[Island]) -> int:
    return sum(len(island.ops) for island in islands)


def _share(islands: list[Island]) -> float:
    return sum(island.share_pct or 0.0 for island in islands)


def _cost(islands: list[Island]) -> str:
    if islands[0].duration_ms is not None:
        return format_ms(sum((i.duration_ms or 0) + (i.overhead_ms or 0) for i in islands))
    return format_pct(None if islands[0].share_pct is None else _share(islands))
