"""The page in headless Chromium: the one on the PATH, or that PLACESIM_BROWSER names."""

import os
import shutil

import pytest

import placesim
from helpers import TRICKY, tricky_graph

NAMES = (os.environ.get("PLACESIM_BROWSER", "chromium"), "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, NAMES)), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with playwright.sync_playwright() as driver:
        yield (launched := driver.chromium.launch(executable_path=program))
        launched.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a scenario's review offline. It must log nothing, and ask for no other file."""
    page, events, path = browser.new_page(offline=True), [], tmp_path / "review.html"
    for name in ("console", "pageerror", "dialog"):
        page.on(name, lambda event: events.append(str(event)))
    page.on("request", lambda request: events.append(request.url))

    def opened(scenario):
        (review := placesim.review(scenario)).save(path)
        page.goto(path.as_uri())
        return page, review

    yield opened
    page.close()
    assert [each for each in events if not each.startswith("data:")] == [path.as_uri()]


def column(page, table, title):
    at = page.locator(f"#{table} th").all_inner_texts().index(title)
    return page.locator(f"#{table} td:nth-child({at + 1})").all_text_contents()


def test_tables_sort_and_filter_all_their_rows(opened):
    page, review = opened(placesim.Scenario(placesim.load("zoo:resnet18"), "tt-n150"))
    ops = review.result.ops
    assert column(page, "ops", "Op") == [op.name for op in ops[:25]]
    header = page.locator("#ops th").get_by_text("ms", exact=True)
    header.click()
    assert column(page, "ops", "Op")[0] == max(ops, key=lambda op: op.duration_ms).name
    header.click()
    times = [float(each) for each in column(page, "ops", "ms")]
    assert times == sorted(times)
    page.fill("#ops input", "LAYER4 conv -fused")
    convs = {op.name for op in ops if op.name.startswith("layer4") and op.kind == "conv"}
    assert set(column(page, "ops", "Op")) == convs
    page.fill("#ops input", "")
    page.click("#ops .more")
    assert len(column(page, "ops", "Op")) == len(ops)
    page.locator("#tensors th").get_by_text("Stored").click()
    assert column(page, "tensors", "Stored")[0] == "4.50 MiB"  # 512 x 512 x 3 x 3 in bf16.
    page.fill("#tensors input", "fc.bias")
    assert column(page, "tensors", "Tensor") == ["fc.bias"]
    assert page.evaluate("[...document.images].map(each => each.naturalWidth > 0)") == [True] * 7


def test_names_stay_text(opened):
    page, _ = opened(placesim.Scenario(tricky_graph(), "ane"))
    page.locator("#ops th").get_by_text("Op", exact=True).click()
    assert set(TRICKY[:-1]) < set(column(page, "ops", "Op"))
    assert page.title() == "<b>$y$ [bold] on apple-m4"
    page.fill("#ops input", "[red]")
    assert "[red]" in column(page, "ops", "Op")
