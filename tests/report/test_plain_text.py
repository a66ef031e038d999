"""A name from a user's file stays text in every output."""

import csv
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import placesim
from helpers import TRICKY, tricky_graph
from placesim import plots
from placesim.plots import style

SCENARIO = placesim.Scenario(tricky_graph(), "ane")
PRINTED = [name.replace("\x1b", "\\x1b") for name in TRICKY]


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def plan(tmp_path):
    placesim.save(SCENARIO.graph, tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.mark.parametrize(
    "command",
    [
        "simulate",
        "tile",
        "report -o r.html",
        "compare --vary pin:[[]red]=cpu,gpu",
        "sweep --vary batch=1",
    ],
)
def test_in_the_terminal(cli, plan, monkeypatch, command):
    monkeypatch.chdir(plan.parent)
    status, output, _ = cli(*command.split(), plan, "--hw", "ane")
    expected = "pin:[[]red]=gpu" if "compare" in command else "<b>$y$ [bold]"
    assert (status, expected in output, "\x1b" in output) == (0, True, False)


def test_in_a_notebook():
    for shown in (SCENARIO.graph, SCENARIO.simulate(), SCENARIO.tile()):
        page = Parsed(shown._repr_html_())
        assert all(name in page.text for name in PRINTED)
        assert not {"script", "img"} & set(page.tags)
        assert "$x$" not in shown._repr_html_()


def test_in_markdown():
    review = placesim.review(SCENARIO, require_device="gpu")
    page = Parsed(MarkdownIt("commonmark").enable("table").render(review.to_markdown()))
    assert all(
        name in page.text for name in (*PRINTED[:1], "$x$", "=1+1", "[red]", "<b>$y$ [bold]")
    )
    assert not {"script", "img", "b", "a", "em"} & set(page.tags)
    assert not any(each in review.to_markdown() for each in ("$x$", "@team"))


def test_in_the_page_and_the_timeline():
    review = placesim.review(SCENARIO)
    page = Parsed(review.to_html())
    assert all(name in page.text for name in PRINTED)
    assert page.tags.count("script") == 4  # Three tables' data, and the page's own.
    assert set(TRICKY) <= {each["name"] for each in json.loads(review.to_trace())["traceEvents"]}


def test_in_a_csv_file(tmp_path):
    values = ["=1+1", "+1+1", "-1+1", "@SUM(1)", "\t=1", -1]
    placesim.sweep(SCENARIO, {"weights": values}, output=tmp_path / "rows.csv")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [row["weights"] for row in rows] == [
        "'=1+1",
        "'+1+1",
        "'-1+1",
        "'@SUM(1)",
        "\\t=1",
        "-1",
    ]
    assert all(row["error"].startswith("'--set") for row in rows)


@pytest.mark.parametrize(
    ("plot", "subject", "name"),
    [
        (plots.dag, SCENARIO.simulate, "$\\nope{$"),
        (plots.timeline, SCENARIO.simulate, "$x$"),
        (plots.roofline, SCENARIO.simulate, "$x$"),
        (plots.latencies, lambda: placesim.compare(SCENARIO.set(name="$x$")), "$x$"),
        (plots.pareto, lambda: placesim.sweep(SCENARIO, {"pin:$x$": ["cpu"]}), "pin:$x$=cpu"),
    ],
)
def test_in_a_plot(plot, subject, name):
    picture = ElementTree.fromstring(style.picture(lambda ax: plot(subject(), ax), "svg", (9, 5)))
    assert name in [each.text for each in picture.findall(".//{*}text")]
