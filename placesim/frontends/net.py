"""PyTorch's layers as inference ops, in MIL's roles and axis order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from placesim.errors import PlacesimError
from placesim.integers import ceil_div
from placesim.ir import Attribute, Graph, Tensor
from placesim.ir.builder import Builder, Operands, make_op
from placesim.ir.folding import stretch
from placesim.ir.shapes import replace_axis
from placesim.ir.tensor import Number

Shape = tuple[int, ...]
_SWAP_HEADS = (0, 2, 1, 3)
MOST_LAYERS = 1000
# This many layers at each end hold every op that the folded graph keeps, under its real name.
_END_LAYERS = 5


def constant(name: str, *shape: int) -> Tensor:
    """Return an fp16 constant that is not learnt."""
    return Tensor(name, shape, "fp16", constant=True)


def check_transformer(layers: int, width: int, heads: int) -> None:
    """Refuse sizes that no stack of attention layers can have."""
    if layers > MOST_LAYERS:
        raise PlacesimError(f"--dim layers={layers}: the limit is {MOST_LAYERS:,}")
    if width % heads:
        raise PlacesimError(f"heads={heads} does not divide width={width}")


def stack_layers(layers: int, build: Callable[[Sequence[int]], Graph]) -> Graph:
    """Return what `build` makes of the layers' numbers. A deep stack is built only on demand."""
    if layers <= 4 * _END_LAYERS:
        return build(range(layers))
    ends = [*range(_END_LAYERS), *range(layers - _END_LAYERS, layers)]
    return stretch(build(ends), layers - len(ends), partial(build, range(layers)))


