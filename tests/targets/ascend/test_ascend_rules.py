"""The figures of an Ascend profile that describe CANN's own kernels."""

import pytest

import placesim
from cann import one_op
from helpers import peaks
from placesim import PlacesimError
from tt import one_matmul


@pytest.mark.parametrize("values", [0, 2, 5])
def test_scratch_takes_room_in_ub(values):
    overrides = {"rules.vector_kernels.scratch_values.softmax": values}
    graph, pins = one_op("softmax", "fp16"), {"*": "tile:1024 buffers:2"}
    result = placesim.simulate(graph, "ascend", pins=pins, overrides=overrides)
    # Each element has two buffers of an input and an output, and its fp32 scratch.
    assert peaks(result)["ub"] == 1024 * (2 * (2 + 2) + 4 * values)


def test_default_blocks_have_the_profiles_sizes():
    overrides = {"rules.cube_kernels.base_sizes": [48]}
    graph = one_matmul(960, 960, 960).graph()
    tiling = placesim.tile(graph, "ascend", overrides=overrides).ops[0].default.tiling
    assert (tiling["base_m"], tiling["base_n"]) == (48, 48)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("l2_eviction.end", 0.5, "end must be greater than start"),
        ("cube_kernels.base_sizes", [], "base_sizes"),
        ("cube_kernels.base_sizes", [24], "16"),
        ("cube_kernels.line_bytes", 0, "line_bytes"),
        ("attention_kernels.block_queries", 0, "block_queries"),
        ("unhidden_fraction", 2, "unhidden_fraction"),
    ],
)
def test_a_figure_out_of_range_is_refused(key, value, message):
    with pytest.raises(PlacesimError, match=message):
        placesim.simulate(one_op("abs", "fp16"), "ascend", overrides={f"rules.{key}": value})
