"""TTIR, TTNN and tt-torch's op tables."""

import json

import pytest
from hypothesis import given

import placesim
from helpers import damaged, survives
from placesim.ir import Layout

PARAMETER = "ttcore.argument_type = #ttcore.argument_type<parameter>"
GEOMETRY = {
    "batch_size": "2 : i32",
    "groups": "1 : i32",
    "in_channels": "3 : i32",
    "input_height": "300 : i32",
    "input_width": "400 : i32",
    "kernel_size": "array<i32: 3, 3>",
    "out_channels": "8 : i32",
    "padding": "array<i32: 1, 1>",
    "stride": "array<i32: 2, 2>",
}
CONV_MACS = (2 * 150 * 200 * 8) * (3 * 3 * 3)

TTIR = f"""\
module {{
  func.func @forward(%arg0: tensor<1x8x8x3xbf16> {{ttir.name = "image"}},
      %arg1: tensor<4x3x3x3xbf16> {{{PARAMETER}, ttir.name = "stem.weight"}},
      %arg2: tensor<1x4x9x16xbf16>) {{
    %0 = ttir.empty() : tensor<1x6x6x4xbf16>
    %1 = "ttir.conv2d"(%arg0, %arg1, %0) <{{groups = 1 : i32}}> : () -> tensor<1x6x6x4xbf16>
    %2 = "ttir.dot_general"(%1, %1) <{{
        batch_dims_lhs = array<i64: 0, 1>,
        contract_dims_lhs = array<i64: 3>}}> : () -> tensor<1x6x6x6xbf16>
    "ttir.update_cache"(%arg2, %2) : (tensor<1x4x9x16xbf16>, tensor<1x6x6x6xbf16>) -> ()
    %3 = "ttir.exp"(%arg2) : (tensor<1x4x9x16xbf16>) -> tensor<1x4x9x16xbf16>
    return %3 : tensor<1x4x9x16xbf16>
  }}
}}
"""
MAP = "(d0, d1, d2, d3) -> (d0 * 60000 + d1 * 60000 + d2, d3)"
TTNN = f"""\
#l1 = #ttnn.buffer_type<l1>
#rows = #ttnn.ttnn_layout<{MAP}, <1x1>, memref<240000x3xbf16, #dram>, <interleaved>>
#shards = #ttnn.ttnn_layout<{MAP}, <63x1, (d0, d1) -> (0, d0 floordiv 8, d0 mod 8)>, \
memref<30x1x!ttcore.tile<32x32, bf16>, #l1>, <height_sharded>>
module {{
  ttcore.device_module {{
    builtin.module @net attributes {{ttcore.meshes = #ttcore.meshes<[<"mesh" = 1x1>]>}} {{
      func.func private @prepare(%arg0: tensor<8x3x3x3xbf16>) {{
        %0 = "ttnn.prepare_conv2d_weights"(%arg0) : () -> tensor<1x1x27x8xbf16>
        return %0 : tensor<1x1x27x8xbf16>
      }}
      func.func @main(%x: tensor<1x1x240000x3xbf16, #rows>, %w: tensor<8x3x3x3xbf16> {{{PARAMETER}}}) {{
        %d = "ttnn.get_device"() : () -> !ttnn.device
        %0 = ttcore.load_cached(@prepare, [%w]) : () -> tensor<1x1x27x8xbf16>
        %1 = "ttnn.conv2d"(%x, %0, %d) <{{{", ".join(map(" = ".join, GEOMETRY.items()))},
            config = #ttnn.device_compute_kernel_config<math_fidelity = hifi4>}}>
            : () -> tensor<1x1x60000x8xbf16, #shards>
        "ttnn.deallocate"(%x) : (tensor<1x1x240000x3xbf16, #rows>) -> ()
        %2 = "ttnn.to_memory_config"(%1) : () -> tensor<1x1x60000x8xbf16, #ttnn.ttnn_layout<{MAP}, \
<1x1>, memref<1875x1x!tt.tile<32x32, bfp_bf8>, #ttnn.buffer_type<dram>>, <interleaved>>>
        return %2 : tensor<1x1x60000x8xbf16>
      }}
    }}
  }}
}}
"""  # noqa: E501

SHAPES = ["tensor<[1,1,240000,3,bf16]>", "tensor<[8,3,3,3,bf16]>", "tensor<[1,1,60000,8,bf16]>"]
CONFIGS = [
    (240000, 3, "bf16", "dram"),
    (72, 3, "bf16", "system_memory"),
    (1875, 1, "tile<32x32, bf16>", "dram"),
]
FROM, TO = MAP.split(" -> ")


def table(separator=" <br> ", inputs=2, attributes=GEOMETRY):
    layouts = [f"mapping_from: {FROM}, mapping_to: {TO}, memory_config: {each}" for each in CONFIGS]
    cells = [
        ["ttnn.conv2d"],
        [*SHAPES[:inputs], "!ttnn.device"],
        layouts[:inputs],
        map(": ".join, attributes.items()),
        SHAPES[2:],
        layouts[2:],
    ]
    return (
        "# ttnn.conv2d\nA table for ttnn.conv2d\n\n"
        "| Name | Input Shapes | Input Layouts | Attributes | Output Shapes | Output Layouts |\n"
        f"|---|---|---|---|---|---|\n| {' | '.join(map(separator.join, cells))} |\n"
    )


