"""Fit vllm-ascend's figures to timed requests, and score them with each family left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from placesim.api.llm.deployment import Workload
from placesim.hardware import Profile
from placesim.hardware.schema import Uncertainty
from placesim.ir.decoder import Split
from refit import ascend, ascend_collectives, llm, run
from refit.ascend_data import A3, B2, B3, B4_64G
from refit.experiments import profiles_without
from refit.llm import Figures, Metric, Scored, Timed

STACK = "vllm-ascend"
START: Figures = {
    "host_ms": 1.0,
    "host_user_ms": 0.01,
    "prefill_launch_ms": 0.06,
}
"""Assumptions, at which a figure stays if no timing of the other families says anything of it."""
TOTALS = {mode: f"Qwen3-14B on a 910B4, {mode}: whole batch" for mode in ("graph", "eager")}

_EAGER, _W8A8 = {"rules.mode": "eager"}, {"activations": "int8"}
# The source's prompt has about 30 words, and no count of tokens.
_SHORT_PROMPT = 40
_CONFIGS = {
    "Kimi-K2-Thinking": "Kimi-K2.5",
    "Qwen3-Coder-480B-A35B": "Qwen3-Coder-480B-A35B-Instruct",
}
_BOUNDED = {*_CONFIGS, "DeepSeek-R1", "Qwen3-Next-80B-A3B"} | {
    f"Qwen3-{size}" for size in ("8B", "32B", "30B-A3B", "235B-A22B")
}
_FAMILIES = {"Qwen3": "Qwen", "DeepSeek": "DeepSeek-V3", "Kimi": "DeepSeek-V3", "gemma": "Gemma"}
"""Kimi-K2 has DeepSeek-V3's architecture, so they are left out together, with its traces."""

Row = Mapping[str, str]


@cache
def read_timings() -> list[Timed]:
    """Return every timing whose steps are those of a plain request."""
    return [*_read_batches(), *_read_short_prompts(), *_read_serving()]


def read_bounds() -> Iterator[Timed]:
    """Yield the times that a request alone on the same chips cannot exceed.

    Where requests queue, a first token takes at least one prefill. Without speculation, a token
    takes at least one step, which has one user or more.
    """
    for row in llm.read_table("ascend_serving.csv"):
        if row["model"] not in _BOUNDED or not row["tp"] or row["load"] == "batch":
            continue
        split = Split(int(row["tp"]), 1, int(row["ep"] or 1))
        overrides = _W8A8 if row["precision"] == "W8A8" else {}
        fields = {"chip": A3 if "A3" in row["chip"] else B3, "split": split, "overrides": overrides}
        if row["ttft_ms"]:
            yield _time(row, "First token", "ttft_ms", float(row["ttft_ms"]), **fields)
        if not row["speculative"]:
            users = row["batch"] if row["load"] == "concurrency" else "1"
            step = {**row, "batch": users}
            yield _time(step, "Decode step", "token_ms", float(row["tpot_ms"]), **fields)


def _time(row: Row, group: str, metric: Metric, measured_ms: float, **fields: Any) -> Timed:
    model = row["model"]
    sizes = row["batch"], row["input_tokens"] or _SHORT_PROMPT, row["output_tokens"] or 1
    work = Workload(*map(int, sizes))
    return Timed(
        name=f"{model} {work.batch} x ({work.prompt} + {work.output})",
        family=_FAMILIES[model.partition("-")[0]],
        group=group,
        decoder=llm.read_config(_CONFIGS.get(model, model)),
        work=work,
        metric=metric,
        measured_ms=measured_ms,
        **fields,
    )


def _read_batches() -> Iterator[Timed]:
    """Yield each batch's time, and its two phases, which are what is fitted.

    A decode step is what a batch takes beyond the same batch with one output token.
    """
    rows = llm.read_table("ascend_910b4.csv")

    def identify(row: Row) -> tuple[str, ...]:
        return row["mode"], row["batch"], row["input_tokens"]

    prefills = {identify(r): float(r["batch_latency_s"]) for r in rows if r["output_tokens"] == "1"}
    for row in rows:
        is_eager, total_ms = row["mode"] == "eager", 1e3 * float(row["batch_latency_s"])
        overrides = _EAGER if is_eager else {"llm.prefill_tokens": int(row["mode"].split()[-1])}
        group = TOTALS["eager" if is_eager else "graph"]
        total = _time(row, group, "total_ms", total_ms, chip=B4_64G, overrides=overrides)
        yield replace(total, is_fitted=False)
        if steps := total.work.output - 1:
            token_ms = (total_ms - 1e3 * prefills[identify(row)]) / steps
            group = "The same, both modes: decode step"
            yield replace(total, group=group, metric="token_ms", measured_ms=token_ms)
        else:
            yield replace(total, group="The same, both modes: prefill", metric="prefill_ms")


def _read_short_prompts() -> Iterator[Timed]:
    for row in llm.read_table("ascend_short_prompt.csv"):
        overrides = _W8A8 if row["precision"] == "W8A8" else {}
        fields = {"chip": A3, "split": Split(int(row["tp"])), "overrides": overrides}
        group = "Qwen3-8B on an A3, CANN's recipe"
        yield _time(row, f"{group}: decode step", "token_ms", float(row["tpot_ms"]), **fields)
        yield _time(row, f"{group}: first token", "ttft_ms", float(row["ttft_ms"]), **fields)


