"""What the readers of graphs do with files that are too big, wrong, or saved in another way."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from cann import unary
from helpers import EXAMPLE, blob, damaged, ints, mil, renumbered, survives, t
from placesim import PlacesimError
from tests.frontends.test_kernel_configs import SCALE
from tests.frontends.test_mlir import TORCH, vt
from tests.frontends.test_mlperf import report
from tests.frontends.test_stablehlo import GENERIC, MODULE
from tests.frontends.test_tenstorrent_files import TTNN

F = "tensor<4xf32>"
ADD = f"stablehlo.add %x, %x : {F}"
X = f"{t(1, 8, 10, 10)} x"


def function(name, *statements):
    lines = (f"%{at} = {each}\n" for at, each in enumerate(statements))
    return f"func.func @{name}(%x: {F}) -> {F} {{\n{''.join(lines)}return %0 : {F}\n}}\n"


def call(name):
    return f"call @{name}(%x) : ({F}) -> {F}"


def tower(levels, *leaf, width=2):
    """Each function calls the one below it `width` times."""
    above = (function(f"f{n + 1}", *[call(f"f{n}")] * width) for n in range(levels))
    return function("f0", *leaf) + "".join(above)


def pooled(strides):
    settings = f"kernel_sizes = {ints(1, 1)}, strides = tensor<fp32, [2]>([1, {strides}])"
    return mil(X, f"{t(1, 8, 10, 10)} out = max_pool({settings}, x = x)")


def log(op, arguments):
    return f"Operator: aten.{op}.default\ncnt: 1, (({arguments}), {{}})\n"


def program(*nodes, size=4):
    """As torch.export.save writes one. A node is (target, its operand, its result)."""

    def named(name):
        return {"as_tensor": {"name": name}}

    meta = {"dtype": 7, "sizes": [{"as_int": 2}, {"as_int": size}]}
    graph = {
        "inputs": [named("x"), named("w")],
        "outputs": [named(nodes[-1][2])],
        "nodes": [
            {
                "target": f"torch.ops.aten.{target}.default",
                "inputs": [{"name": "", "arg": named(each), "kind": 1} for each in operands],
                "outputs": [named(result)],
            }
            for target, operands, result in nodes
        ],
        "tensor_values": dict.fromkeys("xwyz", meta),
    }
    specs = [{"user_input": {}}, {"parameter": {"parameter_name": "fc.weight"}}]
    return json.dumps({"graph_module": {"graph": graph, "signature": {"input_specs": specs}}})


def archive(text, method=zipfile.ZIP_DEFLATED, stated_size=None):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as packed:
        packed.writestr(zipfile.ZipInfo("m/models/model.json"), text, method)
        packed.filelist[0].file_size = stated_size or len(text)
    return data.getvalue()


PROGRAM = program(("mul", "xw", "y"), ("relu", "y", "z"), size=2)
RELU = mil(X, f"{t(1, 8, 10, 10)} out = relu(x = x)")
SPLIT = (
    f"func.func @main(%x: {vt(200_000)}) {{\n%one = torch.constant.int 1\n"
    f"%0 = torch.aten.split.Tensor %x, %one : {vt(200_000)} -> !torch.list<vtensor>\nreturn\n}}"
)
REFUSED = {
    "ops once inlined": (tower(17, *[ADD] * 8), "line .*@f17 .* limit of 1,000,000 ops"),
    "text once inlined": (tower(14, f"{ADD} {' x' * 20_000}"), "limit of 536,870,912 characters"),
    "calls in a chain": (tower(50, ADD, width=1), "line .*over 50 calls deep"),
    "a chain that is met from its end": (
        tower(60, ADD, width=1) + function("main", *(call(f"f{n}") for n in range(61))),
        "line .*over 50 calls deep",
    ),
    "recursion through a declaration": (
        function("main", ADD, call("main_decl")),
        "line 3: the call of @main is recursive",
    ),
    "results without types": (
        function("main", ADD).replace("%0 =", "%0:99999 ="),
        "line 2: '99999' is not the number of its results",
    ),
    "parts of a split": (SPLIT, "line 3: .*limit of 100,000 parts"),
    "a long type": (
        function("main", f"stablehlo.abs %x : {'tuple<' * 1000}{'>' * 1000}"),
        "line 2: .*limit of 4,000 characters",
    ),
    "an undefined type": (
        function("main", "stablehlo.abs %x : !image"),
        "line 2: .*!image is used but never defined",
    ),
    "MLIR rank": (function("main", ADD).replace("4x", "1x" * 17), "line 1: .*rank 17"),
    "MIL rank": (mil(f"{t(*[1] * 17)} x", "fp16 out = relu(x = x)"), "'x' has rank 17"),
    "MIL statements": (RELU + ";" * 1_000_000, "limit of 1,000,000 statements"),
    "MIL values": (
        RELU.replace("= x)", f"= fp16({'[' * 99}1{']' * 99}))"),
        "line 4: nested too deeply: the limit is 100",
    ),
    "a MIL number": (pooled("9" * 21), "line 4: expected a value, found '9999"),
    "a stride of nan": (pooled("nan"), "line 4: max_pool: its 'strides' cannot be nan"),
    "a stride of -2": (pooled("-2"), "line 4: max_pool: its 'strides' cannot be -2"),
    "a stride of 0": (pooled("0"), "line 4: max_pool: its 'strides' cannot be 0"),
    "a parameter twice": (RELU.replace("x = x", "x = x, x = x"), "line 4: .*'x' is passed twice"),
    "a function twice": (
        RELU[:-2] + RELU[RELU.index("  func") :],
        "line 6: function 'main' is defined twice",
    ),
    "aten lists": (log("relu", "[" * 300 + "]" * 300 + ","), "line 2: .*not of the form"),
    "an aten number": (log("add", f"T([2], f16), 0x{'f' * 5000}"), r"line 2: .*limit of 2\^64"),
    "a text for a size": (log("repeat", f"T([{2**50}], f16), ['a']"), "line 2: its arguments"),
    "a dangling value": (archive(program(("relu", "q", "y"))), "'q' is used but never defined"),
    "a value twice": (archive(program(*[("relu", "w", "y")] * 2)), "'y' is defined twice"),
    "a size of nan": (archive(program(("relu", "x", "y"), size=float("nan"))), "'x' has a size"),
    "a negative size": (archive(program(("relu", "x", "y"), size=-1)), "'x' has a negative"),
    "deep JSON": (archive("[" * 100_000), "nested too deeply"),
    "an archive's size": (archive(PROGRAM, stated_size=2**29 + 1), "json is over .* 512 MiB"),
    "a false size": (archive(PROGRAM, stated_size=10), "damaged"),
    "bzip2": (archive(PROGRAM, zipfile.ZIP_BZIP2), "model.json is compressed in a way"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_limit_or_a_fault_is_named(write, cli, case):
    content, message = REFUSED[case]
    status, out, error = cli("inspect", write(content, "input"))
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert re.search(f"input: .*{message}", error)


def test_what_is_just_within_a_limit_is_read(load):
    assert len(load(tower(49, ADD, width=1)).ops) == 1
    assert len(load(RELU.replace("= x)", f"= fp16({'[' * 98}1{']' * 98}))")).ops) == 1


def test_regions_may_nest_to_any_depth(load):
    opening, closing = '"test.wrap"() ({\n', "}) : () -> ()\n"
    regions = f'"test.wrap"(%x) ({{\n{opening * 2000}{closing * 2000}}}) : ({F}) -> {F}'
    assert len(load(function("main", ADD, regions)).ops) == 2


def test_blocks_may_nest_up_to_the_limit(load):
    def nested(depth):
        return RELU.replace("= x)", f"= x) {'{ cond(pred = x) ' * depth}{'; }' * depth}")

    assert len(load(nested(98)).ops) == 1
    with pytest.raises(PlacesimError, match="nested too deeply"):
        load(nested(2000))


def test_a_followed_value_cannot_outgrow_its_type(load):
    one = t(1, dtype="int32")
    doubling = (f"{one} v{n + 1} = concat(values = (v{n}, v{n}))" for n in range(60))
    text = mil(f"{t('?')} x", f"{one} v0 = shape(x = x)", *doubling, outputs="v60")
    assert len(load(text, dims={"x.0": 3}).ops) == 61


def test_an_op_type_may_end_in_any_number_of_grads(load):
    assert load(unary("Grad" * 2000, "float16")).ops[0].kind == "unknown"


def test_a_layout_that_is_never_defined_is_named(load):
    text = function("main", ADD).replace("f32>", "f32, #ttnn_layout3>")
    assert "#ttnn_layout3" in load(text).warnings[0]


@pytest.mark.parametrize(
    ("name", "dims", "message"),
    [
        ("bert", {"layers": 1001}, "layers=1001: the limit is 1,000"),
        ("resnet18", {"size": 2**40}, r"'image' has more than 2\^60 elements"),
        ("whisper-tiny-encoder", {"batch": 2**40}, r"more than 2\^60 elements"),
        ("llama", {"seq": 2**40 + 1}, r"--dim seq: .* to 2\^40"),
    ],
)
def test_zoo_sizes(name, dims, message):
    with pytest.raises(PlacesimError, match=message):
        placesim.load(f"zoo:{name}", dims=dims)


@pytest.fixture(scope="module")
def made():
    """The module whose functions write ONNX models."""
    pytest.importorskip("onnx")
    import test_onnx

    return test_onnx


def test_onnx_names_that_repeat_or_recur(made):
    twice = {"x": [2], "again": made.info("x", [3])}
    assert "'x' is defined twice" in made.refusal([made.node("Relu", "x")], twice)
    calls = [made.node("F", "x", domain="mine")]
    looping = made.function("F", calls)
    assert "'F' calls itself" in made.refusal(calls, {"x": [1]}, functions=[looping])
    assert "'F' is defined twice" in made.refusal(calls, {"x": [1]}, functions=[looping] * 2)


def test_onnx_subgraphs_that_nest_too_deeply(made):
    model = made.onnx.ModelProto.FromString(made.WHOLE)
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    with pytest.raises(PlacesimError, match=r"nested too deeply|damaged"):
        made.read(model.SerializeToString())


TEXTS = {
    "mil": EXAMPLE.read_text(),
    "torch": TORCH,
    "stablehlo": MODULE,
    "generic": GENERIC,
    "ttnn": TTNN,
    "config": SCALE,
    "mlperf": json.dumps(report(), indent=1),
}
PAGE = """\
| Name | Size |
|---|---|
| net | 2 kB |
github.com (see the "notes
% of total :)
"A quote (
module of the week (
# The program (as exported):
"""
SAVED = {
    "bom and crlf": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16 in gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "blank lines": lambda text: text.replace("\n", "  \n\n"),
    "in a page": lambda text: f"{PAGE}{text}\n{PAGE}",
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", TEXTS)
def test_a_file_saved_in_another_way_is_the_same_graph(load, name, way):
    assert load(SAVED[way](TEXTS[name])) == load(TEXTS[name])


CONV = mil(
    X,
    f"{t(1, 4, 5, 5)} y = conv(strides = {ints(2, 2)}, weight = {blob(4, 8, 3, 3)}, x = x)",
    f"{t(1, 5, 5, 4)} out = transpose(perm = {ints(0, 2, 3, 1)}, x = y)",
)


@pytest.mark.parametrize("name", [name for name in TEXTS if name != "config"])
def test_a_changed_text_simulates_on_every_family_or_is_refused(write, name):
    text = CONV if name == "mil" else TEXTS[name]

    @settings(max_examples=30)
    @given(renumbered(text) | damaged(text))
    def check(changed):
        assert survives(write(changed, "input"))

    check()


def test_a_config_with_an_odd_number_simulates_on_ascend_or_is_refused(load):
    @settings(max_examples=30)
    @given(renumbered(SCALE))
    def check(changed):
        with contextlib.suppress(PlacesimError):
            graph = load(changed)
            assert len(placesim.simulate(graph, "ascend").ops) == len(graph.ops)

    check()


def test_a_changed_archive_simulates_on_every_family_or_is_refused(write):
    whole = archive(PROGRAM)
    assert [op.operator for op in placesim.load(write(whole)).ops] == ["mul", "relu"]

    @settings(max_examples=80)
    @given((renumbered(PROGRAM) | damaged(PROGRAM)).map(archive) | flipped(whole))
    def check(changed):
        assert survives(write(changed, "input"))

    check()


@st.composite
def flipped(draw, data):
    """The bytes cut off, or with one of them replaced."""
    at, byte = draw(st.integers(0, len(data) - 1)), draw(st.none() | st.integers(0, 255))
    return data[:at] if byte is None else data[:at] + bytes([byte]) + data[at + 1 :]


def test_a_changed_onnx_model_simulates_on_every_family_or_is_refused(write, made):
    nodes = [made.node("Conv", "x w", "c", strides=[2, 2]), made.node("Softmax", "c", axis=1)]
    whole = made.model(nodes, {"x": [1, 2, 6, 6]}, {"w": made.ones(2, 2, 1, 1)})

    @settings(max_examples=80)
    @given(flipped(whole))
    def check(changed):
        assert survives(write(changed, "input"))

    check()
