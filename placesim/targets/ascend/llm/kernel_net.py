"""The small parts of vllm-ascend's graphs, in which every op is one kernel under its own name."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from placesim.frontends.llm.builder import DecoderBuilder
from placesim.frontends.llm.decoder_net import CACHE_SUFFIX
from placesim.frontends.net import Shape
from placesim.ir import AttentionDims, Attribute, Dims, Tensor
from placesim.ir.builder import make_op
from placesim.ir.decoder import Decoder, Mlp, Step
from placesim.passes.precision import QUANTISED
from placesim.targets.ascend.llm.quantisation import Quantisation, Scheme
from placesim.targets.ascend.llm.rules import Generation, VllmRules
from placesim.targets.ascend.signatures import IS_KERNEL

# A matrix that vLLM makes of several has the checkpoint's format of the first.
_FIRST_PARTS = {
    "qkv_proj": "q_proj",
    "gate_up_proj": "gate_proj",
    "fused_qkv_a_proj": "q_a_proj",
    "in_proj_qkvz": "in_proj_qkv",
}


class Engine(NamedTuple):
    """What decides vllm-ascend's kernels, beside the model and the step."""

    rules: VllmRules
    generation: Generation
    quantisation: Quantisation
    is_compiled: bool
    """vLLM's compiler passes run, as they do unless `enforce_eager` is set."""


