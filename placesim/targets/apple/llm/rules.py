"""The `[llm]` table of an Apple profile."""

from typing import Annotated, Literal

from pydantic import Field

from placesim.hardware.schema import Count, Milliseconds, Uncertainty
from placesim.lowering.llm_stack import LlmRules

_Tokens = Annotated[int, Field(ge=1, le=2**30)]


class CoreMlRules(LlmRules):
    """How a package is built and driven. docs/llm-apple.md describes each key."""

    device: Literal["auto", "ane", "gpu"]
    gpu_runtime: Literal["auto", "coreml", "coreai"]
    cache_length: Annotated[int, Field(ge=0, le=2**30)]
    """The length that the cache is compiled for, or 0 for the least that a request needs."""
    gpu_prefill_tokens: _Tokens
    palette_group: Count
    free_group: Count
    """The fewest channels to a table at which changing tables is taken to cost nothing."""
    head_bits: Literal[1, 2, 3, 4, 6, 8]
    head_piece: Annotated[int, Field(ge=256, le=2**30)]
    """The most words of the vocabulary that one conv of the head gives logits for."""
    macos_bytes: Annotated[int, Field(ge=0, le=2**62)]
    """The memory that is left to the rest of a Mac."""
    coreai_kernel_ms: Milliseconds
    gpu_token_interval: Uncertainty
    gpu_ttft_interval: Uncertainty
    untimed_interval: Uncertainty
