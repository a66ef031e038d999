"""What the README, the manual and the notebook show must be what happens."""

import ast
import doctest
import json
import re
import shlex

import pytest
import typer

import placesim
from helpers import EXAMPLE, PEAK_RATES, ROOT
from placesim.api import scenario
from placesim.cli.commands import app

README = (ROOT / "README.md").read_text()


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.fixture
def in_a_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plans").symlink_to(ROOT / "plans")


def test_the_readmes_screen(cli):
    shown = ".*".join(map(re.escape, block("README.md", "text").split("...\n")))
    assert re.fullmatch(shown, cli("simulate", EXAMPLE, "--hw", "ane")[1], re.DOTALL)


@pytest.mark.parametrize("page", ["tiling", "kernel-configs", "what-if", "placement", "llm"])
def test_the_manuals_screens(cli, monkeypatch, page):
    monkeypatch.chdir(ROOT)
    page = f"docs/{page}.md"
    assert cli(*shlex.split(block(page, "sh"))[1:])[1].startswith(block(page, "text"))


@pytest.mark.usefixtures("in_a_checkout")
def test_the_readmes_commands(cli):
    lines = re.findall(r"^placesim (.*?) *(?:#.*)?$", "".join(README.split("```")[1::2]), re.M)
    # The others need the reader's own files, or time the machine.
    lines = [
        each for each in lines if not re.search(r"Model\.|model\.onnx|details|calibrate", each)
    ]
    assert len(lines) > 20
    assert {line: cli(*shlex.split(line))[0] for line in lines} == dict.fromkeys(lines, 0)


@pytest.mark.usefixtures("in_a_checkout", "_without_rendering")
@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_each_help_has_an_example_that_runs(cli, command):
    shown = cli(*command.split(), "--help")[1]
    example = re.search(r"Example: placesim (.*)", shown)[1]
    assert example.startswith(command)
    assert command == "calibrate" or cli(*shlex.split(example))[0] == 0


def test_the_manuals_links():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        names = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        return {*names, *(f"{name}-{n}" for name in names for n in range(1, names.count(name)))}

    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)


@pytest.mark.usefixtures("in_a_checkout")
def test_the_python_examples(capsys):
    exec(block("docs/python.md", "python"), {})
    assert "resnet18 on apple-m4" in capsys.readouterr().out
    exec(block("README.md", "python"), {})
    assert capsys.readouterr().out.endswith(" fitted\n")
    exec(block("docs/what-if.md", "python"), {})
    assert "fastest" in capsys.readouterr().out
    assert [doctest.testmod(each) for each in (placesim, scenario)] == [(0, 3)] * 2


def test_the_example_plan_is_the_zoos():
    saved = placesim.load(ROOT / "plans/whisper-tiny-encoder.json")
    assert saved == placesim.load("zoo:whisperkit-tiny-encoder")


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


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda it: it.name)
def test_what_a_benchmark_imports_from_placesim_exists(path):
    imports = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
    for each in (node for node in imports if node.module.startswith("placesim")):
        names = [alias.name for alias in each.names]
        module = __import__(each.module, fromlist=names)
        assert [name for name in names if not hasattr(module, name)] == []
