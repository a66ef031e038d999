"""The `[llm]` table of an Ascend profile, and the generations that vllm-ascend tells apart."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from placesim.hardware import Profile
from placesim.hardware.schema import Count, Milliseconds, Uncertainty
from placesim.lowering.llm_stack import LlmRules

Generation = Literal["A2", "A3", "950", "310P"]
Share = Annotated[float, Field(gt=0, le=1)]


class VllmRules(LlmRules):
    """These describe vllm-ascend's settings and its host. docs/llm-ascend.md explains each key."""

    host_user_ms: Milliseconds
    launch_ms: Milliseconds
    prefill_launch_ms: Milliseconds
    memory_utilization: Share
    communicator_bytes: NonNegativeInt
    workspace_bytes: NonNegativeInt
    cache_share_310p: Share
    mc2_tokens: NonNegativeInt
    a2_mc2_least_ranks: Count
    a2_mc2_most_experts: Count
    atc_prefill_tokens: Count
    least_timed_width: NonNegativeInt
    wide_token_interval: Uncertainty
    wide_ttft_interval: Uncertainty
    untimed_interval: Uncertainty


def find_generation(profile: Profile) -> Generation:
    """Return a chip's generation. An A3 differs from an A2 by the switch between its dies."""
    if profile.architecture == "ascend-310p":
        return "310P"
    if profile.architecture == "ascend-950":
        return "950"
    return "A3" if (profile.rules.get("hccl") or {}).get("topology") == "switch" else "A2"
