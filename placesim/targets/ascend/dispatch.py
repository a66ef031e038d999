"""Where CANN runs an op: on the AI Cores, there after a Cast, on the AI CPU, or not at all."""

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from placesim.frontends.cann import matching, names
from placesim.ir import Op
from placesim.lowering.kernels import Reason
from placesim.targets.ascend import signatures
from placesim.targets.ascend.binary_lookup import Found, Lookup
from placesim.targets.ascend.rules import AICPU, CUBE, HOST, VECTOR, Rules

# No list that was read gives these to the AI Cores of every chip.
_RARE = ("fp64", "complex32", "complex64", "complex128")


class Miss(NamedTuple):
    """A call that reaches the kernel table, and finds no binary there."""

    message: str
    change: str


class Route(NamedTuple):
    """What becomes of an op."""

    device: str
    inputs: tuple[str, ...] = ()
    """The dtype that its kernel takes each input in, if any is cast."""
    dtype: str | None = None
    """The dtype that it computes in, where that is not its own."""
    remark: str = ""
    why: Reason | None = None
    """Why it is off the AI Cores."""
    miss: Miss | None = None


class Dispatcher:
    """The profile's lists decide, or the kernel configs for the ops that they cover."""

    def __init__(self, rules: Rules, lookup: Lookup) -> None:
        self.rules, self.lookup = rules, lookup
        self._routes: dict[Hashable, Route] = {}

    def route(self, op: Op) -> Route:
        """Ops that differ only in their shapes go the same way."""
        tensors = [(each.dtype, each.constant) for each in (*op.inputs, *op.outputs)]
        own, backend = signatures.leading(op).dtype, op.recorded and op.recorded.backend
        key = op.type, op.operator, op.kind, op.roles, own, backend, *tensors
        if key not in self._routes:
            self._routes[key] = (
                self._traced(op) if signatures.is_traced(op) else self._decided(op, own)
            )
        return self._routes[key]

    def has_aicpu_kernel(self, op: Op) -> bool:
        """Whether the AI CPU could run it."""
        lacking = (*self.rules.no_aicpu_ops, *self.rules.host_ops)
        return op.operator not in lacking and op.kind not in lacking

    def _traced(self, op: Op) -> Route:
        """It has run, so a config can only name its binary."""
        device = op.recorded.device if op.recorded else _unit(op)
        if device not in (CUBE, VECTOR):
            return Route(device, why=Reason(_as_recorded(op), _rewrite(op, self._listed(op))))
        if not self.lookup.configs(op):
            return Route(device)
        found = self.lookup.find(op, [t.dtype for t in op.inputs], _dtype_made(op, always=True))
        miss = "it ran, though the kernel configs have no binary for it"
        return Route(device, remark=_binary(found) if found.answer.served_by else miss)

    def _decided(self, op: Op, own: str) -> Route:
        rules, kernel = self.rules, names.kernel_of(op.operator)
        if op.kind == "view":
            return Route(VECTOR)
        is_object = any(each.dtype == "object" for each in (*op.inputs, *op.outputs))
        if is_object or op.operator in rules.host_ops or op.kind in rules.host_ops:
            lacking = "no tensors of objects" if is_object else f"no kernel for {op.operator}"
            rewrite = "Move it to the start or the end of the model, or build it from other ops."
            return Route(HOST, why=Reason(f"the device has {lacking}", rewrite))
        listed, cast = self._listed(op), self._cast(op, own)
        dtype = own if _holds(listed, own) else cast if _holds(listed, cast) else None
        if self.lookup.configs(op) and (route := self._looked_up(op, own, dtype)):
            return route
        if dtype:
            unit = "the cube has" if op.dims else f"the AI Core's {kernel} has"
            remark = f"{unit} no {own}, so it is cast to {dtype}" if dtype != own else ""
            inputs = _inputs(op, own, dtype)
            if op.dims:  # A type that the cube lacks is cast in every matrix, and not only in x.
                inputs = [
                    each if role == "bias" or _holds(listed, each) else self._cast(op, each) or each
                    for role, each in zip_longest(op.roles, inputs)
                ]
            return _route(op, own, dtype, inputs, remark)
        lacking = f"the AI Core has no {kernel} for {own}"
        if self.has_aicpu_kernel(op):
            return Route(AICPU, why=Reason(lacking, _rewrite(op, listed)))
        refused = f"{lacking}, and the AI CPU has none, so aclnn refuses it (error 161002)"
        return Route(HOST, why=Reason(refused, _rewrite(op, listed)))

    def _listed(self, op: Op) -> Sequence[str] | None:
        """None for an op that no list covers, which is not thereby unsupported."""
        rules = self.rules
        listed = rules.dtypes.get(op.operator, rules.dtypes.get(op.kind))
        return list(rules.cube_depth) if listed is None and op.dims else listed

    def _cast(self, op: Op, own: str) -> str | None:
        casts = self.rules.casts
        return casts.get(op.operator, casts.get(op.kind, {})).get(own)

    def _looked_up(self, op: Op, own: str, usual: str | None) -> Route | None:
        """None leaves the op to the AI CPU, to which its wrapper sends it before any look-up."""
        made = _dtype_made(op)
        first = self.lookup.find(op, _inputs(op, own, own), made)
        for dtype in dict.fromkeys((own, usual or own, *matching.wider_dtypes(own))):
            inputs = _inputs(op, own, dtype)
            found = first if dtype == own else self.lookup.find(op, inputs, made)
            remark = f"no binary takes {own}, so it is cast to {dtype}; " * (dtype != own)
            widened = self._widened(op, found, inputs)
            if widened is not None:
                changes = (f"{each}, so it is cast; " for each in found.answer.differences)
                remark += "".join(changes) + _binary(self.lookup.find(op, widened, made))
                return _route(op, own, dtype, widened, remark)
            if not any(each.given == dtype for each in _of_the_lead(op, found)):
                break  # Some binary takes this dtype, so nothing would cast it.
        if usual is None and self.has_aicpu_kernel(op):
            return None
        return Route(_unit(op), remark="no binary serves it", miss=_miss(op, first))

    def _widened(self, op: Op, found: Found, inputs: Sequence[str]) -> list[str] | None:
        """Weights can be stored wider, and some wrappers widen their other operands."""
        widened, is_free = list(inputs), {op.operator, op.kind} & set(self.rules.widened_ops)
        for each in found.answer.differences:
            at = None if each.input_at is None else found.inputs[each.input_at]
            if at is None or op.inputs[at] is signatures.leading(op):
                return None
            if not (is_free or op.inputs[at].constant):
                return None
            widened[at] = each.wanted
        return widened


