"""vllm-ascend's predictions against published timings, and on every published config."""

from statistics import fmean, median

import pytest

import placesim
from helpers import is_in_the_manual
from refit import ROOT, llm, llm_ascend

pytestmark = pytest.mark.usefixtures("data")


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_whole_batches_with_qwen_left_out(mode):
    rows = [each for each in llm_ascend.hold_out() if each.timed.group == llm_ascend.TOTALS[mode]]
    assert len(rows) == 24
    assert median(abs(each.ratio - 1) for each in rows) < 0.1


def test_the_intervals_hold_most_phases():
    rows = [each for each in llm_ascend.hold_out() if each.timed.metric != "total_ms"]
    assert 0.8 <= fmean(map(llm_ascend.is_covered, rows)) <= 0.97


def test_no_prediction_is_far_beyond_what_a_loaded_server_took():
    ratios = [llm.predict_ms(each, {}) / each.measured_ms for each in llm_ascend.read_bounds()]
    assert len(ratios) > 60
    assert max(ratios) < 1.05


def test_the_manual_has_the_errors():
    assert is_in_the_manual("llm-ascend", llm_ascend.tables()["llm-ascend"])


def test_the_built_in_figures_are_the_fitted_ones():
    assert llm_ascend.text() == (ROOT / "hw_profiles/llm/vllm-ascend.toml").read_text()


@pytest.mark.parametrize("hw", ["ascend-a3", "ascend-310p3", "ascend-910a"])
def test_every_config_gets_a_complete_answer(data, hw):
    for path in sorted((data / "data/llm/configs").glob("*.json")):
        result = placesim.llm(path, hw)
        errors = {each.error for each in result.failures}
        assert result.complete, path.name
        assert errors <= {"out of memory", "cache too small", "unsupported model"}, path.name
