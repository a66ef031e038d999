"""What vllm-ascend keeps in a chip's memory beside the weights, and the pages of its cache."""

from collections import Counter
from functools import cached_property

from placesim.frontends.llm.sharding import list_stages
from placesim.integers import ceil_div, round_up
from placesim.ir.decoder import Attention, Decoder, DeltaNet, Split, Step
from placesim.ir.dtypes import DTYPES
from placesim.memory import llm_memory
from placesim.targets.ascend.llm.experts import select_dispatch
from placesim.targets.ascend.llm.kernel_net import Engine


def count_communicators(split: Split) -> int:
    """Return the groups of ranks that have buffers of their own. MC2's is beside that of `ep`."""
    return sum(degree > 1 for degree in (split.tp, split.pp, split.dp, split.ep, split.ep))


class Footprint:
    """The memory of one rank in the stage that has the most layers."""

    def __init__(self, engine: Engine, rank: Decoder) -> None:
        self._engine, self._rank = engine, rank
        self._cache_type = DTYPES[engine.quantisation.cache_dtype]
        stage = max(list_stages(len(rank.layers), rank.split.pp), key=len)
        self.mixers = Counter(rank.layers[at].mixer for at in stage)
        self._experts = {layer.experts for layer in rank.distinct_layers if layer.experts}

    def count_cached_tokens(self, context: int, window: int, block: int = 0) -> int:
        """Return a user's pages in tokens. A window may straddle one page more than it fills."""
        block = block or self._engine.rules.cache_block
        return min(round_up(context, block), round_up(window or context, block) + block)

    def count_activation_bytes(self, step: Step) -> int:
        """Return a step's intermediates, or those of the pass by which vLLM sizes its cache.

        A layer with a window frees the pages of a prefill's pass only after it, so they count too.
        """
        rules, context = self._engine.rules, step.context or step.seq
        keys = step.batch * context if step.phase == "prefill" else step.tokens
        is_within = keys <= rules.prefill_tokens and step.batch <= rules.most_batch
        own_bytes = 0 if is_within else self._count_step_bytes(step)
        values = sum(
            count * step.batch * min(step.seq - 1, context - mixer.window) * mixer.cache_width
            for mixer, count in self.mixers.items()
            if isinstance(mixer, Attention) and 0 < mixer.window < context
        )
        return max(self.profiled_bytes, own_bytes) + self._cache_type.size_bytes(values)

    @cached_property
    def profiled_bytes(self) -> int:
        """The intermediates of the largest steps, which vLLM runs once to see what is left."""
        tokens, users = self._engine.rules.prefill_tokens, self._engine.rules.most_batch or 1
        steps = Step("prefill", 1, tokens, tokens), Step("decode", users, 1, 1)
        return max(map(self._count_step_bytes, steps))

    @cached_property
    def state_block(self) -> int:
        """The tokens of a page in a model with states, or 0 in any other.

        All layers' pages are of one size, so a page's keys alone are made as large as a state.
        """
        states = [each for each in self.mixers if isinstance(each, DeltaNet)]
        attentions = [each for each in self.mixers if isinstance(each, Attention)]
        if not (states and attentions):
            return 0
        state, key_width = states[0], attentions[0].kv_heads * attentions[0].size
        values = state.value_heads * state.key_size * state.value_size
        # The 310P's pages need only hold a state in their keys and values together.
        key_width *= 2 if self._engine.generation == "310P" else 1
        tokens = ceil_div(
            DTYPES[state.state_dtype].size_bytes(values), self._cache_type.size_bytes(key_width)
        )
        return round_up(tokens, self._engine.rules.cache_block)

    def count_page_bytes(self, context: int) -> int:
        """Return one user's pages in all layers, with the padding of a model with states."""
        block = self.state_block
        attentions = (each for each in self.mixers if isinstance(each, Attention))
        width = max((each.cache_width for each in attentions), default=0)
        page_bytes = self._cache_type.size_bytes(block * width)

        def count_tokens(context: int, window: int) -> int:
            return self.count_cached_tokens(context, window, block)

        dtype = self._engine.quantisation.cache_dtype
        return sum(
            count
            * max(llm_memory.count_cache_bytes(each, context, dtype, count_tokens), page_bytes)
            for each, count in self.mixers.items()
        )

    def _count_step_bytes(self, step: Step) -> int:
        """Return a step's intermediates. Gathered tokens have rows for other ranks' experts too."""
        rank, split, rows_bytes = self._rank, self._rank.split, 0
        for spec in self._experts:
            if select_dispatch(self._engine, spec, split, step.tokens) == "all-gather":
                row = 2 * rank.width + 3 * spec.expert.width
                values = step.tokens * split.dp * spec.chosen * row * (split.ep - 1) // split.ep
                rows_bytes = max(rows_bytes, DTYPES[rank.dtype].size_bytes(values))
        return llm_memory.count_activation_bytes(rank, step) + rows_bytes
