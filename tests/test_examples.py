"""What the README, the manual and the notebook show must be what happens."""

import doctest
import json
import re
import shlex

import pytest

import placesim
from helpers import EXAMPLE, PEAK_RATES, ROOT
from placesim.analysis import scenario

README = (ROOT / "README.md").read_text()


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_readmes_screen(cli):
    assert cli("simulate", EXAMPLE, "--hw", "ane")[1] == block("README.md", "text")


@pytest.mark.parametrize("page", ["tiling", "kernel-configs", "what-if", "placement"])
def test_the_manuals_screens(cli, monkeypatch, page):
    monkeypatch.chdir(ROOT)
    page = f"docs/{page}.md"
    assert cli(*shlex.split(block(page, "sh"))[1:])[1].startswith(block(page, "text"))


@pytest.mark.parametrize(
    ("mark", "count"),
    [("--hw tt-", 5), ("(?:--hw ascend|--signature)", 5), ("(?:--hw tenstorrent|weights=)", 4)],
)
def test_the_readmes_commands_for_a_family(cli, monkeypatch, tmp_path, mark, count):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plans").symlink_to(ROOT / "plans")
    lines = re.findall(rf"^placesim (\w+ (?:zoo|plans|tuned).*{mark}.*?) *(?:#.*)?$", README, re.M)
    assert [cli(*shlex.split(line))[0] for line in lines] == [0] * count


def test_the_python_examples(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(block("README.md", "python"), {})
    assert capsys.readouterr().out.endswith(" fitted\n")
    exec(block("docs/what-if.md", "python"), {})
    assert "fastest" in capsys.readouterr().out
    assert [doctest.testmod(each) for each in (placesim, scenario)] == [(0, 3)] * 2


def test_the_example_plan_is_the_zoos():
    saved = placesim.load(ROOT / "plans/whisper-tiny-encoder.json")
    assert saved == placesim.load("zoo:whisper-tiny-encoder")


def test_the_manuals_plan_and_profile(load, write):
    graph = load(block("docs/plan-format.md", "json"))
    profile = write(block("docs/profiles.md", "toml"), "my-mac.toml")
    result = placesim.simulate(graph, profile, overrides=PEAK_RATES)
    assert (result.hardware, result.memory[0].capacity_bytes) == ("my-mac", 48 * 10**9)
    assert result.ops[0].duration_ms == pytest.approx(2 * 512 * 1024 * 4096 / 19e9, rel=1e-3)


def test_the_manuals_task_graph_and_system(load, write):
    assert placesim.place(load(block("docs/placement.md", "json"))).latency_ms == 1 + 0.5 + 2
    system = write(block("docs/placement.md", "toml"), "two.toml")
    result = placesim.simulate(placesim.load("zoo:resnet18"), system)
    assert [each.device for each in result.loads] == ["card0", "card1", "host"]


def test_the_readmes_commands_for_timings(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plans").symlink_to(ROOT / "plans")
    lines = re.findall(r"^placesim ((?:fit|validate) plans/.*?) *(?:#.*)?$", README, re.MULTILINE)
    assert [cli(*line.split())[0] for line in lines] == [0, 0]


def test_the_manuals_new_chip_and_trace(write, tmp_path):
    trace = write(block("docs/traces.md", "csv"), "trace.csv")
    chip = write(block("docs/fitting.md", "toml"), "my-npu.toml")
    report = placesim.fit(trace, chip, tmp_path / "fitted.toml")
    assert (report.rows, report.warnings) == (6, ())


def test_every_example_is_listed_and_simulates(cli):
    listed = re.findall(r"^\| `(\S+)`", (ROOT / "plans/README.md").read_text(), re.MULTILINE)
    assert {*listed, "README.md"} == {path.name for path in (ROOT / "plans").iterdir()}
    for name in listed:
        hw = ["--hw", "ascend" if name.endswith("_binary.json") else "ane"] * ("camera" not in name)
        status, output, _ = cli("simulate", ROOT / "plans" / name, *hw, "--json")
        assert (status, json.loads(output)["warnings"]) == (0, [])
