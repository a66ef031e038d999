"""The calls on heads that every kind of attention has: splits, rotations, caches and SDPA.

A decode step holds heads as [1, users, heads, size], and a prefill as [users, heads, seq, size].
"""

from collections.abc import Sequence
from math import prod

from placesim.frontends.llm.builder import EMBEDDING
from placesim.frontends.llm.decoder_net import CACHE_SUFFIX
from placesim.frontends.net import Shape
from placesim.integers import ceil_div, round_up
from placesim.ir import AttentionDims, Attribute, Tensor
from placesim.ir.builder import make_op
from placesim.ir.decoder import Decoder, Step
from placesim.targets.tenstorrent.llm.precision import BF16
from placesim.targets.tenstorrent.llm.ttnn_net import Setup, TtnnNet
from placesim.targets.tenstorrent.storage import L1, TILE, tile_bytes
from placesim.targets.tenstorrent.written_calls import CALL_CONFIG

# The decode kernel's chunk grows with the position, up to what its registers hold in fp32.
_MOST_DECODE_CHUNK = 128
# get_attn_sdpa_prefill_program_config
_SHORT_CHUNK, _LONG_CHUNK, _LONG_PREFILL = 64, 256, 2048
# Wider heads than the vendor's models have take smaller chunks, so that their buffers fit L1.
_CHUNK_VALUES = _LONG_CHUNK * 160
# Likewise, fewer cores than TT-NN's usual 16 then share a head, as one of them joins all results.
_MOST_PEERS, _JOINED_TILES = 16, 128
# A cache update buffers a row of tiles for each user, so for such heads the users go in groups.
_MOST_UPDATE_BYTES = 768 * 1024


