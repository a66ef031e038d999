"""The words of a Tenstorrent pin: memory configs, programs, blocks and fidelities."""

from placesim.ir import Layout
from placesim.lowering.knobs import KernelConfig, Knob, Knobs, check_name, parse_numbers
from placesim.targets.tenstorrent import matmul, storage
from placesim.targets.tenstorrent.rules import FIDELITIES, HOST, TENSIX, format_grid, parse_grid
from placesim.targets.tenstorrent.signatures import MOST_COUNT, OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    DRAM,
    HEIGHT,
    INTERLEAVED,
    L1,
    SHARDINGS,
    TILE,
    WIDTH,
    MemoryConfig,
)

TtnnConfig = KernelConfig[MemoryConfig]

AUTO = "auto"
"""The program that TT-NN takes when it is given no config."""
WINDOW_PROGRAMS = {"by_height": HEIGHT, "by_block": BLOCK, "by_width": WIDTH}
_SHARDING_OF = matmul.SHARDING_OF | WINDOW_PROGRAMS
_MATMUL_WORDS = (AUTO, *matmul.SHARDING_OF, "cores", "in0_block_w", "in0_cores", "out_block_h")
_POOL_WORDS = (AUTO, *WINDOW_PROGRAMS, "cores", "slices", "height_slices", "width_slices")
_CONV_WORDS = (*_POOL_WORDS, "act_block_h", "double_buffer")


class TtnnKnobs(Knobs[MemoryConfig]):
    """What can be set for one op on a grid of so many cores, as in 'height_sharded:56 LoFi'."""

    devices = (TENSIX, HOST)
    layout_words = (DRAM, L1, *SHARDINGS)
    programs = (AUTO, *_SHARDING_OF)
    fidelities = FIDELITIES

    def __init__(self, cores: int) -> None:
        keys = (word for word in (*_MATMUL_WORDS, *_CONV_WORDS) if word not in self.programs)
        limits = {"cores": Knob(cores), "in0_cores": Knob(cores), "double_buffer": Knob(1, least=0)}
        self.tiling = dict.fromkeys(keys, Knob(MOST_COUNT)) | limits

    def parse_layout(self, word: str, value: str) -> MemoryConfig | None:
        if word not in SHARDINGS:
            return MemoryConfig(word) if word in (DRAM, L1) and not value else None
        if not value:
            return MemoryConfig(L1, word)
        if word == BLOCK:
            return MemoryConfig(L1, word, parse_grid(value))
        [cores] = parse_numbers(word, [value])
        return MemoryConfig(L1, word, storage.line_grid(word, max(cores, 1)))

    def format_layout(self, layout: MemoryConfig) -> str:
        return format_memory_config(layout)

    def read_layout(self, layout: Layout) -> MemoryConfig:
        check_name("memory", layout.memory or None, (DRAM, L1))
        check_name("sharding", layout.sharding or None, (INTERLEAVED, *SHARDINGS))
        config = storage.read_memory_config(layout)
        return config._replace(memory=L1) if layout.sharding in SHARDINGS else config

    def write_layout(self, layout: MemoryConfig) -> Layout:
        memory, sharding, grid = layout
        return Layout(block=(TILE, TILE), memory=memory, sharding=sharding, shard_grid=grid or ())

    def overlay(self, config: TtnnConfig, pin: TtnnConfig) -> TtnnConfig:
        """Merge the tilings key by key. A pinned sharding displaces a program of another one."""
        own = _SHARDING_OF.get(config.program or "")
        is_displaced = pin.layout and pin.layout.sharding not in (INTERLEAVED, own)
        tiling = {} if pin.program == AUTO else dict(config.tiling)
        return KernelConfig(
            pin.layout or config.layout,
            pin.program or (None if is_displaced else config.program),
            tuple((tiling | dict(pin.tiling)).items()),
            pin.fidelity or config.fidelity,
        )

    def restrict(self, config: TtnnConfig, signature: OpSignature) -> TtnnConfig:
        kind, window = signature.kind, signature.window
        if signature.host_counters:
            return KernelConfig()
        words: tuple[str, ...] = ()
        if kind == "matmul" or (kind == "conv" and window and window.is_pointwise):
            words = _MATMUL_WORDS
        elif window:
            words = _CONV_WORDS if kind == "conv" else _POOL_WORDS
        return KernelConfig(
            config.layout if signature.outputs and kind != "update" else None,
            config.program if config.program in words else None,
            tuple(item for item in config.tiling if item[0] in words),
            config.fidelity if signature.dims else None,
        )


def format_memory_config(config: MemoryConfig) -> str:
    """Return the word of a pin for a memory config, such as 'dram' or 'block_sharded:8x7'."""
    if config.sharding == INTERLEAVED or config.grid is None:
        return config.sharding if config.sharding in SHARDINGS else config.memory
    rows, columns = config.grid
    cores = format_grid(config.grid) if config.sharding == BLOCK else rows * columns
    return f"{config.sharding}:{cores}"
