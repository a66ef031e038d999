"""The small parts of a decoder's graph: its weights, norms, rotations, caches and collectives."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from placesim.frontends.net import Net, Shape
from placesim.integers import ceil_div
from placesim.ir import Attribute, Compression, Tensor
from placesim.ir.builder import make_op
from placesim.ir.decoder import Decoder, Mlp, Step, WeightFormat
from placesim.ir.masks import CAUSAL_WINDOW
from placesim.ir.shapes import replace_axis

CACHE_SUFFIX, STATE_SUFFIX = "_cache", "_state"
"""How the names of a graph's inputs end that grow with the context, and those that do not."""
_EPSILON = 1e-5


def store_quantised(weight: Tensor, form: WeightFormat, depth: int) -> Tensor:
    """Return a matrix as codes and scales. Without groups, `depth` values share a scale."""
    scales = ceil_div(weight.elements, form.group or depth)
    stored_bytes = ceil_div(weight.elements * form.bits + scales * form.scale_bits, 8)
    scheme = "blockwise" if form.group else "affine"
    compression = Compression(schemes=(scheme,), stored_bytes=stored_bytes, bits=form.bits)
    return replace(weight, compression=compression)


class DecoderNet(Net):
    """A builder of one step of one rank's decoder, with the module names of transformers.

    A vendor's LLM stack overrides the methods for what it runs otherwise.
    """

    is_fused: ClassVar[bool] = False
    """Whether a norm, a rotation and a causal attention are one op each, as in a serving stack.

    Otherwise they are spelt out as transformers writes them, so that each runtime fuses only what
    it would fuse in an export.
    """

    def __init__(self, decoder: Decoder, step: Step) -> None:
        super().__init__()
        self.decoder, self.step, self.split_degrees = decoder, step, decoder.split
        self.dtype = decoder.dtype
        self.formats: dict[str, WeightFormat] = {}
        """The checkpoint's format of each quantised module so far, by its path."""
        self.results: list[Tensor] = []
        """What the graph returns beside its logits."""
        self.last_caches: dict[int, tuple[Tensor, Tensor]] = {}
        """The latest keys and values, by the window of their layer."""
        self._shared: dict[tuple[str, Shape], Tensor] = {}

    # Weights

    def matrix(self, module: str, *shape: int) -> Tensor:
        """Declare the weight of a linear layer or of a stack of experts."""
        weight = Tensor(f"{module}.weight", shape, self.dtype, constant=True)
        return self.parameter(self.store(weight, self.formats.get(module)))

    def store(self, weight: Tensor, form: WeightFormat | None) -> Tensor:
        """Return a matrix as it is kept, given its format in the checkpoint."""
        return weight if form is None else store_quantised(weight, form, weight.shape[-1])

    def linear(self, name: str, x: Tensor, features: int, bias: bool = False) -> Tensor:
        """Add a linear layer on the last axis."""
        operands = {"x": x, "weight": self.matrix(name, features, x.shape[-1])}
        if bias:
            operands["bias"] = self.weight(f"{name}.bias", features)
        return self.op(name, "linear", operands, (*x.shape[:-1], features))

    def product(self, name: str, x: Tensor, y: Tensor, transpose: str = "") -> Tensor:
        """Add a matmul of two stacks of matrices. `transpose` names an operand to transpose."""
        rows = x.shape[-1 if transpose == "x" else -2]
        shape = (*x.shape[:-2], rows, y.shape[-2 if transpose == "y" else -1])
        attrs = {f"transpose_{transpose}": True} if transpose else {}
        return self.emit(name, "matmul", [("x", x), ("y", y)], shape, attrs, dtype=x.dtype)

    def multiply(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        """Add an op for `x * y`, whose result is shaped like `x`."""
        return self.op(name, "mul", {"x": x, "y": y})

    # Norms and activations

    def norm(self, name: str, x: Tensor) -> Tensor:
        """Add the model's kind of norm over its whole width."""
        is_centred = self.decoder.norm == "layer_norm"
        return self.layer_norm(name, x) if is_centred else self.rms_norm(name, x)

    def rms_norm(
        self, name: str, x: Tensor, *, has_weight: bool = True, is_sharded: bool = False
    ) -> Tensor:
        """Add an RMS norm of the last axis. If that is sharded, the ranks add up their squares."""
        gamma = {"gamma": self.weight(f"{name}.weight", x.shape[-1])} if has_weight else {}
        if self.is_fused and not is_sharded:
            return self.op(name, "rms_norm", {"x": x, **gamma}, axes=(-1,), epsilon=_EPSILON)
        y, shape = self.arithmetic(f"{name}:square", "pow", x, 2), (*x.shape[:-1], 1)
        y = self.op(f"{name}:mean", "reduce_mean", {"x": y}, shape, axes=(-1,), keep_dims=True)
        y = self.all_reduce(f"{name}:all_reduce", y) if is_sharded else y
        y = self.arithmetic(f"{name}:add", "add", y, _EPSILON)
        y = self.multiply(f"{name}:normalise", x, self.op(f"{name}:rsqrt", "rsqrt", {"x": y}))
        return self.multiply(name, y, gamma["gamma"]) if gamma else y

    def activate(self, name: str, x: Tensor, activation: str) -> Tensor:
        """Add an activation, by its name in an `Mlp`."""
        if activation == "gelu_tanh":
            return self.op(name, "gelu", {"x": x}, mode="TANH_APPROXIMATION")
        return self.op(name, activation, {"x": x})

    def mlp(self, name: str, x: Tensor, mlp: Mlp) -> Tensor:
        """Add a feed-forward block, whose result is still to be summed over the ranks."""
        if mlp.is_gated:
            gate = self.linear(f"{name}.gate_proj", x, mlp.width, mlp.has_bias)
            gate = self.activate(f"{name}.act_fn", gate, mlp.activation)
            up = self.linear(f"{name}.up_proj", x, mlp.width, mlp.has_bias)
            y = self.multiply(f"{name}:gate", gate, up)
        else:
            y = self.linear(f"{name}.up_proj", x, mlp.width, mlp.has_bias)
            y = self.activate(f"{name}.act_fn", y, mlp.activation)
        return self.linear(f"{name}.down_proj", y, x.shape[-1], mlp.has_bias)

    # Positions and caches

    def find_angles(self, size: int) -> dict[str, Tensor]:
        """Return the cosines and sines of a rotation. Without a cache they are constants."""
        step = self.step
        shape = (step.batch if step.phase == "decode" else 1, 1, step.seq, size)
        return {role: self._share(role, shape, self.dtype) for role in ("cos", "sin")}

    def find_mask(self, keys: int) -> Tensor:
        """Return the mask over some keys, which is a causal constant if there is no cache."""
        batch, seq = self.step.batch, self.step.seq
        if self.step.context is None:
            return self._share("causal_mask", (1, 1, seq, keys), "bool")
        return self._share("attention_mask", (batch, 1, seq, keys), self.dtype)

    def count_keys(self, window: int = 0) -> int:
        """Return the positions that a layer's attention works through in this step."""
        step = self.step
        if step.context is None:
            return step.seq
        return min(step.context, window + step.seq - 1) if window else step.context

    def rotate(self, name: str, x: Tensor, rotated: int) -> Tensor:
        """Add a rotary embedding of the first values of [batch, heads, positions, size]."""
        if not rotated:
            return x
        if rotated < x.shape[-1]:
            part = self.rotate(f"{name}_part", self.slice(f"{name}_cut", x, 3, 0, rotated), rotated)
            rest = self.slice(f"{name}_rest", x, 3, rotated, x.shape[-1] - rotated)
            return self.concat(name, [part, rest], -1)
        angles, half = self.find_angles(rotated), rotated // 2
        if self.is_fused:
            return self.op(name, "rotary_embedding", {"x": x, **angles})
        straight = self.multiply(f"{name}_cos", x, angles["cos"])
        first = self.slice(f"{name}_first", x, 3, 0, half)
        second = self.slice(f"{name}_second", x, 3, half, half)
        turned = self.concat(
            f"{name}_join", [self.op(f"{name}_negate", "neg", {"x": second}), first], -1
        )
        return self.sum(name, straight, self.multiply(f"{name}_sin", turned, angles["sin"]))

    def write_cache(self, name: str, new: Tensor, window: int = 0) -> Tensor:
        """Write [batch, heads, positions, size] into its cache, and return all that is cached."""
        if self.step.context is not None:
            shape = replace_axis(new.shape, 2, self.count_keys(window))
            cache = self.input(Tensor(name + CACHE_SUFFIX, shape, self.dtype))
            new = self.op(f"{name}_update", "cache_update", {"x": cache, "update": new}, axis=2)
        self.results.append(new)
        return new

    def attend(self, module: str, operands: Mapping[str, Tensor], window: int = 0) -> Tensor:
        """Add a causal attention, whose result is [batch, heads, positions, size]."""
        query, value, attrs = operands["query"], operands["value"], dict[str, Attribute]()
        if self.is_fused:
            attrs = {"is_causal": True} | (
                {"window": window} if 0 < window < value.shape[2] else {}
            )
        else:
            operands = {**operands, "attn_mask": self.find_mask(value.shape[2])}
            if self.step.context is None:
                attrs = {CAUSAL_WINDOW: window if window < self.step.seq else 0}
        shape = (*query.shape[:-1], value.shape[-1])
        return self.op(f"{module}:attend", "scaled_dot_product_attention", operands, shape, **attrs)

    # Collectives

    def collective(
        self, name: str, operator: str, x: Tensor, chips: int, shape: Shape | None = None
    ) -> Tensor:
        """Add a collective among some chips, unless there is only one."""
        if chips == 1:
            return x
        attrs = {"group_size": chips}
        return self.emit(name, operator, [("x", x)], shape or x.shape, attrs, dtype=x.dtype)

    def all_reduce(self, name: str, x: Tensor) -> Tensor:
        """Add the sum of a tensor over the ranks of tensor parallelism."""
        return self.collective(name, "all_reduce", x, self.split_degrees.tp)

    def all_gather(self, name: str, x: Tensor) -> Tensor:
        """Add the joining of a tensor's last axis over the ranks of tensor parallelism."""
        tp = self.split_degrees.tp
        return self.collective(name, "all_gather", x, tp, (*x.shape[:-1], x.shape[-1] * tp))

    def top_k(self, name: str, x: Tensor, k: int) -> tuple[Tensor, ...]:
        """Add a choice of the last axis's largest values, and return them and their indices."""
        shape, attrs = (*x.shape[:-1], k), {"k": k, "axis": -1}
        outputs = [Tensor(name, shape, x.dtype), Tensor(f"{name}_indices", shape, "int32")]
        module = name.partition(":")[0]
        return self.add(make_op(name, "topk", "topk", [("x", x)], outputs, attrs, module=module))

    def _share(self, name: str, shape: Shape, dtype: str) -> Tensor:
        """Return a tensor that all layers read: a constant without a cache, and else an input."""
        if (key := (name, shape)) not in self._shared:
            is_first = all(other != name for other, _ in self._shared)
            is_constant = self.step.context is None
            tensor = Tensor(name if is_first else f"{name}_{shape[-1]}", shape, dtype, is_constant)
            self._shared[key] = tensor if is_constant else self.input(tensor)
        return self._shared[key]
