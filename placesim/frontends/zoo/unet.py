"""Stable Diffusion's UNet, with the modules of diffusers' `UNet2DConditionModel`.

Apple's export of it (unet.py in github.com/apple/ml-stable-diffusion @e12202c1) has the same
modules and weights. It keeps channels on the second axis throughout, so a linear is a 1x1 conv.
"""

from dataclasses import dataclass

from placesim.errors import PlacesimError
from placesim.frontends.net import Net, constant
from placesim.frontends.zoo.ane_attention import Attend
from placesim.ir import Graph, Tensor

_LATENT_CHANNELS, _PIXELS_PER_LATENT = 4, 8
_TOKENS = 77
_GROUPS = 32
# SDXL is also told six sizes in pixels, each as 256 features, and a text's pooled embedding.
_SIZE_IDS, _SIZE_FEATURES, _POOLED_WIDTH = 6, 256, 1280
_LARGEST_IMAGE = 2048


@dataclass(frozen=True, slots=True)
class Config:
    """The architecture of one UNet. A tuple has an entry for each level, from the largest down."""

    title: str
    image_size: int
    channels: tuple[int, ...]
    heads: tuple[int, ...]
    depths: tuple[int, ...]
    """The transformer blocks after each residual block. The middle has those of the deepest."""
    text_width: int
    projects_linearly: bool = True
    """Whether diffusers enters and leaves a transformer by a linear, and not by a 1x1 conv."""
    is_told_sizes: bool = False
    resnets: int = 2
    """The residual blocks of a level on the way down. The way up has one more."""


_LEVELS = (320, 640, 1280, 1280)
CONFIGS = {
    "1.4": Config("Stable Diffusion 1.4", 512, _LEVELS, (8,) * 4, (1, 1, 1, 0), 768, False),
    "2.1": Config("Stable Diffusion 2.1 base", 512, _LEVELS, (5, 10, 20, 20), (1, 1, 1, 0), 1024),
    "xl": Config(
        "Stable Diffusion XL", 1024, _LEVELS[:3], (5, 10, 20), (0, 2, 10), 2048, is_told_sizes=True
    ),
}


def denoiser(name: str, config: Config, attend: Attend | None, *, batch: int, size: int) -> Graph:
    """Return one step's graph for a square image: Apple's with `attend`, or else diffusers'."""
    step = _PIXELS_PER_LATENT * 2 ** (len(config.channels) - 1)
    if size % step or size > _LARGEST_IMAGE:
        raise PlacesimError(
            f"--dim size={size}: the image's side must be a multiple of {step} pixels, "
            f"up to {_LARGEST_IMAGE:,}"
        )
    side = size // _PIXELS_PER_LATENT
    net = _UNet(config, attend, (batch, _LATENT_CHANNELS, side, side))
    return net.graph(name, [net.denoise()])


