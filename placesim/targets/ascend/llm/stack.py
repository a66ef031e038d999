"""How vllm-ascend runs a language model."""

from collections.abc import Mapping
from typing import Any

from placesim.frontends.llm import sharding
from placesim.ir.decoder import Decoder, Split, Step
from placesim.lowering.llm_stack import LlmStack


class VllmAscend(LlmStack):
    """vllm-ascend."""

    def explain_impossible(self, decoder: Decoder, split: Split) -> str | None:
        return sharding.explain_impossible(decoder, split)

    def list_settings(self, step: Step) -> Mapping[str, Any]:
        return {"rules.mode": "eager", "rules.fused_layers": True, "rules.eager_launch_ms": 0}
