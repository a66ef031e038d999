"""The graphs that tt-mlir and a tuned port hand to TT-NN."""

import os
from collections import Counter
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from placesim.hardware import load_profile
from placesim.ir import Tensor
from placesim.ir.folding import fold
from placesim.lowering.conversion import convert_patterns
from placesim.targets.tenstorrent import Tenstorrent
from spelling import Spelling

SWAP = (0, 2, 1, 3)
DATA = Path(os.environ.get("PLACESIM_DATA", "../shared")) / "data" / "tenstorrent"
PARAMETER = "{ttcore.argument_type = #ttcore.argument_type<parameter>}"
SMALL_LLAMA = {"layers": 1, "width": 256, "heads": 4, "kv_heads": 2, "ffn": 512, "vocab": 1024}


@cache
def make_target(lowering, *fused):
    overrides = {f"runtime.fusions.{name}": "fused" for name in fused}
    return Tenstorrent(load_profile("tt-n150", overrides={"rules.lowering": lowering, **overrides}))


def convert(graph, lowering, *fused):
    """Return a converted graph, which `replace` has checked as it would a file's."""
    return replace(convert_patterns(graph, make_target(lowering, *fused)))


def build(spell, *shape):
    net = Spelling()
    results = spell(net, net.tensor(*shape))
    return net.graph("net", results if isinstance(results, tuple) else [results])


def read_ttir(tmp_path, arguments, result, *lines):
    body = "\n".join(lines)
    last = lines[-1].split()[0]
    text = f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn {last} : {result}\n}}"
    (path := tmp_path / "net.mlir").write_text(f"module {{\n{text}\n}}")
    return placesim.load(path)


