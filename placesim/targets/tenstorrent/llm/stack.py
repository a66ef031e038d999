"""How tt-transformers runs a language model."""

from collections.abc import Mapping
from typing import Any

from placesim.frontends.llm import sharding
from placesim.ir.decoder import Decoder, Split, Step
from placesim.lowering.llm_stack import LlmStack


class TtTransformers(LlmStack):
    """tt-transformers."""

    def explain_impossible(self, decoder: Decoder, split: Split) -> str | None:
        return sharding.explain_impossible(decoder, split)

    def list_settings(self, step: Step) -> Mapping[str, Any]:
        return {"rules.lowering": "tuned", "weights": "bfp8_b", "kv_cache": "bfp8_b"}