class Net(Builder):
    """A builder of PyTorch's layers, whose methods each add one and return its output.

    A name is a module's path, or 'path:step' for one of several steps in that module.
    """

    dtype = "fp16"
    """The type of its weights and activations."""

    def op(
        self,
        name: str,
        operator: str,
        operands: Mapping[str, Tensor],
        shape: Shape | None = None,
        /,
        **attrs: Attribute,
    ) -> Tensor:
        """Add an op with one output, which by default is shaped like its first operand."""
        pairs = tuple(operands.items())
        return self.emit(name, operator, pairs, shape or pairs[0][1].shape, attrs)

    def emit(
        self,
        name: str,
        operator: str,
        operands: Operands,
        shape: Shape,
        attrs: Mapping[str, Attribute] | None = None,
        *,
        dtype: str | None = None,
        scalars: Mapping[str, Number] | None = None,
    ) -> Tensor:
        """Add any op with one output."""
        outputs, module = [Tensor(name, shape, dtype or self.dtype)], name.partition(":")[0]
        op = make_op(
            name, operator, operator, operands, outputs, attrs, module=module, scalars=scalars
        )
        return self.add(op)[0]

    def arithmetic(self, name: str, operator: str, x: Tensor, y: Number) -> Tensor:
        """Add an elementwise op whose second operand is a plain number."""
        return self.emit(name, operator, [("x", x)], x.shape, scalars={"y": y})

    def reshape(self, name: str, x: Tensor, shape: Shape) -> Tensor:
        """Add a reshape."""
        return self.emit(name, "reshape", [("x", x)], shape, {"shape": shape}, dtype=x.dtype)

    def transpose(self, name: str, x: Tensor, perm: Shape) -> Tensor:
        """Add a permutation of the axes."""
        return self.op(name, "transpose", {"x": x}, tuple(x.shape[at] for at in perm), perm=perm)

    def slice(self, name: str, x: Tensor, axis: int, start: int, size: int) -> Tensor:
        """Add a slice of one axis."""
        attrs = {"axes": (axis,), "begin": (start,), "end": (start + size,)}
        return self.op(name, "slice_by_index", {"x": x}, replace_axis(x.shape, axis, size), **attrs)

    def split(self, name: str, x: Tensor, axis: int, count: int) -> tuple[Tensor, ...]:
        """Add a split of one axis into equal parts."""
        shape = replace_axis(x.shape, axis, size := x.shape[axis] // count)
        parts = [Tensor(f"{name}{at or ''}", shape, x.dtype) for at in range(count)]
        attrs, module = {"axis": axis, "split_size": size}, name.partition(":")[0]
        return self.add(make_op(name, "split", "split", [("x", x)], parts, attrs, module=module))

    def concat(self, name: str, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Add a concatenation, unless there is only one part."""
        if len(parts) == 1:
            return parts[0]
        shape = replace_axis(parts[0].shape, axis, sum(each.shape[axis] for each in parts))
        return self.emit(name, "concat", [("values", x) for x in parts], shape, {"axis": axis})

    def weight(self, name: str, *shape: int) -> Tensor:
        """Declare a learnt parameter."""
        return self.parameter(Tensor(name, shape, self.dtype))

    def sum(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        """Add an op for `x + y`, whose result is shaped like `x`."""
        return self.op(name, "add", {"x": x, "y": y})

    def conv(
        self,
        name: str,
        x: Tensor,
        channels: int,
        kernel: int,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> Tensor:
        """Add a convolution whose kernel has one size along every spatial axis."""
        window = (kernel,) * (len(x.shape) - 2)
        weight = self.weight(f"{name}.weight", channels, x.shape[1] // groups, *window)
        operands = {"x": x, "weight": weight}
        if bias:
            operands["bias"] = self.weight(f"{name}.bias", channels)
        return self._add_window_op(name, "conv", operands, channels, kernel, stride, groups=groups)

    def max_pool(self, name: str, x: Tensor, kernel: int, stride: int) -> Tensor:
        """Add a square max pool."""
        return self._add_window_op(
            name, "max_pool", {"x": x}, x.shape[1], kernel, stride, kernel_sizes=(kernel, kernel)
        )

    def batch_norm(self, name: str, x: Tensor) -> Tensor:
        """Add a batch norm with its running statistics."""
        operands = {
            "x": x,
            "mean": constant(f"{name}.running_mean", x.shape[1]),
            "variance": constant(f"{name}.running_var", x.shape[1]),
        }
        return self.op(name, "batch_norm", operands | self._declare_affine(name, x.shape[1]))

    def layer_norm(self, name: str, x: Tensor, axis: int = -1) -> Tensor:
        """Add a layer norm over one axis."""
        operands = {"x": x} | self._declare_affine(name, x.shape[axis])
        return self.op(name, "layer_norm", operands, axes=(axis,))

    def group_norm(self, name: str, x: Tensor, groups: int) -> Tensor:
        """Add a group norm of an image."""
        operands = {"x": x} | self._declare_affine(name, x.shape[1])
        return self.op(name, "group_norm", operands, groups=groups, axes=(1, 2, 3))

    def linear(self, name: str, x: Tensor, features: int, bias: bool = True) -> Tensor:
        """Add a linear layer on the last axis."""
        operands = {"x": x, "weight": self.weight(f"{name}.weight", features, x.shape[-1])}
        if bias:
            operands["bias"] = self.weight(f"{name}.bias", features)
        return self.op(name, "linear", operands, (*x.shape[:-1], features))

    def embedding(self, name: str, table: Tensor, indices: Tensor) -> Tensor:
        """Add a gather of the rows of a table."""
        shape = (*indices.shape, table.shape[1])
        return self.op(name, "gather", {"x": table, "indices": indices}, shape, axis=0)

    def token(self, name: str, x: Tensor, position: int) -> Tensor:
        """Add a slice of one position of [batch, positions, width]."""
        batch, _, width = x.shape
        shape = (batch, 1, width)
        return self.op(name, "slice_by_size", {"x": x}, shape, begin=(0, position, 0), size=shape)

    def heads(self, name: str, x: Tensor, heads: int, depth: int, bias: bool = True) -> Tensor:
        """Add a linear layer whose output is split into heads."""
        return self.split_heads(name, self.linear(name, x, heads * depth, bias), heads)

    def split_heads(self, module: str, x: Tensor, heads: int) -> Tensor:
        """Turn [batch, positions, width] into [batch, heads, positions, depth]."""
        batch, length, width = x.shape
        x = self.reshape(f"{module}:split", x, (batch, length, heads, width // heads))
        return self.transpose(f"{module}:heads", x, _SWAP_HEADS)

    def attention(self, module: str, operands: Mapping[str, Tensor], **attrs: Attribute) -> Tensor:
        """Add an attention, with its heads merged into [batch, positions, width]."""
        x = self.op(f"{module}:attend", "scaled_dot_product_attention", operands, None, **attrs)
        return self.merge_heads(module, x)

    def merge_heads(self, module: str, x: Tensor) -> Tensor:
        """Turn [batch, heads, positions, depth] into [batch, positions, width]."""
        batch, heads, length, depth = x.shape
        x = self.transpose(f"{module}:positions", x, _SWAP_HEADS)
        return self.reshape(f"{module}:merge", x, (batch, length, heads * depth))

    def _declare_affine(self, name: str, width: int) -> dict[str, Tensor]:
        roles = {"gamma": "weight", "beta": "bias"}
        return {role: self.weight(f"{name}.{part}", width) for role, part in roles.items()}

    def _add_window_op(
        self,
        name: str,
        operator: str,
        operands: Mapping[str, Tensor],
        channels: int,
        kernel: int,
        stride: int,
        **attrs: Attribute,
    ) -> Tensor:
        """Add an op that slides a square window of odd size, padded by half of that size."""
        batch, _, *extent = operands["x"].shape
        shape = (batch, channels, *(ceil_div(size, stride) for size in extent))
        strides, pad = (stride,) * len(extent), (kernel // 2,) * 2 * len(extent)
        attrs |= {"strides": strides, "pad_type": "custom", "pad": pad}
        return self.op(name, operator, operands, shape, **attrs)
