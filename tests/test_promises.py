"""What later releases must keep: the public API, stored files, and the same output on every run."""

import json
import os
import runpy
import subprocess
import sys
import tomllib

import pytest
from jsonschema import Draft202012Validator

import placesim
import surface
from helpers import ROOT
from placesim.frontends import plan
from placesim.hardware.loader import is_system, load_profile
from placesim.hardware.system import load_system

RELEASED = ROOT / "tests/released"
PROMISED = set((RELEASED / "api.txt").read_text().splitlines())
PLANS = sorted(RELEASED.glob("plan-*.json"))
PROFILES = sorted(RELEASED.glob("*.toml"))


def names(paths):
    return [path.name for path in paths]


def figures_in(data):
    tables = {key: data[key] for key in ("devices", "memories", "links", "members") if key in data}
    return (
        f"{section}.{name}.{key}"
        for section, table in tables.items()
        for name, entry in table.items()
        for key in entry.keys() - {"caches"}
    )


def test_what_the_manual_showed_still_works():
    assert PROMISED - set(surface.lines()) == set(), "a program may rely on these"


def test_every_export_is_promised():
    assert surface.exports().keys() <= {line.removesuffix("()") for line in PROMISED}


@pytest.mark.parametrize("path", PLANS, ids=names(PLANS))
def test_a_released_plan_opens_whole(path):
    respelt = path.read_text().replace('"padding":', '"pad":')
    assert json.loads(plan.write(placesim.load(path))) == json.loads(respelt)


@pytest.mark.parametrize("path", PROFILES, ids=names(PROFILES))
def test_a_released_profile_opens_whole(path):
    load = load_system if is_system(path) else load_profile
    assert load(path).figures.keys() >= {*figures_in(tomllib.loads(path.read_text()))}


@pytest.mark.parametrize("path", [*PLANS[:1], *PROFILES], ids=names([*PLANS[:1], *PROFILES]))
def test_a_newer_version_is_refused_by_name(cli, write, path):
    newer = path.read_text().replace('"version": 1', '"version": 7')
    file = write(newer.replace("format_version = 1", "format_version = 7"), path.name)
    status, _, error = cli("hw" if path.suffix == ".toml" else "inspect", file)
    assert status == 2
    assert "version 7 is newer than this placesim reads" in error


def validator(name):
    schema = json.loads((ROOT / "schemas" / f"{name}.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_schemas_take_every_plan_and_profile():
    plans, profiles, systems = map(validator, ("plan-v1", "profile-v1", "system-v1"))
    for path in PLANS:
        plans.validate(json.loads(path.read_text()))
    validator("plan-v2").validate(json.loads((ROOT / "plans/llama-decode-layer.json").read_text()))
    built_in = (
        p
        for p in (ROOT / "hw_profiles").rglob("*.toml")
        if p.parent.name not in ("llm", "products", "stacks", "systems")
    )
    for path in (*PROFILES, *built_in):
        data = tomllib.loads(path.read_text())
        (systems if data.get("family") == "system" else profiles).validate(data)
    validator("task-graph").validate(json.loads((ROOT / "plans/camera-pipeline.json").read_text()))


def test_the_schemas_refuse_mistakes():
    plans, text = validator("plan-v1"), (RELEASED / "plan-v1.json").read_text()
    for old, new in (("int4", "int5"), ('"shape"', '"shap"'), ('"m": 4', '"m": 4, "p": 1')):
        assert not plans.is_valid(json.loads(text.replace(old, new)))
    profiles = validator("profile-v1")
    for line in ("devices.ane.matrix_tflops = -1", "devices.ane.tflops = 1", "rules.max_rnk = 5"):
        assert not profiles.is_valid(tomllib.loads(f"format_version = 1\n{line}"))


def test_the_schemas_have_the_keys_that_are_read():
    def keys(schema):
        return {
            name: set(each["properties"]) for name, each in {"": schema, **schema["$defs"]}.items()
        }

    for name, made in runpy.run_path(ROOT / "schemas/generate.py")["schemas"]().items():
        assert keys(json.loads((ROOT / "schemas" / name).read_text())) == keys(made)


EVERY_VERB = """
from placesim.cli import main
for command in (
    "simulate plans/speech-commands.mil --hw ane --compute-units all",
    "simulate plans/op-table.csv --hw ascend",
    "inspect plans/attention-block.mlir",
    "convert plans/attention-block.mlir -o -",
    "tile plans/llama-decode-layer.json --hw tt-n150",
    "place plans/resnet18.json --hw tt-p150-x4 --objective throughput --time-limit 0.3",
    "compare plans/speech-commands.mil --hw ane --hw cpu --hw ascend",
    "validate plans/squeezenet-timings.csv --hw cpu",
):
    assert main([*command.split(), "--json"]) == 0
"""


def test_output_is_the_same_from_run_to_run():
    def output(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        # No clock, so that a busy machine cannot cut the search short.
        script = f"import time; time.monotonic = lambda: 0.0{EVERY_VERB}"
        return subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)

    assert output("1") == output("2")
