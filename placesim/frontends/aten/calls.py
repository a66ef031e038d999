"""One call of an aten op, as an `Op`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

from placesim.errors import PlacesimError
from placesim.frontends.aten.vocabulary import KEYWORDS, OPERATOR_OF, base_name, signature_of
from placesim.frontends.spellings import canonicalise
from placesim.integers import ceil_div
from placesim.ir import Attribute, MatmulDims, Op, Tensor
from placesim.ir.builder import Operands, make_op
from placesim.ir.operators import KIND_OF
from placesim.ir.shapes import BAD_ARGUMENTS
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

    @property
    def operator(self) -> str | None:
        """The canonical operator that says what it computes, or None if it is unknown."""
        operator = OPERATOR_OF.get(self.name)
        return "conv_transpose" if operator == "conv" and self.args.get("transposed") else operator

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor among the arguments, with its argument's name."""
        for role, arg in self.args.items():
            if isinstance(arg, Tensor):
                yield role, arg
            elif isinstance(arg, list) and Tensor in map(type, arg):
                yield from ((role, each) for each in arg if isinstance(each, Tensor))

    def op(
        self, name: str, outputs: Sequence[Tensor], module: str | None = None, eager: bool = False
    ) -> Op:
        """Return the call as an op of a compiled graph, or with `eager` as PyTorch runs it."""
        operands = [pair for pair in self.tensors() if not pair[0].startswith("_")]
        operands.sort(key=lambda pair: pair[0] not in ("x", "query"))
        with translate_errors():
            operator = self._resolve_operator(operands, outputs, eager)
            attrs, dims = self.attrs(), None
            if KIND_OF.get(operator or "") == "recurrent":
                dims = self._infer_recurrent_dims(2 if operator == "recurrent_backward" else 1)
        scalars = self._collect_scalars(operator)
        if roles := _ROLES.get(self.name):
            operands = [(roles.get(role, role), tensor) for role, tensor in operands]
            scalars = {roles.get(role, role): number for role, number in scalars.items()}
        op_type = self.target.removeprefix("torch.").removeprefix("ops.")
        with translate_errors():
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

    def _collect_scalars(self, operator: str | None) -> dict[str, Number]:
        """Return the operands that are Python numbers, by role."""
        if operator == "fill" and ("ones" in self.name or "zero" in self.name):
            return {"value": int("ones" in self.name)}
        return {role: self.args[role] for role in _OPERANDS if _is_number(self.args.get(role))}

    def _resolve_operator(
        self, operands: Operands, outputs: Sequence[Tensor], eager: bool
    ) -> str | None:
        operator = self.operator
        if operator == "cast" and operands[0][1].dtype == outputs[0].dtype:
            return "copy" if eager else "identity"
        if not eager and self.name in _NEEDLESS_COPIES:
            return "identity"
        if operator == "batch_norm" and self.args.get("train") is True:
            return "batch_norm_training"
        if operator == "dropout" and not self.args.get("train"):
            return "identity"
        if operator == "einsum" and len(operands) != 2:
            return None
        return _EAGER_VIEWS.get(operator, operator) if eager and operator else operator

    def attrs(self) -> dict[str, Attribute]:
        """Return the arguments that are no operands, as canonical attributes."""
        attrs: dict[str, Attribute] = {}
        for key, arg in self.args.items():
            if key.startswith(_UNNAMED) or (key in _OPERANDS and _is_number(arg)):
                continue
            if type(arg) in _PLAIN:
                attrs[key] = arg
            elif (
                isinstance(arg, list)
                and (arg or key in ("perm", "sizes"))
                and _PLAIN.issuperset(map(type, arg))
            ):
                attrs[key] = tuple(arg)
        if attrs.get("alpha") == 1 and self.name in ("add", "sub", "rsub"):
            del attrs["alpha"]
        x = self.args.get("x")
        shape = x.shape if isinstance(x, Tensor) else ()
        self._spell_out(attrs, shape)
        return canonicalise(self.operator, f"aten.{self.name}", attrs, len(shape))

    def _spell_out(self, attrs: dict[str, Any], x: tuple[int, ...]) -> None:
        """Add the attributes that the op's name or PyTorch's defaults imply."""
        operator = self.operator or ""
        if "pool" in operator and "kernel_sizes" in attrs:
            attrs.setdefault("strides", attrs["kernel_sizes"])
        elif "pool" in operator and type(attrs.get("sizes")) is int:
            attrs["size"] = attrs.pop("sizes")
        elif self.name in ("t", "mT") and len(x) > 1:
            attrs |= {"first": -2, "second": -1}
        elif self.name in ("t", "numpy_T"):
            attrs["perm"] = tuple(range(len(x)))[::-1]
        elif self.name in ("select", "slice"):
            attrs.setdefault("axis", 0)
            attrs |= {"squeeze_mask": (True,)} if self.name == "select" else {}
        elif self.name == "unbind":
            attrs |= {"split_size": 1, "squeeze": True}
        elif operator == "split" and type(size := attrs.get("sizes")) is int:
            del attrs["sizes"]
            is_count = self.name == "chunk"
            attrs["split_size"] = ceil_div(x[attrs.get("axis", 0)], size) if is_count else size
        elif operator.startswith("upsample") and "sizes" not in attrs:
            last = list(self.args.values())[-1]
            if isinstance(last, list) and all(map(_is_number, last)):
                attrs["scales"] = tuple(last)

    def _infer_recurrent_dims(self, passes: int) -> MatmulDims:
        """Return the matmul dimensions of a recurrent op.

        Each step multiplies by every weight matrix of every layer and direction.
        """
        *steps, _ = self.args["x"].shape
        batch = steps.pop(0 if self.args.get("batch_first") else -1) if len(steps) > 1 else 1
        matrices = [each.shape for each in self.args["weight"] if len(each.shape) == 2]
        gates = matrices[0][0]
        depth = sum(map(prod, matrices)) // gates
        return MatmulDims(batch=passes * prod(steps), m=batch, k=depth, n=gates)


def _is_number(arg: Any) -> bool:
    return isinstance(arg, float) or (isinstance(arg, int) and abs(arg) < 2**64)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Turn the failure of a rule on malformed arguments into a `PlacesimError`."""
    try:
        yield
    except PlacesimError:
        raise
    except BAD_ARGUMENTS:
        raise PlacesimError("its arguments are not those that this op takes") from None
