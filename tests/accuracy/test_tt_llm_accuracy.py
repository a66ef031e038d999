"""tt-transformers against Tenstorrent's published timings, and on publishers' configs."""

from statistics import fmean, median

import pytest

import placesim
from helpers import is_in_the_manual
from refit import ROOT, llm, llm_tenstorrent
from refit.llm_tenstorrent_timings import TUNED

pytestmark = pytest.mark.usefixtures("data")


@pytest.mark.parametrize(
    ("phase", "count", "most"), [("decode", 60, 0.2), ("first token", 57, 0.25)]
)
def test_one_to_eight_chips_with_each_family_left_out(phase, count, most):
    rows = [s for s in llm_tenstorrent.held_out() if s.timed.group == f"{TUNED}, {phase}"]
    intervals = map(llm_tenstorrent.find_factors, rows)
    covered = (f.low <= 1 / s.ratio <= f.high for s, f in zip(rows, intervals, strict=True))
    assert len(rows) == count
    assert median(abs(each.ratio - 1) for each in rows) <= most
    assert 0.8 <= fmean(covered) <= 0.97


def test_the_manual_has_the_errors():
    assert is_in_the_manual("llm-tenstorrent", llm_tenstorrent.tables()["llm-tenstorrent"])


def test_the_shipped_figures_are_the_fitted_ones():
    shipped = (ROOT / "hw_profiles" / "llm" / "tt-transformers.toml").read_text()
    assert llm_tenstorrent.text() == shipped


def test_no_published_config_fails_but_for_its_size():
    paths = sorted((llm.FOLDER / "configs").glob("*.config.json"))
    assert len(paths) > 50
    for path in paths:
        sized = placesim.llm(path, "tt-n150", prompt=1500, output=16, batch=32)
        assert (sized.complete, sized.warnings) == (True, ()), path.name
        assert {each.memory for each in sized.failures} <= {"dram"}, path.name
