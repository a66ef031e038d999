"""A choice for one op, as the lowering reads it and as a user writes it."""

import re
from typing import NamedTuple

from placesim.errors import PlacesimError, unknown_name
from placesim.ir import Choice, Layout
from placesim.targets.tenstorrent import matmul, storage
from placesim.targets.tenstorrent.rules import FIDELITIES, TENSIX, Chip, grid_of, grid_text
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    DRAM,
    HEIGHT,
    L1,
    SHARDINGS,
    TILE,
    WIDTH,
    MemoryConfig,
)

AUTO = "auto"
"""The program that TT-NN takes when it is given no config."""
WINDOW_PROGRAMS = {"by_height": HEIGHT, "by_block": BLOCK, "by_width": WIDTH}
_MATMUL_WORDS = (AUTO, *matmul.SHARDING_OF, "cores", "in0_block_w", "in0_cores", "out_block_h")
_POOL_WORDS = (AUTO, *WINDOW_PROGRAMS, "cores", "slices", "height_slices", "width_slices")
_CONV_WORDS = (*_POOL_WORDS, "act_block_h", "double_buffer")
_PROGRAMS = (AUTO, *matmul.SHARDING_OF, *WINDOW_PROGRAMS)
_KEYS = tuple(
    word for word in dict.fromkeys((*_MATMUL_WORDS, *_CONV_WORDS)) if word not in _PROGRAMS
)
_FIDELITY_OF = {name.lower(): name for name in FIDELITIES}


class KernelConfig(NamedTuple):
    """What is None or absent is left to the file, or else to TT-NN."""

    place: MemoryConfig | None = None
    """That of the output."""
    program: str | None = None
    tiling: tuple[tuple[str, int], ...] = ()
    fidelity: str | None = None

    @property
    def is_set(self) -> bool:
        """Whether it says anything."""
        return any(self)

    @property
    def lays_out(self) -> bool:
        """Whether it says more than a fidelity, and so takes the place of a file's config."""
        return bool(self.place or self.program or self.tiling)

    def count(self, key: str) -> int:
        """A value of the tiling, or 0."""
        return next((value for name, value in self.tiling if name == key), 0)

    def under(self, pin: "KernelConfig") -> "KernelConfig":
        """This pick, with whatever the pin settles. A pinned sharding is the op's own, too."""
        own = (matmul.SHARDING_OF | WINDOW_PROGRAMS).get(self.program or "")
        is_other = pin.place and pin.place.sharding not in (storage.INTERLEAVED, own)
        tiling = {} if pin.program == AUTO else dict(self.tiling)
        return KernelConfig(
            pin.place or self.place,
            pin.program or (None if is_other else self.program),
            tuple((tiling | dict(pin.tiling)).items()),
            pin.fidelity or self.fidelity,
        )


def fidelity_of(text: object) -> str | None:
    """'HiFi2' for 'hifi2'."""
    return _FIDELITY_OF.get(str(text).lower())


def applying(signature: OpSignature, config: KernelConfig) -> KernelConfig:
    """The part of a pick that means something for a job."""
    words: tuple[str, ...] = ()
    if signature.kind == "matmul" or (
        signature.kind == "conv" and signature.window and signature.window.is_pointwise
    ):
        words = _MATMUL_WORDS
    elif signature.window:
        words = _CONV_WORDS if signature.kind == "conv" else _POOL_WORDS
    return KernelConfig(
        config.place if signature.outputs and signature.kind != "update" else None,
        config.program if config.program in words else None,
        tuple(item for item in config.tiling if item[0] in words),
        config.fidelity if signature.dims else None,
    )


def pick_of(choice: Choice, chip: Chip) -> KernelConfig:
    """A choice out of a plan or a pin, checked."""
    layout, place = choice.layout, None
    if layout:
        _check("memory", layout.memory or DRAM, (DRAM, L1))
        _check(
            "sharding", layout.sharding or storage.INTERLEAVED, (storage.INTERLEAVED, *SHARDINGS)
        )
        place = storage.place_of(layout)
        place = place._replace(memory=L1) if layout.sharding in SHARDINGS else place
    _check("program", choice.program or AUTO, _PROGRAMS)
    _check("fidelity", choice.fidelity or FIDELITIES[0], FIDELITIES)
    for key, value in choice.tiling.items():
        _check("tiling", key, _KEYS)
        most = chip.cores if key.endswith("cores") else 1 if key == "double_buffer" else 2**24
        if not (key != "double_buffer") <= value <= most:
            raise PlacesimError(f"{key}:{value} is out of range; the most is {most:,}")
    return KernelConfig(place, choice.program, tuple(choice.tiling.items()), choice.fidelity)


def choice_of(config: KernelConfig) -> Choice:
    """A pick as a plan keeps it."""
    layout = config.place and Layout(
        block=(TILE, TILE),
        memory=config.place.memory,
        sharding=config.place.sharding,
        shard_grid=config.place.grid or (),
    )
    return Choice(
        device=TENSIX,
        layout=layout,
        tiling=dict(config.tiling),
        fidelity=config.fidelity,
        program=config.program,
    )


def parse(text: str) -> KernelConfig:
    """From words such as 'height_sharded:56 act_block_h:2 LoFi'."""
    config = KernelConfig()
    for word, _, value in (each.partition(":") for each in re.findall(r"[^,+\s]+", text.lower())):
        if word in SHARDINGS:
            config = config._replace(
                place=MemoryConfig(L1, word, _grid(word, value) if value else None)
            )
        elif word in _KEYS:
            config = config._replace(tiling=(*config.tiling, (word, _count(word, value))))
        elif value or word not in (DRAM, L1, *_PROGRAMS, *_FIDELITY_OF):
            known = (TENSIX, "cpu", DRAM, L1, *SHARDINGS, *_PROGRAMS, *_KEYS, *_FIDELITY_OF)
            raise unknown_name("choice", f"{word}:{value}" if value else word, known)
        elif word in _PROGRAMS:
            config = config._replace(program=word)
        elif word in _FIDELITY_OF:
            config = config._replace(fidelity=_FIDELITY_OF[word])
        else:
            config = config._replace(place=MemoryConfig(word))
    return config


def text_of(config: KernelConfig) -> str:
    """What `parse` reads."""
    tiling = (f"{key}:{value}" for key, value in config.tiling)
    parts = (config.place and place_text(config.place), config.program, *tiling, config.fidelity)
    return " ".join(filter(None, parts))


def place_text(place: MemoryConfig) -> str:
    """'dram', 'l1' or 'block_sharded:8x7'."""
    if place.sharding == storage.INTERLEAVED or place.grid is None:
        return place.sharding if place.sharding in SHARDINGS else place.memory
    cores = grid_text(place.grid) if place.sharding == BLOCK else place.grid[0] * place.grid[1]
    return f"{place.sharding}:{cores}"


def _grid(sharding: str, value: str) -> tuple[int, int] | None:
    if sharding == BLOCK:
        return grid_of(value)
    return storage.line_of(sharding, max(_count(sharding, value), 1))


def _count(word: str, value: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", value):
        raise PlacesimError(f"{word} needs a whole number, as in {word}:1")
    return int(value)


def _check(what: str, name: str, known: tuple[str, ...]) -> None:
    if name not in known:
        raise unknown_name(what, name, known)
