"""Find the rules of TT-NN that an op breaks, as its file wrote it or as it is planned."""

from placesim.ir import Op
from placesim.targets.tenstorrent.calls.planned_calls import (
    describe_calls,
    describe_image,
    is_as_recorded,
)
from placesim.targets.tenstorrent.calls.recorded_calls import read_call
from placesim.targets.tenstorrent.checker.assertions import Violation, check_call
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import TRACED


def find_violations(sequence: TtnnSequence, op: Op) -> list[Violation]:
    """Return the rules that the sequence of an op breaks. A traced kernel ran, so it breaks none.

    A framework's op has yet to meet the compiler, which casts and pads what a kernel cannot take.
    """
    signature = sequence.signature
    if sequence.is_on_host or (signature.mode == TRACED and not sequence.asked.lays_out):
        return []
    if is_as_recorded(sequence):
        image = describe_image(signature.window) if signature.window else None
        call = read_call(op, sequence.chip.grid[::-1], image)
        return check_call(call) if call else []
    if not (sequence.program_config or any(each.is_sharded for each in sequence.slots)):
        return []
    return [each for call in describe_calls(sequence) for each in check_call(call, is_exact=False)]
