"""The public timings of whole models on Apple's chips, each with its graph and its settings.

Left out, as they would mislead:
- the A13, timed in whole milliseconds with an app's overhead
- models of which there is no graph, and Stable Diffusion's end-to-end times
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from placesim import load
from placesim.frontends.net import Net
from placesim.ir import Graph, Tensor
from refit import DATA
from refit.apple_ops import CONV_STACK_IMAGE, Record, Source, find_source, name_chip, read_records

_W8A8 = {"weights": "int8", "activations": "int8"}
_DEVICES = {"cpu-only": "cpu", "CPU": "cpu", "cpu-and-gpu": "gpu", "CPU_AND_GPU": "gpu"}
_GUIDE = "docs-guides/source/opt-quantization-perf.md"
# That page's own times of ResNet-50 in fp16, which the tables of timings lack.
_RESNET50_MS = {"A16": 1.52, "A17 Pro": 1.38}
# By the start of a workload's name in whole_models.csv: its family, and its graph's file.
_GRAPHS = {
    "MobileNetv2": ("mobilenet", "tv_mobilenet_v2-224"),
    "MobileNetv3": ("mobilenet", "tv_mobilenet_v3_small-224"),
    "MobileViTv2": ("mobilevit", "mobilevitv2_100-256"),
    "FastViT": ("fastvit", "fastvit_{}-256"),
    "MobileOne": ("mobileone", "mobileone_{}-224"),
}
# By a Whisper row's chip and runtime: why it is set apart, and the chip that it is simulated on.
_WHISPERS = {
    ("M1 Ultra", "whisper.cpp Core ML"): ("", "M1 Ultra"),
    ("M1 Pro", "whisper.cpp Core ML"): ("an export of 2023", "M1 Pro"),
    ("unstated", "whisper.cpp Core ML"): ("chip unstated", "M5 Pro"),
    ("unstated", "aneforge direct (int4 at medium)"): ("not Core ML", "M5 Pro"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelTiming:
    """One published time of a whole model."""

    name: str
    family: str
    """Its architecture family. A held-out fit sees no model of that family."""
    chip: str
    time_ms: float
    graph: Graph
    source: Source
    device: str = "ane"
    settings: Mapping[str, Any] = field(default_factory=dict)
    flag: str = ""
    """Why the row may be of other work than its graph's. Such a row is scored, but not fitted."""
    table: str = "other"
    """'timings' for a row of models/timings.csv."""


@cache
def timings() -> list[ModelTiming]:
    """Return the timings of all three devices."""
    return [
        *map(_read_timed_graph, read_records("models/timings")),
        *_read_guide_baselines(),
        *filter(None, map(_read_other_model, read_records("measurements/whole_models"))),
        *_read_unets(),
        *_read_conv_stacks(),
    ]


@cache
def _load(name: str, **dims: int) -> Graph:
    return load(name if name.startswith("zoo:") else DATA / "apple" / "models" / name, dims=dims)


def _parse_precision(text: str) -> dict[str, Any]:
    """Return the settings that stand for a row's words on its compression."""
    if text.startswith(("W8A8", "Weight & activation")):
        return _W8A8
    if text.startswith(("int8", "Weight-only")):
        return {"weights": "int8"}
    if sparse := re.search(r"(\d+)%", text):
        return {"sparsity": int(sparse[1]) / 100}
    if palette := re.match(r"(?:palette|LUT)(\d)|(\d) bit", text):
        group = re.search(r"group (\d+)", text)
        grouping = f"_group{group[1]}" if group else ""
        return {"weights": f"palette{palette[1] or palette[2]}{grouping}"}
    return {}


def _read_timed_graph(record: Record) -> ModelTiming:
    device, settings = (
        _DEVICES.get(record["compute_units"], "ane"),
        _parse_precision(record["precision"]),
    )
    # A neuralnetwork model runs in fp32 on the CPU, and was coremltools' default under iOS 15.
    if device == "cpu" and ("neuralnetwork" in record["runtime"] or record["os"] == "iOS 15"):
        settings = {"rules.converted_float": "fp32"}
    return ModelTiming(
        name=record["model"],
        # MobileNetV4 is made of its predecessors' blocks.
        family=record["family"].removesuffix("v4"),
        chip=name_chip(record["chip"]),
        time_ms=float(record["ms"]),
        graph=_load(record["graph"]),
        source=(record["source"], record["path"], record["commit"]),
        device="cpu" if "ran on the CPU" in record["note"] else device,
        settings=settings,
        flag=record["flag"],
        table="timings",
    )


