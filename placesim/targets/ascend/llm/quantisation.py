"""The scheme in which each matrix runs, from its checkpoint's format and the user's settings."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from placesim.frontends.llm.builder import LAYERS
from placesim.frontends.llm.decoder_net import store_quantised
from placesim.hardware import Profile
from placesim.ir import Tensor
from placesim.ir.decoder import Decoder, WeightFormat
from placesim.ir.dtypes import DTYPES
from placesim.passes.precision import QUANTISED, Precision, list_op_precisions, nearest
from placesim.targets.ascend.runtime_options import CannOptions

# AWQ's and GPTQ's usual group, for int4 weights that no checkpoint describes.
_USUAL_GROUP = 128
_CHANNEL_SCALE_BITS, _GROUP_SCALE_BITS = 32, 16
# vLLM's quantisers leave routers and gates as floats, and MLA's absorbed matrices must be.
_SPARED = (".gate", "_gate", ".in_proj_ba", ".wk_weights_proj", ".kv_b_proj")


class Scheme(NamedTuple):
    """The types in which a matmul reads its weights and its input."""

    weights: str
    has_int8_input: bool = False
    group: int = 0
    """The weights that share a scale, or 0 for an output channel."""

    @property
    def name(self) -> str:
        """A name such as 'W8A8', or the type of floats."""
        if self.weights not in QUANTISED:
            return self.weights
        return f"W{DTYPES[self.weights].bits}A{8 if self.has_int8_input else 16}"

    def store(self, weight: Tensor, depth: int) -> Tensor:
        """Return a matrix with its scales. `depth` is the length of its sums."""
        weight = replace(weight, dtype=self.weights)
        if self.weights not in QUANTISED:
            return weight
        scale_bits = _GROUP_SCALE_BITS if self.group else _CHANNEL_SCALE_BITS
        form = WeightFormat(self.name, DTYPES[self.weights].bits, self.group, scale_bits)
        return store_quantised(weight, form, depth)


class Quantisation:
    """The types of one model on one chip. `given` has the user's values of `--set`."""

    def __init__(self, profile: Profile, decoder: Decoder, given: Mapping[str, Any]) -> None:
        self._lacking = profile.rules["lacking_dtypes"]
        self._unpacked = profile.rules.get("quantised_weights", ())
        self._asked = self._to_own(Precision.of(given))
        self._by_pattern = [
            (pattern, self._to_own(each)) for _, pattern, each in list_op_precisions(given)
        ]
        asked = self._asked.activations, self._asked.weights, decoder.dtype
        dtype = next(each for each in asked if each and each not in QUANTISED)
        self.dtype = "fp16" if dtype in self._lacking else dtype
        """The type of all floats."""
        self.cache_dtype = self._asked.kv_cache or ("int8" if decoder.kv_bits else self.dtype)

    def choose(self, module: str, form: WeightFormat | None) -> Scheme:
        """Return the scheme of a linear layer, or of a stack of experts."""
        if module.endswith(_SPARED):
            return Scheme(self.dtype)
        weights, activations = self._asked[:2]
        if not module.startswith(LAYERS):
            weights, activations = None if weights in QUANTISED else weights, None
        operator = "grouped_matmul" if ".experts." in module else "linear"
        for pattern, asked in self._by_pattern:
            if (
                any(fnmatchcase(name, pattern) for name in (module, operator))
                or pattern == "matmul"
            ):
                weights, activations = asked.weights or weights, asked.activations or activations
        return self.choose_for(form, weights, activations)

    def choose_for(
        self, form: WeightFormat | None, weights: str | None = None, activations: str | None = None
    ) -> Scheme:
        """Return the chip's nearest scheme to a format, or to the types that outrank it."""
        if form and not weights and form.bits <= 8:
            weights = "int4" if form.bits <= 4 else "int8"
            activations = activations or ("int8" if form.activation_bits <= 8 else None)
        weights = weights or ("int8" if activations == "int8" else self.dtype)
        if weights not in QUANTISED:
            return Scheme(weights)
        if weights not in self._unpacked:
            return Scheme("int8", has_int8_input=True)
        group = form.group if form and form.bits <= 4 else _USUAL_GROUP
        return Scheme(weights, activations == "int8", group if weights == "int4" else 0)

    def _to_own(self, asked: Precision) -> Precision:
        weights, activations, kv_cache = (
            "fp16" if each in self._lacking else each
            for each in (
                nearest("weights", asked.weights, CannOptions.weights),
                nearest("activations", asked.activations, CannOptions.activations),
                nearest("kv_cache", asked.kv_cache, CannOptions.activations),
            )
        )
        return Precision(weights, activations, kv_cache=kv_cache)


def is_quantisable(module: str) -> bool:
    """Return whether a module's matrix is one that `--set weights` is for."""
    return module.startswith(LAYERS) and not module.endswith(_SPARED)