def _read_serving() -> Iterator[Timed]:
    """Yield the rows without speculation, and without a queue that sets their times.

    The tutorials' decode steps are scored but not fitted. Kimi-K2's release could only capture
    pieces of a step, and Qwen3-32B's is not stated. Nor is gemma-4's eager step fitted, as it is
    all the time of other Python code than vLLM's.
    """
    for row in llm.read_table("ascend_serving.csv"):
        model, note = row["model"], row["note"]
        if row["speculative"] or row["load"] not in ("batch", "concurrency") or "queue" in note:
            continue
        if model == "Qwen3-32B":
            group = "Qwen3-32B on 4 A2s: decode step"
            fields: dict[str, Any] = {"chip": B3, "split": Split(4), "is_fitted": False}
            yield _time(row, group, "token_ms", float(row["tpot_ms"]), **fields)
        elif model == "Kimi-K2-Thinking":
            fields, group = {"chip": A3, "split": Split(16, 1, 16)}, "Kimi-K2 on 16 A3 dies"
            step = _time(row, f"{group}: decode step", "token_ms", float(row["tpot_ms"]), **fields)
            yield replace(step, is_fitted=False)
            if row["batch"] == "1":
                yield _time(
                    row, f"{group}: first token", "ttft_ms", float(row["ttft_ms"]), **fields
                )
        elif model == "gemma-4-26B-A4B":
            fields = {"chip": A3 if "A3" in row["chip"] else B2, "split": Split(1, 1, 8)}
            is_eager = note.endswith("eager")
            fields |= {"overrides": _EAGER if is_eager else {}, "is_fitted": not is_eager}
            group = "gemma-4-26B on 8 chips, CANN's recipe: decode step"
            yield _time(row, group, "token_ms", float(row["tpot_ms"]), **fields)
        elif model == "DeepSeek-R1" and row["ttft_ms"]:
            fields = {"chip": A3, "split": Split(1, 1, 32), "overrides": _W8A8}
            fields["is_fitted"] = "overlap" not in note
            group = "DeepSeek-R1 on 32 A3 dies, CANN's recipe: prefill"
            yield _time(row, group, "prefill_ms", float(row["ttft_ms"]), **fields)


@cache
def _fit_kernels_without(family: str) -> dict[str, Profile]:
    fit = ascend.TRAINING
    return profiles_without(ascend.chips(fit), ascend.samples(fit), lambda s: s.workload == family)


def fit_kernels(family: str, chip: str) -> Profile | None:
    """Return a chip's profile without a family's traces, or None if it has none."""
    if all(each.workload != family for each in ascend.samples(ascend.TRAINING)):
        return None
    fitted = _fit_kernels_without(family)[ascend.FITTED_AS[chip]]
    own = ascend.published(chip).profile.model_copy(update={"fit": fitted.fit})
    return ascend_collectives.with_collectives(own)


@cache
def fit_figures() -> Figures:
    """Return the figures as they are shipped."""
    return llm.fit(read_timings(), START)


@cache
def hold_out() -> list[Scored]:
    """Predict each timing with its family left out of the kernels' fit and the stack's."""
    return llm.hold_out(read_timings(), START, fit_kernels)


def _name_interval(timed: Timed) -> str:
    is_prefill = timed.metric in ("ttft_ms", "prefill_ms") or timed.work.output == 1
    is_wide = timed.split.chips > 1 or timed.decoder.has_experts
    is_wide |= timed.chip == A3 and not is_prefill
    return f"{'wide_' if is_wide else ''}{'ttft' if is_prefill else 'token'}_interval"


@cache
def find_intervals() -> dict[str, Uncertainty]:
    """Return each of the stack's intervals, from the held-out predictions of single phases."""
    groups: dict[str, list[Scored]] = {}
    for each in (each for each in hold_out() if each.timed.metric != "total_ms"):
        # The A2's timings are all of one model, so a single A3's show how another may differ.
        on_an_a2 = replace(each.timed, chip=B2)
        for name in dict.fromkeys(map(_name_interval, (each.timed, on_an_a2))):
            groups.setdefault(name, []).append(each)
    return {name: llm.find_held_out_interval(some) for name, some in groups.items()}


def find_factors(scored: Scored) -> Uncertainty:
    """Return the interval of a timing's kind of request."""
    return find_intervals()[_name_interval(scored.timed)]


def is_covered(scored: Scored) -> bool:
    """Return whether a timing is within the interval of its prediction."""
    return scored.is_within(find_factors(scored))


def text() -> str:
    """Return the stack's file with its figures refitted."""
    return llm.write_stack(STACK, fit_figures(), find_intervals())


def tables() -> dict[str, str]:
    """Return the tables of docs/accuracy.md, by the name of their mark."""
    group = "Built-in profile, Qwen3-14B: whole batch"
    totals = (each for each in read_timings() if each.metric == "total_ms")
    shipped = [Scored(replace(each, group=group), llm.predict_ms(each, {})) for each in totals]
    return {"llm-ascend": llm.tabulate([*_sort(hold_out()), *shipped], find_factors)}


def _sort(scored: Sequence[Scored]) -> list[Scored]:
    """Return whole batches before their phases, and all else in its order."""
    return sorted(scored, key=lambda each: each.timed.metric != "total_ms")


def main() -> None:
    llm.save_stack(STACK, text())


if __name__ == "__main__":
    run(main)
