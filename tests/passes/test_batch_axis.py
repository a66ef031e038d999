"""`--dim batch` and `--dim INPUT.AXIS`, against PyTorch's own exports at the other size."""

import json
import pickle
import re
import warnings

import pytest

import placesim
from placesim import PlacesimError

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")
nn, zeros = torch.nn, torch.zeros


class Net(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, *args):
        return self.run(*self.layers, *args)


def tokens(*shape):
    return zeros(shape, dtype=torch.int64)


def flags(*shape):
    return zeros(shape, dtype=torch.bool)


def encoder(**options):
    return nn.TransformerEncoderLayer(32, 4, 48, **options)


def towers(join):
    return Net(lambda f, g, x, y: join(f(x), g(y)), nn.Linear(32, 16), nn.Linear(24, 16))


def transformer(**options):
    return nn.Transformer(32, 4, 1, 1, 48, **options)


def masked(layer):
    return Net(lambda f, x, mask, padding: f(x, mask, padding), layer)


def stateful(layer):
    return Net(lambda f, x, h, c: f(x, (h, c)), layer)


def attending(f, query, memory):
    return f(query, memory, memory)[0]


# Each model has a function that builds it, and one that gives its inputs at a batch size.
MODELS = {
    "encoder": (encoder, lambda b: [zeros(12, b, 32)]),
    "encoder, batch first": (lambda: encoder(batch_first=True), lambda b: [zeros(b, 12, 32)]),
    "masks": (lambda: masked(encoder()), lambda b: [zeros(12, b, 32), flags(12, 12), flags(b, 12)]),
    "masks, batch first": (
        lambda: masked(encoder(batch_first=True)),
        lambda b: [zeros(b, 12, 32), flags(12, 12), flags(b, 12)],
    ),
    "encoder-decoder": (transformer, lambda b: [zeros(12, b, 32), zeros(7, b, 32)]),
    "encoder-decoder, batch first": (
        lambda: transformer(batch_first=True),
        lambda b: [zeros(b, 12, 32), zeros(b, 7, 32)],
    ),
    "cross-attention": (
        lambda: Net(attending, nn.MultiheadAttention(32, 4)),
        lambda b: [zeros(7, b, 32), zeros(12, b, 32)],
    ),
    "lstm": (lambda: nn.LSTM(32, 16), lambda b: [zeros(12, b, 32)]),
    "lstm, batch first": (lambda: nn.LSTM(32, 16, batch_first=True), lambda b: [zeros(b, 12, 32)]),
    "gru, two ways": (lambda: nn.GRU(32, 16, 2, bidirectional=True), lambda b: [zeros(12, b, 32)]),
    "states": (
        lambda: stateful(nn.LSTM(32, 16, 2)),
        lambda b: [zeros(12, b, 32), zeros(2, b, 16), zeros(2, b, 16)],
    ),
    "states, batch first": (
        lambda: stateful(nn.LSTM(32, 16, batch_first=True)),
        lambda b: [zeros(b, 12, 32), zeros(1, b, 16), zeros(1, b, 16)],
    ),
    "tokens": (
        lambda: nn.Sequential(nn.Embedding(50, 32), encoder(), nn.Linear(32, 50)),
        lambda b: [tokens(12, b)],
    ),
    "last step": (
        lambda: Net(lambda f, g, x: g(f(x)[0][-1]), nn.LSTM(32, 16), nn.Linear(16, 5)),
        lambda b: [zeros(12, b, 32)],
    ),
    "towers apart": (lambda: towers(lambda x, y: (x, y)), lambda b: [zeros(b, 32), zeros(b, 24)]),
    "towers added": (lambda: towers(torch.add), lambda b: [zeros(b, 32), zeros(b, 24)]),
    "towers paired": (lambda: towers(lambda x, y: x @ y.T), lambda b: [zeros(b, 32), zeros(b, 24)]),
    "time step": (
        lambda: Net(lambda f, g, x, t: f(x) + g(t[:, None]), nn.Linear(32, 16), nn.Linear(1, 16)),
        lambda b: [zeros(b, 32), zeros(b)],
    ),
    "image and text": (
        lambda: Net(
            lambda f, g, image, text: torch.cat([f(image).mean((2, 3)), g(text)[0][-1]], 1),
            nn.Conv2d(3, 8, 3),
            nn.LSTM(32, 16),
        ),
        lambda b: [zeros(b, 3, 10, 10), zeros(12, b, 32)],
    ),
}


