"""Ops that stand for calls of a model written in TT-NN, and carry their own configs.

Such a graph is not rewritten. Unlike a TTNN file, it leaves the conversions between calls open.
"""

from functools import lru_cache

from placesim.ir import Graph
from placesim.targets.tenstorrent.knobs import TtnnConfig, TtnnKnobs
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.signatures import OpSignature

CALL_CONFIG = "call_config"
"""The attribute that has a call's config, in the words of a pin."""
# The pairs of tt_transformers' modes. LoFi has all the bits of bfp4_b, and HiFi2 those of bfp8_b.
_FIDELITY_OF_WEIGHTS = {"bfp4_b": "LoFi", "bfp8_b": "HiFi2", "bf16": "HiFi4", "fp32": "HiFi4"}


def is_written(graph: Graph) -> bool:
    """Return whether a graph is made of such calls."""
    return any(CALL_CONFIG in op.attrs for op in graph.ops)


def is_written_call(signature: OpSignature) -> bool:
    """Return whether an op carries a config."""
    return signature.setting(CALL_CONFIG) is not None


def complete_config(chip: Chip, signature: OpSignature, asked: TtnnConfig) -> TtnnConfig:
    """Return what is asked of a written call, or else its own config.

    A matmul for which nobody names a fidelity has the one that suits the type of its weights.
    """
    fidelity = asked.fidelity or signature.fidelity
    if signature.kind == "matmul" and not (fidelity or chip.is_fidelity_set):
        fidelity = _FIDELITY_OF_WEIGHTS.get(signature.inputs[1].default.dtype)
    config = asked if asked.lays_out else _parse(str(signature.setting(CALL_CONFIG)), chip.cores)
    return config._replace(fidelity=fidelity)


@lru_cache(maxsize=1024)
def _parse(words: str, cores: int) -> TtnnConfig:
    knobs = TtnnKnobs(cores)
    return knobs.to_config(knobs.parse(words))
