"""The types and fidelities of tt-transformers' two modes: ModelOptimizations in model_config.py."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from placesim.ir.decoder import Decoder, WeightFormat
from placesim.passes.precision import BITS, Precision, nearest
from placesim.targets.tenstorrent.llm.mesh import MIXTRAL
from placesim.targets.tenstorrent.runtime_options import Ttnn

BFP4, BFP8, BF16 = "bfp4_b", "bfp8_b", "bf16"
_QWEN2_7B_WIDTH, _LLAMA_70B_WIDTH = 3584, 8192
_ROBUST_ATTENTION = ("llama", "mistral", "phi3")


class Dtypes(NamedTuple):
    """The types of a model's tensors. A matmul's fidelity follows the type of its weights."""

    gate_up: str = BFP8
    down: str = BFP8
    attention: str = BFP8
    cache: str = BFP8
    narrowed: str = BFP8
    """The type of the activations that the stack narrows, such as the input of `down_proj`."""
    mlp_fidelity: str | None = None
    """The MLP's fidelity, where it does not follow the type."""
    is_set: bool = False
    """The user gave the type of the weights, so a checkpoint's is not heeded."""

    def for_checkpoint(self, dtype: str, form: WeightFormat | None) -> str:
        """Return a matrix's type, which is no wider than the block float for its checkpoint's."""
        if form is None or self.is_set:
            return dtype
        return min(dtype, BFP4 if form.bits <= 4 else BFP8, key=BITS.__getitem__)


def choose_dtypes(decoder: Decoder, mode: str, given: Mapping[str, Any]) -> Dtypes:
    """Return the types of a mode, under the checkpoint's cache and the user's settings."""
    dtypes, asked = _choose_usual(decoder, mode), Precision.of(given)
    if decoder.kv_bits:
        dtypes = dtypes._replace(cache=BFP4 if decoder.kv_bits <= 4 else BFP8)
    if dtype := nearest("weights", asked.weights, Ttnn.weights):
        dtypes = Dtypes(dtype, dtype, dtype, dtypes.cache, dtypes.narrowed, is_set=True)
    return dtypes._replace(
        cache=nearest("kv_cache", asked.kv_cache, Ttnn.weights) or dtypes.cache,
        narrowed=nearest("activations", asked.activations, Ttnn.activations) or dtypes.narrowed,
    )


def _choose_usual(decoder: Decoder, mode: str) -> Dtypes:
    kind, width = decoder.model_type, decoder.width
    if (kind, width) == ("qwen2", _QWEN2_7B_WIDTH):  # Its decoder configs in model_params/.
        return Dtypes(attention=BF16, cache=BF16, narrowed=BF16, mlp_fidelity="HiFi4")
    if kind == "falcon":  # It runs only in demos of its own, whose matrices are all bfp8_b.
        return Dtypes()
    if mode == "performance" or (kind, width) == ("llama", _LLAMA_70B_WIDTH):
        dtypes = Dtypes(gate_up=BFP4)
    else:
        dtypes = Dtypes() if kind in _ROBUST_ATTENTION else Dtypes(attention=BF16, cache=BF16)
    # mixtral_mlp.py takes neither mode's settings.
    return dtypes._replace(gate_up=BFP8, mlp_fidelity="LoFi") if kind == MIXTRAL else dtypes
