"""How Core ML runs a language model: a stateful package, in chunks that the app calls in turn."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any

from placesim.frontends.llm.builder import EMBEDDING, HEAD, LAYERS
from placesim.hardware import Profile
from placesim.hardware.schema import Uncertainty
from placesim.integers import ceil_div, round_up
from placesim.ir.decoder import Decoder, DeltaNet, Layer, Split, Step
from placesim.ir.diagnostics import Diagnostic
from placesim.lowering.llm_stack import HOST, ForwardPass, LlmStack, StepCost, plan_chunks
from placesim.lowering.runtime_options import Lever
from placesim.memory import llm_memory
from placesim.memory.plans import Failure
from placesim.passes.precision import BITS, FLOATS
from placesim.strict_models import validating
from placesim.targets.apple.llm import levers, remarks
from placesim.targets.apple.llm.ane_builder import AneBuilder
from placesim.targets.apple.llm.builder import PackageBuilder, States
from placesim.targets.apple.llm.gpu_builder import GpuBuilder
from placesim.targets.apple.llm.limits import Limits
from placesim.targets.apple.llm.package import choose_package
from placesim.targets.apple.llm.rules import CoreMlRules
from placesim.targets.apple.rules import Rules

_SPLIT = "rules.split_into_chunks"
# With a prefetch, a sample of a few layers would get as many free weights as the whole model.
_ANE_SETTINGS = {_SPLIT: True, "rules.kernels.prefetch_bytes": 0}
# The GPU's compiler is assumed to make one kernel of a norm, and one of a rotation.
_GPU_SETTINGS = {
    "compute_units": "cpu-and-gpu",
    "runtime.fusions.attention": "as_written",
    "runtime.fusions.rms_norm": "as_written",
    "runtime.fusions.rotary_embedding": "as_written",
}
# Its cost for each kernel is `coreai_kernel_ms`, in the place of Core ML's.
_CORE_AI_SETTINGS = {"runtime.fusions.grouped_attention": "as_written", "runtime.kernel_ms.gpu": 0}


class CoreMlDecoder(LlmStack):
    """ANEMLL's package on the ANE, or Apple's own export on the GPU."""

    rules_type = CoreMlRules
    rules: CoreMlRules

    def __init__(
        self, profile: Profile, decoder: Decoder, split: Split, given: Mapping[str, Any]
    ) -> None:
        super().__init__(profile, decoder, split, given)
        with validating("rules"):
            is_split = given.get(_SPLIT, True)
            self.chip_rules = Rules.model_validate(profile.rules | {"split_into_chunks": is_split})
        self.package = choose_package(profile, self.rules, decoder, given)
        self.is_on_ane = self.package.device == "ane"

    # What runs

    @property
    def name(self) -> str:
        """The runtime."""
        return "Core AI" if self.package.is_core_ai else self.rules.name

    @cached_property
    def rank(self) -> Decoder:
        """The whole model, with its activations and all of its states in fp16."""
        layers = tuple(map(_narrow_state, self.decoder.layers))
        return replace(self.decoder, dtype="fp16", layers=layers)

    @cached_property
    def states(self) -> States:
        """How the caches are kept. On the GPU, a layer with a window keeps every position too."""
        if self.is_on_ane:
            return States(self.chip_rules.state_alignment, self.rules.prefill_tokens)
        return States(1, None)

    def make_builder(self, step: Step) -> PackageBuilder:
        """Return the builder of a step. A batch that takes turns gets the graph of one turn."""
        users, context = step.batch, step.context or step.seq
        step = step._replace(
            batch=min(users, self.rules.most_batch or users),
            context=self._count_attended(context, context),
        )
        if self.is_on_ane:
            return AneBuilder(
                self.rank, step, self.package, self.states, users, self.rules.head_piece
            )
        return GpuBuilder(self.rank, step, self.package, self.states, users)

    def list_settings(self, step: Step) -> Mapping[str, Any]:
        """Return the settings of every step. A user's `weights` is for the layers' matrices."""
        package, settings = self.package, dict[str, Any]()
        if self.chip_rules.platform == "macos":  # On iOS, an app's share leaves the system out.
            name = self.profile.devices["ane"].memory
            most_bytes = self.profile.memories[name].capacity_bytes // 2
            settings[f"memories.{name}.reserved_bytes"] = min(self.rules.macos_bytes, most_bytes)
        if not self.is_on_ane:
            return settings | _GPU_SETTINGS | (_CORE_AI_SETTINGS if package.is_core_ai else {})
        settings |= _ANE_SETTINGS
        if package.precision.weights not in (None, *FLOATS):
            settings[f"weights:{HEAD}*"] = package.head
            settings[f"weights:{EMBEDDING}"] = package.embedding
        # `palette_ms` is what narrower groups were timed to add to a decoder with groups of 8.
        if all((each.group or inf) >= self.rules.free_group for each in package.list_types()):
            settings["rules.kernels.palette_ms"] = 0
        return settings

    def describe_precision(self, found: str) -> str:
        """Name the device and the type of the layers' matrices, with what else a user changed."""
        package, wanted = self.package, self.package.precision
        parts = (
            f"{package.layers} on the {package.device.upper()}",
            "mixed" if package.op_precisions else None,
            _name_width("A", wanted.activations),
            _name_width("KV", wanted.kv_cache),
            "sparse" if float(wanted.sparsity or 0) else None,
        )
        return ", ".join(filter(None, parts))

    # The steps of a request

    def find_length(self, context: int) -> int:
        """Return the length that the cache is compiled for. One that is too short has no say."""
        if context <= self.rules.cache_length:
            return self.rules.cache_length
        return round_up(context, self.rules.cache_block)

    def plan_decode(self, batch: int, position: int, context: int) -> Step:
        """Return the decode step, which is the same at every position of a compiled cache."""
        return Step("decode", batch, 1, self._count_attended(position, context))

    def plan_prefill(self, batch: int, prompt: int, context: int) -> list[ForwardPass]:
        """Return the passes of each prompt in turn.

        On the ANE they are all of one size and have no head, so a decode step gives the first
        token. On the GPU the last one takes only the tokens that are left.
        """
        if self.is_on_ane:
            length = self.find_length(context)
            tokens = min(self.rules.prefill_tokens, length)
            fill = Step("prefill", 1, tokens, length)
            return [
                ForwardPass(fill, batch * ceil_div(prompt, tokens), has_head=False),
                ForwardPass(self.plan_decode(1, prompt, context), batch),
            ]
        passes = plan_chunks(batch, prompt, self.rules.gpu_prefill_tokens)
        if self.package.is_core_ai:
            return passes
        length = self.find_length(context)
        return [each._replace(step=each.step._replace(context=length)) for each in passes]

    def time_pass(self, run: ForwardPass, cost: StepCost) -> Mapping[str, float]:
        """Return a pass's kernels, with the calls after the first and the choice of a token."""
        if self.package.is_core_ai:
            return {**cost.parts_ms, HOST: cost.kernels * self.rules.coreai_kernel_ms}
        calls = self.chunks - (0 if run.has_head else 1) if self.is_on_ane else 0
        calls_ms = calls * self.profile.runtime.launch_ms["ane"]
        return {**cost.parts_ms, HOST: calls_ms + (self.rules.host_ms if run.has_head else 0.0)}

    @cached_property
    def chunks(self) -> int:
        """The models that the layers are cut into for the ANE. The head is one more."""
        firsts = {layer: self.rank.layers.index(layer) for layer in self.rank.distinct_layers}
        graph = self.make_builder(self.plan_decode(1, 1, 1)).build(list(firsts.values()))
        sizes_bytes = {
            layer: sum(
                each.stored_bytes
                for each in graph.parameters
                if each.name.startswith(f"{LAYERS}.{at}.")
            )
            for layer, at in firsts.items()
        }
        return self.limits.count_chunks(sizes_bytes[each] for each in self.rank.layers)

    def find_interval(self, phase: str, context: int) -> Uncertainty | None:
        """Return the interval of the device's timings, widened for a package unlike any of them."""
        rules = self.rules
        timed = super().find_interval(phase, context)
        if not self.is_on_ane:
            timed = rules.gpu_token_interval if phase == "decode" else rules.gpu_ttft_interval
        is_long = self.find_length(context) > remarks.LONGEST_TIMED
        if timed is None or not (is_long or remarks.find_untimed(self.package, self.rank, rules)):
            return timed
        untimed = rules.untimed_interval
        return Uncertainty(low=min(timed.low, untimed.low), high=max(timed.high, untimed.high))

    # Memory

    @cached_property
    def limits(self) -> Limits:
        """What the ANE and the operating system allow this package."""
        return Limits(self.profile, self.chip_rules, self.package, self.rank)

    def count_cached_tokens(self, context: int, window: int) -> int:
        """Return the positions of a layer's state."""
        return self.states.count_kept(self.find_length(context), window)

    def count_activation_bytes(self, step: Step) -> int:
        """Return a step's own tensors, with the copies that it makes of its states."""
        own_bytes = llm_memory.count_activation_bytes(self.rank, step, stores_scores=self.is_on_ane)
        fp16_bytes = own_bytes + self.limits.count_copied_bytes(step, self.states)
        return fp16_bytes * BITS[self.limits.float_dtype] // BITS["fp16"]

    def check_limits(self, weights_bytes: int, batch: int, context: int) -> Iterator[Failure]:
        """Yield a cache that is too short or too long, too large a file, and iOS's own count."""
        length, limits = self.find_length(context), self.limits
        yield from limits.check_length(context, length, self.rules.cache_length, self.states)
        yield from limits.check_file(weights_bytes)
        if limits.counts_app_apart:
            cache_bytes = batch * limits.count_cache_bytes(context, self.count_cached_tokens)
            steps = [run.step for run in self.plan_prefill(1, context, context)]
            step_bytes = max(map(self.count_activation_bytes, steps))
            yield from limits.check_app(weights_bytes, cache_bytes + step_bytes)

    # What a user is told

    def list_precisions(self) -> Iterator[Lever]:
        """Yield 4 bits for a wider checkpoint, and the package for the other device."""
        return levers.list_exports(self.package, self.given)

    def list_levers(self) -> Iterator[Lever]:
        """Yield Core AI, a cache of just the needed length, and iOS's entitlement."""
        return levers.list_settings(self.package, self.rules, self.chip_rules, self.given)

    def diagnose(self, batch: int, prompt: int, context: int) -> Iterator[Diagnostic]:
        """Yield what the package is, and where it is not known to run as it is modelled."""
        length = self.find_length(context)
        if self.is_on_ane:
            tokens = min(self.rules.prefill_tokens, length)
            yield remarks.describe_ane(self.package, self.chunks, length, tokens)
        else:
            yield remarks.describe_gpu(self.package, length)
        yield from remarks.list_doubts(self.package, self.rank, self.rules, length)

    def _count_attended(self, position: int, context: int) -> int:
        """Return the positions that attention works through. Only Core AI skips the empty ones."""
        return position if self.package.is_core_ai else self.find_length(context)


def _name_width(prefix: str, dtype: str | None) -> str | None:
    return f"{prefix}{BITS[dtype]}" if dtype and dtype != "fp16" else None


def _narrow_state(layer: Layer) -> Layer:
    if not isinstance(layer.mixer, DeltaNet):
        return layer
    return replace(layer, mixer=replace(layer.mixer, state_dtype="fp16"))
