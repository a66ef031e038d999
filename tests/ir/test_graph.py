import networkx
import pytest

from placesim import Graph, Op, PlacesimError, Tensor
from placesim.ir import Layout


def tensor(name):
    return Tensor(name, (2, 8), "fp16")


def op(name, *inputs):
    return Op(name, "elementwise", "add", tuple(map(tensor, inputs)), (tensor(name),))


@pytest.mark.parametrize(
    ("shape", "dtype", "size_bytes"),
    [
        ((3, 5), "fp16", 30),
        ((3, 5), "int4", 8),
        ((3,), "uint3", 2),
        ((), "fp32", 4),
        ((0, 7), "fp32", 0),
        # Tenstorrent gives 1,088 and 576 bytes for a 32x32 tile.
        ((32, 32), "bfp8_b", 1088),
        ((32, 32), "bfp4_b", 576),
    ],
)
def test_tensor_sizes(shape, dtype, size_bytes):
    assert Tensor("x", shape, dtype).stored_bytes == size_bytes


def test_a_layout_pads_and_a_zero_stride_broadcasts():
    tiled = Tensor("x", (3, 33), "fp16", layout=Layout(block=(32, 32)))
    assert (tiled.logical_bytes, tiled.stored_bytes) == (198, 32 * 64 * 2)
    assert Tensor("x", (100, 4), "fp16", strides=(0, 1)).stored_bytes == 8


def test_a_gather_reads_only_the_rows_that_it_takes():
    table = Tensor("table", (1000, 64), "fp16", constant=True)
    index, row = Tensor("index", (1,), "int32"), Tensor("row", (1, 64), "fp16")
    gather = Op("g", "gather", "gather", (table, index), (row,))
    assert (gather.read_bytes, gather.written_bytes) == (128 + 4, 128)


def test_ops_are_put_in_an_order_that_can_run():
    graph = Graph("g", (op("c", "a", "b"), op("b", "a"), op("a", "x")), (tensor("x"),))
    assert [each.name for each in graph.ops] == ["a", "b", "c"]


def test_to_networkx():
    graph = Graph("g", (op("a", "x"), op("b", "a"), op("c", "a", "b")), (tensor("x"),))
    network = graph.to_networkx()
    assert set(network.edges) == {("a", "b"), ("a", "c"), ("b", "c")}
    assert network.edges["a", "c"] == {"tensors": ("a",), "bytes": 32}
    assert network.nodes["b"]["flops"] == 16
    assert networkx.dag_longest_path(network) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ((op("a", "b"), op("b", "a")), "cycle: a -> b -> a"),
        ((op("a", "a"),), "cycle: a -> a"),
        ((op("a", "ghost"),), "'ghost' is used"),
        ((op("a", "x"), op("a", "x")), "two ops are named 'a'"),
        ((), "no ops"),
    ],
)
def test_bad_graphs(ops, message):
    with pytest.raises(PlacesimError, match=message):
        Graph("g", ops, (tensor("x"),))