def _read_guide_baselines() -> Iterator[ModelTiming]:
    rows = [each for each in read_records("models/timings") if each["path"] == _GUIDE]
    for chip, time_ms in _RESNET50_MS.items():
        row = next(each for each in rows if each["chip"] == chip)
        yield replace(_read_timed_graph(row), time_ms=time_ms, settings={}, table="other")


def _read_other_model(record: Record) -> ModelTiming | None:
    workload, chip, flag = record["workload"], record["chip"], ""
    start, _, size = workload.partition("-")
    settings = _parse_precision(record["dtype"])
    if start in _GRAPHS and chip != "A13":
        family, file = _GRAPHS[start]
        graph = _load(f"graphs/{file.format(size.lower())}.json.gz")
    elif workload.startswith("DistilBERT"):
        family, graph = "bert", _load("zoo:ane-distilbert")
    elif workload == "static Llama 1B":
        seq, context = map(int, re.findall(r"\d+", record["shape"]))
        graph = _load("zoo:llama-3.2-1b-decode", seq=seq, context=context)
        # ExecuTorch's pull request 8436 exports it in 4 bits.
        family, settings, flag = "llama", {"weights": "palette4"}, "export unknown"
        workload = f"Llama 1B, {record['shape']}"
    elif start == "whisper" and (export := _WHISPERS.get((chip, record["runtime"]))):
        family, (flag, chip) = "whisper", export
        graph = _load(f"zoo:whisperkit-{size.replace(' ', '-')}")
    else:
        return None
    return ModelTiming(
        name=workload,
        family=family,
        chip=name_chip(chip),
        time_ms=float(record["value"]),
        graph=graph,
        source=find_source(record),
        settings=settings,
        flag=flag,
    )


def _read_unets() -> Iterator[ModelTiming]:
    """Yield Stable Diffusion's iterations, each of which is one pass of its UNet at batch 2."""
    for record in read_records("measurements/stable_diffusion"):
        if not record["iterations_per_s"]:
            continue
        version = "xl" if "-xl-" in record["model"] else "2.1"
        attention = record["attention"].lower().replace("_", "-")
        is_mixed, device = "mixed" in record["weights"], record["compute_unit"]
        repository, commit, path = re.split("[@ :]", record["source"])[:3]
        yield ModelTiming(
            name=f"SD {version.upper()}",
            family="diffusion",
            chip=name_chip(record["chip"]),
            time_ms=1e3 / float(record["iterations_per_s"]),
            graph=_load(f"zoo:sd-{version}-unet-{attention}", size=int(record["image"])),
            source=(repository, path, commit),
            device=_DEVICES.get(device, "ane"),
            settings=_parse_precision("LUT4" if is_mixed else record["weights"]),
            flag="superseded" if (record["measured"], device) == ("2023-06", "CPU_AND_NE") else "",
        )


def _read_conv_stacks() -> Iterator[ModelTiming]:
    """Yield the timings of eight convs and a ReLU."""
    net = Net()
    x = net.input(Tensor("x", CONV_STACK_IMAGE, "fp16"))
    for layer in range(8):
        x = net.conv(f"conv{layer}", x, CONV_STACK_IMAGE[1], 3)
    graph = net.graph("eight convs", [net.op("relu", "relu", {"x": x}, CONV_STACK_IMAGE)])
    for record in read_records("measurements/microbenchmarks"):
        if record["workload"] == "8 convs + relu":
            yield ModelTiming(
                name="Eight convs",
                family="conv stack",
                chip=name_chip(record["chip"]),
                time_ms=float(record["value"]),
                graph=graph,
                source=find_source(record),
                device=_DEVICES.get(record["unit_requested"], "ane"),
            )
