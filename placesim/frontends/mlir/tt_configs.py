"""The configs of a TTNN op that are more than `name = number`: grids, shard specs and slices.

They are kept as the file writes them, whether or not TT-NN would accept them.
"""

import re
from collections.abc import Iterator, Mapping

from placesim.frontends.mlir import attributes
from placesim.ir import Attribute

# By how the name of a matmul's program config goes on after "MatmulMultiCore".
_PROGRAMS = {
    "": "multi_core",
    "reuse": "reuse",
    "reusemulticast": "mcast_2d",
    "reusemulticast1d": "mcast_in1",
    "reusemulticastdramsharded": "dram_sharded",
}
_ALIAS = re.compile(r"#\w+\b(?![.<])")
_MOST_ALIAS_CHARACTERS = 4000
_MOST_ALIASES = 32
_NUMBER = r"\s*(\d{1,9})\s*"
# A core's coordinates are x and then y, and a grid's sizes are y and then x.
_GRID = re.compile(rf"compute_with_storage_grid_size\s*=\s*[#\w.]*<{_NUMBER}([,x]){_NUMBER}[,>]")
_RANGE = re.compile(rf"core_range<\s*\({_NUMBER},{_NUMBER}\)\s*,\s*\({_NUMBER},{_NUMBER}\)")
_RANGES = r"[#\w.]*<\s*\[([^\[\]]{0,9999})\]\s*>"
_CONV_CORES = re.compile(rf"\bcore_grid\s*=\s*{_RANGES}")
_LAYOUT_CORES = re.compile(rf"#(?:l1\b|ttnn.buffer_type<l1>)[^#=]{{0,80}}core_ranges = {_RANGES}")
_SHARD_SPEC = re.compile(
    rf"\.shard_spec<\s*{_RANGES},\s*[#\w.]*<{_NUMBER}x{_NUMBER}>,\s*[#\w.]*<(\w+)>"
)
_SLICING = re.compile(rf"slice_config<\s*(\w+),{_NUMBER}>")


def parse_matmul_program(text: str) -> dict[str, str]:
    """Return the attribute `program` if a text in MLIR or C++ has a matmul's program config."""
    plain = re.sub(r"[_\s]", "", text.lower())
    found = re.search(r"matmulmulticore(\w{0,40}?)programconfig", plain)
    if not found or found[1] not in _PROGRAMS:
        return {}
    return {"program": "mcast_in0" if re.search("mcastin0=[1t]", plain) else _PROGRAMS[found[1]]}


def read_configs(text: str, aliases: Mapping[str, str]) -> Iterator[tuple[str, Attribute]]:
    """Yield the attributes of a statement's configs, also of those that it names by an alias.

    `core_grid` is x by y. `shard_spec_grid` and `layout_grid` are the least grids from core (0, 0)
    that hold the result's shard spec, and all the shards in L1 that the op's types place.
    """
    named = [*dict.fromkeys(_ALIAS.findall(text))][:_MOST_ALIASES]
    definitions = [aliases.get(each, "")[:_MOST_ALIAS_CHARACTERS] for each in named]
    types = " ".join([text, *(each for each in definitions if "core_ranges" in each)])
    if "core_ranges" in types and (placed := "".join(_LAYOUT_CORES.findall(types))):
        yield "layout_grid", _measure_cores(placed)[0]
    if configs := " ".join(each for each in definitions if "_config<" in each):
        yield from attributes.parse(configs).items()
    if "_config<" not in (text := f"{text} {configs}"):
        return
    if "matmul_multi_core" in text:
        yield from parse_matmul_program(text).items()
    if grid := _GRID.search(text):
        yield "core_grid", (int(grid[1]), int(grid[3]))[:: 1 if grid[2] == "," else -1]
    elif cores := _CONV_CORES.search(text):
        yield from zip(("core_grid", "num_cores"), _measure_cores(cores[1]), strict=True)
    if slicing := _SLICING.search(text):
        yield from (("slice_type", slicing[1]), ("num_slices", int(slicing[2])))
    if spec := _SHARD_SPEC.search(text):
        yield from zip(
            ("shard_spec_grid", "shard_spec_cores"), _measure_cores(spec[1]), strict=True
        )
        yield "shard_spec_shape", (int(spec[2]), int(spec[3]))
        yield "shard_spec_orientation", spec[4]


def _measure_cores(text: str) -> tuple[tuple[int, int], int]:
    """Return the least grid, x by y, that holds some core ranges, and their number of cores."""
    ranges = [tuple(map(int, each)) for each in _RANGE.findall(text)]
    x, y = (max((each[at] + 1 for each in ranges), default=0) for at in (2, 3))
    return (x, y), sum(max(x1 - x0 + 1, 0) * max(y1 - y0 + 1, 0) for x0, y0, x1, y1 in ranges)
