"""Advice for a language model: other settings, splits and sizes, each simulated."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from placesim.api.llm.answer import Answer
from placesim.api.llm.deployment import Deployment, Workload
from placesim.config.llm import Chips
from placesim.errors import PlacesimError
from placesim.formatting import format_value, pluralise
from placesim.hardware.loader import is_built_in
from placesim.ir.decoder import Split
from placesim.results.llm import LlmAdvice

_LEAST_PCT = 2.0
_MOST_ADVICE = 5
_MOST_DOUBLINGS = 7


class _Change(NamedTuple):
    text: str
    flags: str
    deployment: Deployment
    work: Workload
    caveat: str | None = None


def list_advice(answer: Answer) -> list[LlmAdvice]:
    """Return the changes that make the model fit, or else those that save the most time."""
    found = []
    for change in (*_change_settings(answer), *_change_split(answer), *_shrink_workload(answer)):
        if not change.deployment.has_room(change.work):
            continue
        after = Answer(change.deployment, change.work)
        saved_pct = 100 * (1 - after.total_ms / answer.total_ms)
        if after.fits is not False and (answer.fits is False or saved_pct >= _LEAST_PCT):
            found.append(
                LlmAdvice(
                    change=change.text,
                    flags=change.flags,
                    ttft_ms=after.first.time_ms,
                    token_ms=after.decode.time_ms,
                    latency_ms=after.total_ms,
                    saved_ms=answer.total_ms - after.total_ms,
                    saved_pct=saved_pct,
                    fits=after.fits,
                    basis=after.basis,
                    caveat=change.caveat,
                )
            )
    if answer.fits is not False:
        found.sort(key=lambda each: each.latency_ms)
    return found[:_MOST_ADVICE]


def format_settings(settings: Mapping[str, Any]) -> str:
    """Return settings as the flags of a command."""
    pairs = (f"{key}={format_value(value)}" for key, value in settings.items())
    return shlex.join(word for pair in pairs for word in ("--set", pair))


def _change_settings(answer: Answer) -> Iterator[_Change]:
    old = answer.deployment
    for lever in (*old.stack.list_levers(), *old.stack.list_precisions()):
        chips = old.chips.with_settings(lever.settings)
        with suppress(PlacesimError):  # The user's own settings may rule it out.
            new = Deployment(old.decoder, chips, old.split, old.pipeline)
            new.account_memory(answer.work)
            yield _Change(
                lever.change, format_settings(lever.settings), new, answer.work, lever.caveat
            )


def _change_split(answer: Answer) -> Iterator[_Change]:
    """Yield the experts dealt out over the same chips, and the next larger split with room."""
    old, split = answer.deployment, answer.deployment.split
    if old.decoder.has_experts and split.ep < split.tp:
        text = f"Deal the experts out over the {split.tp} chips"
        yield from _try_split(answer, split._replace(ep=split.tp), text)
    for _ in range(_MOST_DOUBLINGS if answer.fits is False else 1):
        ep = split.ep * 2 if split.ep > 1 else 1
        wider, deeper = split._replace(tp=split.tp * 2, ep=ep), split._replace(pp=split.pp * 2)
        for bigger in (wider, deeper) if answer.fits is False else (wider,):
            if changes := list(
                _try_split(answer, bigger, f"Use {pluralise(bigger.chips, 'chip')}")
            ):
                break
        else:
            return
        if changes[0].deployment.has_room(answer.work):
            yield changes[0]
            return
        split = bigger


def _try_split(answer: Answer, split: Split, text: str) -> Iterator[_Change]:
    old, flags = answer.deployment, []
    chips = old.chips
    if chips.limit and split.chips > chips.limit and is_built_in(chips.name):
        chips = Chips.of(chips.chip, chips.overrides)
        flags = ["--hw", f"{chips.name}-x{split.chips}"]
    degrees = zip(split._fields, split, old.split, strict=True)
    flags += (word for key, n, was in degrees if n > 1 or n != was for word in (f"--{key}", str(n)))
    with suppress(PlacesimError):  # The model or the stack may rule it out.
        new = Deployment(old.decoder, chips, split, old.pipeline)
        yield _Change(text, " ".join(flags), new, answer.work)


def _shrink_workload(answer: Answer) -> Iterator[_Change]:
    """Yield the largest batch and the longest prompt that fit, if the workload does not."""
    deployment, work = answer.deployment, answer.work
    if deployment.has_room(work):
        return
    if batch := deployment.find_max_batch(work):
        text = f"Serve {pluralise(batch, 'user')} at a time"
        yield _Change(text, f"--batch {batch}", deployment, work._replace(batch=batch))
    if (prompt := deployment.find_max_context(work) - work.output) > 0:
        text = f"Keep prompts within {pluralise(prompt, 'token')}"
        yield _Change(text, f"--prompt {prompt}", deployment, work._replace(prompt=prompt))
