"""The cycles that a kernel's arithmetic takes on the vector unit."""

from math import log2

from placesim.ir.dtypes import DTYPES
from placesim.ir.kinds import KINDS
from placesim.ir.operators import KIND_OF
from placesim.lowering import cost_classes
from placesim.targets.ascend.rules import Rules
from placesim.targets.ascend.signatures import OpSignature

FP32_BYTES = 4


def count_cycles(rules: Rules, signature: OpSignature, elements: int) -> float:
    """Return the cycles that one core would need for a kernel that streams so many elements."""
    repeats = _count_applications(signature, elements)
    names = signature.operator, signature.cost_class, signature.kind
    own = repeats * _time_element(rules, signature, names, signature.dtype)
    return own + count_fused_cycles(rules, signature, elements, signature.dtype)


def count_fused_cycles(rules: Rules, signature: OpSignature, elements: int, dtype: str) -> float:
    """Return the cycles that one core would need for the ops that are fused onto a kernel."""
    cycles = 0.0
    for operator in signature.fused_operators:
        kind = KIND_OF.get(operator, "elementwise")
        cost_class = f"{kind}-smooth" if cost_classes.is_smooth(operator) else kind
        cycles += _time_element(rules, signature, (operator, cost_class, kind), dtype)
    return cycles * elements


def count_unpacking_cycles(rules: Rules, elements: int) -> float:
    """Return the cycles that one core would need to scale some quantised weights, in fp32."""
    cycles = rules.vector_kernels.cycles_per_vector.get("cast-scaled", 0)
    return elements * cycles * FP32_BYTES / rules.bytes_per_cycle.vector


def count_flops(signature: OpSignature, elements: int) -> int:
    """Return the arithmetic of a kernel that streams so many elements. A move counts as one."""
    per_element = KINDS[signature.kind].flops_per_element or 1
    own = per_element * _count_applications(signature, elements)
    return own + len(signature.fused_operators) * elements


def _count_applications(signature: OpSignature, elements: int) -> int:
    """Return how often a kernel applies its op to an element."""
    kind, inputs = signature.kind, signature.inputs
    if kind in ("fill", "unknown"):
        return sum(each.elements for each in signature.outputs) or elements
    if kind == "elementwise" and not signature.fused_operators:
        return max(elements, sum([each.elements for each in inputs]) - elements)
    if kind == "pool" and inputs:
        pooled = min(each.elements for each in (*inputs[:2], *signature.outputs[:1]))
        return max(pooled * signature.get_count("window_elements"), elements)
    if kind in ("sort", "fft") and inputs:
        return elements * (round(log2((1, *inputs[0].shape)[-1] or 1)) or 1)
    return elements


def _time_element(
    rules: Rules, signature: OpSignature, names: tuple[str, str, str], dtype: str
) -> float:
    """Return an element's cycles, by the first of an op's names that the profile lists."""
    kernels = rules.vector_kernels
    listed = (kernels.cycles_per_vector.get(name) for name in names)
    cycles = next((each for each in listed if each is not None), 0)
    is_widened = any(name in kernels.computed_in_fp32 for name in names)
    if rules.mode == "graph" and not signature.is_traced:
        is_widened &= not any(name in kernels.compiled_in_fp16 for name in names)
    # The unit has no bf16 arithmetic, and none on single bytes.
    is_widened |= dtype == "bf16"
    lane_bytes = max(DTYPES[dtype].bits / 8, FP32_BYTES if is_widened else 2)
    return cycles * lane_bytes / rules.bytes_per_cycle.vector
