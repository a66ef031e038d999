"""The cost of one step of a decoder, from a run of one layer of each kind.

A stack runs equal layers alike. So the pipeline is given the embedding, the first layer of each
kind and the head, and each layer's kernels then count as often as the model has that kind.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from placesim.config.llm import Chips
from placesim.config.request import Request, lay_under
from placesim.frontends.llm.builder import EMBEDDING, HEAD, LAYERS, SEND
from placesim.frontends.llm.decoder_net import CACHE_SUFFIX
from placesim.ir import Graph, Op
from placesim.ir.decoder import Step
from placesim.lowering.llm_stack import COMMUNICATION, LlmStack, StepCost
from placesim.passes.precision import list_op_precisions
from placesim.pipeline import Pipeline, Run

Block = int | str
"""A layer by its number, or `EMBEDDING`, `HEAD` or `SEND`."""

_LAYER = re.compile(rf"{re.escape(LAYERS)}\.(\d+)")


@dataclass
class BlockCost:
    """The kernels of one block."""

    parts_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    kernels: int = 0
    collectives: int = 0


class SampledStep:
    """The run of one step's sample, with its time and its weights by block."""

    def __init__(self, run: Run, stack: LlmStack) -> None:
        self.run, self._stack = run, stack

    @cached_property
    def costs(self) -> dict[Block, BlockCost]:
        """Each block's kernels, with the wait before each."""
        program, costs = self.run.program, defaultdict[Block, BlockCost](BlockCost)
        end_ms, previous = 0.0, EMBEDDING
        for kernel, slot in zip(program.kernels, self.run.schedule.slots, strict=True):
            assert kernel.step is not None
            op = program.nodes[kernel.step].group.head
            block = find_block(op)
            cost, part = costs[block], _name_part(op, block)
            # The call that starts the layers is made once, however many there are.
            is_entry = slot.opens_segment and previous == EMBEDDING
            waiting, wait_part = (costs[EMBEDDING], "launches") if is_entry else (cost, part)
            waiting.parts_ms[wait_part] += slot.start_ms - end_ms
            cost.parts_ms[part] += slot.end_ms - slot.start_ms
            cost.kernels += kernel.counters.launches
            if kernel.counters.cost_class.startswith("collective"):
                cost.collectives += 1
            end_ms, previous = slot.end_ms, EMBEDDING if block == EMBEDDING else LAYERS
        return costs

    @cached_property
    def weights(self) -> dict[Block, dict[str, int]]:
        """The bytes of each constant that a block keeps in the accelerator's main memory."""
        run, found = self.run, defaultdict[Block, dict[str, int]](dict)
        assert run.setup
        devices = run.profile.devices
        for op in run.graph.ops:
            device = run.placement.choices[op.name].device
            if devices[device].memory == devices[run.placement.target].memory:
                for weight in (each for each in op.inputs if each.constant):
                    usual_bytes = run.setup.target.weight_bytes(weight, device)
                    size_bytes = self._stack.count_weight_bytes(op, weight, usual_bytes)
                    found[find_block(op)][weight.name] = size_bytes
        return found

    @cached_property
    def cache_dtype(self) -> str:
        """The type in which keys and values are cached."""
        caches = (each for each in self.run.graph.inputs if each.name.endswith(CACHE_SUFFIX))
        return next((each.dtype for each in caches), self._stack.rank.dtype)


class StepSimulator:
    """Runs the steps of one stack's model, each once. Pipeline stages do not change a step."""

    def __init__(self, stack: LlmStack, chips: Chips, pipeline: Pipeline) -> None:
        self.stack, self._chips, self._pipeline = stack, chips, pipeline
        self._steps: dict[Step, SampledStep] = {}
        self._sends: dict[Step, BlockCost] = {}
        layers, firsts = stack.rank.layers, dict[object, int]()
        # A precision that names layers by their numbers makes them differ.
        patterns = (pattern for _, pattern, _ in list_op_precisions(chips.overrides))
        kinds = range(len(layers)) if any(re.search(r"[\d?\[]", p) for p in patterns) else layers
        self.stand_ins = [firsts.setdefault(kind, at) for at, kind in enumerate(kinds)]
        """For each layer, the one that is run in its place."""

    def sample(self, step: Step) -> SampledStep:
        """Return the run of a step's sample."""
        if step not in self._steps:
            graph = self.stack.make_builder(step).build(sorted(set(self.stand_ins)))
            self._steps[step] = SampledStep(self._run(graph, step), self.stack)
        return self._steps[step]

    def count_blocks(self, layers: Iterable[int]) -> Counter[Block]:
        """Return how often each sampled layer stands in for one of some layers."""
        return Counter(map(self.stand_ins.__getitem__, layers))

    def cost_block(self, step: Step, block: Block) -> BlockCost:
        """Return the kernels of one block of a step."""
        if block != SEND:
            return self.sample(step).costs[block]
        if (key := step._replace(context=step.seq)) not in self._sends:
            graph = self.stack.make_builder(key).build([], is_first=False, is_last=False)
            request = Request(graph, self._chips.chip, overrides=self._list_figures(step))
            self._sends[key] = SampledStep(self._pipeline.run(request), self.stack).costs[SEND]
        return self._sends[key]

    def _run(self, graph: Graph, step: Step) -> Run:
        overrides = {k: v for k, v in self._chips.overrides.items() if not k.startswith("llm.")}
        request = Request(graph, self._chips.chip, overrides=overrides)
        return self._pipeline.run(
            lay_under(request, self.stack.list_settings(step)), may_fold=False
        )

    def _list_figures(self, step: Step) -> dict[str, object]:
        """Return the settings of the chip alone, without those of any op."""
        settings = {**self.stack.list_settings(step), **self._chips.overrides}
        return {k: v for k, v in settings.items() if k.startswith(("rules.", "devices.", "fit."))}


def add_up(blocks: Sequence[tuple[BlockCost, int]]) -> StepCost:
    """Return the cost of some blocks, each with the number of times that it runs."""
    parts_ms = defaultdict[str, float](float)
    for cost, count in blocks:
        for part, time_ms in cost.parts_ms.items():
            parts_ms[part] += time_ms * count
    kernels = sum(cost.kernels * count for cost, count in blocks)
    return StepCost(parts_ms, kernels, sum(cost.collectives * count for cost, count in blocks))


def find_block(op: Op) -> Block:
    """Return the block of the model that an op belongs to."""
    if layer := _LAYER.match(op.owner):
        return int(layer[1])
    if op.owner.startswith(("model.norm", HEAD)):
        return HEAD
    return SEND if op.owner.startswith(SEND) else EMBEDDING


def _name_part(op: Op, block: Block) -> str:
    if op.kind == "collective":
        return COMMUNICATION
    if isinstance(block, str):
        return "head and sampling" if block == HEAD else "embedding"
    if "_attn" in op.owner:
        is_linear = op.kind == "matmul" or (op.kind == "conv" and "_proj" in op.owner)
        is_projection = is_linear and any(each.constant for each in op.inputs)
        return "attention projections" if is_projection else "attention"
    if ".mlp" in op.owner:
        return "experts" if op.operator == "grouped_matmul" else "MLP"
    return "norms and residuals"
