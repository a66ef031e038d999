"""A language model under ONNX Runtime GenAI, as its model builder writes it for a CPU in int4."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from placesim.frontends.llm.builder import EMBEDDING, DecoderBuilder
from placesim.ir import Tensor
from placesim.ir.decoder import Decoder, Step, WeightFormat
from placesim.ir.diagnostics import Diagnostic, note
from placesim.ir.dtypes import DTYPES
from placesim.lowering.llm_stack import ForwardPass, FusedBuilder, LlmStack
from placesim.lowering.runtime_options import Lever
from placesim.memory.llm_memory import count_activation_bytes

# The builder's defaults: symmetric blocks of 32 with a scale in the activations' type.
_INT4 = WeightFormat("int4", bits=4, group=32, scale_bits=32)
_FLOAT = "fp32"


class _Builder(FusedBuilder):
    """A builder of MatMulNBits and GroupQueryAttention, whose prefill gives every logit."""

    def store(self, weight: Tensor, form: WeightFormat | None) -> Tensor:
        """Return a matrix in int4. A quantised checkpoint keeps its width and its groups."""
        if form is None:
            return weight if self.decoder.weight_format else super().store(weight, _INT4)
        bits, group = 4 if form.bits <= 4 else 8, min(form.group or _INT4.group, 256)
        return super().store(weight, _INT4._replace(bits=bits, group=group))

    def weight(self, name: str, *shape: int) -> Tensor:
        """Declare a parameter. An embedding that is also the head is quantised with it."""
        if name == f"{EMBEDDING}.weight" and self.decoder.is_tied:
            return self.matrix(EMBEDDING, *shape)
        return super().weight(name, *shape)

    def attend(self, module: str, operands: Mapping[str, Tensor], window: int = 0) -> Tensor:
        """Add a GroupQueryAttention, which the runtime runs as one kernel."""
        result, op = super().attend(module, operands, window), self.ops[-1]
        self.ops[-1] = replace(op, type="GroupQueryAttention", same_as=op.operator)
        return result

    def add_head(self, x: Tensor) -> Sequence[Tensor]:
        """Add the logits of every position, as the builder's prune_lm_head is off."""
        return [self.add_logits(self.norm("model.norm", x))]


class GenAi(LlmStack):
    """ONNX Runtime GenAI's generator, which reads all prompts of a batch in one pass."""

    @property
    def name(self) -> str:
        return "ONNX Runtime GenAI"

    @cached_property
    def rank(self) -> Decoder:
        return replace(self.decoder, dtype=_FLOAT)

    def make_builder(self, step: Step) -> DecoderBuilder:
        return _Builder(self.rank, step)

    def plan_prefill(self, batch: int, prompt: int, context: int) -> list[ForwardPass]:
        return [ForwardPass(Step("prefill", batch, prompt, prompt))]

    def count_cached_tokens(self, context: int, window: int) -> int:
        """Return the whole context, as a layer with a window keeps its older keys too."""
        return context

    def count_activation_bytes(self, step: Step) -> int:
        logits_bytes = DTYPES[_FLOAT].size_bytes(step.tokens * self.rank.vocab)
        return count_activation_bytes(self.rank, step, stores_scores=True) + logits_bytes

    def list_precisions(self) -> Iterator[Lever]:
        """Yield nothing, as int4 is the builder's narrowest type."""
        return iter(())

    def diagnose(self, batch: int, prompt: int, context: int) -> Iterator[Diagnostic]:
        yield note("roofline.genai")