def count_tiles(shape):
    *outer, rows, columns = (1, 1, *shape)
    return prod(outer) * -(-rows // 32), columns


def list_work(graph):
    """Return the operators, less the reshapes that leave each tile as it is."""
    return [
        op.operator
        for op in graph.ops
        if op.kind != "view" or count_tiles(op.inputs[0].shape) != count_tiles(op.outputs[0].shape)
    ]


def find_ops(graph, operator):
    return [op for op in graph.ops if op.operator == operator]


def load_decode_step(batch=32, context=64, **sizes):
    dims = {**SMALL_LLAMA, "batch": batch, "context": context, **sizes}
    return placesim.load("zoo:llama-3.2-1b-decode", dims=dims)


def attend(net, x, heads=(4, 4, 4), size=64, biases=(True,) * 3, normed=False):
    batch, length, width = x.shape
    parts = []
    for at, (count, has_bias) in enumerate(zip(heads, biases, strict=True)):
        part = net.linear(
            x, net.weight(count * size, width), *[net.weight(count * size)] * has_bias
        )
        part = net.reshape(part, shape=(batch, length, count, size))
        part = net.rms_norm(part, net.weight(size), axes=(-1,)) if normed and at < 2 else part
        parts.append(net.transpose(part, perm=SWAP))
    y = net.transpose(net.scaled_dot_product_attention(*parts), perm=SWAP)
    return net.reshape(y, shape=(batch, length, heads[0] * size))


def spell_attention(net, query, keys, mask=lambda scores: scores):
    scores = mask(net.matmul(query, net.transpose(keys, perm=(0, 1, 3, 2))))
    return net.matmul(net.softmax(scores, axis=-1), keys)


def gate(net, x):
    width = x.shape[-1]
    y = net.rms_norm(x, net.weight(width), axes=(-1,))
    y = net.mul(
        net.silu(net.linear(y, net.weight(96, width))), net.linear(y, net.weight(96, width))
    )
    return net.sum(x, net.linear(y, net.weight(width, 96)))


# ---- A tuned port ----


def test_a_tuned_decode_layer_has_the_kernels_of_the_vendors():
    # The run llama3.1-8b_wh_decode_b32 of tt-metal's autoports, less its one change of layout.
    layer = """rms_norm linear split_heads rotary_embedding rotary_embedding cache_update
    cache_update scaled_dot_product_attention merge_heads linear add rms_norm linear linear mul
    linear"""
    graph = convert(load_decode_step(), "tuned")
    assert list_work(graph) == ["gather", *layer.split(), "rms_norm", "linear"]
    [attention] = find_ops(graph, "scaled_dot_product_attention")
    assert [each.shape for each in attention.inputs] == [(1, 32, 4, 64), *[(32, 2, 64, 64)] * 2]
    assert graph.outputs[0].shape == (1, 32, 1024)


def test_a_tuned_port_folds_a_batch_of_single_rows_in_ttir(tmp_path):
    x, weight, y = "tensor<32x1x64xbf16>", "tensor<64x96xbf16>", "tensor<32x1x96xbf16>"
    graph = read_ttir(
        tmp_path,
        f"%x: {x}, %w: {weight} {PARAMETER}",
        y,
        f'%0 = "ttir.matmul"(%x, %w) : ({x}, {weight}) -> {y}',
    )
    rows = [convert(graph, each).ops[0].dims.m for each in ("tuned", "tt-mlir", "plain")]
    assert rows == [32, 1, 1]


@pytest.mark.parametrize("options", [{"biases": (True, False, True)}, {"normed": True}])
def test_only_a_tuned_port_joins_projections_that_differ(options):
    graph = build(lambda net, x: attend(net, x, **options), 2, 64, 256)
    tuned, compiled = (Counter(list_work(convert(graph, each))) for each in ("tuned", "tt-mlir"))
    assert (tuned["linear"], tuned["split_heads"], tuned["transpose"]) == (1, 1, 0)
    assert (compiled["linear"], compiled["split_heads"], compiled["transpose"]) == (3, 0, 3)


def test_a_tuned_whisper_layer_has_no_permute_and_no_scale():
    graph = convert(placesim.load("zoo:whisper-tiny-encoder"), "tuned")
    counts = Counter(list_work(graph))
    # The one permute is of the convs' result.
    assert (counts["split_heads"], counts["transpose"], counts["mul"]) == (4, 1, 0)


def test_a_tuned_port_writes_a_growing_cache_in_place():
    def spell(net, new):
        cache = net.concat(net.tensor(4, 2, 63, 64), net.relu(new), axis=2)
        return net.scaled_dot_product_attention(net.tensor(4, 2, 1, 64), cache, cache), cache

    graph = build(spell, 4, 2, 1, 64)
    assert list_work(convert(graph, "tuned"))[1] == "cache_update"
    assert list_work(convert(graph, "tt-mlir"))[1] == "concat"


def test_heads_that_an_export_passes_as_queries_are_a_decode_step():
    def spell(net, x):
        cache, grouped = net.tensor(32, 2, 64, 64), net.reshape(net.relu(x), shape=(32, 2, 4, 64))
        return net.reshape(net.scaled_dot_product_attention(grouped, cache, cache), shape=(32, 512))

    graph = convert(build(spell, 32, 8, 1, 64), "tuned")
    assert list_work(graph) == ["relu", "scaled_dot_product_attention", "merge_heads"]
    assert graph.ops[1].inputs[0].shape == (1, 32, 8, 64)


@pytest.mark.parametrize(("is_sum_read", "work"), [(False, []), (True, ["add"])])
def test_a_norm_adds_the_residual_unless_the_sum_is_needed(is_sum_read, work):
    def spell(net, x):
        total = net.sum(x, net.tensor(8, 64))
        return net.layer_norm(total, net.weight(64), axes=(-1,)), *[total] * is_sum_read

    assert list_work(convert(build(spell, 8, 64), "tuned")) == [*work, "layer_norm"]


@pytest.mark.parametrize(("lowering", "groups"), [("tuned", 2), ("tt-mlir", 4)])
def test_only_a_tuned_port_fuses_a_relu_onto_a_matmul_or_an_add(lowering, groups):
    def spell(net, x):
        return net.relu(net.sum(x, net.relu(net.linear(x, net.weight(64, 64)))))

    graph = convert(build(spell, 32, 64), lowering)
    assert len(make_target(lowering).fuse(graph, ["tensix"] * len(graph.ops))) == groups


def test_an_entry_that_the_user_sets_holds_for_a_tuned_port_too():
    overrides = {"rules.lowering": "tuned", "runtime.fusions.folded_rows": "as_written"}
    target = Tenstorrent(load_profile("tt-n150", overrides=overrides))
    assert convert_patterns(load_decode_step(), target).outputs[0].shape == (32, 1, 1024)


# ---- tt-mlir ----


def test_the_compiler_reshapes_only_where_an_mlp_starts_and_ends():
    def spell(net, x):
        return net.linear(gate(net, gate(net, x)), net.weight(128, 64))

    graph = convert(build(spell, 32, 1, 64), "tt-mlir")
    reshapes = [op.outputs[0].shape for op in find_ops(graph, "reshape")]
    assert reshapes == [(32, 64), (32, 1, 128)]


@pytest.mark.parametrize(("later", "rows"), [((), (32, 1)), (("reshaped_numbers",), (32,))])
def test_a_number_keeps_a_reshape_above_it(later, rows):
    def spell(net, x):
        return net.tanh(net.real_div(net.linear(x, net.weight(128, 64)), 30))

    graph = convert(build(spell, 32, 1, 64), "tt-mlir", *later)
    assert find_ops(graph, "tanh")[0].inputs[0].shape == (*rows, 128)


@pytest.mark.parametrize("is_shifted", [False, True])
def test_the_compiler_misses_a_norm_whose_weight_is_computed_in_fp32(tmp_path, is_shifted):
    half, wide, mean = "tensor<32x64xbf16>", "tensor<32x64xf32>", "tensor<32x1xf32>"
    weight, wide_weight, number = "tensor<64xbf16>", "tensor<64xf32>", "tensor<1xf32>"
    graph = read_ttir(
        tmp_path,
        f"%x: {half}, %w: {weight} {PARAMETER}",
        half,
        f'%one = "ttir.constant"() <{{value = dense<1.0> : {number}}}> : () -> {number}',
        f'%eps = "ttir.constant"() <{{value = dense<1.0e-6> : {number}}}> : () -> {number}',
        f'%0 = "ttir.typecast"(%w) : ({weight}) -> {wide_weight}',
        f'%1 = "ttir.add"(%0, %one) : ({wide_weight}, {number}) -> {wide_weight}',
        f'%2 = "ttir.typecast"(%x) : ({half}) -> {wide}',
        f'%3 = "ttir.multiply"(%2, %2) : ({wide}, {wide}) -> {wide}',
        f'%4 = "ttir.mean"(%3) <{{dim_arg = [1 : i32], keep_dim = true}}> : ({wide}) -> {mean}',
        f'%5 = "ttir.add"(%4, %eps) : ({mean}, {number}) -> {mean}',
        f'%6 = "ttir.rsqrt"(%5) : ({mean}) -> {mean}',
        f'%7 = "ttir.multiply"(%2, %6) : ({wide}, {mean}) -> {wide}',
        f'%8 = "ttir.multiply"(%7, %{int(is_shifted)}) : ({wide}, {wide_weight}) -> {wide}',
        f'%9 = "ttir.typecast"(%8) : ({wide}) -> {half}',
    )
    assert ("rms_norm" not in list_work(convert(graph, "tt-mlir"))) == is_shifted


def test_no_reshape_passes_a_layer_norm():
    def spell(net, x):
        x = net.layer_norm(net.linear(x, net.weight(64, 64)), net.weight(64), axes=(-1,))
        return net.linear(x, net.weight(64, 64))

    work = list_work(convert(build(spell, 2, 40, 64), "tt-mlir"))
    assert work == ["reshape", "linear", "reshape", "layer_norm", "reshape", "linear", "reshape"]


@pytest.mark.parametrize(("kv_heads", "columns"), [(4, [768]), (2, [256, 256])])
def test_the_compiler_joins_only_keys_and_values_of_grouped_attention(kv_heads, columns):
    graph = build(lambda net, x: attend(net, x, (4, kv_heads, kv_heads)), 1, 64, 256)
    graph = convert(graph, "tt-mlir")
    assert [op.dims.n for op in find_ops(graph, "linear")] == columns
    assert len(find_ops(graph, "split_heads")[0].inputs) == len(columns)


@pytest.mark.parametrize(("batch", "merges"), [(32, 1), (8, 0)])
def test_the_compiler_permutes_a_decode_step(batch, merges):
    counts = Counter(list_work(convert(load_decode_step(batch), "tt-mlir")))
    # Queries, keys and values go to the decode layout, and a result that is not merged comes back.
    assert (counts["transpose"], counts["merge_heads"]) == (4 - merges, merges)
    # Each user has a position of its own, which rotary_embedding does not take.
    assert (counts["split_heads"], counts["rotary_embedding"], counts["tile"]) == (0, 0, 1)


def test_a_later_compiler_splits_a_decode_step_in_one_kernel():
    graph = build(attend, 32, 1, 256)
    work = list_work(convert(graph, "tt-mlir", "any_shared_lhs", "any_split_qkv"))
    assert (work.count("linear"), work.count("split_heads")) == (1, 1)
    assert list_work(convert(graph, "tt-mlir")).count("linear") == 3


@pytest.mark.parametrize(("queries", "keys", "is_fused"), [(1, 64, 1), (1, 33, 0), (7, 33, 1)])
def test_a_decode_attention_is_fused_only_for_whole_chunks_of_keys(queries, keys, is_fused):
    graph = build(
        lambda net, x: spell_attention(net, x, net.tensor(2, 4, keys, 64)), 2, 4, queries, 64
    )
    assert len(find_ops(convert(graph, "tt-mlir"), "scaled_dot_product_attention")) == is_fused


def test_the_compiler_fuses_no_attention_whose_mask_is_a_select():
    def spell(net, x):
        keep = net.tensor(1, 1, 64, 64, dtype="bool")
        return spell_attention(net, x, x, lambda scores: net.select(keep, scores, -1e4))

    graph = build(spell, 1, 4, 64, 64)
    assert "softmax" in list_work(convert(graph, "tt-mlir"))
    assert list_work(convert(graph, "tuned")) == ["scaled_dot_product_attention"]


def test_the_compiler_pads_heads_that_are_no_whole_tiles():
    graph = build(lambda net, x: net.scaled_dot_product_attention(x, x, x), 1, 4, 64, 40)
    *pads, attention, cut = convert(graph, "tt-mlir").ops
    assert [op.outputs[0].shape[-1] for op in (*pads, attention, cut)] == [64, 64, 64, 64, 40]


@pytest.mark.parametrize("is_reshaped", [False, True])
def test_a_reshaped_number_hides_a_relu_from_the_compiler(tmp_path, is_reshaped):
    x, one, scalar = "tensor<32x64xbf16>", "tensor<1x1xbf16>", "tensor<bf16>"
    zero = [f'%1 = "ttir.constant"() <{{value = dense<0.0> : {one}}}> : () -> {one}']
    if is_reshaped:
        zero = [
            f'%0 = "ttir.constant"() <{{value = dense<0.0> : {scalar}}}> : () -> {scalar}',
            f'%1 = "ttir.reshape"(%0) <{{shape = [1 : i32, 1 : i32]}}> : ({scalar}) -> {one}',
        ]
    maximum = f'%2 = "ttir.maximum"(%x, %1) : ({x}, {one}) -> {x}'
    graph = read_ttir(tmp_path, f"%x: {x}", x, *zero, maximum)
    assert list_work(convert(graph, "tt-mlir")) == ["maximum" if is_reshaped else "relu"]
    assert list_work(convert(graph, "tt-mlir", "reshaped_numbers")) == ["relu"]


@pytest.mark.parametrize(("lowering", "work"), [("tt-mlir", ["mul", "tanh"]), ("tuned", ["tanh"])])
def test_only_a_tuned_port_drops_a_multiply_by_one(lowering, work):
    graph = build(lambda net, x: net.tanh(net.mul(x, 1)), 32, 64)
    assert list_work(convert(graph, lowering)) == work


def list_moves(graph, lowering):
    overrides = {"rules.lowering": lowering}
    sequences = placesim.simulate(graph, "tt-n150", overrides=overrides).run.program.sequences
    kernels = (
        each.kernel for sequence in sequences for each in sequence.launches if not each.is_view
    )
    return [each for each in kernels if each in ("permute", "transpose")]


@pytest.mark.parametrize(("lowering", "permutes"), [("tuned", 0), ("tt-mlir", 4)])
def test_tokens_become_an_image_for_nothing_only_in_a_tuned_port(lowering, permutes):
    def spell(net, x):
        image = net.reshape(net.transpose(x, perm=(0, 2, 1)), shape=(1, 32, 32, 32))
        image = net.conv(image, net.weight(32, 32, 3, 3), pad=(1,) * 4)
        tokens = net.transpose(net.reshape(image, shape=(1, 32, 1024)), perm=(0, 2, 1))
        return net.layer_norm(tokens, net.weight(32), axes=(-1,))

    assert len(list_moves(build(spell, 1, 1024, 32), lowering)) == permutes


# ---- Every lowering ----


@st.composite
def draw_layers(draw):
    """Draw a stack of attentions, MLPs, norms and regroupings of rows."""
    net = Spelling()
    batch, length = draw(st.sampled_from([1, 2, 32])), draw(st.sampled_from([1, 7, 32]))
    x, returned = net.tensor(batch, length, 64), []
    for step in draw(st.lists(st.integers(0, 5), min_size=1, max_size=5)):
        if step == 0:
            heads, size = draw(st.sampled_from([((2, 2, 2), 32), ((2, 1, 1), 32), ((4, 4, 4), 16)]))
            x = attend(
                net, x, heads, size, draw(st.tuples(*[st.booleans()] * 3)), draw(st.booleans())
            )
        elif step == 1:
            x = gate(net, x)
        elif step == 2:
            x = net.layer_norm(net.sum(x, net.weight(length, 64)), net.weight(64), axes=(-1,))
        elif step == 3:
            rows = net.softmax(net.reshape(x, shape=(batch * length, 64)), axis=1)
            x = net.reshape(rows, shape=x.shape)
        elif step == 4:
            x = net.concat(*net.split(x, axis=2, num_splits=2)[::-1], axis=2)
        else:
            x = net.mul(x, net.reduce_mean(x, axes=(2,), keep_dims=True))
        returned += [x] * draw(st.booleans())
    return net.graph("net", list(dict.fromkeys([*returned, x])))


@settings(max_examples=60, derandomize=True)
@given(draw_layers(), st.sampled_from(["tt-mlir", "tuned"]))
def test_a_lowering_keeps_the_work_and_gives_each_tensor_one_shape(graph, lowering):
    converted = convert(graph, lowering)
    assert sum(op.macs for op in converted.ops) == sum(op.macs for op in graph.ops)
    assert [(t.name, t.elements) for t in converted.outputs] == [
        (t.name, t.elements) for t in graph.outputs
    ]
    held: dict[str, Tensor] = {each.name: each for each in converted.inputs}
    for op in converted.ops:
        assert all(each.constant or held[each.name] == each for each in op.inputs)
        held |= {each.name: each for each in op.outputs}
    assert all(held[each.name] == each for each in converted.outputs)
    assert lowering == "tuned" or converted.outputs == graph.outputs


@pytest.mark.parametrize("lowering", ["tt-mlir", "tuned"])
def test_repeated_layers_are_converted_alike(lowering):
    graph = load_decode_step(layers=14)
    folded = convert_patterns(fold(graph), make_target(lowering))
    counts = Counter()
    for op, count in zip(folded.ops, folded.counts, strict=True):
        counts[op.operator] += count
    assert folded.repeats
    assert counts == Counter(op.operator for op in convert(graph, lowering).ops)


@pytest.mark.parametrize("lowering", ["tt-mlir", "plain", "tuned"])
def test_each_rewrite_and_fusion_is_an_entry_of_the_table(lowering):
    target = make_target(lowering)
    assert {each.name for each in (*target.rewrites, *target.fusions)} <= target.fusion_modes.keys()


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the vendors' files")
@pytest.mark.parametrize("model", ["resnet50_bs8", "vovnet"])
def test_the_compiler_left_as_many_convs_and_activations(model):
    compiled = Counter(op.operator for op in placesim.load(DATA / f"ttnn/{model}.mlir.gz").ops)
    graph = convert(placesim.load(DATA / f"ttir/{model}.mlir.gz"), "tt-mlir")
    groups = make_target("tt-mlir").fuse(graph, ["tensix"] * len(graph.ops))
    ours = Counter(group.head.operator for group in groups)
    operators = ("conv", "relu", "add", "max_pool", "concat", "sigmoid_hard")
    assert [ours[each] for each in operators] == [compiled[each] for each in operators]


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the vendors' files")
def test_scales_are_folded_into_a_conv_across_a_permute():
    graph = convert(placesim.load(DATA / "ttir/resnet_hf.mlir.gz"), "tt-mlir")
    assert (len(find_ops(graph, "mul")), len(find_ops(graph, "add"))) == (0, 16)
