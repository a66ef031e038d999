"""The `[llm]` section of a Tenstorrent profile."""

from typing import Annotated, Literal

from pydantic import Field

from placesim.hardware.schema import Count, Milliseconds, Uncertainty
from placesim.lowering.llm_stack import LlmRules
from placesim.targets.tenstorrent.rules import Bytes
from placesim.targets.tenstorrent.storage import TILE


class TtLlmRules(LlmRules):
    """How tt-transformers is set up, and its host's times. docs/llm-tenstorrent.md has each key."""

    most_batch: Annotated[int, Field(ge=1, le=TILE)]
    prefill_tokens: Annotated[int, Field(ge=2048, le=2**30, multiple_of=2048)]
    cache_block: Annotated[int, Field(ge=TILE, le=2**16, multiple_of=TILE)]
    mode: Literal["performance", "accuracy"]
    traced_tokens: Annotated[int, Field(ge=0)]
    trace_bytes: Bytes
    galaxy_links: Count
    million_logits_ms: Milliseconds
    dispatch_ms: Milliseconds
    untimed_interval: Uncertainty
