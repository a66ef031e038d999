"""A language model on the chips that vllm-ascend does not run on: an export that ATC compiles."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from placesim.frontends.cann.layouts import FRACTAL_ROWS
from placesim.frontends.llm import sharding
from placesim.frontends.llm.builder import DecoderBuilder
from placesim.hardware import Profile
from placesim.hardware.schema import Uncertainty
from placesim.integers import round_up
from placesim.ir import Tensor
from placesim.ir.decoder import Attention, Decoder, DeltaNet, Mixer, Split, Step, WeightFormat
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.ir.dtypes import DTYPES
from placesim.lowering.llm_stack import ForwardPass, LlmStack
from placesim.lowering.runtime_options import CHECK_ACCURACY, Lever
from placesim.memory import llm_memory
from placesim.targets.ascend.llm import memory
from placesim.targets.ascend.llm.rules import VllmRules

# Attention repeats a layer's cache for each head, and converts that to the cube's format.
_COPIES = 2


class _ExportBuilder(DecoderBuilder):
    """A builder of a model as it is exported, with a checkpoint's quantised matrices in W8A8."""

    def store(self, weight: Tensor, form: WeightFormat | None) -> Tensor:
        return replace(weight, dtype="int8") if form else weight

    def linear(self, name: str, x: Tensor, features: int, bias: bool = False) -> Tensor:
        if name in self.formats:
            x = self.emit(f"{name}:quantise", "quantize", [("x", x)], x.shape, dtype="int8")
        return super().linear(name, x, features, bias)


class AtcGraph(LlmStack):
    """Offline models of static shapes, whose attention is spelt out over the whole cache."""

    rules_type = VllmRules
    rules: VllmRules

    def __init__(
        self, profile: Profile, decoder: Decoder, split: Split, given: Mapping[str, Any]
    ) -> None:
        super().__init__(profile, decoder, split, given)
        if "llm.most_batch" not in given:  # The profile's limit is vLLM's.
            self.rules = self.rules.model_copy(update={"most_batch": 0})

    @property
    def name(self) -> str:
        """What results call the stack."""
        return (
            "eager PyTorch" if self.profile.rules["mode"] == "eager" else "a graph compiled by ATC"
        )

    def explain_impossible(self, decoder: Decoder, split: Split) -> str | None:
        """Return why a model's sizes rule a split out."""
        return sharding.explain_impossible(decoder, split)

    @cached_property
    def rank(self) -> Decoder:
        """One chip's part in fp16, without the checkpoint's formats if the user gives others."""
        rank = replace(sharding.shard(self.decoder, self.split), dtype="fp16")
        if "weights" not in self.given:
            return rank
        plain = {layer: replace(layer, formats=()) for layer in rank.distinct_layers}
        return replace(rank, layers=tuple(map(plain.__getitem__, rank.layers)), head_format=None)

    def make_builder(self, step: Step) -> DecoderBuilder:
        """Return the builder of the exported graph."""
        return _ExportBuilder(self.rank, step)

    def describe_precision(self, found: str) -> str:
        """Name the precision as vllm-ascend's are named."""
        names = {"int8": "W8A8", "fp16, weights int8": "W8A16", "fp16, weights int4": "W4A16"}
        return names.get(found, found)

    def plan_decode(self, batch: int, position: int, context: int) -> Step:
        """Return the step, which works through all of the cache at any position."""
        return Step("decode", batch, 1, context)

    def plan_prefill(self, batch: int, prompt: int, context: int) -> list[ForwardPass]:
        """Return the passes of each prompt in turn, each against all of the cache."""
        seq = min(prompt, self.rules.atc_prefill_tokens)
        step, early = Step("prefill", 1, seq, context), (prompt - 1) // seq
        return [ForwardPass(step, batch * (early + 1))]

    def find_interval(self, phase: str, context: int) -> Uncertainty | None:
        """Return the assumed interval, as no language model has been timed on these chips."""
        return self.rules.untimed_interval

    def count_cached_tokens(self, context: int, window: int) -> int:
        """Return the positions that a layer keeps, with room for one pass beyond a window."""
        return min(context, window + self.rules.atc_prefill_tokens) if window else context

    def count_activation_bytes(self, step: Step) -> int:
        """Return a step's intermediates, with attention's scores and its copies of a cache."""
        context = step.context or step.seq
        copied = max(
            _count_copied_values(each.mixer, context) for each in self.rank.distinct_layers
        )
        copies_bytes = DTYPES[self.rank.dtype].size_bytes(_COPIES * step.batch * copied)
        # FRACTAL_NZ pads each sequence's rows, and so its one row of logits, to a whole fractal.
        padded = step._replace(seq=round_up(step.seq, FRACTAL_ROWS))
        logits_bytes = DTYPES[self.rank.dtype].size_bytes(
            step.batch * FRACTAL_ROWS * self.rank.vocab
        )
        own_bytes = llm_memory.count_activation_bytes(self.rank, padded, stores_scores=True)
        return own_bytes + max(copies_bytes, logits_bytes)

    def count_reserved_bytes(self, usable_bytes: int) -> int:
        """Return HCCL's buffers and the kernels' workspaces."""
        groups = memory.count_communicators(self.split)
        return groups * self.rules.communicator_bytes + self.rules.workspace_bytes

    def list_precisions(self) -> Iterator[Lever]:
        """Yield W8A8, which is the only quantised form that these chips' cubes read."""
        if not (self.decoder.weight_format or {"weights", "activations"} & self.given.keys()):
            yield Lever("Quantise the model to W8A8", {"activations": "int8"}, CHECK_ACCURACY)

    def diagnose(self, batch: int, prompt: int, context: int) -> Iterator[Diagnostic]:
        """Yield what is assumed of the software, and what becomes of quantised weights."""
        yield note("ascend_llm.atc", tokens=self.rules.atc_prefill_tokens)
        if form := self.rank.weight_format:
            yield note("ascend_llm.requantised", form=form.name, scheme="W8A8")
        is_narrow = str(self.given.get("weights", "")).lower().startswith("int")
        if is_narrow and "activations" not in self.given:
            yield warning("ascend_llm.no_unpacking")
        yield note("ascend_llm.untimed")


def _count_copied_values(mixer: Mixer, context: int) -> int:
    """Return the values of one user's cache in a layer, as the matmuls of its heads read it."""
    if isinstance(mixer, DeltaNet):
        return 4 * mixer.value_heads * mixer.key_size * mixer.value_size
    if isinstance(mixer, Attention):
        return 2 * mixer.heads * mixer.size * min(context, mixer.window or context)
    return 2 * mixer.cache_width * context