@pytest.fixture
def export(tmp_path):
    """Return a function that saves a module. `dynamic` names some axes of each input."""

    def save(ending, module, inputs, dynamic=None):
        path = tmp_path / f"model{len(list(tmp_path.iterdir()))}.{ending}"
        with warnings.catch_warnings(action="ignore"):
            if ending == "pt2":
                shapes = torch.export.ShapesCollection()
                for tensor, axes in zip(inputs, dynamic or (), strict=False):
                    shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
                program = torch.export.export(module.eval(), tuple(inputs), dynamic_shapes=shapes)
                torch.export.save(program, path)
            else:
                pytest.importorskip("onnx")
                names = list("xyz"[: len(inputs)])
                axes = dict(zip(names, dynamic or (), strict=False))
                options = {"input_names": names, "dynamic_axes": axes, "dynamo": False}
                torch.onnx.export(
                    Net(lambda f, *x: f(*x), module).eval(), tuple(inputs), path, **options
                )
        return path

    return save


def work(graph):
    """Return the shapes at both ends of a graph, and the FLOPs of each kind of op."""
    return [each.shape for each in (*graph.inputs, *graph.outputs)], placesim.inspect(graph).flops


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
@pytest.mark.parametrize("name", MODELS)
def test_a_new_batch_equals_an_export_at_that_batch(export, name, ending):
    build, inputs = MODELS[name]
    paths = {batch: export(ending, build(), inputs(batch)) for batch in (1, 2, 8)}
    for old, new in ((1, 8), (2, 8), (8, 1)):
        assert work(placesim.load(paths[old], dims={"batch": new})) == work(
            placesim.load(paths[new])
        )


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
@pytest.mark.parametrize(
    "build", [lambda: nn.TransformerEncoderLayer(256, 4), lambda: nn.LSTM(256, 256)]
)
def test_a_stock_layer_takes_the_time_of_a_real_export(cli, export, ending, build):
    one, eight = (export(ending, build(), [zeros(64, batch, 256)]) for batch in (1, 8))
    moved, real = (
        json.loads(cli("simulate", *args, "--hw", "cpu", "--json")[1])["latency_ms"]
        for args in ((one, "--dim", "batch=8"), (eight,))
    )
    assert moved == pytest.approx(real, rel=1e-3)


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_the_sequence_of_a_sequence_first_model_is_its_first_axis(export, ending):
    short, long = (export(ending, encoder(), [zeros(steps, 2, 32)]) for steps in (12, 20))
    assert work(placesim.load(short, dims={"seq": 20})) == work(placesim.load(long))


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
@pytest.mark.parametrize("dynamic", [[{0: "a"}, {0: "b"}], None])
def test_the_batch_moves_in_every_input(export, ending, dynamic):
    model = Net(lambda f, g, x, y: (f(x), g(y)), nn.Linear(64, 64), nn.Linear(64, 64))
    path = export(ending, model, [zeros(2, 64), zeros(2, 64)], dynamic)
    assert placesim.inspect(placesim.load(path, dims={"batch": 32})).flops["matmul"] == (
        2 * 2 * 32 * 64 * 64
    )


def test_the_shared_model_of_two_inputs(data):
    graph = placesim.load(data / "cases/verdicts/two_batch.pt2", dims={"batch": 32})
    assert placesim.inspect(graph).flops["matmul"] == 524_288


@pytest.mark.parametrize("axes", [{0: "T"}, {1: "N"}, {0: "T", 1: "N"}])
def test_a_dynamic_sequence_is_not_taken_for_the_batch(export, axes):
    path = export("pt2", encoder(), [zeros(12, 2, 32)], [axes])
    real = placesim.load(export("pt2", encoder(), [zeros(12, 8, 32)]))
    assert work(placesim.load(path, dims={"batch": 8})) == work(real)
    moved = placesim.Scenario(placesim.load(path), "cpu").set(batch=8).simulate()
    assert moved.latency_ms == pytest.approx(placesim.simulate(real, "cpu").latency_ms)


def test_a_dynamic_sequence_without_a_size_is_asked_for(export):
    path = export("onnx", nn.LSTM(32, 16), [zeros(12, 1, 32)], [{0: "T"}])
    with pytest.raises(PlacesimError, match="Give --dim T=N"):
        placesim.load(path, dims={"batch": 8})
    real = placesim.load(export("onnx", nn.LSTM(32, 16), [zeros(20, 8, 32)]))
    assert work(placesim.load(path, dims={"batch": 8, "T": 20})) == work(real)


