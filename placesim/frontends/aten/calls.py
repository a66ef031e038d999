"""One call of an aten op, as an `Op`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from placesim.errors import PlacesimError
from placesim.frontends.aten.vocabulary import KEYWORDS, OPERATOR_OF, base_name, signature_of
from placesim.ir import AttentionDims, Attribute, ConvDims, Dims, MatmulDims, Op, Tensor, work
from placesim.ir.builder import Operands, make_op
from placesim.ir.operators import KIND_OF
from placesim.ir.tensor import Number

# Eager PyTorch only changes strides for these. What that costs shows in the op that reads them.
_EAGER_VIEWS = {"transpose": "identity", "slice_by_index": "identity", "split": "split_view"}
# A compiler removes these from a graph.
_NEEDLESS_COPIES = ("clone", "contiguous", "lift_fresh_copy")
_UNNAMED = "arg"
# A signature calls the first two operands x and y. These ops give them other roles.
_ROLES = {
    "rsub": {"x": "y", "y": "x"},
    "where": {"x": "a", "y": "b"},
    "masked_fill": {"x": "b", "y": "a"},
}
_OPERANDS = ("x", "y", "value")
_PLAIN = frozenset({bool, int, float, str})


@dataclass(frozen=True, slots=True)
class Call:
    """An op's target and its arguments by name: tensors, Python values, and lists of those."""

    target: str
    name: str
    args: Mapping[str, Any]

    @classmethod
    def of(cls, target: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> "Call":
        """Name the arguments of a call."""
        name = base_name(target)
        if name in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor):
            name = {"max": "maximum", "min": "minimum"}[name]
        names = signature_of(name)
        named = {
            names[at] if at < len(names) else f"{_UNNAMED}{at}": arg
            for at, arg in enumerate(args)
            if arg is not None
        }
        for key, arg in keywords.items():
            if arg is not None:
                is_axes = key == "dim" and "axes" in names
                named["axes" if is_axes else KEYWORDS.get(key, key)] = arg
        return cls(target, name, named)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor among the arguments, with its argument's name."""
        for role, arg in self.args.items():
            if isinstance(arg, Tensor):
                yield role, arg
            elif isinstance(arg, list) and Tensor in map(type, arg):
                yield from ((role, each) for each in arg if isinstance(each, Tensor))

    def op(
        self, name: str, outputs: Sequence[Tensor], module: str | None = None, eager: bool = False
    ) -> Op:
        """The op, as it runs in a compiled graph or else in eager PyTorch."""
        operands = [pair for pair in self.tensors() if not pair[0].startswith("_")]
        operands.sort(key=lambda pair: pair[0] not in ("x", "query"))
        with fitting():
            operator = self._operator(operands, outputs, eager)
            dims = self._dims(operator, outputs[0].shape) if operator else None
            attrs = self._attrs()
        scalars = self._scalars(operator)
        if roles := _ROLES.get(self.name):
            operands = [(roles.get(role, role), tensor) for role, tensor in operands]
            scalars = {roles.get(role, role): number for role, number in scalars.items()}
        op_type = self.target.removeprefix("torch.").removeprefix("ops.")
        return make_op(
            name,
            op_type,
            operator,
            operands,
            outputs,
            attrs,
            dims=dims,
            module=module,
            scalars=scalars,
        )

    def _scalars(self, operator: str | None) -> dict[str, Number]:
        """Return the operands that are Python numbers, by role."""
        if operator == "fill" and ("ones" in self.name or "zero" in self.name):
            return {"value": int("ones" in self.name)}
        return {role: self.args[role] for role in _OPERANDS if _is_number(self.args.get(role))}

    def _operator(self, operands: Operands, outputs: Sequence[Tensor], eager: bool) -> str | None:
        operator = OPERATOR_OF.get(self.name)
        if operator == "cast" and operands[0][1].dtype == outputs[0].dtype:
            return "copy" if eager else "identity"
        if not eager and self.name in _NEEDLESS_COPIES:
            return "identity"
        if operator == "conv" and self.args.get("transposed"):
            return "conv_transpose"
        if operator == "batch_norm" and self.args.get("train") is True:
            return "batch_norm_training"
        if operator == "dropout" and not self.args.get("train"):
            return "identity"
        if operator == "einsum" and len(operands) != 2:
            return None
        return _EAGER_VIEWS.get(operator, operator) if eager and operator else operator

    def _attrs(self) -> dict[str, Attribute]:
        attrs: dict[str, Attribute] = {}
        for key, arg in self.args.items():
            if key.startswith(_UNNAMED) or (key in _OPERANDS and _is_number(arg)):
                continue
            if type(arg) in _PLAIN:
                attrs[key] = arg
            elif isinstance(arg, list) and arg and _PLAIN.issuperset(map(type, arg)):
                attrs[key] = tuple(arg)
        if attrs.get("alpha") == 1 and self.name in ("add", "sub", "rsub"):
            del attrs["alpha"]
        if "normalized" in attrs:
            attrs["axes"] = tuple(range(-len(self.args["normalized"]), 0))
        return attrs

    def _dims(self, operator: str, out: tuple[int, ...]) -> Dims | None:
        """The dimensions that MIL's rules would not find."""
        if operator == "einsum":
            return work.contraction(self.args["equation"], [t.shape for t in self.args["values"]])
        if operator == "attention_backward":
            # It recomputes the scores: three products over keys' features, and two over values'.
            query, key, value = (self.args[role].shape for role in ("query", "key", "value"))
            return AttentionDims(
                batch=prod(query[:-2]),
                queries=query[-2],
                keys=key[-2],
                key_size=3 * query[-1],
                value_size=2 * value[-1],
            )
        if KIND_OF[operator] == "recurrent":
            return self._recurrent(2 if operator == "recurrent_backward" else 1)
        return self._conv(operator, out) if operator.startswith("conv") else None

    def _conv(self, operator: str, out: tuple[int, ...]) -> Dims | None:
        x, weight = self.args["x"].shape, self.args["weight"].shape
        backward = operator == "conv_backward"
        batch = (1,) * (len(weight) - len(x))
        out = self.args["grad"].shape if backward else out
        call = work.Call((("x", batch + x), ("weight", weight)), self._attrs(), batch + out)
        transposed = operator == "conv_transpose" or self.args.get("transposed")
        dims = work.dims_of("conv_transpose" if transposed else "conv", call)
        if backward and isinstance(dims, ConvDims):
            return replace(dims, passes=sum(map(bool, self.args["mask"][:2])))
        return dims

    def _recurrent(self, passes: int) -> MatmulDims:
        """Each step multiplies by every weight matrix of every layer and direction."""
        *steps, _ = self.args["x"].shape
        batch = steps.pop(0 if self.args.get("batch_first") else -1) if len(steps) > 1 else 1
        matrices = [each.shape for each in self.args["weight"] if len(each.shape) == 2]
        gates = matrices[0][0]
        depth = sum(map(prod, matrices)) // gates
        return MatmulDims(batch=passes * prod(steps), m=batch, k=depth, n=gates)


def _is_number(arg: Any) -> bool:
    return isinstance(arg, float) or (isinstance(arg, int) and abs(arg) < 2**64)


@contextmanager
def fitting() -> Iterator[None]:
    """Rules take arguments to be as PyTorch wants them. This words the failure if they are not."""
    try:
        yield
    except PlacesimError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise PlacesimError("its arguments are not those that this op takes") from None
