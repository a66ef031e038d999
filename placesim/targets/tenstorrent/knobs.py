"""The words of a Tenstorrent pin: memory configs, programs, blocks and fidelities."""

from placesim.errors import PlacesimError
from placesim.ir import Choice, Layout
from placesim.ir.dtypes import is_float
from placesim.lowering.knobs import NO_CONFIG, KernelConfig, Knob, Knobs, check_name, parse_numbers
from placesim.targets.tenstorrent import storage
from placesim.targets.tenstorrent.kernels import matmul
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
WINDOW_PROGRAM_OF = {sharding: name for name, sharding in WINDOW_PROGRAMS.items()}
FLASH, SHARDED_MATMULS = "flash", "sharded_matmuls"
"""An attention is one kernel, or a matmul, a softmax and a matmul on shards of whole heads."""
CHUNKS = ("q_chunk_size", "k_chunk_size")
ROW_MAJOR = "row_major"
OUTPUT_DTYPES = ("fp32", "bf16", *storage.BLOCK_FLOATS)
"""With `ROW_MAJOR`, these are flags of the tiling that say how any op's output is stored."""
_FORMAT_WORDS = (ROW_MAJOR, *OUTPUT_DTYPES)
_SHARDING_OF = matmul.SHARDING_OF | WINDOW_PROGRAMS | {SHARDED_MATMULS: HEIGHT}
_MATMUL_SIZES = ("cores", "in0_block_w", "in0_cores", "out_block_h", "splits")
_MATMUL_WORDS = (AUTO, *matmul.SHARDING_OF, *_MATMUL_SIZES)
_SLICES = ("slices", "height_slices", "width_slices")
_POOL_WORDS = (AUTO, *WINDOW_PROGRAMS, "cores", *_SLICES, "reallocate_halo")
_CONV_FLAGS = ("double_buffer", "full_inner_dim", "activation_reuse", "reallocate_halo", "fold")
_CONV_WORDS = (*_POOL_WORDS, "act_block_h", *_CONV_FLAGS)
_CONV3D_WORDS = (AUTO, "c_in_block", "c_out_block", "t_out_block", "h_out_block", "w_out_block")
_ATTENTION_WORDS = (AUTO, FLASH, SHARDED_MATMULS, *CHUNKS)


class TtnnKnobs(Knobs[MemoryConfig]):
    """What can be set for one op on a grid of so many cores, as in 'height_sharded:56 LoFi'."""

    devices = (TENSIX, HOST)
    layout_words = (DRAM, L1, *SHARDINGS)
    programs = (AUTO, *_SHARDING_OF, FLASH)
    fidelities = FIDELITIES

    def __init__(self, cores: int) -> None:
        words = (*_MATMUL_WORDS, *_CONV_WORDS, *_CONV3D_WORDS)
        self.tiling = {
            **{word: Knob(MOST_COUNT) for word in words if word not in self.programs},
            **dict.fromkeys(("cores", "in0_cores"), Knob(cores)),
            **dict.fromkeys(_CONV_FLAGS, Knob(1, least=0)),
            **dict.fromkeys((*CHUNKS, "c_out_block"), Knob(MOST_COUNT, multiple_of=TILE)),
            "c_in_block": Knob(MOST_COUNT, multiple_of=TILE // 2),
            **dict.fromkeys(_FORMAT_WORDS, Knob(1, is_flag=True)),
        }

    def to_config(self, choice: Choice) -> TtnnConfig:
        dtypes = [each for each in OUTPUT_DTYPES if each in choice.tiling]
        if len(dtypes) > 1:
            raise PlacesimError(f"an output has one type, but this names {' and '.join(dtypes)}")
        if ROW_MAJOR in choice.tiling and dtypes and dtypes[0] in storage.BLOCK_FLOATS:
            raise PlacesimError(f"{dtypes[0]} exists only in tiles, so it cannot be {ROW_MAJOR}")
        return super().to_config(choice)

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
        tiling = dict((keep_dtype(NO_CONFIG, config) if pin.program == AUTO else config).tiling)
        if find_dtype(pin) or pin.size(ROW_MAJOR):
            tiling = {key: size for key, size in tiling.items() if key not in _FORMAT_WORDS}
        if pin.program == SHARDED_MATMULS:
            tiling = {key: size for key, size in tiling.items() if key not in CHUNKS}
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
        elif window and window.depth:
            words = _CONV3D_WORDS
        elif window:
            words = _CONV_WORDS if kind == "conv" else _POOL_WORDS
        elif kind == "attention":
            words = _ATTENTION_WORDS
        if has_output := signature.outputs and kind != "update":
            words += _FORMAT_WORDS if is_float(signature.outputs[0].dtype) else (ROW_MAJOR,)
        return KernelConfig(
            config.layout if has_output else None,
            config.program if config.program in words else None,
            tuple(item for item in config.tiling if item[0] in words),
            config.fidelity if signature.dims else None,
        )


def find_dtype(config: TtnnConfig) -> str | None:
    """Return the type that a config gives its op's output, or None if it leaves that open."""
    return next((key for key, _ in config.tiling if key in OUTPUT_DTYPES), None)


def keep_dtype(config: TtnnConfig, saved: TtnnConfig) -> TtnnConfig:
    """Return a config with the output type of another. A block format leaves no rows."""
    if not saved.tiling or not (dtype := find_dtype(saved)):
        return config
    dropped = _FORMAT_WORDS if dtype in storage.BLOCK_FLOATS else OUTPUT_DTYPES
    tiling = (item for item in config.tiling if item[0] not in dropped)
    return config._replace(tiling=(*tiling, (dtype, 1)))


def drop_format(config: TtnnConfig) -> TtnnConfig:
    """Return a config without the words for its output's type and for rows."""
    tiling = tuple(item for item in config.tiling if item[0] not in _FORMAT_WORDS)
    return config if len(tiling) == len(config.tiling) else config._replace(tiling=tiling)


def format_memory_config(config: MemoryConfig) -> str:
    """Return the word of a pin for a memory config, such as 'dram' or 'block_sharded:8x7'."""
    if config.sharding == INTERLEAVED or config.grid is None:
        return config.sharding if config.sharding in SHARDINGS else config.memory
    rows, columns = config.grid
    cores = format_grid(config.grid) if config.sharding == BLOCK else rows * columns
    return f"{config.sharding}:{cores}"
