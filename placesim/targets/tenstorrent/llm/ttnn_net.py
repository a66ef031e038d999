"""The calls that tt-transformers' layers are made of: matmuls, norms and collectives.

An activation is [1, rows, width]. In a decode step the rows are one tile of users, on shards in L1.
Between blocks, each chip has only its part of the width. The cores follow model_config.py.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from placesim.frontends.llm.builder import DecoderBuilder
from placesim.frontends.net import Shape
from placesim.integers import ceil_div, round_up
from placesim.ir import Attribute, Tensor
from placesim.ir.decoder import Decoder, Mlp, Step, WeightFormat
from placesim.targets.tenstorrent.llm.mesh import SIDE, Mesh
from placesim.targets.tenstorrent.llm.precision import BF16, Dtypes
from placesim.targets.tenstorrent.passes.dtypes import WEIGHT_DTYPE
from placesim.targets.tenstorrent.rules import Grid
from placesim.targets.tenstorrent.storage import DRAM, TILE, divisors, largest_divisor, tile_matrix
from placesim.targets.tenstorrent.written_calls import CALL_CONFIG

SHORTEST_PREFILL = 128
_USUAL_CORES = 32
_DEEPEST_BLOCK = 8
_MOST_RESULT_TILES = 512
# is_distributed_norm: in a prefill, a wider model's norm works on each chip's own part.
_WIDEST_GATHERED = 4096
# The matrices that the stack joins or cuts, each with the checkpoint's module that it is from.
_STORED_AS = {
    ".qkv_proj": ".q_proj",
    "self_attn.gate_proj": "self_attn.q_proj",
    ".kv_b_proj.keys": ".kv_b_proj",
    ".kv_b_proj.values": ".kv_b_proj",
    ".experts.gate_proj": ".experts.gate_up_proj",
    ".experts.up_proj": ".experts.gate_up_proj",
}


class Setup(NamedTuple):
    """All that decides a step's calls, beside the model and the step."""

    mesh: Mesh
    grid: Grid
    dtypes: Dtypes
    cache_block: int
    cached_users: int = 0
    """The users in the cache, which exceed those of a step if they take turns."""


