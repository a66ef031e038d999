"""Tiles, pages, shards and banks, and the allocator."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from placesim.targets.tenstorrent.memory.allocator import Allocator, Bank
from placesim.targets.tenstorrent.storage import MemoryConfig, TensorSpec, tile_bytes
from tt import N150, P150


def allocate(allocator, name, tensor):
    size_bytes, memory = tensor.storage(allocator.chip)
    allocator.banks[memory].allocate(name, size_bytes)
    return allocator.check_tensor("op", name, tensor)


def test_the_bytes_of_a_tile():
    # tt_backend_api_types.hpp of tt-metal
    sizes = {"fp32": 4096, "bf16": 2048, "uint8": 1024, "bfp8_b": 1088, "bfp4_b": 576}
    assert {dtype: tile_bytes(dtype) for dtype in sizes} == sizes


def test_each_matrix_of_a_stack_is_padded_on_its_own():
    stack = TensorSpec((2, 3, 50, 70), "bf16")
    assert (stack.tiles, stack.stored_bytes(N150)) == ((12, 3), 36 * 2048)
    assert (TensorSpec((), "fp32").tiles, TensorSpec((33,), "fp32").tiles) == ((1, 1), (1, 2))


def test_a_row_is_a_page_that_each_memory_aligns():
    rows = TensorSpec((100, 3), "bf16", tiled=False)
    assert [rows.stored_bytes(chip) for chip in (N150, P150)] == [100 * 32, 100 * 64]
    assert rows.with_memory_config(MemoryConfig("l1"), N150).stored_bytes(N150) == 100 * 16
    assert rows.with_memory_config(MemoryConfig("system_memory"), N150).stored_bytes(N150) == 600
    assert rows.bank_bytes(N150) == 9 * 32


@pytest.mark.parametrize(
    ("shape", "sharding", "grid", "shard"),
    [  # What TensorSpec of ttnn 0.81.1 gives, in elements.
        ((1, 1, 25088, 64), "height_sharded", (64, 1), (416, 64)),
        ((2, 3, 50, 70), "height_sharded", (8, 1), (64, 96)),
        ((1, 1, 49, 1000), "width_sharded", (1, 16), (64, 64)),
        ((8, 197, 768), "block_sharded", (7, 8), (256, 96)),
        ((1, 1, 100, 100), "block_sharded", (3, 3), (64, 64)),
    ],
)
def test_shards(shape, sharding, grid, shard):
    tensor = TensorSpec(shape, "bf16").with_memory_config(MemoryConfig("l1", sharding, grid), N150)
    assert tuple(32 * side for side in tensor.shard) == shard
    assert tensor.bank_bytes(N150) == shard[0] * shard[1] * 2


@pytest.mark.parametrize(
    ("tensor", "grid", "total", "banks", "each"),
    [  # tt-metal#14840, tt-xla#4760, tt-metal#40266, tt-xla#4130, tt-xla#1722, tt-metal#8501
        (TensorSpec((6, 16, 384, 384), "fp32", memory="l1"), (7, 8), 56623104, 56, 1011712),
        (TensorSpec((4096, 10240), "fp32"), (8, 8), 167772160, 12, 13983744),
        (TensorSpec((4562176 * 32, 32), "fp32"), (8, 8), 18686672896, 12, 1557225472),
        (TensorSpec((28672 * 32, 32), "bf16"), (8, 8), 58720256, 12, 4894720),
        (
            TensorSpec((4096, 2048), "bf16", True, "l1", "height_sharded", (8, 1)),
            (8, 8),
            16777216,
            8,
            2097152,
        ),
        (
            TensorSpec((44 * 7420, 64), "bf16", False, "l1", "height_sharded", (44, 1)),
            (8, 8),
            41789440,
            44,
            949760,
        ),
    ],
)
def test_the_bytes_a_bank_of_reported_failures(tensor, grid, total, banks, each):
    """Where a report has no shape, this is any one with its total."""
    chip = N150._replace(grid=grid)
    assert (tensor.stored_bytes(chip), tensor.banks(chip), tensor.bank_bytes(chip)) == (
        total,
        banks,
        each,
    )


def test_the_banks_of_the_n150_are_those_of_real_runs():
    # tt-xla#4760, and the devices table of tt-xla's visualizer report
    assert (N150.dram_bank_bytes, N150.l1_bank_bytes) == (1071821792, 1329376)


def test_l1_small_is_a_pool_of_its_own():
    # tt-xla#1722
    failure = Allocator(N150._replace(l1_small_bytes=32768)).allocate_small(
        "conv", "indices", 33792
    )
    assert (failure.error, failure.needed_bytes, failure.available_bytes) == (
        "l1_small_oom",
        33792,
        32768,
    )
    assert "2,162,688 B L1_SMALL buffer across 64 banks" in failure.message


def test_a_clash_of_192_bytes_goes_with_less_l1_small():
    # tt-metal#54876: buffers end at 1563264, and with 4096 B of L1_SMALL a tensor is at 1563072.
    held = TensorSpec((1, (1572864 - 4096 - 1563072) // 2), "bf16", False, "l1")
    found = []
    for small_bytes in (4096, 2048):
        allocator = Allocator(P150._replace(l1_small_bytes=small_bytes))
        assert allocate(allocator, "held", held) is None
        found.append(allocator.check_buffers("op", 1563264 - P150.l1_reserved_bytes))
    assert "they end at 1,563,264, and an L1 buffer is allocated at 1,563,072" in found[0].message
    assert (found[0].needed_bytes - found[0].available_bytes, found[1]) == (192, None)


def test_buffers_beyond_l1():
    # tt-metal#17947
    failure = Allocator(N150).check_buffers("conv", 1741152 - N150.l1_reserved_bytes)
    assert "grow to 1,741,152 B, beyond the L1 size of 1,499,136 B" in failure.message


def test_free_bytes_in_pieces_do_not_help():
    allocator = Allocator(N150._replace(dram_bank_bytes=4 * 2048))
    one, two = (TensorSpec((32 * 12, 32 * n), "bf16") for n in (1, 2))
    assert [allocate(allocator, name, one) for name in "abcd"] == [None] * 4
    allocator.banks["dram"].free("a")
    allocator.banks["dram"].free("c")
    message = allocate(allocator, "e", two).message
    assert message.endswith("4,096 B are free, and its largest free block is 2,048 B")


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), max_size=40))
def test_a_bank_agrees_with_a_map_of_every_byte(events):
    bank, owners = Bank(20), [None] * 400
    for name, size in events:
        if name in owners:
            bank.free(name)
            owners = [None if each == name else each for each in owners]
            continue
        start = next(at for at in range(400) if owners[at : at + size] == [None] * size)
        owners[start : start + size] = [name] * size
        assert (bank.allocate(name, size), bank.blocks[name]) == (start + size <= 20, (start, size))
        assert bank.extent_bytes == max(at for at, each in enumerate(owners, 1) if each is not None)
