"""How Core ML runs a language model."""

from collections.abc import Mapping
from typing import Any

from placesim.ir.decoder import Decoder, Split, Step
from placesim.lowering.llm_stack import LlmStack


class CoreMlDecoder(LlmStack):
    """Core ML."""

    def explain_impossible(self, decoder: Decoder, split: Split) -> str | None:
        return super().explain_impossible(decoder, split)

    def list_settings(self, step: Step) -> Mapping[str, Any]:
        return {"weights": "palette6"}
