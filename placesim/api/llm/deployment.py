"""One copy of a language model on its chips: the time of a request, and what fits."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import NamedTuple

from placesim.api.llm.sampled_steps import Block, SampledStep, StepSimulator, add_up
from placesim.config.llm import Chips, make_stack
from placesim.frontends.llm.builder import EMBEDDING, HEAD, SEND
from placesim.frontends.llm.sharding import list_stages
from placesim.frontends.llm.steps import MOST_BATCH
from placesim.integers import ceil_div
from placesim.ir.decoder import Decoder, Split, Step
from placesim.lowering.llm_stack import ForwardPass
from placesim.memory.llm_memory import count_cache_bytes
from placesim.memory.plans import Failure
from placesim.memory.usage import MemoryUse
from placesim.pipeline import Pipeline
from placesim.results.llm import LlmMemory


class Workload(NamedTuple):
    """Equal requests that arrive together."""

    batch: int
    prompt: int
    output: int

    @property
    def context(self) -> int:
        """The tokens of one request at its end."""
        return self.prompt + self.output


class Phase(NamedTuple):
    """The time of a prefill or of a decode step, with the samples that it rests on."""

    time_ms: float
    parts_ms: Mapping[str, float]
    """They add up to the time. In a pipeline, each has its share of the waiting."""
    samples: tuple[SampledStep, ...]


class Deployment:
    """A stack's model under one split.

    `simulators` are shared by splits that differ only in `pp`. The lengths of an `expected`
    workload change no result, and save the run of one step.
    """

    def __init__(
        self,
        decoder: Decoder,
        chips: Chips,
        split: Split,
        pipeline: Pipeline | None = None,
        simulators: dict[Split, StepSimulator] | None = None,
        expected: Workload = Workload(1, 1, 1),  # noqa: B008
    ) -> None:
        self._expected = expected._replace(batch=1)
        self.decoder, self.chips, self.split = decoder, chips, split
        self.pipeline = pipeline or Pipeline()
        self.stack = make_stack(chips, decoder, split)
        self.hardware = chips.name_split(split)
        simulator = StepSimulator(self.stack, chips, self.pipeline)
        self._simulator = ({} if simulators is None else simulators).setdefault(
            split._replace(pp=1), simulator
        )
        # The searches for the largest batch and context ask for the same sizes again and again.
        self._count_activation_bytes = cache(self.stack.count_activation_bytes)
        self._caches_bytes: dict[int, list[int]] = {}
        self._max_batches: dict[tuple[int, int], int] = {}
        self._stages: list[Counter[Block]] = []
        for at, layers in enumerate(list_stages(len(decoder.layers), split.pp)):
            ends = [EMBEDDING] if at == 0 else []
            ends.append(HEAD if at == split.pp - 1 else SEND)
            self._stages.append(self._simulator.count_blocks(layers) + Counter(ends))

    def time_decode(self, work: Workload) -> Phase:
        """Return the time in which every user gets a token, halfway through the output."""
        run, turns = ForwardPass(self._plan_decode(work)), self._divide(work.batch)[1]
        parts_ms, bottleneck = self._time_pass(run)
        # The stages work on different micro-batches at once, so the slowest sets the pace.
        factor = max(turns * bottleneck, 1.0)
        parts_ms = {part: time_ms * factor for part, time_ms in parts_ms.items()}
        return Phase(sum(parts_ms.values()), parts_ms, (self._simulator.sample(run.step),))

    def time_prefill(self, work: Workload) -> Phase:
        """Return the time until the last user has a first token."""
        passes, total_ms = self._plan_prefill(work), Counter[str]()
        for run in passes:
            parts_ms, bottleneck = self._time_pass(run)
            # The last pass has still to go through the other stages.
            factor = run.times * bottleneck + (1 - bottleneck if run is passes[-1] else 0)
            total_ms.update({part: time_ms * factor for part, time_ms in parts_ms.items()})
        samples = tuple(self._simulator.sample(run.step) for run in passes)
        return Phase(sum(total_ms.values()), total_ms, samples)

    def account_memory(self, work: Workload) -> LlmMemory:
        """Return what the fullest chip holds at the end of the requests."""
        stack, users = self.stack, ceil_div(work.batch, self.split.dp)
        steps = [run.step for run in self._plan_prefill(work)]
        steps.append(stack.plan_decode(self._divide(work.batch)[0], work.context, work.context))
        if work.context not in self._caches_bytes:
            self._caches_bytes[work.context] = self._count_stage_caches(work.context)
        stages = zip(self._weights_bytes, self._caches_bytes[work.context], strict=True)
        weights_bytes, kv_bytes = max(((own, users * each) for own, each in stages), key=sum)
        main = self.main_memory
        return LlmMemory(
            weights_bytes=weights_bytes,
            kv_cache_bytes=kv_bytes,
            activation_bytes=max(map(self._count_activation_bytes, steps)),
            reserved_bytes=main.reserved_bytes + stack.count_reserved_bytes(main.capacity_bytes),
            capacity_bytes=main.reserved_bytes + main.capacity_bytes,
        )

    def check_limits(self, work: Workload) -> list[Failure]:
        """Return the stack's own limits that a workload passes."""
        return list(self.stack.check_limits(max(self._weights_bytes), work.batch, work.context))

    def has_room(self, work: Workload) -> bool:
        """Return whether a workload is within the memory and the stack's own limits."""
        return self.account_memory(work).free_bytes >= 0 and not self.check_limits(work)

    def find_max_batch(self, work: Workload) -> int:
        """Return the most such requests that there is room for, which may be none."""
        if (lengths := (work.prompt, work.output)) not in self._max_batches:
            found = _find_last(lambda batch: self.has_room(Workload(batch, *lengths)), MOST_BATCH)
            self._max_batches[lengths] = found
        return self._max_batches[lengths]

    def find_max_context(self, work: Workload) -> int:
        """Return the longest context that there is room for. The prompt is what grows."""

        def has_room(context: int) -> bool:
            prompt = max(context - work.output, 1)
            return self.has_room(Workload(work.batch, prompt, max(context - prompt, 1)))

        return _find_last(has_room, self.decoder.max_context)

    @cached_property
    def main_memory(self) -> MemoryUse:
        """The accelerator's main memory, as the run of a sample found it."""
        run = self._probe.run
        return next(use for use in run.memory if use.level == run.main_level)

    @cached_property
    def precision(self) -> str:
        """The types that the model runs in."""
        run = self._probe.run
        assert run.setup
        found = run.setup.target.options.describe_precision(run.program)
        return self.stack.describe_precision(found or self.decoder.dtype)

    @cached_property
    def _probe(self) -> SampledStep:
        """One user's decode step, which shows the weights and the types that all steps share."""
        return self._simulator.sample(self._plan_decode(self._expected))

    @cached_property
    def _weights_bytes(self) -> list[int]:
        """The weights of each stage. A head that is tied shares the embedding's table."""
        weights, totals = self._probe.weights, []
        for stage in self._stages:
            ends = {
                k: n for block in stage if isinstance(block, str) for k, n in weights[block].items()
            }
            layers = (
                sum(weights[at].values()) * n for at, n in stage.items() if isinstance(at, int)
            )
            totals.append(sum(ends.values()) + sum(layers))
        return totals

    def _count_stage_caches(self, context: int) -> list[int]:
        """Return the bytes of one user's cache in each stage."""
        layers, count_tokens = self.stack.rank.layers, self.stack.count_cached_tokens
        sizes_bytes: dict[Block, int] = {
            at: count_cache_bytes(layers[at].mixer, context, self._probe.cache_dtype, count_tokens)
            for at in set(self._simulator.stand_ins)
        }
        return [
            sum(stage[at] * size_bytes for at, size_bytes in sizes_bytes.items())
            for stage in self._stages
        ]

    def _divide(self, batch: int) -> tuple[int, int]:
        """Return the users of one rank's decode step, and how many such steps a token takes."""
        users = ceil_div(batch, self.split.dp)
        turns = max(
            min(self.split.pp, users), ceil_div(users, self.stack.rules.most_batch or users)
        )
        return ceil_div(users, turns), turns

    def _plan_decode(self, work: Workload) -> Step:
        position = work.prompt + ceil_div(work.output, 2)
        return self.stack.plan_decode(self._divide(work.batch)[0], position, work.context)

    def _plan_prefill(self, work: Workload) -> list[ForwardPass]:
        users = ceil_div(work.batch, self.split.dp)
        return self.stack.plan_prefill(users, work.prompt, work.context)

    def _time_pass(self, run: ForwardPass) -> tuple[Mapping[str, float], float]:
        """Return the parts of a pass through all stages, and the slowest stage's share of it."""
        stages = [
            [
                (self._simulator.cost_block(run.step, block), count)
                for block, count in stage.items()
                if run.has_head or block != HEAD
            ]
            for stage in self._stages
        ]
        times_ms = [sum(add_up(each).parts_ms.values()) for each in stages]
        cost = add_up([block for stage in stages for block in stage])
        return self.stack.time_pass(run, cost), max(times_ms) / sum(times_ms)


def _find_last(holds: Callable[[int], bool], most: int) -> int:
    """Return the largest number up to `most` for which something holds that holds for all less."""
    if holds(most):
        return most
    return bisect_left(range(1, most), True, key=lambda number: not holds(number))