def _unit(op: Op) -> str:
    return CUBE if op.dims else VECTOR


def _holds(listed: Sequence[str] | None, dtype: str | None) -> bool:
    return dtype not in (None, *_RARE) if listed is None else dtype in listed


def _inputs(op: Op, own: str, dtype: str) -> list[str]:
    """Arithmetic between integers and floats casts the integers."""
    promotes = op.kind == "elementwise" and op.operator != "select" and signatures.is_inexact(own)
    return [
        dtype
        if each.dtype == own or (promotes and each.shape and not signatures.is_inexact(each.dtype))
        else each.dtype
        for each in op.inputs
    ]


def _route(op: Op, own: str, dtype: str, inputs: Sequence[str], remark: str) -> Route:
    is_cast = any(each.dtype != wanted for each, wanted in zip(op.inputs, inputs, strict=True))
    return Route(_unit(op), tuple(inputs) * is_cast, dtype if dtype != own else None, remark)


def _dtype_made(op: Op, always: bool = False) -> str | None:
    """Only a cast chooses its result's type. A wrapper casts any other op's result."""
    return op.outputs[0].dtype if op.outputs and (always or op.kind == "cast") else None


def _of_the_lead(op: Op, found: Found) -> list[matching.Difference]:
    slots = found.answer.nearest.inputs
    places = {
        f"input {slot.name}"
        for slot, at in zip(slots, found.inputs, strict=False)
        if slot and at is not None and op.inputs[at] is signatures.leading(op)
    }
    return [each for each in found.answer.differences if each.place in places]


def _binary(found: Found) -> str:
    return f"binary {found.answer.nearest.binary}"


def _miss(op: Op, found: Found) -> Miss:
    given, made = (", ".join(each.dtype for each in side) for side in (op.inputs, op.outputs))
    nearest, differences = found.answer.nearest, "; ".join(map(str, found.answer.differences))
    return Miss(
        f"no binary of {found.config.op_type} serves {given} -> {made}. That is a launch error "
        "(561000), and no fallback",
        f"The nearest is {matching.signature_text(nearest)}: {differences}.",
    )


def _as_recorded(op: Op) -> str:
    dtype = f" for {signatures.leading(op).dtype}" if op.inputs else ""
    return f"CANN ran {op.type}{dtype} off the AI Cores, as it does where they have no kernel"


def _rewrite(op: Op, listed: Sequence[str] | None) -> str:
    own = signatures.leading(op).dtype
    choices = ("fp32", "fp16") if signatures.is_inexact(own) else ("int32", "fp32", "fp16")
    better = next((each for each in choices if each != own and _holds(listed, each)), None)
    if better is None or own.startswith("complex"):
        return "Build it from other ops, or run it outside the model."
    return f"Cast it to {better}, if that holds its values exactly enough."
