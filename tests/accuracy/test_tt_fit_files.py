"""The verdict on TTNN files and traces that ran on a board."""

import pytest

import placesim


@pytest.mark.parametrize(
    ("name", "hardware"),
    [
        *((name, "tt-n150") for name in ("clip_vision_opt2", "llama_step_prefill", "resnet50_bs8")),
        ("vovnet", "tt-n150"),
        ("zimage_text_encoder", "tt-p150"),
    ],
)
def test_a_compiled_file_fits(data, name, hardware):
    graph = placesim.load(data / f"data/tenstorrent/ttnn/{name}.mlir.gz")
    assert placesim.simulate(graph, hardware).fits is True


def test_a_file_for_64_cores_needs_ethernet_dispatch_on_an_n300(data):
    graph = placesim.load(data / "data/tenstorrent/ttnn/resnet50_bs8.mlir.gz")
    assert any("needs Ethernet dispatch" in w for w in placesim.simulate(graph, "tt-n300").warnings)


def test_no_kernel_of_a_trace_needs_more_l1_than_there_is(data):
    graph = placesim.load(data / "data/tenstorrent/traces/bh20_oft.csv.gz")
    result = placesim.simulate(graph, "tt-p150")
    assert result.fits is True
    # A guess that had to be cut down would stand exactly at the capacity.
    assert all(use.peak_bytes < use.capacity_bytes for use in result.memory)