class _UNet(Net):
    def __init__(self, config: Config, attend: Attend | None, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.config, self.attend = config, attend
        batch, width = shape[0], config.text_width
        self.sample = self.input(Tensor("sample", shape, "fp16"))
        timestep = self.input(Tensor("timestep", (batch,), "fp16"))
        text_shape = (batch, width, 1, _TOKENS) if attend else (batch, _TOKENS, width)
        self.text = self.input(Tensor("encoder_hidden_states", text_shape, "fp16"))
        waves = self._waves("time_proj", timestep, config.channels[0])
        self.time = self._embed("time_embedding", waves)
        if config.is_told_sizes:
            self.time = self.sum("add_embedding:add", self.time, self._embed_sizes(batch))

    def denoise(self) -> Tensor:
        """Add the way down, the middle and the way up, and return the predicted noise."""
        config, last = self.config, len(self.config.channels) - 1
        x = self.conv("conv_in", self.sample, config.channels[0], 3, bias=True)
        skips = [x]
        for level, channels in enumerate(config.channels):
            name = f"down_blocks.{level}"
            for index in range(config.resnets):
                skips.append(x := self._block(name, index, x, level, config.depths[level]))
            if level < last:
                x = self.conv(f"{name}.downsamplers.0.conv", x, channels, 3, 2, bias=True)
                skips.append(x)
        x = self._block("mid_block", 0, x, last, max(config.depths))
        x = self._block("mid_block", 1, x, last, 0)
        for level in range(last, -1, -1):
            name = f"up_blocks.{last - level}"
            for index in range(config.resnets + 1):
                x = self.concat(f"{name}:skip{index}", [x, skips.pop()], 1)
                x = self._block(name, index, x, level, config.depths[level])
            if level:
                x = self._upsample(f"{name}.upsamplers.0", x)
        return self._activate_conv("conv_norm_out", "conv_out", x, _LATENT_CHANNELS)

    def _dense(self, name: str, x: Tensor, width: int, bias: bool = True) -> Tensor:
        if self.attend:
            return self.conv(name, x, width, 1, bias=bias)
        return self.linear(name, x, width, bias)

    def _silu(self, name: str, x: Tensor) -> Tensor:
        return self.op(name, "silu", {"x": x})

    def _rescale(self, name: str, x: Tensor) -> Tensor:
        """Add diffusers' division by a block's output scale, which is 1. Apple leaves it out."""
        return x if self.attend else self.arithmetic(f"{name}:rescale", "real_div", x, 1.0)

    def _waves(self, name: str, x: Tensor, width: int) -> Tensor:
        """Add the cosines and sines that stand for each of some numbers."""
        count, half = x.shape[0], width // 2
        operands = {
            "x": self.reshape(f"{name}:column", x, (count, 1)),
            "y": constant(f"{name}:frequencies", 1, half),
        }
        x = self.op(f"{name}:angles", "mul", operands, (count, half))
        waves = [self.op(f"{name}:{wave}", wave, {"x": x}) for wave in ("sin", "cos")]
        x = self.concat(f"{name}:waves", waves, 1)
        halves = [self.slice(f"{name}:half{at}", x, 1, at * half, half) for at in (1, 0)]
        return self.concat(f"{name}:flip", halves, 1)

    def _embed(self, name: str, x: Tensor) -> Tensor:
        width = 4 * self.config.channels[0]
        if self.attend:
            x = self.reshape(f"{name}:image", x, (*x.shape, 1, 1))
        x = self._silu(f"{name}.act", self._dense(f"{name}.linear_1", x, width))
        return self._dense(f"{name}.linear_2", x, width)

    def _embed_sizes(self, batch: int) -> Tensor:
        x = self.input(Tensor("time_ids", (batch, _SIZE_IDS), "fp16"))
        pooled = self.input(Tensor("text_embeds", (batch, _POOLED_WIDTH), "fp16"))
        x = self.reshape("add_time_proj:flatten", x, (x.elements,))
        x = self._waves("add_time_proj", x, _SIZE_FEATURES)
        x = self.reshape("add_time_proj:rows", x, (batch, _SIZE_IDS * _SIZE_FEATURES))
        return self._embed("add_embedding", self.concat("add_embedding:join", [pooled, x], 1))

    def _upsample(self, name: str, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        shape = (batch, channels, 2 * height, 2 * width)
        x = self.op(name, "upsample_nearest_neighbor", {"x": x}, shape, scales=(2.0, 2.0))
        return self.conv(f"{name}.conv", x, channels, 3, bias=True)

    def _activate_conv(self, norm: str, conv: str, x: Tensor, channels: int) -> Tensor:
        x = self._silu(f"{norm}:silu", self.group_norm(norm, x, _GROUPS))
        return self.conv(conv, x, channels, 3, bias=True)

    def _block(self, name: str, index: int, x: Tensor, level: int, depth: int) -> Tensor:
        """Add a residual block, and the transformer after it if that has any depth."""
        x = self._resnet(f"{name}.resnets.{index}", x, self.config.channels[level])
        heads = self.config.heads[level]
        return self._transformer(f"{name}.attentions.{index}", x, heads, depth) if depth else x

    def _resnet(self, name: str, x: Tensor, channels: int) -> Tensor:
        y = self._activate_conv(f"{name}.norm1", f"{name}.conv1", x, channels)
        time = self._dense(f"{name}.time_emb_proj", self._silu(f"{name}:silu", self.time), channels)
        if not self.attend:
            time = self.reshape(f"{name}:time_image", time, (*time.shape, 1, 1))
        y = self.sum(f"{name}:add_time", y, time)
        y = self._activate_conv(f"{name}.norm2", f"{name}.conv2", y, channels)
        if x.shape[1] != channels:
            x = self.conv(f"{name}.conv_shortcut", x, channels, 1, bias=True)
        return self._rescale(name, self.sum(f"{name}:add", x, y))

    def _transformer(self, name: str, image: Tensor, heads: int, depth: int) -> Tensor:
        batch, channels, height, width = image.shape
        is_linear = self.config.projects_linearly and not self.attend
        x = self.group_norm(f"{name}.norm", image, _GROUPS)
        if not is_linear:
            x = self.conv(f"{name}.proj_in", x, channels, 1, bias=True)
        if not self.attend:
            x = self.transpose(f"{name}:channels_last", x, (0, 2, 3, 1))
        grid, length = x.shape, height * width
        tokens = (batch, channels, 1, length) if self.attend else (batch, length, channels)
        x = self.reshape(f"{name}:tokens", x, tokens)
        if is_linear:
            x = self.linear(f"{name}.proj_in", x, channels)
        for index in range(depth):
            x = self._transformer_block(f"{name}.transformer_blocks.{index}", x, heads)
        if is_linear:
            x = self.linear(f"{name}.proj_out", x, channels)
        x = self.reshape(f"{name}:image", x, grid)
        if not self.attend:
            x = self.transpose(f"{name}:channels_first", x, (0, 3, 1, 2))
        if not is_linear:
            x = self.conv(f"{name}.proj_out", x, channels, 1, bias=True)
        return self.sum(f"{name}:add", x, image)

    def _transformer_block(self, name: str, x: Tensor, heads: int) -> Tensor:
        axis = 1 if self.attend else -1
        width = x.shape[axis]
        for number, context in ((1, None), (2, self.text)):
            y = self.layer_norm(f"{name}.norm{number}", x, axis)
            y = self._attention(f"{name}.attn{number}", y, context or y, heads, width)
            x = self.sum(f"{name}:add_attn{number}", y, x)
        y = self.layer_norm(f"{name}.norm3", x, axis)
        gated = f"{name}.ff.net.0"
        y, gate = self.split(f"{gated}:halves", self._dense(f"{gated}.proj", y, 8 * width), axis, 2)
        y = self.op(gated, "mul", {"x": y, "y": self.op(f"{gated}:gelu", "gelu", {"x": gate})})
        return self.sum(f"{name}:add_ff", self._dense(f"{name}.ff.net.2", y, width), x)

    def _attention(self, name: str, x: Tensor, context: Tensor, heads: int, width: int) -> Tensor:
        q, k, v = (
            self._dense(f"{name}.to_{role}", source, width, bias=False)
            for role, source in zip("qkv", (x, context, context), strict=True)
        )
        if self.attend:
            x = self.attend(self, name, q, k, v, heads)
        else:
            roles = {"query": q, "key": k, "value": v}
            split = {role: self.split_heads(each.name, each, heads) for role, each in roles.items()}
            x = self.attention(name, split)
        return self._rescale(name, self._dense(f"{name}.to_out.0", x, width))