@lru_cache(maxsize=1024)
def list_core_counts(tiles: int, grid: Grid) -> list[int]:
    """Return the sizes of the rectangles of cores that share some tiles evenly, largest first."""
    rows, columns = (min(side, SIDE) for side in grid)
    return [n for n in divisors(tiles) if n // largest_divisor(n, columns) <= rows]


class TtnnNet(DecoderBuilder):
    """A builder whose ops are calls of TT-NN, in its shapes and with their configs."""

    is_fused = True

    def __init__(self, decoder: Decoder, step: Step, setup: Setup) -> None:
        super().__init__(decoder, step)
        self.setup, self.mesh, self.dtypes, self.dtype = setup, setup.mesh, setup.dtypes, BF16
        self.is_decode = step.phase == "decode" and step.seq == 1
        self.rows = round_up(step.tokens, TILE)
        self.is_one_tile = self.rows == TILE
        """Whether activations are one row of tiles, as DRAM-sharded matmuls need."""
        self.input_width = round_up(ceil_div(decoder.width, self.mesh.down), TILE)
        """What a block reads of the model's width."""
        own_width = round_up(ceil_div(decoder.width, self.mesh.across), TILE)
        self.residual_width = own_width if self.mesh.down == 1 else self.input_width
        self.next_cores = 0
        """The cores on which the next block takes its input, or 0 for the usual number."""

    def call(
        self,
        name: str,
        operator: str,
        operands: Mapping[str, Tensor],
        shape: Shape | None = None,
        config: str = "",
        dtype: str | None = None,
        /,
        **attrs: Attribute,
    ) -> Tensor:
        """Add a call, whose result by default is like its first operand, and in DRAM."""
        pairs = tuple(operands.items())
        shape, dtype = shape or pairs[0][1].shape, dtype or pairs[0][1].dtype
        return self.emit(name, operator, pairs, shape, {CALL_CONFIG: config, **attrs}, dtype=dtype)

    # Shards

    def count_cores(self, width: int) -> int:
        """Return the cores that hold an activation: the number nearest to 32, as in find_grid."""
        counts = list_core_counts(ceil_div(width, TILE), self.setup.grid)
        return min(counts, key=lambda cores: (abs(cores - _USUAL_CORES), cores))

    def count_shared_cores(self, depth: int, features: int) -> int:
        """Return the most cores that share both sides of a matmul evenly: find_grid_k_n."""
        tiles = gcd(ceil_div(depth, TILE), ceil_div(features, TILE))
        return list_core_counts(tiles, self.setup.grid)[0]

    def choose_layout(self, width: int, cores: int = 0) -> str:
        """Return the word for where an activation is held."""
        return f"width_sharded:{cores or self.count_cores(width)}" if self.is_one_tile else DRAM

    # Matmuls

    def find_format(self, name: str) -> WeightFormat | None:
        """Return a matrix's format in the checkpoint, which may have it under another name."""
        for own, stored in _STORED_AS.items():
            name = name.replace(own, stored)
        return self.formats.get(name)

    def project(
        self,
        name: str,
        x: Tensor,
        features: int,
        weights: str,
        config: str,
        dtype: str = BF16,
        /,
        **attrs: Attribute,
    ) -> Tensor:
        """Add a matmul by a matrix whose type is `weights`, unless its checkpoint's is narrower."""
        attrs[WEIGHT_DTYPE] = self.dtypes.for_checkpoint(weights, self.find_format(name))
        if attrs[WEIGHT_DTYPE] != weights:
            attrs.pop("math_fidelity", None)
        operands = {"x": x, "weight": self.weight(f"{name}.weight", features, x.shape[-1])}
        return self.call(
            name, "linear", operands, (*x.shape[:-1], features), config, dtype, **attrs
        )

    def shard_weights(self, depth: int, features: int, cores: int = 0, layout: str = "") -> str:
        """Return the config of a DRAM-sharded matmul, whose input is on so many cores."""
        cores, tiles = cores or self.count_cores(depth), ceil_div(features, TILE)
        layout = layout or f"width_sharded:{ceil_div(tiles, ceil_div(tiles, cores))}"
        return f"{layout} dram_sharded in0_cores:{cores}"

    def multicast(self, depth: int, most_rows: int, block: int = 0) -> str:
        """Return the config of a prefill's matmul, which reads its weights for each `most_rows`."""
        tiles = ceil_div(depth, TILE)
        block = block or largest_divisor(tiles // largest_divisor(tiles, SIDE), _DEEPEST_BLOCK)
        return f"mcast_2d in0_block_w:{block} out_block_h:{most_rows // TILE // SIDE}"

    def limit_grid(self, rows: int = SIDE) -> tuple[int, int]:
        """Return the cores of a call, x by y."""
        return min(SIDE, self.setup.grid[1]), min(rows, self.setup.grid[0])

    def linear(self, name: str, x: Tensor, features: int, bias: bool = False) -> Tensor:
        """Add a projection for which the stack has no config, as it runs those that it has."""
        weights = self.dtypes.attention
        if self.is_one_tile:
            y = self.project(name, x, features, weights, self.shard_weights(x.shape[-1], features))
        else:
            y = self.project(name, x, features, weights, "", minimal=True)
        return self.add_bias(name, y) if bias else y

    def product(self, name: str, x: Tensor, y: Tensor, transpose: str = "") -> Tensor:
        """Add a matmul of two stacks of small matrices, of which each core takes its own."""
        rows = x.shape[-1 if transpose == "x" else -2]
        shape = (*x.shape[:-2], rows, y.shape[-2 if transpose == "y" else -1])
        attrs = {f"transpose_{transpose}": True} if transpose else {}
        # The `reuse` program buffers a core's whole share of the result.
        is_large = prod(tile_matrix(shape)) > _MOST_RESULT_TILES * prod(self.setup.grid)
        operands, program = {"x": x, "y": y}, "multi_core" if is_large else "reuse"
        return self.call(
            name, "matmul", operands, shape, program, None, math_fidelity="HiFi4", **attrs
        )

    def add_bias(self, name: str, x: Tensor) -> Tensor:
        """Add a projection's bias, in a kernel of its own."""
        operands = {"x": x, "y": self.weight(f"{name}.bias", x.shape[-1])}
        return self.call(f"{name}:bias", "add", operands, None, self.choose_layout(x.shape[-1]))

    def mlp(self, name: str, x: Tensor, mlp: Mlp) -> Tensor:
        """Add the calls of mlp.py, up to its sum over the chips."""
        dtypes, depth, grid = self.dtypes, x.shape[-1], self.limit_grid()
        attrs: dict[str, Attribute] = {}
        attrs |= {"math_fidelity": dtypes.mlp_fidelity} if dtypes.mlp_fidelity else {}
        cores = self.count_shared_cores(depth, mlp.width)
        config = self.shard_weights(depth, mlp.width, cores)
        if not self.is_one_tile:  # prefill_len_cutoff
            config = self.multicast(depth, 512 if self.mesh.is_blackhole else 1024)
            attrs["core_grid"] = grid
        halves = []
        for part in ("gate_proj", "up_proj") if mlp.is_gated else ("up_proj",):
            y = self.project(f"{name}.{part}", x, mlp.width, dtypes.gate_up, config, **attrs)
            y = self.sum_down(f"{name}.{part}:all_reduce", y)
            halves.append(self.add_bias(f"{name}.{part}", y) if mlp.has_bias else y)
        y = self.gate(name, halves, mlp.activation, self.choose_layout(mlp.width, cores))
        dtype = BF16
        if self.is_one_tile:
            config = self.shard_weights(mlp.width, depth, cores)
        elif self.rows > SHORTEST_PREFILL:
            config, dtype, attrs["minimal"] = "", y.dtype, True
        else:
            config = self.multicast(mlp.width, 1024)
        y = self.project(f"{name}.down_proj", y, depth, dtypes.down, config, dtype, **attrs)
        return self.add_bias(f"{name}.down_proj", y) if mlp.has_bias else y

    def gate(self, name: str, halves: list[Tensor], activation: str, layout: str) -> Tensor:
        """Add an MLP's activation, which runs in the multiply if it has a gate."""
        function = activation.removesuffix("_tanh")
        if len(halves) == 1:
            return self.call(f"{name}.act_fn", function, {"x": halves[0]}, None, layout)
        operands, dtype = dict(zip("xy", halves, strict=True)), self.dtypes.narrowed
        return self.call(
            f"{name}:gate", "mul", operands, None, layout, dtype, input_activation=function
        )

    # The residual stream

    def norm(self, name: str, x: Tensor) -> Tensor:
        """Add DistributedNorm. Its result may still have to be gathered."""
        is_wide = self.decoder.width > _WIDEST_GATHERED and not self.is_one_tile
        cores = self.next_cores
        if self.mesh.down > 1 or (is_wide and x.shape[-1] < self.input_width):
            chips = self.mesh.down if self.mesh.down > 1 else self.mesh.across
            shape = (*x.shape[:-1], TILE)
            sums = self.call(f"{name}:squares", "reduce_sum", {"x": x}, shape, axes=(-1,))
            self.exchange(f"{name}:sums", "all_gather", sums, chips, TILE * chips)
        else:
            x = self.gather(name, x, cores)
        operands = {"x": x, "gamma": self.weight(f"{name}.weight", x.shape[-1])}
        if self.decoder.norm == "layer_norm":
            operands["beta"] = self.weight(f"{name}.bias", x.shape[-1])
        layout = self.choose_layout(x.shape[-1], cores)
        return self.call(name, self.decoder.norm, operands, None, layout, axes=(-1,))

    def gather(self, name: str, x: Tensor, cores: int = 0) -> Tensor:
        """Return a block's whole input, by an all-gather if a chip has only its own part."""
        width = self.input_width
        if x.shape[-1] == width:
            return x
        layout = self.choose_layout(width, cores)
        return self.exchange(f"{name}:all_gather", "all_gather", x, self.mesh.across, width, layout)

    def all_reduce(self, name: str, x: Tensor) -> Tensor:
        """Add tt_all_reduce, which on a row of chips leaves each only its part of the sum."""
        chips, width = self.mesh.across, self.residual_width
        if self.mesh.down > 1 or x.shape[-1] not in (self.input_width, width):
            return self.exchange(name, "all_reduce", x, chips, 0, self.choose_layout(x.shape[-1]))
        if x.shape[-1] == width:
            return x
        name = name.replace("all_reduce", "reduce_scatter")
        return self.exchange(name, "reduce_scatter", x, chips, width, self.choose_layout(width))

    def sum_down(self, name: str, x: Tensor) -> Tensor:
        """Add the sum of a projection over the chips of a Galaxy that share out its input."""
        layout = self.choose_layout(x.shape[-1])
        return self.exchange(name, "all_reduce", x, self.mesh.down, 0, layout)

    def sum(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        """Add `x + y`. Of a whole `y`, each chip first takes its own part (mesh_partition)."""
        if len(x.shape) != 3 or x.shape[:2] != (1, self.rows):
            return super().sum(name, x, y)
        if y.shape[-1] > x.shape[-1]:
            y = self.slice(f"{name}_part", y, 2, 0, x.shape[-1])
        return self.call(name, "add", {"x": x, "y": y}, None, self.choose_layout(x.shape[-1]))

    def exchange(
        self, name: str, operator: str, x: Tensor, chips: int, width: int = 0, layout: str = ""
    ) -> Tensor:
        """Add a collective among some chips, whose result may have another width."""
        if chips == 1:
            return x
        shape = (*x.shape[:-1], width or x.shape[-1])
        topology = "ring" if self.mesh.is_ring(chips) else "line"
        attrs: dict[str, Attribute] = {"group_size": chips, "topology": topology}
        attrs["num_links"] = self.mesh.links
        return self.call(name, operator, {"x": x}, shape, layout, None, **attrs)

    def input(self, tensor: Tensor) -> Tensor:
        """Declare an input. The host passes tokens and hidden states in the stack's shapes."""
        if tensor.name == "input_ids":
            tensor = replace(tensor, shape=(1, self.rows))
        elif tensor.name == "hidden_states":
            tensor = replace(tensor, shape=(1, self.rows, self.residual_width))
        return super().input(tensor)
