"""The software that serves a language model on a chip. A family overrides what differs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from placesim.frontends.llm import sharding
from placesim.frontends.llm.builder import DecoderBuilder
from placesim.hardware import Profile
from placesim.hardware.schema import Count, Milliseconds, Uncertainty
from placesim.integers import round_up
from placesim.ir import Op, Tensor
from placesim.ir.decoder import Decoder, Split, Step
from placesim.ir.diagnostics import Diagnostic
from placesim.lowering.runtime_options import CHECK_ACCURACY, Lever
from placesim.memory import llm_memory
from placesim.memory.plans import Failure
from placesim.strict_models import Record, validating

COMMUNICATION, HOST = "communication", "host"
"""Two of the parts of a step's time."""


class LlmRules(Record):
    """A profile's `llm` table. docs/llm.md describes each key."""

    name: str
    serve: bool
    most_batch: Annotated[int, Field(ge=0, le=2**20)]
    prefill_tokens: Annotated[int, Field(ge=1, le=2**30)]
    packs_prefills: bool
    cache_block: Count
    host_ms: Milliseconds
    token_interval: Uncertainty | None = None
    ttft_interval: Uncertainty | None = None


class ForwardPass(NamedTuple):
    """A step that runs `times` times. One without its head only fills the cache."""

    step: Step
    times: int = 1
    has_head: bool = True


class StepCost(NamedTuple):
    """What the pipeline makes of one step through all layers of one rank."""

    parts_ms: Mapping[str, float]
    """The time of the kernels with their launches, by the part of the model that they run."""
    kernels: int
    collectives: int


def plan_chunks(batch: int, prompt: int, most: int) -> list[ForwardPass]:
    """Return the passes that read each prompt in turn, in chunks of at most `most` tokens.

    The chunks before the last attend to ever more keys, and are taken at their mean.
    """
    early = (prompt - 1) // most
    fill = ForwardPass(
        Step("prefill", 1, most, most * (early + 1) // 2), batch * early, has_head=False
    )
    last = ForwardPass(Step("prefill", 1, prompt - early * most, prompt), batch)
    return [fill, last] if early else [last]


class FusedBuilder(DecoderBuilder):
    """A builder whose norms, rotations and attention are one op each."""

    is_fused = True


class LlmStack:
    """One model as a stack runs it on each of some chips, under a user's settings.

    `decoder` is the whole model, and `given` has the user's values of `--set`.
    """

    rules_type: ClassVar[type[LlmRules]] = LlmRules

    def __init__(
        self, profile: Profile, decoder: Decoder, split: Split, given: Mapping[str, Any]
    ) -> None:
        self.profile, self.decoder, self.split, self.given = profile, decoder, split, given
        with validating("llm"):
            self.rules: Any = self.rules_type.model_validate(profile.llm)

    # What runs

    @property
    def name(self) -> str:
        """What results call the stack."""
        return str(self.rules.name)

    def explain_impossible(self, decoder: Decoder, split: Split) -> str | None:
        """Return why the stack cannot split a model in some way, or None if it can."""
        return f"{self.name} runs a model on one chip" if split.chips > 1 else None

    def is_offered(self, split: Split) -> bool:
        """Return whether the stack has a possible split built in. A search tries no other."""
        return True

    @cached_property
    def rank(self) -> Decoder:
        """The part of each layer that one chip holds, with any padding that the stack adds."""
        return sharding.shard(self.decoder, self.split)

    def make_builder(self, step: Step) -> DecoderBuilder:
        """Return the builder of the stack's own graph of one step of `rank`."""
        return FusedBuilder(self.rank, step)

    def list_settings(self, step: Step) -> Mapping[str, Any]:
        """Return the settings of a step, as `Scenario.set` takes them. The user's outrank them."""
        return {}

    def describe_precision(self, found: str) -> str:
        """Name the precision. `found` is what the runtime's options make of a decode step."""
        return found

    # The steps of a request

    def plan_decode(self, batch: int, position: int, context: int) -> Step:
        """Return the decode step at one position of sequences that grow to `context` tokens."""
        return Step("decode", batch, 1, position)

    def plan_prefill(self, batch: int, prompt: int, context: int) -> list[ForwardPass]:
        """Return the passes that read some prompts, of sequences that grow to `context` tokens."""
        most = self.rules.prefill_tokens
        if prompt <= most:
            users = min(most // prompt, batch) if self.rules.packs_prefills else 1
            sizes = ((users, batch // users), (batch % users, 1))
            return [
                ForwardPass(Step("prefill", n, prompt, prompt), times) for n, times in sizes if n
            ]
        return plan_chunks(batch, prompt, most)

    def time_pass(self, run: ForwardPass, cost: StepCost) -> Mapping[str, float]:
        """Return the parts of one pass's time: its kernels', and what the host adds to them."""
        return {**cost.parts_ms, HOST: self.rules.host_ms}

    def find_interval(self, phase: str, context: int) -> Uncertainty | None:
        """Return the interval of such requests' timings, or None to take that of the kernels."""
        interval: Uncertainty | None = (
            self.rules.token_interval if phase == "decode" else self.rules.ttft_interval
        )
        return interval

    # Memory

    def count_weight_bytes(self, op: Op, weight: Tensor, usual_bytes: int) -> int:
        """Return the room that a constant of a ported op takes, given the target's own count."""
        return usual_bytes

    def count_cached_tokens(self, context: int, window: int) -> int:
        """Return the positions that a layer keeps for one user. A `window` of 0 is none."""
        return round_up(min(context, window or context), self.rules.cache_block)

    def count_activation_bytes(self, step: Step) -> int:
        """Return the most that the intermediate tensors of a step hold at once."""
        return llm_memory.count_activation_bytes(self.rank, step)

    def count_reserved_bytes(self, usable_bytes: int) -> int:
        """Return what the stack keeps back of the memory that a process can have."""
        return 0

    def check_limits(self, weights_bytes: int, batch: int, context: int) -> Iterator[Failure]:
        """Yield what stops the stack beyond the size of memory. More of any size must fail too."""
        return iter(())

    # What a user is told

    def list_precisions(self) -> Iterator[Lever]:
        """Yield the precisions beside the usual one that the stack offers for this model."""
        if not (self.decoder.weight_format or "weights" in self.given):
            for dtype in ("int8", "int4"):
                yield Lever(f"Quantise the weights to {dtype}", {"weights": dtype}, CHECK_ACCURACY)

    def list_levers(self) -> Iterator[Lever]:
        """Yield the other settings that are worth simulating."""
        return iter(())

    def diagnose(self, batch: int, prompt: int, context: int) -> Iterator[Diagnostic]:
        """Yield what a user should know about how the stack is taken to run a request."""
        return iter(())
