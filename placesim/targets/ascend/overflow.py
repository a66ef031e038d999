"""A tiling that a core's buffers cannot hold: by how much, and a size that fits."""

from collections.abc import Iterator

from placesim.frontends.cann.layouts import FRACTAL_ROWS
from placesim.lowering.kernels import Failure
from placesim.targets.ascend import cube, knobs, matmul_shapes, vector
from placesim.targets.ascend.cube import ACCUMULATOR_BYTES, Blocks
from placesim.targets.ascend.kernel_selection import Call
from placesim.targets.ascend.matmul_shapes import CubeMatmul
from placesim.targets.ascend.rules import L0A, L0B, L0C, L1, Chip
from placesim.targets.ascend.vector import Tiles


def overflowing(chip: Chip, call: Call) -> list[str]:
    """The buffers that are too small. One that is filled exactly is not."""
    return [name for name, size in call.needs.items() if size > chip.buffers[name]]


def failures(chip: Chip, op: str, call: Call) -> Iterator[Failure]:
    """One for each such buffer. Compilers count UB in bits, so its message has both."""
    for name in overflowing(chip, call):
        needed, room = call.needs[name], chip.buffers[name]
        if isinstance(call.cut, Tiles):
            what, fitting = _of_tiles(chip, call, call.cut)
            bits = f" ({8 * needed:,} bits against {8 * room:,})"
        else:
            assert call.cut
            matmul, bits = matmul_shapes.matmul_in_fractals(chip.rules, call.signature), ""
            what, fitting = _held(matmul, call.cut)[name], _smaller(chip, matmul, call.cut)
        yield Failure(
            op=op,
            memory=name,
            error=f"{name.upper()} overflow",
            needed_bytes=needed,
            available_bytes=room,
            message=f"{name.upper()} overflow: {what} needs {needed:,} B, and {name.upper()} has "
            f"{room:,} B{bits}",
            change=f"{fitting} fits." if fitting else None,
        )


def _of_tiles(chip: Chip, call: Call, tiles: Tiles) -> tuple[str, str]:
    stream = vector.stream_of(call.signature)
    scratch = f" and {stream.scratch_bytes} B of scratch" if stream.scratch_bytes else ""
    what = (
        f"a tile of {tiles.tile:,} elements, each with {stream.element_bytes:g} B of operands"
        f"{_doubled(tiles.buffers)}{scratch},"
    )
    sizes = {n: vector.largest_tile(chip, stream, n) for n in range(tiles.buffers, 0, -1)}
    ways = (knobs.text_of({"tile": size, "buffers": n}) for n, size in sizes.items() if size)
    return what, " or ".join(ways)


def _doubled(buffers: int) -> str:
    return " in two buffers" * (buffers > 1)


def _held(matmul: CubeMatmul, blocks: Blocks) -> dict[str, str]:
    m, n, k, twice = blocks.base_m, blocks.base_n, blocks.base_k, _doubled(blocks.buffers)
    return {
        L0A: f"a block of {m} x {k} x {matmul.a.element_bytes:g} B{twice}",
        L0B: f"a block of {k} x {n} x {matmul.b.element_bytes:g} B{twice}",
        L0C: f"a block of {m} x {n} x {ACCUMULATOR_BYTES} B",
        L1: f"{blocks.step_ka} blocks of {m} x {k} with {blocks.step_kb} of {k} x {n}{twice}",
    }


def _smaller(chip: Chip, matmul: CubeMatmul, blocks: Blocks) -> str:
    """The longer side gives way to L0C, then k to L0A and L0B, and then the steps to L1."""

    def within(size: int, most: float, step: int) -> int:
        return max(min(size, int(most) // step * step), step)

    rooms = (
        chip.buffers[L0A] / (blocks.buffers * matmul.a.element_bytes),
        chip.buffers[L0B] / (blocks.buffers * matmul.b.element_bytes),
    )
    area = chip.buffers[L0C] / ACCUMULATOR_BYTES
    m, n = (
        within(size, room / matmul.c0, FRACTAL_ROWS)
        for size, room in zip(blocks[:2], rooms, strict=True)
    )
    m = within(m, area / n, FRACTAL_ROWS) if m >= n else m
    n = within(n, area / m, FRACTAL_ROWS)
    k = within(blocks.base_k, min(rooms[0] / m, rooms[1] / n), matmul.c0)
    asked = {"base_m": m, "base_n": n, "base_k": k, "buffers": blocks.buffers}
    found = cube.blocks_of(chip, matmul, asked)
    if any(size > chip.buffers[name] for name, size in cube.needs(matmul, found).items()):
        return ""
    return knobs.text_of({**asked, "step_ka": found.step_ka, "step_kb": found.step_kb})