class HeadsNet(TtnnNet):
    """A builder that also has the calls on heads."""

    def __init__(self, decoder: Decoder, step: Step, setup: Setup) -> None:
        super().__init__(decoder, step, setup)
        self.users = ceil_div(step.batch, self.mesh.down) if self.is_decode else step.batch
        """The users whose attention this chip runs."""
        self._angles: dict[int, dict[str, Tensor]] = {}
        self._flags: dict[str, Attribute] = {"decode": True} if self.is_decode else {}
        self._positions = round_up(step.context or step.seq, setup.cache_block)
        blocks = self._positions // setup.cache_block
        self._page_table = self.input(Tensor("page_table", (self.users, blocks), "int32"))

    def shape_heads(self, heads: int, size: int) -> Shape:
        """Return the shape of some heads."""
        if self.is_decode:
            return 1, self.users, heads, size
        return self.users, heads, self.step.seq, size

    def create_heads(self, name: str, x: Tensor, heads: Sequence[int], size: int) -> list[Tensor]:
        """Add nlp_create_qkv_heads, which cuts a projection into groups of heads."""
        outputs = [
            Tensor(f"{name}{at or ''}", self.shape_heads(count, size), x.dtype)
            for at, count in enumerate(heads)
        ]
        attrs: dict[str, Attribute] = {CALL_CONFIG: "", "heads": heads[0], **self._flags}
        module = name.partition(":")[0]
        op = make_op(name, "split_heads", "split_heads", [("x", x)], outputs, attrs, module=module)
        return list(self.add(op))

    def concat_heads(self, name: str, x: Tensor) -> Tensor:
        """Add nlp_concat_heads."""
        heads = x.shape[2 if self.is_decode else 1]
        shape, attrs = (1, self.rows, heads * x.shape[3]), {"heads": heads, **self._flags}
        if self.is_decode and heads > prod(self.setup.grid):  # Its kernel takes a core a head.
            x = self.reshape(f"{name}_rows", x, (1, self.users, shape[2]))
            return self.call(name, "pad", {"x": x}, shape)
        return self.call(name, "merge_heads", {"x": x}, shape, "", None, **attrs)

    def norm_heads(self, name: str, x: Tensor) -> Tensor:
        """Add an RMS norm of each head, for which a decode step leaves its shards."""
        operands = {"x": x, "gamma": self.weight(f"{name}.weight", x.shape[-1])}
        return self.call(name, "rms_norm", operands, None, L1 if self.is_decode else "", axes=(-1,))

    def find_angles(self, size: int) -> dict[str, Tensor]:
        """Return the cosines and sines. A decode step puts each user's on its core, once."""
        if size not in self._angles:
            shape = (1, self.users, 1, size) if self.is_decode else (1, 1, self.step.seq, size)
            angles = {r: self.input(Tensor(f"{r}_{size}", shape, BF16)) for r in ("cos", "sin")}
            if self.is_decode and self.users > 1:
                layout = f"height_sharded:{self.users}"
                angles = {
                    role: self.call(f"{EMBEDDING}:{x.name}", "relayout", {"x": x}, None, layout)
                    for role, x in angles.items()
                }
            self._angles[size] = angles
        return self._angles[size]

    def rotate(self, name: str, x: Tensor, rotated: int) -> Tensor:
        """Add rotary_embedding_llama, whose angles leave any other values of a head as they are."""
        if not rotated:
            return x
        operands = {"x": x, **self.find_angles(x.shape[-1])}
        attrs = {"interleaved": True, **self._flags}
        return self.call(name, "rotary_embedding", operands, None, "", None, **attrs)

    def write_cache(self, name: str, new: Tensor, window: int = 0) -> Tensor:
        """Add a write into the paged cache, which keeps every position of a sliding layer too."""
        heads = new.shape[2 if self.is_decode else 1]
        shape = (self.setup.cached_users, heads, self._positions, new.shape[3])
        cache = self.input(Tensor(name + CACHE_SUFFIX, shape, self.dtypes.cache))
        parts = [new]
        row_bytes = ceil_div(new.shape[3], TILE) * tile_bytes(cache.dtype)
        if self.is_decode and self.users > (most := max(_MOST_UPDATE_BYTES // row_bytes, 1)):
            starts = range(0, self.users, most)
            parts = [
                self.slice(f"{name}_from{at}", new, 1, at, min(most, self.users - at))
                for at in starts
            ]
        for at, part in enumerate(parts):
            operands, attrs = {"x": cache, "update": part}, {"axis": 2, **self._flags}
            own = f"{name}_update{at or ''}"
            cache = self.call(own, "cache_update", operands, None, "", None, **attrs)
        self.results.append(cache)
        return cache

    def attend_to(
        self, name: str, query: Tensor, key: Tensor, value: Tensor, window: int, size: int = 0
    ) -> Tensor:
        """Add causal attention over the cache. Its result may have heads of another `size`."""
        step, keys, size = self.step, self.count_keys(window), size or value.shape[3]
        heads, most = query.shape[2 if self.is_decode else 1], _CHUNK_VALUES // query.shape[3]
        most //= ceil_div(heads, TILE) if self.is_decode else 1
        most = max(1 << most.bit_length() - 1, TILE)
        attrs: dict[str, Attribute] = {CALL_CONFIG: "", "is_causal": True, **self._flags}
        attrs |= {"heads": heads, "kv_heads": key.shape[1], "core_grid": self.limit_grid()}
        if self.is_decode:
            chunk = min(max(1 << (keys - 1).bit_length(), TILE), _MOST_DECODE_CHUNK, most)
            keys, fidelity = round_up(keys, chunk), "HiFi4" if key.dtype == BF16 else "HiFi2"
            tiles = ceil_div(heads, TILE) ** 2 * ceil_div(size, TILE)
            attrs["max_cores_per_head_batch"] = min(max(_JOINED_TILES // tiles, 1), _MOST_PEERS)
        else:
            chunk = min(_LONG_CHUNK if step.seq >= _LONG_PREFILL else _SHORT_CHUNK, most)
            attrs |= {"q_chunk_size": chunk, **({"window": window} if 0 < window < keys else {})}
            fidelity = "HiFi4"
            if query.dtype != (dtype := self.dtypes.narrowed):
                query = self.call(f"{name}_cast", "cast", {"x": query}, None, "", dtype)
        attrs |= {"k_chunk_size": chunk, "math_fidelity": fidelity, "fp32_dest_acc_en": True}
        dims = AttentionDims(
            batch=self.users * heads,
            queries=step.seq,
            keys=keys,
            key_size=query.shape[3],
            value_size=size,
        )
        operands = [("query", query), ("key", key), ("value", value)]
        if self.is_decode or keys > step.seq:
            operands.append(("page_table", self._page_table))
        outputs = [Tensor(name, (*query.shape[:3], size), query.dtype)]
        operator, module = "scaled_dot_product_attention", name.partition(":")[0]
        op = make_op(name, operator, operator, operands, outputs, attrs, dims=dims, module=module)
        return self.add(op)[0]
