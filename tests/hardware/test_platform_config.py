"""CANN's .ini files as profiles."""

import pytest
from hypothesis import given

import placesim
from helpers import damaged
from placesim import PlacesimError
from tt import one_matmul

INI = """# A 910B3's figures
[version]
SoC_version=Ascend910B3
AIC_version=AIC-C-220
[SoCInfo]
ai_core_cnt=20
vector_core_cnt=40
memory_type=
memory_size=0
cube_vector_combine=split
[AICoreSpec]
cube_freq=1800
l0_a_size=65536
l0_b_size=65536
l0_c_size=131072
l1_size=524288
ub_size=196608
[AICoreintrinsicDtypeMap]
Intrinsic_vadd|float16
"""
GRAPH = one_matmul(4096, 4096, 4096).graph()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_known_chips_file_gives_its_built_in_profile(write, encoding):
    path = write(INI.replace("\n", "\r\n").encode(encoding), "chip.ini")
    mine, built_in = (placesim.simulate(GRAPH, hw) for hw in (path, "ascend-910b3"))
    assert (mine.latency_ms, mine.memory) == (built_in.latency_ms, built_in.memory)


def test_its_figures_replace_the_profiles(write):
    text = INI.replace("cnt=20", "cnt=10").replace("=131072", "=65536").replace("B3", "B9")
    path = write(text, "chip.ini")
    profile = placesim.describe_hardware(path)
    assert profile["devices"]["cube"]["matrix_tflops"] == pytest.approx(10 * 8192 * 1.8e-3)
    assert profile["figures"]["rules.cube_cores"]["source"] == "ini"
    [op] = placesim.tile(GRAPH, path).ops
    assert (op.chosen.cores, op.chosen.buffer_bytes["l0c"] <= 65536) == (10, True)


def test_an_unknown_design_is_not_called_fitted(write):
    path = write(INI.replace("AIC-C-220", "AIC-Z-9"), "chip.ini")
    assert placesim.simulate(GRAPH, path).basis == "spec"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cube_freq=1800", "", r"\[AICoreSpec\] cube_freq: this key is required"),
        ("=196608", "=192K", r"\[AICoreSpec\] ub_size: '192K' is not a whole number"),
    ],
)
def test_bad_files(write, old, new, message):
    with pytest.raises(PlacesimError, match=f"chip.ini: {message}"):
        placesim.describe_hardware(write(INI.replace(old, new), "chip.ini"))


def test_as_an_input_it_points_to_hw(load):
    with pytest.raises(PlacesimError, match="Give it as --hw"):
        load(INI)


@given(text=damaged(INI))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "damaged.ini"
    path.write_text(text)
    try:
        result = placesim.simulate(GRAPH, path)
    except PlacesimError:
        return
    assert result.latency_ms > 0
