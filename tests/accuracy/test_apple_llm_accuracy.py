"""Language models on Apple's chips, each predicted with its family left out."""

from statistics import fmean, median

import pytest

import placesim
from placesim.api.llm.deployment import Deployment
from placesim.config.llm import Chips
from refit import ROOT, apple_models, llm, llm_apple
from refit import llm_apple_timings as published

pytestmark = pytest.mark.usefixtures("data")


def select(*groups):
    return [each for each in llm_apple.held_out() if each.timed.group in groups]


@pytest.mark.parametrize(
    ("group", "count", "most"),
    [
        (published.ANE_DECODE, 60, 0.25),
        (published.ANE_PREFILL, 31, 0.35),
        (published.COREML_DECODE, 14, 0.3),
        (published.COREAI_DECODE, 27, 0.25),
        (published.COREAI_PREFILL, 13, 0.25),
    ],
)
def test_the_median_error(group, count, most):
    rows = select(group)
    assert len(rows) == count
    assert median(abs(each.ratio - 1) for each in rows) <= most


@pytest.mark.parametrize(
    "groups",
    [
        (published.ANE_DECODE,),
        (published.ANE_PREFILL,),
        (published.COREML_DECODE, published.COREAI_DECODE),
    ],
)
def test_the_intervals_hold_most_rows(groups):
    pairs = [(llm_apple.find_factors(each), 1 / each.ratio) for each in select(*groups)]
    assert 0.8 <= fmean(ends.low <= ratio <= ends.high for ends, ratio in pairs) <= 0.97


def test_no_kernel_is_fitted_to_a_decoder():
    decoders = [each for each in apple_models.timings() if each.family == "llama"]
    assert {each.flag for each in decoders} == {"export unknown"}


def test_the_stacks_file_is_as_the_fit_gives_it():
    assert llm_apple.text() == (ROOT / "hw_profiles" / "llm" / "coreml.toml").read_text()


def test_every_package_that_was_timed_on_the_ane_fits():
    rows = [each.timed for each in select(published.ANE_DECODE)]
    deployments = (Deployment(t.decoder, Chips.of(t.chip, t.overrides), t.split) for t in rows)
    assert all(each.has_room(timed.work) for each, timed in zip(deployments, rows, strict=True))


def test_every_config_gets_a_whole_answer():
    for path in sorted((llm.FOLDER / "configs").iterdir()):
        sized = placesim.llm(path, "apple-m3-ultra")
        assert sized.complete, path.name
        assert {each.error for each in sized.failures} <= {"out of memory"}, path.name
