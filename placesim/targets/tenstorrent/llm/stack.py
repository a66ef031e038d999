"""How tt-transformers runs a language model."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from placesim.frontends.llm.builder import DecoderBuilder
from placesim.hardware.schema import Uncertainty
from placesim.integers import ceil_div, round_up
from placesim.ir import Op, Tensor
from placesim.ir.decoder import Attention, Decoder, LatentAttention, Mixer, Split, Step
from placesim.ir.diagnostics import Diagnostic, note
from placesim.lowering.llm_stack import HOST, ForwardPass, LlmStack, StepCost
from placesim.lowering.runtime_options import CHECK_ACCURACY, Lever
from placesim.memory import llm_memory
from placesim.passes.precision import BITS, list_op_precisions
from placesim.targets.tenstorrent.llm import mesh
from placesim.targets.tenstorrent.llm.builder import TtBuilder
from placesim.targets.tenstorrent.llm.precision import BF16, BFP4, BFP8, Dtypes, choose_dtypes
from placesim.targets.tenstorrent.llm.rules import TtLlmRules
from placesim.targets.tenstorrent.llm.ttnn_net import SHORTEST_PREFILL, Setup
from placesim.targets.tenstorrent.passes.dtypes import WEIGHT_DTYPE
from placesim.targets.tenstorrent.rules import TUNED, parse_grid
from placesim.targets.tenstorrent.storage import TILE, TensorSpec

_SECOND_PREFILL = 1024
_WITHOUT_ETHERNET, _HALF_A_CARD = "tt-p100a", "tt-n300"
# Cosines and sines, in rows for decode steps and in tiles for prefills.
_ANGLE_TABLES = 4


def pad_prompt(prompt: int) -> int:
    """Return the tokens that a prefill runs for a prompt: get_padded_prefill_len of common.py."""
    if prompt <= SHORTEST_PREFILL:
        return SHORTEST_PREFILL
    return max(1 << (prompt - 1).bit_length(), _SECOND_PREFILL)


class TtTransformers(LlmStack):
    """The stack of tt-metal's models/tt_transformers, as its text demo runs it."""

    rules_type = TtLlmRules
    rules: TtLlmRules

    # What runs

    def explain_impossible(self, decoder: Decoder, split: Split) -> str | None:
        if split.chips > 1 and self.profile.chip == _WITHOUT_ETHERNET:
            return "a p100a has no Ethernet to join it to other chips"
        return mesh.explain_impossible(decoder, split)

    def is_offered(self, split: Split) -> bool:
        return split.pp == split.dp == 1

    @cached_property
    def rank(self) -> Decoder:
        return mesh.shard(self.decoder, self.split)

    def make_builder(self, step: Step) -> DecoderBuilder:
        """Return the builder of a step. Of more users than a step takes, it has one turn."""
        setup = self._setup._replace(cached_users=step.batch)
        if step.phase == "prefill":
            seq = pad_prompt(step.seq)
            step = step._replace(seq=seq, context=max(step.context or 0, seq))
        elif step.seq == 1:
            turns = ceil_div(step.batch, self.rules.most_batch)
            step = step._replace(batch=ceil_div(step.batch, turns))
        return TtBuilder(self.rank, step, setup)

    def list_settings(self, step: Step) -> Mapping[str, Any]:
        """Return the chip as the text demo opens it, which is with no L1_SMALL."""
        return {"rules.lowering": TUNED, "rules.grid": self._grid, "rules.l1_small_bytes": 0}

    def describe_precision(self, found: str) -> str:
        """Name the types of the weights, from the narrowest, and that of the cache."""
        dtypes, formats = self._dtypes, self.rank.layers[-1].formats
        groups = (
            ("up_proj", dtypes.gate_up),
            ("down_proj", dtypes.down),
            ("o_proj", dtypes.attention),
        )
        kinds = {
            dtypes.for_checkpoint(
                dtype, next((f for path, f in formats if path.endswith(end)), None)
            )
            for end, dtype in groups
        }
        weights = "/".join(sorted(kinds, key=BITS.__getitem__))
        others = "activations" in self.given or "fidelity" in self.given
        is_edited = others or any(list_op_precisions(self.given))
        return f"{weights}, KV {dtypes.cache}{', edited' if is_edited else ''}".replace("_b", "")

    # The steps of a request

    def plan_prefill(self, batch: int, prompt: int, context: int) -> list[ForwardPass]:
        """Return the passes over padded prompts. Chunks that hold only padding are not run."""
        padded = pad_prompt(prompt)
        if padded <= self.rules.prefill_tokens:
            return super().plan_prefill(batch, padded, context)
        # get_max_prefill_chunk_size takes the largest chunk that divides the padded prompt.
        size = 1 << self.rules.prefill_tokens.bit_length() - 1
        chunks = ceil_div(prompt, size)
        return [ForwardPass(Step("prefill", 1, size, size * (chunks + 1) // 2), batch * chunks)]

    def time_pass(self, run: ForwardPass, cost: StepCost) -> Mapping[str, float]:
        rules, step = self.rules, run.step
        host_ms = rules.host_ms + rules.million_logits_ms * step.batch * self.decoder.vocab / 1e6
        if step.phase == "prefill" and step.seq > rules.traced_tokens:
            # The host launches ahead of the chips, which wait only if it is the slower.
            host_ms += max(cost.kernels * rules.dispatch_ms - sum(cost.parts_ms.values()), 0)
        return {**cost.parts_ms, HOST: host_ms}

    def find_interval(self, phase: str, context: int) -> Uncertainty | None:
        return (
            super().find_interval(phase, context) if self._is_timed else self.rules.untimed_interval
        )

    # Memory

    def count_weight_bytes(self, op: Op, weight: Tensor, usual_bytes: int) -> int:
        """Return a matrix's tiles in its own type, with an equal number in each bank of DRAM."""
        if op.kind == "gather":
            return TensorSpec(weight.shape, weight.dtype).in_rows().size_bytes
        is_matrix = op.kind == "matmul" and weight is op.inputs[1]
        spec = TensorSpec(weight.shape, str(op.attrs[WEIGHT_DTYPE]) if is_matrix else weight.dtype)
        return round_up(spec.pages, int(self.profile.rules["dram_banks"])) * spec.page_bytes

    def count_cached_tokens(self, context: int, window: int) -> int:
        return round_up(context, self.rules.cache_block)

    def count_activation_bytes(self, step: Step) -> int:
        """Return a step's tensors, whose rows fill whole tiles, and the tables of angles."""
        padded = step._replace(batch=TILE) if step.phase == "decode" else step
        tables = _ANGLE_TABLES * self._rotated_width * (step.context or step.seq)
        angles_bytes = TensorSpec((tables,), BF16, tiled=False).size_bytes
        return llm_memory.count_activation_bytes(self.rank, padded) + angles_bytes

    def count_reserved_bytes(self, usable_bytes: int) -> int:
        return self.rules.trace_bytes

    # What a user is told

    def list_precisions(self) -> Iterator[Lever]:
        """Yield the other mode, and bfp4_b for the whole MLP, where each changes anything."""
        if "weights" in self.given or "llm.mode" in self.given:
            return
        if choose_dtypes(self.decoder, "accuracy", self.given) != self._dtypes:
            yield Lever("Run in the accuracy mode", {"llm.mode": "accuracy"})
        form = self.decoder.weight_format
        if not (form and form.bits <= BITS[BFP4]):
            change = f"Keep all the layers' matrices in {BFP4}"
            yield Lever(change, {"weights": BFP4}, CHECK_ACCURACY)

    def list_levers(self) -> Iterator[Lever]:
        if self.rules.mode == "accuracy":
            change = "Run in the performance mode"
            yield Lever(change, {"llm.mode": "performance"}, CHECK_ACCURACY)
        if self.rules.traced_tokens < _SECOND_PREFILL:
            yield Lever("Trace the short prefills", {"llm.traced_tokens": _SECOND_PREFILL})
        if BITS[self._dtypes.cache] > BITS[BFP8]:
            yield Lever(f"Keep the cache in {BFP8}", {"kv_cache": BFP8}, CHECK_ACCURACY)

    def diagnose(self, batch: int, prompt: int, context: int) -> Iterator[Diagnostic]:
        decoder, split, dtypes = self.decoder, self.split, self._dtypes
        if split.chips == 1 and self.profile.chip == _HALF_A_CARD:
            yield note("tenstorrent_llm.half_a_card")
        if not mesh.is_supported(decoder):
            yield note("tenstorrent_llm.other_architecture", model_type=decoder.model_type)
        elif decoder.has_experts and split.chips != mesh.LONGEST_SIDE:
            yield note("tenstorrent_llm.mixtral_chips")
        if split.pp > 1 or split.dp > 1 or (split.ep > 1 and not mesh.is_supported(decoder)):
            yield note("tenstorrent_llm.other_split")
        if any(isinstance(each, LatentAttention) and each.indexer for each in self._mixers):
            yield note("tenstorrent_llm.indexer")
        if self._setup.mesh.down > 1:
            yield note("tenstorrent_llm.galaxy")
        if (form := decoder.weight_format) and not dtypes.is_set:
            yield note(
                "tenstorrent_llm.checkpoint",
                form=form.name,
                dtype=dtypes.for_checkpoint(BF16, form),
            )
        if (
            padded := sum(p.step.seq * p.times for p in self.plan_prefill(1, prompt, context))
        ) > prompt:
            yield note("tenstorrent_llm.padded_prompt", prompt=prompt, padded=padded)
        yield note("tenstorrent_llm.sampling")

    @cached_property
    def _mixers(self) -> set[Mixer]:
        return {layer.mixer for layer in self.rank.distinct_layers}

    @cached_property
    def _is_timed(self) -> bool:
        """Whether requests of this kind were timed: dense layers on a row of up to eight chips."""
        is_plain = all(isinstance(each, Attention) for each in self._mixers)
        is_dense = is_plain and not self.decoder.has_experts
        return is_dense and self.split.pp == 1 and self.split.tp <= mesh.LONGEST_SIDE

    @cached_property
    def _dtypes(self) -> Dtypes:
        return choose_dtypes(self.decoder, self.rules.mode, self.given)

    @cached_property
    def _rotated_width(self) -> int:
        return sum({each.size for each in self._mixers if isinstance(each, Attention)})

    @cached_property
    def _grid(self) -> str:
        """The cores. TT-NN dispatches from the Ethernet cores of an n300, which frees a row."""
        rules = self.profile.rules
        is_freed = self.profile.chip == _HALF_A_CARD and "rules.grid" not in self.given
        return str(rules["ethernet_grid" if is_freed else "grid"])

    @cached_property
    def _setup(self) -> Setup:
        across, down = mesh.find_shape(self.decoder, self.split)
        is_blackhole = self.profile.architecture == "blackhole"
        links = int(self.profile.rules["ethernet_links"])
        if self.split.chips >= mesh.GALAXY and not is_blackhole:
            links = self.rules.galaxy_links
        shape = mesh.Mesh(across, down, is_blackhole, links)
        return Setup(shape, parse_grid(self._grid), self._dtypes, self.rules.cache_block)