def test_a_later_batch_reaches_a_dimension_of_another_name(export):
    path = export("onnx", nn.LSTM(32, 16), [zeros(12, 1, 32)], [{0: "T", 1: "N"}])
    moved = placesim.Scenario(placesim.load(path, dims={"T": 12, "N": 1}), "cpu").set(batch=8)
    real = placesim.load(path, dims={"T": 12, "N": 8})
    assert moved.simulate().latency_ms == placesim.simulate(real, "cpu").latency_ms


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_an_ambiguous_batch_is_refused_and_can_be_named_everywhere(cli, export, ending):
    one, eight = (export(ending, nn.Linear(32, 16), [zeros(12, n, 32)]) for n in (1, 8))
    graph, real = placesim.load(one), placesim.load(eight)
    key = f"{graph.inputs[0].name}.1"
    status, _, error = cli("inspect", one, "--dim", "batch=8")
    assert (status, error.count("\n")) == (2, 1)
    assert f"--dim {key}=N" in error
    expected = pytest.approx(placesim.simulate(real, "cpu").latency_ms)
    _, printed, _ = cli("simulate", one, "--hw", "cpu", "--dim", f"{key}=8", "--json")
    assert json.loads(printed)["latency_ms"] == expected
    assert placesim.Scenario(graph, "cpu").set({key: 8}).simulate().latency_ms == expected
    _, printed, _ = cli("sweep", one, "--hw", "cpu", "--vary", f"{key}=1,8", "--json")
    assert json.loads(printed)["rows"][1]["latency_ms"] == expected


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_the_steps_of_an_unrolled_loop_are_not_taken_for_the_batch(export, ending):
    model = Net(lambda f, x: f(x[2] + f(x[1] + f(x[0]))), nn.Linear(32, 32))
    two, eight = (export(ending, model, [zeros(3, n, 32)]) for n in (2, 8))
    with pytest.raises(PlacesimError, match="Name the axis"):
        placesim.load(two, dims={"batch": 8})
    key = f"{placesim.load(two).inputs[0].name}.1"
    assert work(placesim.load(two, dims={key: 8})) == work(placesim.load(eight))


def test_towers_of_different_batches_are_named_one_by_one(export):
    model = towers(lambda x, y: x @ y.T)
    path = export("onnx", model, [zeros(2, 32), zeros(5, 24)])
    with pytest.raises(PlacesimError, match=r"--dim .\.0=N or --dim .\.0=N"):
        placesim.load(path, dims={"batch": 8})
    real = placesim.load(export("onnx", model, [zeros(8, 32), zeros(3, 24)]))
    assert work(placesim.load(path, dims={"x.0": 8, "y.0": 3})) == work(real)


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ({"x.7": 2}, "unknown dimension 'x.7'"),
        ({"x.1": 2}, "weights fix"),
        ({"x.0": 4, "y.0": 6}, "Give sizes that agree"),
    ],
)
def test_an_axis_that_cannot_be_set_is_refused(export, dims, cause):
    path = export("onnx", towers(torch.add), [zeros(2, 32), zeros(2, 24)])
    with pytest.raises(PlacesimError, match=cause):
        placesim.load(path, dims=dims)


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_a_loaded_model_outlives_its_file_and_keeps_no_weights(export, ending):
    path, other = (export(ending, nn.Linear(512, n), [zeros(2, 512)], [{0: "n"}]) for n in (512, 8))
    expected = placesim.simulate(placesim.load(path, dims={"batch": 8}), "cpu")
    scenario = placesim.Scenario(placesim.load(path, dims={"batch": 2}), "cpu")
    assert len(pickle.dumps(scenario)) < path.stat().st_size / 20
    path.write_bytes(other.read_bytes())
    assert scenario.set(batch=8).simulate() == expected
    path.unlink()
    assert pickle.loads(pickle.dumps(scenario)).set(batch=8).simulate() == expected


def test_an_input_axis_and_a_run_time_size_are_set_together(export):
    model = Net(
        lambda f, g, x, y: (f(x), g(y.nonzero().float())), nn.Linear(32, 16), nn.Linear(1, 8)
    )
    path = export("onnx", model, [zeros(12, 1, 32), torch.ones(100)])
    graph = placesim.load(path, dims={"x.1": 8})
    [name] = re.findall(r"--dim (\S+)=N", graph.uncounted[0].fix)
    both = placesim.load(path, dims={"x.1": 8, name: 40})
    assert sum(op.macs for op in both.ops) == 12 * 8 * 32 * 16 + 40 * 8
    path.unlink()
    assert not placesim.Scenario(graph, "cpu").set({"x.1": 4}).simulate().complete
    later = placesim.Scenario(graph, "cpu").set({name: 40}).simulate()
    assert (later.complete, later.latency_ms) == (True, placesim.simulate(both, "cpu").latency_ms)