def as_json():
    layouts = [{"mapping_from": FROM, "mapping_to": TO, "memory_config": each} for each in CONFIGS]
    sides = {"input_shapes": SHAPES[:2], "input_layouts": layouts[:2], "attributes": GEOMETRY}
    ends = {"output_shapes": SHAPES[2:], "output_layouts": layouts[2:]}
    return json.dumps([{"name": "ttnn.conv2d", **sides, **ends}], indent=2)


def test_ttir(load):
    graph = load(TTIR)
    conv, product, update, last = graph.ops
    assert [each.name for each in conv.inputs] == ["image", "stem.weight"]
    assert (conv.macs, conv.module, product.macs) == (6 * 6 * 4 * 27, "stem", 6 * 6 * 6 * 4)
    assert (update.read_bytes, update.written_bytes) == (2 * 216, 2 * 216)
    assert last.inputs == update.outputs
    assert (graph.format, graph.recording, len(graph.parameters)) == ("mlir-ttir", None, 1)


def test_a_flattened_ttir_conv_takes_its_kernel_from_its_weight(load):
    graph = load("""func.func @main(%x: tensor<1x1x64x3xbf16>, %w: tensor<4x3x3x3xbf16>) {
        %0 = "ttir.conv2d"(%x, %w) <{stride = 1 : i32, flattened_compat_info =
            #ttir<flattened_compat batch_size = 1, input_height = 8, input_width = 8>}>
            : () -> tensor<1x1x36x4xbf16>
    }""")
    assert graph.ops[0].macs == 6 * 6 * 4 * 27


def test_ttnn_keeps_its_layouts(load):
    graph = load(TTNN)
    conv, move = graph.ops
    assert (conv.macs, conv.attrs["math_fidelity"]) == (CONV_MACS, "hifi4")
    assert conv.inputs[1].constant
    assert conv.outputs[0].layout == Layout(
        block=(32, 32),
        memory="l1",
        shard_grid=(63, 1),
        sharding="height_sharded",
        shard_shape=(30, 1),
        index_map=MAP,
    )
    # A bf16 tile is 2,048 bytes, and a bfp8_b one 1,088.
    assert [op.outputs[0].stored_bytes for op in graph.ops] == [1875 * 2048, 1875 * 1088]
    assert (move.outputs[0].layout.memory, graph.recording.family) == ("dram", "tenstorrent")


def test_a_decode_step_attends_to_its_share_of_a_paged_cache(load):
    shapes = ("1x2x12x64xbf16", "100x4x32x64xbf16", "100x4x32x64xbf16", "2x1024xsi32")
    arguments = ", ".join(f"%a{at}: tensor<{shape}>" for at, shape in enumerate(shapes))
    graph = load(f"""func.func @main({arguments}) {{
        %0 = "ttnn.paged_scaled_dot_product_attention_decode"(%a0, %a1, %a2, %a3)
            : () -> tensor<{shapes[0]}>
    }}""")
    assert graph.ops[0].macs == (2 * 12) * (50 * 32) * (64 + 64)
    assert "whole cache" in graph.notes[0]


@pytest.mark.parametrize("text", [TTNN, table()])
def test_on_the_ane_images_get_their_axes_back_and_layouts_are_dropped(load, text):
    result = placesim.simulate(load(text), "ane", policy="ane")
    assert (result.ops[0].shape, result.ops[0].device) == ((2, 150, 200, 8), "ane")
    assert [op.duration_ms for op in result.ops[1:]] in ([], [0])
    assert "layouts that the file recorded for tenstorrent" in result.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(" "),
        table(" ").replace(" | ", "\t").replace("|", ""),
        table(inputs=3),
        as_json(),
    ],
    ids=["markdown", "pasted", "copied cells", "with a destination", "json"],
)
def test_a_table_in_every_form(load, text):
    graph = load(text)
    [op] = graph.ops
    assert (op.macs, op.dims.in_size, op.attrs["strides"]) == (CONV_MACS, (300, 400), (2, 2))
    assert [each.layout.memory for each in op.inputs] == ["dram", "system_memory"]
    layout = op.outputs[0].layout
    assert (layout.block, layout.shard_shape, layout.index_map) == ((32, 32), (1875, 1), MAP)
    assert (graph.structure, graph.warnings) == ("bag", ())


def test_older_tables_give_each_axis_an_attribute(load):
    older = {key: value for key, value in GEOMETRY.items() if "array" not in value}
    for name, size in {"kernel": 3, "padding": 1, "stride": 2}.items():
        older |= {f"{name}_height": f"{size} : i32", f"{name}_width": f"{size} : i32"}
    assert load(table(attributes=older)).ops[0].macs == CONV_MACS


def test_a_row_whose_attributes_contradict_its_shapes_is_skipped(load):
    wrong = table(attributes=GEOMETRY | {"batch_size": "1 : i32"}).splitlines()[-1]
    [gap] = load(table() + wrong).uncounted
    assert "line 7: its attributes give 30,000 output pixels" in gap.message


@pytest.mark.parametrize("text", [TTIR, TTNN, table()], ids=["ttir", "ttnn", "table"])
def test_damage_gives_a_graph_or_a_message(write, text):
    @given(damaged(text))
    def check(broken):
        assert survives(write(broken))

    check()
