"""`search_llm`: rank chips, splits, batches and precisions for a language model."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from placesim.api.llm.advice import format_settings
from placesim.api.llm.answer import Answer
from placesim.api.llm.deployment import Deployment, Workload
from placesim.api.llm.sampled_steps import StepSimulator
from placesim.api.llm.sizing import check_workload, read_model
from placesim.config.llm import Chips, make_stack
from placesim.errors import PlacesimError, located
from placesim.frontends.llm.sharding import MOST_CHIPS, check_degrees
from placesim.gc_paused import gc_paused
from placesim.hardware.products import expand_groups
from placesim.ir import Graph
from placesim.ir.decoder import Decoder, Split
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.lowering.llm_stack import LlmStack
from placesim.pipeline import Pipeline
from placesim.report.messages import word, word_all
from placesim.results.llm import LlmOption, LlmSearch

_USUAL_CHIPS = 8
_BATCHES = tuple(2**power for power in range(11))


class _Limits(NamedTuple):
    ttft_ms: float
    token_ms: float


class _Found(NamedTuple):
    figures: dict[str, Any]
    settings: Mapping[str, Any]
    flags: str
    stack: LlmStack


@gc_paused()
def search_llm(
    model: str | Path | Graph,
    hw: str | Path | Iterable[str | Path],
    *,
    prompt: int | None = None,
    output: int | None = None,
    batch: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    max_chips: int | None = None,
    max_ttft_ms: float | None = None,
    max_token_ms: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Callable[[str, float], None] | bool = False,
) -> LlmSearch:
    """Rank the ways to run a language model that fit and meet some limits.

    Args:
        model: As for `llm`.
        hw: The chips or systems to try, among which may be 'iphones', 'ipads' and 'macs'.
        prompt: As for `llm`.
        output: As for `llm`.
        batch: A batch to keep to. Otherwise powers of two are tried.
        tp: A degree of tensor parallelism to keep to.
        pp: A number of stages to keep to.
        ep: A degree of expert parallelism to keep to.
        max_chips: The most chips for one copy of the model: 8, or all that a system has.
        max_ttft_ms: The longest time to the first token.
        max_token_ms: The longest decode step.
        overrides: As for `llm`. A precision that is given here is kept to.
        progress: True for a bar, or a function of what is being done and of the part done.

    Raises:
        PlacesimError: For any bad input.
    """
    source, kept = read_model(model), {"tp": tp, "pp": pp, "ep": ep}
    degrees = {key: degree for key, degree in kept.items() if degree is not None}
    with located(source.decoder.name):
        work = check_workload(source.decoder, 1 if batch is None else batch, prompt, output)
        check_degrees(Split(**degrees))
    search = _Search(source.decoder, work, batch, _check_limits(max_ttft_ms, max_token_ms))
    if max_chips is not None and not (type(max_chips) is int and 1 <= max_chips <= MOST_CHIPS):
        raise PlacesimError(f"--max-chips {max_chips}: it must be from 1 to {MOST_CHIPS:,}")
    names = dict.fromkeys(expand_groups([hw] if isinstance(hw, str | Path) else hw))
    groups = [
        group
        for name in names
        for group in search.list_groups(Chips.of(name, overrides or {}), max_chips, degrees)
    ]
    if not groups:
        raise PlacesimError(
            f"{source.decoder.name}: there is no split to try. {search.refusal}".strip()
        )
    if progress is True:
        from placesim.progress import progress_bar

        with progress_bar() as bar:
            search.run(groups, bar)
    else:
        search.run(groups, progress or None)
    options = _rank(search.found)
    remarks = [*search.diagnose(options), note("llm.scope")]
    return LlmSearch(
        model=source.decoder.name,
        prompt=work.prompt,
        output=work.output,
        verdict=word(note("llm.best", best=options[0]) if options else search.explain_none()),
        options=options,
        simulated=search.simulated,
        notes=(*source.notes, *word_all(remarks, "note")),
        warnings=word_all(remarks, "warning"),
    )


class _Group(NamedTuple):
    """The splits to try on one kind of chip at one precision."""

    chips: Chips
    settings: Mapping[str, Any]
    splits: Sequence[Split]


@dataclass
class _Search:
    """What is searched for, and what has been found so far."""

    decoder: Decoder
    work: Workload
    batch: int | None
    limits: _Limits
    found: list[_Found] = field(default_factory=list)
    simulated: int = 0
    refusal: str = ""
    """Why the last split that was left out cannot be made."""
    least_ttft_ms: float = inf
    least_token_ms: float = inf
    errors: dict[str, str] = field(default_factory=dict)

    def list_groups(
        self, chips: Chips, max_chips: int | None, degrees: Mapping[str, int]
    ) -> Iterator[_Group]:
        """Yield a group for the usual precision, and for each other that the stack offers."""
        asked = Split(**{"tp": degrees.get("ep", 1), **degrees})
        most = min(
            max_chips or chips.limit or max(_USUAL_CHIPS, asked.chips), chips.limit or MOST_CHIPS
        )
        with located(self.decoder.name):
            stack = make_stack(chips, self.decoder, Split())
        splits = []
        for split in _list_splits(most, degrees):
            try:
                chips.name_split(split)
                cause = stack.explain_impossible(self.decoder, split)
            except PlacesimError as error:
                cause = str(error)
            self.refusal = f"On {chips.name}, {cause}" if cause else self.refusal
            # What the user has asked for is tried even if they would have to write it.
            if not cause and (stack.is_offered(split) or not stack.is_offered(asked)):
                splits.append(split)
        for settings in (
            ({}, *(each.settings for each in stack.list_precisions())) if splits else ()
        ):
            yield _Group(chips.with_settings(settings), settings, splits)

    def run(self, groups: Sequence[_Group], progress: Callable[[str, float], None] | None) -> None:
        """Simulate each split at each batch, up to the first that does not fit or is too slow."""
        done, total = 0, sum(len(group.splits) for group in groups)
        for group in groups:
            pipeline, simulators = Pipeline(), dict[Split, StepSimulator]()
            for split in group.splits:
                try:
                    self._try_batches(
                        Deployment(
                            self.decoder, group.chips, split, pipeline, simulators, self.work
                        ),
                        group,
                    )
                except PlacesimError as error:
                    self.errors.setdefault(group.chips.name, str(error))
                done += 1
                if progress:
                    progress(f"{self.simulated:,} options, now on {group.chips.name}", done / total)
        if self.errors and not self.simulated:
            raise PlacesimError(next(iter(self.errors.values())))

    def _try_batches(self, deployment: Deployment, group: _Group) -> None:
        split, most = deployment.split, deployment.stack.rules.most_batch
        useful = [
            n for n in _BATCHES if n >= split.dp and (not most or n <= most * split.dp * split.pp)
        ]
        for batch in [self.batch] if self.batch else useful:
            work = self.work._replace(batch=batch)
            if not deployment.has_room(work):
                return
            answer = Answer(deployment, work)
            self.simulated += 1
            if answer.fits is False or answer.uncounted:
                return
            self.least_ttft_ms = min(self.least_ttft_ms, answer.first.time_ms)
            self.least_token_ms = min(self.least_token_ms, answer.decode.time_ms)
            if (
                answer.first.time_ms > self.limits.ttft_ms
                or answer.decode.time_ms > self.limits.token_ms
            ):
                return
            flags = _format_flags(group, split, batch)
            self.found.append(
                _Found(
                    answer.list_figures() | {"chip": group.chips.name},
                    group.settings,
                    flags,
                    deployment.stack,
                )
            )

    def explain_none(self) -> Diagnostic:
        """Return the diagnostic that says why no option was found."""
        if self.least_token_ms == inf:
            return note("llm.none_fits")
        return note("llm.none_in_time", ttft_ms=self.least_ttft_ms, token_ms=self.least_token_ms)

    def diagnose(self, options: Sequence[LlmOption]) -> Iterator[Diagnostic]:
        """Yield what a reader of the ranking should know."""
        yield from (
            warning("llm.failed", chip=chip, error=text) for chip, text in self.errors.items()
        )
        if options:
            best = next(each for each in self.found if each.flags == options[0].flags)
            remarks = best.stack.diagnose(options[0].batch, self.work.prompt, self.work.context)
            yield from (
                Diagnostic("llm.of_best", each.severity, {"remark": each}, ()) for each in remarks
            )
        if len({each.precision for each in options}) > 1:
            yield note("llm.precisions")


def _check_limits(ttft_ms: float | None, token_ms: float | None) -> _Limits:
    for flag, limit in (("--max-ttft-ms", ttft_ms), ("--max-token-ms", token_ms)):
        if limit is not None and not 0 < limit < inf:
            raise PlacesimError(f"{flag} {limit}: it must be a number of milliseconds above 0")
    return _Limits(ttft_ms or inf, token_ms or inf)


def _list_splits(most_chips: int, degrees: Mapping[str, int]) -> Iterator[Split]:
    """Yield the splits into powers of two. Any expert parallelism uses all chips of a stage."""
    powers = [2**power for power in range(most_chips.bit_length())]
    for tp in [degrees["tp"]] if "tp" in degrees else powers:
        usual_eps = [n for n in powers if n == 1 or n >= tp]
        for ep in [degrees["ep"]] if "ep" in degrees else usual_eps:
            for pp in [degrees["pp"]] if "pp" in degrees else powers:
                if (split := Split(tp, pp, ep)).chips <= most_chips:
                    yield split


def _format_flags(group: _Group, split: Split, batch: int) -> str:
    chips = group.chips
    words = ["--hw", chips.name if chips.limit else str(chips.chip), "--tp", str(split.tp)]
    words += (
        word
        for key in ("pp", "ep")
        if (n := getattr(split, key)) > 1
        for word in (f"--{key}", str(n))
    )
    return f"{shlex.join(words)} --batch {batch} {format_settings(group.settings)}".strip()


def _rank(found: Sequence[_Found]) -> tuple[LlmOption, ...]:
    """Return the options by tokens a second for each chip. Of equal ones, the faster is first."""
    ranked = sorted(
        found,
        key=lambda each: (
            -round(each.figures["tokens_per_s_per_chip"], 6),
            each.figures["token_ms"],
            each.figures["chips"],
        ),
    )
    options, least_ms = [], inf
    for figures, settings, flags, _ in ranked:
        options.append(
            LlmOption(
                **figures, settings=settings, flags=flags, pareto=figures["token_ms"] < least_ms
            )
        )
        least_ms = min(least_ms, figures["token_ms"])
    return tuple(options)