class KernelNet(DecoderBuilder):
    """A builder of kernels, whose activations have their tokens before their heads."""

    is_fused = True

    def __init__(self, decoder: Decoder, step: Step, engine: Engine) -> None:
        super().__init__(decoder, step)
        self.engine, self.dtype = engine, engine.quantisation.dtype
        self.caches: dict[int, Tensor] = {}
        """The latest cache of keys and values, by the window of its layer."""
        self.schemes: dict[str, Scheme] = {}
        """The scheme of each matrix so far, by its module."""

    def launch(
        self,
        name: str,
        kernel: str,
        operator: str,
        operands: Mapping[str, Tensor],
        *shapes: Shape,
        dtypes: Sequence[str] = (),
        dims: Dims | None = None,
        **attrs: Attribute,
    ) -> tuple[Tensor, ...]:
        """Add a kernel that costs what an operator does. Results beyond `dtypes` are floats."""
        results = enumerate(zip_longest(shapes, dtypes, fillvalue=None))
        outputs = [
            Tensor(f"{name}_{at}" if at else name, shape or (), dtype or self.dtype)
            for at, (shape, dtype) in results
        ]
        pairs, module = tuple(operands.items()), name.partition(":")[0]
        attrs[IS_KERNEL] = True
        return self.add(
            make_op(name, kernel, operator, pairs, outputs, attrs, dims=dims, module=module)
        )

    def cut(self, name: str, x: Tensor, size: int) -> Tensor:
        """Add the copy of some columns. Those of a single token lie side by side, and need none."""
        shape = (*x.shape[:-1], size)
        if x.elements == x.shape[-1]:
            return self.emit(name, "identity", [("x", x)], shape, dtype=x.dtype)
        return self.launch(name, "Slice", "slice_by_size", {"x": x}, shape, dtypes=[x.dtype])[0]

    # Matmuls

    def choose_scheme(self, module: str) -> Scheme:
        """Return the scheme of a module's matrix."""
        if module not in self.schemes:
            parent, _, last = module.rpartition(".")
            part = f"{parent}.{_FIRST_PARTS.get(last, last)}"
            form = self.formats.get(module) or self.formats.get(part)
            self.schemes[module] = self.engine.quantisation.choose(module, form)
        return self.schemes[module]

    def declare_matrix(self, module: str, shape: Shape, depth: int) -> Tensor:
        """Declare a module's weights, as its scheme stores them."""
        weight = Tensor(f"{module}.weight", shape, self.dtype)
        return self.parameter(self.choose_scheme(module).store(weight, depth))

    def find_input_dtype(self, module: str) -> str:
        """Return the type in which a module's matmul takes its input."""
        return "int8" if self.choose_scheme(module).has_int8_input else self.dtype

    def quantise(self, module: str, x: Tensor) -> Tensor:
        """Return a matmul's input as it takes it. Only attention's scales are static."""
        if self.find_input_dtype(module) != "int8" or x.dtype == "int8":
            return x
        kernel = "AscendQuantV2" if "_attn" in module else "DynamicQuant"
        return self.launch(
            f"{module}:quantise", kernel, "quantize", {"x": x}, x.shape, dtypes=["int8"]
        )[0]

    def linear(self, name: str, x: Tensor, features: int, bias: bool = False) -> Tensor:
        """Add a linear layer on the last axis, with any kernel that quantises its input."""
        scheme, depth = self.choose_scheme(name), x.shape[-1]
        weight = self.declare_matrix(name, (features, depth), depth)
        operands = {"x": self.quantise(name, x), "weight": weight}
        if bias:
            operands["bias"] = self.weight(f"{name}.bias", features)
        kernel = "WeightQuantBatchMatmulV2" if scheme.weights in QUANTISED else "MatMulV2"
        kernel = "QuantBatchMatmulV3" if scheme.has_int8_input else kernel
        shape, unpacks = (*x.shape[:-1], features), is_unpacked(scheme)
        return self.launch(name, kernel, "linear", operands, shape, unpacks_weights=unpacks)[0]

    def mlp(self, name: str, x: Tensor, mlp: Mlp) -> Tensor:
        """Add a feed-forward block, whose gate and values come from one matmul."""
        if not mlp.is_gated:
            return super().mlp(name, x, mlp)
        both = self.linear(f"{name}.gate_up_proj", x, 2 * mlp.width, mlp.has_bias)
        y = self.gate(f"{name}.act_fn", both, mlp.activation)
        return self.linear(f"{name}.down_proj", y, x.shape[-1], mlp.has_bias)

    def gate(self, name: str, both: Tensor, activation: str) -> Tensor:
        """Add the gating of a tensor's second half by its first. Only SiLU's is one kernel."""
        half = both.shape[-1] // 2
        if activation.startswith("gelu"):
            gate, up = (self.cut(f"{name}:{part}", both, half) for part in ("gate", "up"))
            return self.multiply(f"{name}:multiply", self.activate(name, gate, activation), up)
        shape = (*both.shape[:-1], half)
        return self.launch(name, "SwiGlu", "gated_activation", {"x": both}, shape, axis=-1)[0]

    # Attention

    def declare_cache(self, name: str, width: int, window: int = 0) -> Tensor:
        """Declare the pages of this step's sequences, in which a token has `width` values."""
        shape = (self.step.batch, 1, self.count_keys(window), width)
        return self.input(Tensor(name + CACHE_SUFFIX, shape, self.engine.quantisation.cache_dtype))

    def write_pages(self, name: str, kernel: str, cache: Tensor, **new: Tensor) -> Tensor:
        """Add the kernel that writes the new tokens into a cache, and return that cache."""
        operands = {"x": cache, **new}
        [cache] = self.launch(
            name, kernel, "cache_update", operands, cache.shape, dtypes=[cache.dtype], axis=2
        )
        self.results.append(cache)
        return cache

    def attend_by_kernel(
        self,
        name: str,
        kernel: str,
        operands: Mapping[str, Tensor],
        dims: AttentionDims,
        heads: tuple[int, int],
        *,
        is_causal: bool = False,
        window: int = 0,
    ) -> Tensor:
        """Add a flash attention. `heads` are those of the queries and those of the keys."""
        shape = (self.step.batch, self.step.seq, heads[0] * dims.value_size)
        return self.launch(
            name,
            kernel,
            "scaled_dot_product_attention",
            operands,
            shape,
            dims=dims,
            heads=heads[0],
            kv_heads=heads[1],
            is_causal=is_causal,
            window=window,
            splits_keys=dims.queries == 1,
        )[0]

    def rotate_together(self, name: str, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Add one kernel that rotates queries, keys or both."""
        operands = dict(zip(("x", "key"), parts, strict=False))
        shapes = (each.shape for each in parts)
        return self.launch(name, "RotaryPositionEmbedding", "rotary_embedding", operands, *shapes)


def is_unpacked(scheme: Scheme) -> bool:
    """Return whether the vector cores make floats of a matrix before the cube reads it.

    Scales for groups have to be applied inside the sums. Those for whole channels need not be.
    """
    return bool(scheme.group) and not scheme.has_int8_input
