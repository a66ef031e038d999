"""The notes and warnings of `place`, and of a simulation on several devices."""

from collections.abc import Mapping, Sequence

from placesim.formatting import format_ms, format_pct, list_names, pluralise
from placesim.ir.diagnostics import Message
from placesim.results.simulation import Load


def _as_simulated(is_optimal: bool, gap_pct: float) -> str:
    how = "optimal" if is_optimal else f"within {format_pct(gap_pct)} of the optimum"
    return f"This placement is {how}. `placesim place` shows its moves, and saves it as a plan."


def _unfitted(ops: Sequence[str], devices: Sequence[str]) -> str:
    return (
        f"{pluralise(len(ops), 'op')} moved to the {' and '.join(devices)}, whose times rest on "
        "few timings or none. Time the change before you rely on it."
    )


def _pin_refused(ops: Sequence[str], pin: str) -> str:
    names = list_names(f"'{name}'" for name in ops)
    return f"Ignored {pin} for what cannot run there: {names}."


def _spread(loads: Sequence[Load]) -> str:
    busy = [each for each in loads if each.op_count]
    if len(busy) == 1:
        idle = ", and the other devices are idle" if loads[1:] else ""
        return f"Every op runs on {busy[0].device}{idle}."
    parts = list_names((f"{each.device} ({each.op_count:,})" for each in busy), 8)
    return f"The ops run on {len(busy)} of the {len(loads)} devices: {parts}."


def _system_changed(figures: Mapping[str, object]) -> str:
    return f"The system is changed: {', '.join(f'{k} = {v}' for k, v in figures.items())}."


MESSAGES: dict[str, Message] = {
    "as_simulated": _as_simulated,
    "stopped_by_interrupt": "The search was interrupted. This is the best placement so far.",
    "stopped_by_clock": (
        "The time limit ended the search before its steps did, so another run may differ."
    ),
    "cut_the_model": (
        "Core ML takes no device for a single op. To get this placement, cut the model where "
        "the device changes, and load each part with its own compute units."
    ),
    "period": "The period needs several inputs in flight, and devices that do not slow each other.",
    "physical_bound": (
        "The bound has each kernel at the chip's physical limit, so most of the gap is not a "
        "matter of placement. `placesim tile` looks for better layouts."
    ),
    "nothing_fits": "No placement that fits was found, so this is the fastest. {cause}",
    "unfitted": _unfitted,
    "pin_refused": _pin_refused,
    "hw_ignored": "--hw {hw} is ignored, as a task graph has its own devices and costs.",
    "choices_ignored": "The plan's choices are ignored: they are for {whose}, which is not here.",
    "layouts_ignored": (
        "The plan's layouts and tilings are ignored, as they were chosen for another system. Run "
        "`placesim tile` on this one."
    ),
    "timing_ignored": lambda time_ms: (
        f"Your timing of {format_ms(time_ms)} is not used, as it scales only a run on one chip."
    ),
    "one_rank": (
        "The graph is one rank's share of the model, so its ops and its memory are those of one "
        "{chip} of the system."
    ),
    "system": (
        "Each op costs what it does when its chip runs the whole model. A device holds its ops' "
        "weights, and room for the model's peak of activations. Links have no contention, and the "
        "model's own inputs and outputs are not copied. No such system was measured."
    ),
    "spread": _spread,
    "system_changed": _system_changed,
    "on_member": lambda member, text: f"On each {member}: {text[:1].lower()}{text[1:]}",
    "for_members": lambda members, text: f"For the {list_names(members)}: {text}",
}
