"""A node with its inputs looked up and its attributes resolved."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from onnx import AttributeProto, helper

from placesim.errors import PlacesimError
from placesim.frontends.onnx.values import Value
from placesim.ir import Attribute

_PLAIN_ATTRIBUTES: dict[int, Callable[[Any], Attribute]] = {
    AttributeProto.INT: lambda attribute: attribute.i,
    AttributeProto.FLOAT: lambda attribute: attribute.f,
    AttributeProto.STRING: lambda attribute: attribute.s.decode(errors="replace"),
    AttributeProto.INTS: lambda attribute: tuple(attribute.ints),
    AttributeProto.FLOATS: lambda attribute: tuple(attribute.floats),
    AttributeProto.STRINGS: lambda attribute: tuple(
        each.decode(errors="replace") for each in attribute.strings
    ),
}


@dataclass(frozen=True, slots=True)
class Node:
    """One use of an op type."""

    name: str
    op_type: str
    domain: str
    opset: int
    inputs: tuple[Value | None, ...]
    """None for an optional input that is left out."""
    outputs: tuple[str, ...]
    """Tensor names, with '' for an optional output that is left out."""
    attributes: Mapping[str, Any]
    """AttributeProtos by name."""
    captured: tuple[Value, ...] = ()
    """What its bodies read from around them, and the weights inside them."""

    @property
    def key(self) -> str:
        """The name that tables list it under, such as 'Conv' or 'com.microsoft.BiasGelu'."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def given(self) -> list[Value]:
        """The inputs that are not left out."""
        return [value for value in self.inputs if value]

    @property
    def guessed(self) -> bool:
        """Whether it reads anything that only stands in."""
        return any(value.guessed for value in self.given)

    @property
    def settings(self) -> dict[str, Attribute]:
        """The attributes that are numbers or text."""
        return {
            name: _PLAIN_ATTRIBUTES[attribute.type](attribute)
            for name, attribute in self.attributes.items()
            if attribute.type in _PLAIN_ATTRIBUTES
        }

    def optional(self, index: int) -> Value | None:
        """Return the input at `index`, or None if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int, least_rank: int = 0) -> Value:
        """Return the input at `index`.

        Raise if it is left out, or its rank is below `least_rank`.
        """
        if (value := self.optional(index)) is None:
            raise PlacesimError(f"its input {index} is missing")
        if len(value.shape) < least_rank:
            raise PlacesimError(f"its input {index} needs rank {least_rank} or more")
        return value

    def integer(self, name: str, default: int | None = None) -> int:
        """Return an attribute that is a whole number. Without a default, a missing one raises."""
        if not isinstance(number := self.settings.get(name, default), int):
            raise PlacesimError(f"it needs a whole number for '{name}'")
        return number

    def proto(self, op_type: str, attributes: Container[str]) -> Any:
        """Build a NodeProto with only these attributes, and tensors named i0, o0 and so on."""
        inputs = [f"i{index}" if value else "" for index, value in enumerate(self.inputs)]
        outputs = [f"o{index}" if name else "" for index, name in enumerate(self.outputs)]
        proto = helper.make_node(op_type, inputs, outputs)
        for name, attribute in self.attributes.items():
            if name in attributes:
                proto.attribute.append(attribute)
                proto.attribute[-1].name = name
        return proto
