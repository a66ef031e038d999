"""The words for what the shared stages have to say, in the order of the stages."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from placesim.formatting import (
    format_bytes,
    format_ms,
    format_number,
    format_value,
    list_names,
    pluralise,
)
from placesim.ir import Choices, Measured
from placesim.ir.diagnostics import Message
from placesim.ir.settings import Settings
from placesim.passes.precision import Precision

_BOARD_TAKEN = "Its times are taken as those of {chip}, so check --hw."


def _list_flags(settings: Settings) -> Iterator[str]:
    for key, value in settings.overrides.items():
        yield shlex.join(("--set", f"{key}={format_value(value)}"))
    for pattern, choice in settings.pins.items():
        yield shlex.join(("--pin", f"{pattern}={choice}"))
    if settings.compute_units:
        yield f"--compute-units {settings.compute_units}"
    if settings.kernels:
        yield f"--kernels ({pluralise(len(settings.kernels), 'config')})"
    if settings.timing:
        yield f"your timing of {format_ms(settings.timing.measured_ms)}"


def _word_replay_elsewhere(
    saved: Settings, kept: Settings, chip: str, choices: Choices | None, family: str
) -> str:
    used = list(_list_flags(kept))
    # What a system's member had as 'card.KEY' is kept on one chip as 'KEY'.
    others = {k: v for k, v in saved.overrides.items() if k.partition(".")[2] not in kept.overrides}
    dropped = [flag for flag in _list_flags(replace(saved, overrides=others)) if flag not in used]
    if choices:
        ops = f"the choices for {pluralise(len(choices.ops), 'op')}"
        (used if choices.family == family else dropped).insert(0, ops)
    return (
        f"The plan was saved for {saved.hardware}. Kept on {chip}: {', '.join(used) or 'nothing'}. "
        f"Dropped: {', '.join(dropped) or 'nothing'}."
    )


def _word_precision(asked: Precision, used: Precision, remarks: Sequence[str]) -> str:
    changes = []
    for key, given, own in zip(asked._fields, asked, used, strict=True):
        if own:
            is_own = key == "sparsity" or str(given or own).lower() == own.lower()
            changes.append(f"{key} {own}" if is_own else f"{key} {own} (its type for {given})")
    return " ".join((f"The precision is changed: {', '.join(changes)}.", *remarks))


def _count_patterns(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} x{count:,}" for name, count in counts.items())


def _word_conversion(runtime: str, fused: Mapping[str, int], decomposed: Mapping[str, int]) -> str:
    steps = [
        f"{verb} {_count_patterns(counts)}"
        for verb, counts in (("spelt out", decomposed), ("fused", fused))
        if counts
    ]
    return f"Patterns were converted as {runtime} does: {'; '.join(steps)}."


def _word_spelt_out(runtime: str, name: str, count: int, fused_op: str) -> str:
    return (
        f"{name} x{count:,} stays spelt out, as {runtime} does not fuse it in this form. An export "
        f"with {fused_op} has it fused, so its time differs."
    )


def _word_figures(figures: Mapping[str, Any]) -> str:
    return f"The profile is changed: {', '.join(f'{k} = {v}' for k, v in figures.items())}."


def _word_measured_total(measured: Measured, shares: str) -> str:
    return (
        f"Measured: {format_ms(measured.median_ms)} on {measured.machine}, the median of "
        f"{pluralise(measured.runs, 'run')}. The interval is their 5th to 95th percentile. No "
        f"single op was measured: the total is dealt out {shares}."
    )


def _word_doubt(finding: str) -> Message:
    return lambda share, classes: (
        f"{share:.0%} of the kernels' time is in kernels {finding} ({list_names(classes)}), and "
        "has a wider interval."
    )


MESSAGES: dict[str, Message] = {
    "converted_patterns": _word_conversion,
    "spelt_out": _word_spelt_out,
    # Settings
    "replay": lambda saved: f"The plan was saved with {', '.join(_list_flags(saved))}.",
    "replay_elsewhere": _word_replay_elsewhere,
    "profile_changed": _word_figures,
    "figure_replaced": (
        "The profile's {key} = {given} is not used. It follows from the chip's other figures, "
        "which give {derived:g}; change those."
    ),
    "precision_changed": _word_precision,
    "no_fidelity": "--set fidelity is ignored, as {chip} has no such setting.",
    "no_sparsity": (
        "--set sparsity changes nothing on {chip}, whose kernels store and multiply zeros as they "
        "do any other weight."
    ),
    # Porting
    "foreign_choices": "The plan's choices for {family} hardware are ignored.",
    "foreign_records": "What the file recorded on {family} hardware is ignored.",
    "foreign_layouts": (
        "The layouts that the file recorded for {family} hardware are ignored, and ops that only "
        "change them are free."
    ),
    "no_weights": "--set weights changes nothing, as the file marks no op's operand as weights.",
    "no_kv_cache": "--set kv_cache changes nothing, as the model caches no keys and values.",
    "op_precisions": lambda used: (
        f"Some ops have their own precision: {', '.join(map('='.join, used.items()))}."
    ),
    # Placement
    "pin_refused": lambda ops, pin, reason: (
        f"Ignored {pin} for {pluralise(len(ops), 'op')}: {reason}."
    ),
    "record_breaks_rules": lambda ops, chip, reason: (
        f"The file allows {pluralise(len(ops), 'op')} where the rules of {chip} would not "
        f"({reason}). The file is followed."
    ),
    "device_not_in_plan": (
        "The plan was made without the {device}, and weighing it needs shapes (--graph). The "
        "recorded placement is kept."
    ),
    # Lowering
    "op_table": "The latency is the sum of the ops' times, and memory is that of the largest op.",
    "op_table_by_device": (
        "The latency is the sum of the ops' times, with one launch for each device. Nothing is "
        "fused or kept on chip, and memory is that of the largest op."
    ),
    "config_ignored": lambda ops, words: (
        f"Ignored {words} for {pluralise(len(ops), 'op')} that cannot take it: "
        f"{list_names(ops, 3)}."
    ),
    # The cost model
    "fit": "{text}",
    "unmeasured": _word_doubt("of a kind or dtype that the fit never saw"),
    "extrapolated": _word_doubt("far outside the sizes of the fit"),
    "weights_bound": lambda device, size_bytes: (
        f"The latency is a lower bound: the least time for the {device} to read "
        f"{format_bytes(size_bytes)} of weights once. Compute and activations come on top. "
        "`placesim inspect` lists the weights."
    ),
    # Shares
    "shares_only": (
        "This plan has no shapes and matches no built-in model, so it gives shares of the vendor's "
        "static estimate and no times. For milliseconds, add --graph model.mil, or --total-ms with "
        "your own timing, which scales the shares and does not make them measured."
    ),
    "no_shares": "There are no shares: {cause}. Add --graph model.mil.",
    "evenly": "evenly",
    "by_recorded_shares": "by the plan's shares",
    "by_simulated_shares": "by simulated shares",
    # Timings of a whole model
    "total_dealt_out": lambda total_ms, shares: (
        f"Times are your {format_ms(total_ms)} dealt out {shares}. No op was measured."
    ),
    "measured_total": _word_measured_total,
    "anchored": lambda source, modelled_ms, factor: (
        f"Anchored on {source}, for which the model gives {format_ms(modelled_ms)}: every time is "
        f"scaled by {format_number(factor)}."
    ),
    "file_timing": lambda time_ms, machine: f"the measured {format_ms(time_ms)} on {machine}",
    "own_timing": lambda time_ms: f"your {format_ms(time_ms)}",
    "saved_timing": lambda time_ms: f"the plan's {format_ms(time_ms)}",
    "own_timing_of_other_chip": lambda time_ms, chip: (
        f"Your {format_ms(time_ms)} on {chip} says nothing of this chip."
    ),
    "timing_of_other_run": lambda time_ms, machine, chip: (
        f"The measured {format_ms(time_ms)} on {machine} is not used. It holds for the recorded "
        f"placement on {chip}."
    ),
    "timing_of_unknown_chip": lambda time_ms, machine, chip: (
        f"The measured {format_ms(time_ms)} on {machine} is not used, as that name does not show "
        f"that its chip is {chip}. To scale the times to it all the same, add --total-ms "
        f"{time_ms:g}."
    ),
    # Traces
    "trace": "Each time is the profiler's. `placesim validate` compares them with the predictions.",
    "trace_without_shapes": "Each time is the profiler's. Predicting them needs shapes. {fix}.",
    "trace_scaled": (
        "Ops keep their measured times, scaled by the predicted change where there is one."
    ),
    "trace_of_other_chip": "The trace's times are not used. They are of another chip, {chip}.",
    "trace_without_chip": f"The trace does not say which chip it is from. {_BOARD_TAKEN}",
    "trace_without_board": lambda chip, boards: (
        f"The trace does not tell which board it is from: {' or '.join(boards)}. "
        + _BOARD_TAKEN.format(chip=chip)
    ),
    # Advice
    "advice_skipped": "With over {most_ops:,} ops, advice takes a while. Add --advice to get it.",
}
