"""How vllm-ascend runs a language model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from placesim.frontends.llm import sharding
from placesim.hardware.schema import Uncertainty
from placesim.integers import ceil_div
from placesim.ir.decoder import Attention, Decoder, LatentAttention, Split, Step
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.lowering.llm_stack import HOST, ForwardPass, LlmStack, StepCost
from placesim.lowering.runtime_options import CHECK_ACCURACY, Lever
from placesim.memory.plans import Failure
from placesim.targets.ascend.llm import support
from placesim.targets.ascend.llm.builder import VllmBuilder
from placesim.targets.ascend.llm.experts import select_dispatch
from placesim.targets.ascend.llm.kernel_net import Engine
from placesim.targets.ascend.llm.memory import Footprint, count_communicators
from placesim.targets.ascend.llm.quantisation import Quantisation, Scheme, is_quantisable
from placesim.targets.ascend.llm.rules import VllmRules, find_generation
from placesim.targets.ascend.rules import CUBE

_SETTINGS = {"rules.serves_llm": True}
_IDLE_SETTINGS = ("rules.fused_layers", "rules.eager_launch_ms", "rules.converted_float")


class VllmAscend(LlmStack):
    """vLLM with its Ascend plugin, which replays a captured graph in decode unless it is eager."""

    rules_type = VllmRules
    rules: VllmRules

    @cached_property
    def engine(self) -> Engine:
        """What decides the kernels."""
        quantisation = Quantisation(self.profile, self.decoder, self.given)
        is_compiled = self.profile.rules["mode"] != "eager"
        return Engine(self.rules, find_generation(self.profile), quantisation, is_compiled)

    @property
    def name(self) -> str:
        """What results call the stack."""
        return self.rules.name if self.engine.is_compiled else f"{self.rules.name}, eager"

    def explain_impossible(self, decoder: Decoder, split: Split) -> str | None:
        """Return why a split cannot be made. vLLM deals experts out over all chips or none."""
        if cause := sharding.explain_impossible(decoder, split):
            return cause
        is_partial = 1 < split.ep < split.tp
        return (
            "vLLM deals the experts out over all chips of a stage or none" if is_partial else None
        )

    @cached_property
    def rank(self) -> Decoder:
        """The part of each layer that one chip holds, in the type of floats that it runs in."""
        return replace(
            sharding.shard(self.decoder, self.split), dtype=self.engine.quantisation.dtype
        )

    def make_builder(self, step: Step) -> VllmBuilder:
        """Return the builder of the kernels of one step."""
        return VllmBuilder(self.rank, step, self.engine)

    def list_settings(self, step: Step) -> Mapping[str, Any]:
        """Return the setting under which the chip takes the graph's ops as kernels."""
        return _SETTINGS

    def describe_precision(self, found: str) -> str:
        """Name the schemes of the layers' matrices, the largest first, and a narrow cache."""
        quantisation = self.engine.quantisation
        text = " and ".join(list(dict.fromkeys(each.name for each in self._schemes.values()))[:2])
        has_own_cache = quantisation.cache_dtype != quantisation.dtype
        return f"{text}, KV {quantisation.cache_dtype}" if has_own_cache else text

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        """The scheme of each matrix of each kind of layer, from the largest matrix down."""
        layers, builder = self.rank.layers, self.make_builder(Step("decode", 1, 1, 1))
        graph = builder.build(list(map(layers.index, self.rank.distinct_layers)), is_last=False)
        sizes = {each.name: each.elements for each in graph.parameters}
        modules = sorted(builder.schemes, key=lambda name: -sizes.get(f"{name}.weight", 0))
        return {name: builder.schemes[name] for name in modules if is_quantisable(name)}

    # Time

    def time_pass(self, run: ForwardPass, cost: StepCost) -> Mapping[str, float]:
        """Return a pass's parts. Without a captured graph, the device also waits for launches."""
        rules, step, parts_ms = self.rules, run.step, dict(cost.parts_ms)
        launch_ms = 0.0 if self.engine.is_compiled else rules.launch_ms
        launch_ms = rules.prefill_launch_ms if step.phase == "prefill" else launch_ms
        starved_ms = max(cost.kernels * launch_ms - sum(parts_ms.values()), 0.0)
        return parts_ms | {HOST: rules.host_ms + step.batch * rules.host_user_ms + starved_ms}

    def find_interval(self, phase: str, context: int) -> Uncertainty | None:
        """Return the interval of the timed requests that are like this one, or an assumed one."""
        rules, decoder = self.rules, self.decoder
        if not self._is_timed:
            return rules.untimed_interval
        is_plain = self.split.chips == 1 and not decoder.has_experts
        is_plain &= decoder.width >= rules.least_timed_width
        if phase != "decode":
            return rules.ttft_interval if is_plain else rules.wide_ttft_interval
        is_plain &= not any(each.has_int8_input for each in self._schemes.values())
        is_plain &= self.engine.generation == "A2"
        return rules.token_interval if is_plain else rules.wide_token_interval

    @cached_property
    def _is_timed(self) -> bool:
        """Whether some timed request had this generation, these attentions and these schemes."""
        quantisation = self.engine.quantisation
        return (
            self.engine.generation in ("A2", "A3")
            and quantisation.cache_dtype == quantisation.dtype != "fp32"
            and not any(map(support.is_untimed, self._footprint.mixers))
            and not any(support.is_untimed_scheme(*each) for each in self._schemes.items())
        )

    # Memory

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self.engine, self.rank)

    def count_cached_tokens(self, context: int, window: int) -> int:
        """Return a user's pages in one layer, in tokens."""
        return self._footprint.count_cached_tokens(context, window)

    def count_activation_bytes(self, step: Step) -> int:
        """Return a step's intermediates, or those of the pass by which vLLM sizes its cache."""
        return self._footprint.count_activation_bytes(step)

    def count_reserved_bytes(self, usable_bytes: int) -> int:
        """Return what `gpu_memory_utilization` leaves, with HCCL's buffers and the workspaces."""
        rules, groups = self.rules, count_communicators(self.split)
        unused_bytes = round(usable_bytes * (1 - rules.memory_utilization))
        return unused_bytes + groups * rules.communicator_bytes + rules.workspace_bytes

    def check_limits(self, weights_bytes: int, batch: int, context: int) -> Iterator[Failure]:
        """Yield MLA on a 310P, and a cache beyond the 310P's share or with too much padding."""
        footprint, is_310p = self._footprint, self.engine.generation == "310P"
        if is_310p and any(isinstance(each, LatentAttention) for each in footprint.mixers):
            yield support.refuse_latent_attention()
        if not (is_310p or footprint.state_block):
            return
        main = self.profile.memories[self.profile.devices[CUBE].memory]
        usable_bytes = main.capacity_bytes - main.reserved_bytes
        left_bytes = usable_bytes - self.count_reserved_bytes(usable_bytes)
        left_bytes -= weights_bytes + footprint.profiled_bytes
        room_bytes = int(left_bytes * self.rules.cache_share_310p) if is_310p else left_bytes
        needed_bytes = ceil_div(batch, self.split.dp) * footprint.count_page_bytes(context)
        if needed_bytes > room_bytes >= 0:
            block = footprint.state_block
            yield support.refuse_cache(main.level, needed_bytes, room_bytes, block, is_310p=is_310p)

    # What a user is told

    def list_precisions(self) -> Iterator[Lever]:
        """Yield W8A8, and W4A8 for experts, as msModelSlim makes them."""
        if self.decoder.weight_format or {"weights", "activations"} & self.given.keys():
            return
        w8a8 = {"activations": "int8"}
        yield Lever("Quantise the model to W8A8", w8a8, CHECK_ACCURACY)
        if self.decoder.has_experts and self.engine.generation != "310P":
            w4a8 = w8a8 | {"weights:*.experts.*": "int4"}
            yield Lever("Quantise the experts to W4A8, and the rest to W8A8", w4a8, CHECK_ACCURACY)

    def list_levers(self) -> Iterator[Lever]:
        """Yield graph mode, and a cache in int8."""
        if not self.engine.is_compiled:
            yield Lever("Capture graphs, by leaving out --enforce-eager", {"rules.mode": "graph"})
        is_plain = all(isinstance(mixer, Attention) for mixer in self._footprint.mixers)
        if is_plain and self.engine.generation != "310P" and "kv_cache" not in self.given:
            caveat = f"the checkpoint needs C8 scales; {CHECK_ACCURACY}"
            yield Lever("Keep the cache in int8", {"kv_cache": "int8"}, caveat)

    def diagnose(self, batch: int, prompt: int, context: int) -> Iterator[Diagnostic]:
        """Yield how the model is taken to run, and where vllm-ascend is not known to run it so."""
        engine, decoder = self.engine, self.decoder
        yield note("ascend_llm.graph" if engine.is_compiled else "ascend_llm.eager")
        yield from support.diagnose(engine, decoder, self._schemes, self.given)
        spec = next((layer.experts for layer in decoder.layers if layer.experts), None)
        if spec and self.split.ep > 1:
            users = ceil_div(batch, self.split.dp * self.split.pp)
            decode, prefill = (
                select_dispatch(engine, spec, self.split, tokens)
                for tokens in (min(users, self.rules.most_batch or users), prompt)
            )
            yield note("ascend_llm.dispatch", decode=decode, prefill=prefill)
        if not self._is_timed:
            yield note("ascend_llm.untimed")
        if idle := [key for key in _IDLE_SETTINGS if key in self.given]:
            yield warning("ascend_llm.idle_settings", keys=idle)
