"""A decoder as ANEMLL writes it for the ANE. The source is its anemll/models/qwen_model.py."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from placesim.frontends.llm.builder import HEAD
from placesim.integers import ceil_div, round_up
from placesim.ir import Tensor
from placesim.ir.decoder import Decoder, Mlp, Step
from placesim.targets.apple.llm.builder import PackageBuilder, States
from placesim.targets.apple.llm.package import Package

# A piece of the head is padded to a multiple of this, so that it divides into palettes' groups.
_PIECE_STEP = 32


class AneBuilder(PackageBuilder):
    """A builder whose linear layers are 1x1 convs, and whose head is in pieces."""

    def __init__(
        self,
        decoder: Decoder,
        step: Step,
        package: Package,
        states: States,
        users: int,
        head_piece: int,
    ) -> None:
        super().__init__(decoder, step, package, states, users)
        self.head_piece = head_piece

    def linear(self, name: str, x: Tensor, features: int, bias: bool = False) -> Tensor:
        """Add a linear layer of [batch, positions, width], as a conv between two transposes."""
        return self._to_rows(name, self._convolve(name, self._to_channels(name, x), features, bias))

    def mlp(self, name: str, x: Tensor, mlp: Mlp) -> Tensor:
        """Add a feed-forward block, which stays in the layout of its convs throughout."""
        image = self._to_channels(name, x)
        first = f"{name}.gate_proj" if mlp.is_gated else f"{name}.up_proj"
        y = self._convolve(first, image, mlp.width, mlp.has_bias)
        y = self.activate(f"{name}.act_fn", y, mlp.activation)
        if mlp.is_gated:
            up = self._convolve(f"{name}.up_proj", image, mlp.width, mlp.has_bias)
            y = self.multiply(f"{name}:gate", y, up)
        y = self._convolve(f"{name}.down_proj", y, x.shape[-1], mlp.has_bias)
        return self._to_rows(name, y)

    def rms_norm(
        self, name: str, x: Tensor, *, has_weight: bool = True, is_sharded: bool = False
    ) -> Tensor:
        """Add an RMS norm as the layer norm of x beside -x, whose mean is zero."""
        axis, width = len(x.shape) - 1, x.shape[-1]
        y = self.concat(f"{name}:double", [x, self.arithmetic(f"{name}:negate", "mul", x, -1)], -1)
        y = self.op(f"{name}:normalise", "layer_norm", {"x": y}, axes=(-1,))
        y = self.slice(f"{name}:half", y, axis, 0, width)
        return self.multiply(name, y, self.weight(f"{name}.weight", width)) if has_weight else y

    def attend(self, module: str, operands: Mapping[str, Tensor], window: int = 0) -> Tensor:
        """Add a masked attention over the whole state, of which each head gets its own copy."""
        query = operands["query"]
        key, value = (
            self._repeat_heads(f"{module}:repeat_{role}", operands[role], query.shape[1])
            for role in ("key", "value")
        )
        y = self.product(f"{module}:scores", query, key, "y")
        y = self.arithmetic(f"{module}:scale", "mul", y, query.shape[-1] ** -0.5)
        y = self.sum(f"{module}:mask", y, self.find_mask(key.shape[2]))
        y = self.op(f"{module}:softmax", "softmax", {"x": y}, axis=-1)
        return self.product(f"{module}:attend", y, value)

    def add_head(self, x: Tensor) -> Sequence[Tensor]:
        """Add the last norm and the pieces of the logits, among which the app finds the largest."""
        decoder = self.decoder
        if self.step.phase == "prefill":
            x = self.token(f"{HEAD}:last", x, self.step.seq - 1)
        image = self._to_channels(HEAD, self.norm("model.norm", x))
        count = ceil_div(decoder.vocab, self.head_piece)
        words = round_up(ceil_div(decoder.vocab, count), _PIECE_STEP)
        names = (f"{HEAD}.{at}" for at in range(count))
        return [
            self._to_rows(name, self._convolve(name, image, words, decoder.has_head_bias))
            for name in names
        ]

    @cached_property
    def _images(self) -> dict[str, Tensor]:
        """Each tensor that a conv has read so far, as [batch, width, 1, positions]."""
        return {}

    def _to_channels(self, name: str, x: Tensor) -> Tensor:
        if x.name not in self._images:
            batch, seq, width = x.shape
            y = x if seq == 1 else self.transpose(f"{name}:channels", x, (0, 2, 1))
            self._images[x.name] = self.reshape(f"{name}:image", y, (batch, width, 1, seq))
        return self._images[x.name]

    def _to_rows(self, name: str, image: Tensor) -> Tensor:
        batch, width, _, seq = image.shape
        if seq == 1:
            return self.reshape(f"{name}:rows", image, (batch, seq, width))
        y = self.reshape(f"{name}:flat", image, (batch, width, seq))
        return self.transpose(f"{name}:rows", y, (0, 2, 1))

    def _convolve(self, name: str, image: Tensor, features: int, bias: bool) -> Tensor:
        batch, width, _, seq = image.shape
        operands = {"x": image, "weight": self.matrix(name, features, width, 1, 1)}
        if bias:
            operands["bias"] = self.weight(f"{name}.bias", features)
        return self.op(name, "conv", operands, (batch, features, 1, seq), pad_type="valid")

    def _repeat_heads(self, name: str, x: Tensor, heads: int) -> Tensor:
        batch, groups, *matrix = x.shape
        if (copies := heads // groups) == 1:
            return x
        x = self.reshape(f"{name}_groups", x, (batch * groups, 1, *matrix))
        shape = (batch * groups, copies, *matrix)
        x = self.op(f"{name}_tile", "tile", {"x": x}, shape, reps=(1, copies, 1, 1))
        return self.reshape(name, x, (batch, heads, *matrix))
