"""What the ANE and the operating system allow a package, from its sizes alone."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from placesim.formatting import format_bytes
from placesim.hardware import Profile
from placesim.integers import ceil_div
from placesim.ir.decoder import Attention, Decoder, DeltaNet, Step
from placesim.ir.dtypes import DTYPES
from placesim.memory.llm_memory import count_cache_bytes
from placesim.memory.plans import Failure
from placesim.targets.apple.llm.builder import States
from placesim.targets.apple.llm.package import Package
from placesim.targets.apple.load_limits import (
    APP,
    ENTITLEMENT,
    LOAD_ERROR,
    OUT_OF_MEMORY,
    find_memory_limits,
)
from placesim.targets.apple.rules import Rules

_FP16 = DTYPES["fp16"]


class Limits:
    """One package, held against the limits that `LoadCheck` holds a whole graph against."""

    def __init__(self, profile: Profile, rules: Rules, package: Package, decoder: Decoder) -> None:
        self.rules, self.package, self.decoder = rules, package, decoder
        self.memory, self.is_on_ane = find_memory_limits(profile, rules), package.device == "ane"
        is_ios = rules.platform == "ios"
        self.file_bytes = rules.max_ios_weight_bytes if is_ios else rules.max_weight_bytes
        self.is_whole = self.is_on_ane and not rules.split_into_chunks
        self.counts_app_apart = self.memory.app < self.memory.total
        self._mixers = Counter(layer.mixer for layer in decoder.layers)
        self.float_dtype = "fp32" if package.precision.activations == "fp32" else "fp16"
        self._cache_dtype = package.precision.kv_cache or self.float_dtype

    def count_chunks(self, layers_bytes: Iterable[int]) -> int:
        """Return the fewest weight files that hold some layers, cut only where one needs it."""
        count = room_bytes = 0
        for size_bytes in layers_bytes:
            if size_bytes > room_bytes:
                count += (files := ceil_div(size_bytes, self.file_bytes))
                room_bytes = files * self.file_bytes
            room_bytes -= size_bytes
        return 1 if self.is_whole else count

    def count_cache_bytes(self, context: int, count_tokens: Callable[[int, int], int]) -> int:
        """Return one user's states. `count_tokens` takes the context and a layer's window."""
        return sum(
            count * count_cache_bytes(mixer, context, self._cache_dtype, count_tokens)
            for mixer, count in self._mixers.items()
        )

    def count_copied_bytes(self, step: Step, states: States) -> int:
        """Return the copies of states that a step holds at once, with its masks.

        Those are one layer's keys and values for each head, and every linear attention's new
        state. The ANE pads the rows of such a state's history, both old and new.
        """
        assert step.context
        repeated_values = masks_values = linear_bytes = 0
        for mixer, count in self._mixers.items():
            if isinstance(mixer, DeltaNet):
                values = mixer.value_heads * mixer.key_size * mixer.value_size
                history_bytes = 2 * mixer.conv_width * self.rules.io_alignment_bytes
                linear_bytes += count * (_FP16.size_bytes(values) + history_bytes)
                continue
            window, width = 0, mixer.cache_width
            if isinstance(mixer, Attention):
                heads = mixer.kv_heads + (0 if self.package.is_core_ai else mixer.heads)
                window, width = mixer.window, 2 * heads * mixer.size
            elif not self.package.is_core_ai:
                width += mixer.heads * (2 * mixer.kv_rank + mixer.rotated)
            keys = states.count_kept(step.context, window)
            repeated_values = max(repeated_values, keys * width)
            masks_values += step.seq * keys if self.is_on_ane else 0
        return step.batch * (_FP16.size_bytes(repeated_values + masks_values) + linear_bytes)

    def check_length(
        self, context: int, length: int, asked: int, states: States
    ) -> Iterator[Failure]:
        """Yield a cache that is shorter than a request, or longer than the ANE attends over."""
        if 0 < asked < context:
            yield Failure(
                op="",
                error="cache too short",
                limit="the length that the cache is compiled for",
                message=f"A request has {context:,} tokens, and llm.cache_length is {asked:,}",
            )
        mixers = (each for each in self._mixers if not isinstance(each, DeltaNet))
        windows = (each.window if isinstance(each, Attention) else 0 for each in mixers)
        keys = max((states.count_kept(length, window) for window in windows), default=0)
        most = min(self.rules.max_axis, self.rules.max_matmul_inner)
        if self.is_on_ane and keys > most:
            yield Failure(
                op="",
                error=LOAD_ERROR,
                limit="a cache too long for the ANE",
                message=f"Attention sums over a cache of {keys:,} positions, and this ANE's limit "
                f"is {most:,}",
            )

    def check_file(self, weights_bytes: int) -> Iterator[Failure]:
        """Yield a package that the ANE would not load, as it is not to be cut into chunks."""
        if self.is_whole and weights_bytes > self.file_bytes:
            yield Failure(
                op="",
                error=LOAD_ERROR,
                limit="a weight file too large to load on the ANE",
                needed_bytes=weights_bytes,
                available_bytes=self.file_bytes,
                message=f"The weights come to {format_bytes(weights_bytes)}, and the ANE loads "
                f"{format_bytes(self.file_bytes)} from one model",
            )

    def check_app(self, weights_bytes: int, other_bytes: int) -> Iterator[Failure]:
        """Yield too much of what iOS counts against the app, which is not the ANE's weights."""
        decoder, needed_bytes = self.decoder, weights_bytes + other_bytes
        if self.is_on_ane:
            rows = decoder.vocab + (decoder.max_context if decoder.has_learnt_positions else 0)
            needed_bytes = _FP16.size_bytes(rows * decoder.width) + other_bytes
        if needed_bytes > self.memory.app:
            yield Failure(
                op="",
                memory=APP,
                error=OUT_OF_MEMORY,
                limit="iOS's limit on an app's memory",
                needed_bytes=needed_bytes,
                available_bytes=self.memory.app,
                message=f"The app holds {format_bytes(needed_bytes)}, and iOS ends one that holds "
                f"more than {format_bytes(self.memory.app)}",
                change=f"Give the app {ENTITLEMENT}.",
            )
