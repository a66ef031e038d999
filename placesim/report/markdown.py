"""A result as the comment on a pull request. Text from a user's file never becomes markup."""

import re
from collections.abc import Iterable, Iterator, Sequence

from placesim.formatting import printable
from placesim.report import advice, islands, jobs, summary
from placesim.report.simulation import costliest
from placesim.results.checks import Check
from placesim.results.simulation import Result

_MOST_ISLANDS = 4
# With '@', ':' and 'www.' as entities, no name becomes a mention, an emoji or a link.
_ENTITIES = re.compile(r"[<>&@]|:(?=\S)|(?<=www)\.")
_MARKUP = re.compile(r"[\\`*_\[\]|~$#!]")


def text(result: Result, checks: Sequence[Check]) -> str:
    """Return the verdict, any checks, the advice, and the costliest ops."""
    return "\n\n".join(_blocks(result, checks)) + "\n"


def _blocks(result: Result, checks: Sequence[Check]) -> Iterator[str]:
    yield f"### {_plain(result.model)} on {_plain(result.hardware_label)}"
    yield f"**Verdict:** {_plain(summary.verdict(result))}"
    if checks:
        yield "\n".join(
            f"- **{'Passed' if each.passed else 'FAILED'}** `--{each.name}`: {_plain(each.message)}"
            for each in checks
        )
    yield _table(
        ("Figure", "Value", "Remark"), (map(_plain, fact) for fact in summary.facts(result))
    )
    if result.by_model:
        yield _table(jobs.list_titles(result), (map(_plain, row) for row in jobs.list_rows(result)))
    if result.loads:
        yield _table(summary.LOAD_TITLES, (map(_plain, row) for row in summary.list_loads(result)))
    if result.uncounted:
        gaps = (f"{gap.message} {gap.fix}" for gap in result.uncounted)
        yield "\n".join(f"- **Not counted:** {_plain(gap)}" for gap in gaps)
    if result.advice:
        rows = (
            (
                advice.saving(each),
                _plain(f"{each.change}. It {advice.outcome(each, result)}."),
                _code(each.flags) if each.flags else "",
            )
            for each in result.advice
        )
        yield _table(("Latency", "What to change", "To see it"), rows)
    elif result.advice is not None:
        yield advice.NOTHING
    if groups := islands.described(result)[:_MOST_ISLANDS]:
        header = ("Cost", f"Off the {_plain(result.target_label)}", "Why")
        yield _table(header, (map(_plain, each[:3]) for each in groups))
    if ops := list(costliest(result)):
        yield _table(
            ("Cost", "Costliest ops", "Device", "Bound by", "First"), (map(_plain, r) for r in ops)
        )
    if result.warnings:
        yield "\n".join(f"- **Warning:** {_plain(each)}" for each in result.warnings)


def _table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(sentence: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", printable(sentence))
    return _ENTITIES.sub(lambda match: f"&#{ord(match[0])};", escaped)


def _code(command: str) -> str:
    """Return a command as code, unless something in it could end the span or the cell."""
    return f"`{command}`" if re.fullmatch(r"[\w .=%/:'-]+", command) else _plain(command)
