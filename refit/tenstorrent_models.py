"""Whole models that were timed on one Tenstorrent chip, as samples."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from placesim import load
from placesim.api.tile.planning import plan_tiling
from placesim.api.validation import sampling
from placesim.config.request import Request
from placesim.cost.fitting.samples import Sample
from placesim.frontends.traces import Row
from placesim.hardware import Profile, writer
from placesim.pipeline import Pipeline
from refit.tenstorrent_data import FOLDER, table
from refit.tenstorrent_layers import name_family

GRAPHS = "timed_graphs/timings.csv"
PUBLISHED = "published_models.csv"
LLMS = "../llm/tenstorrent.csv"
_BOARDS = {"n150 (Wormhole)": "tt-n150", "p150 (Blackhole)": "tt-p150"}
_BFP8_LOFI = {"weights": "bfp8_b", "activations": "bfp8_b", "fidelity": "LoFi"}

Planner = Callable[[str, str], Profile]
"""Returns the profile of a board that plans the models of a family."""


class TunedModel(NamedTuple):
    """A hand-tuned model as the zoo has it, with the precision of the vendor's code."""

    source: str
    dims: Mapping[str, int]
    overrides: Mapping[str, object]


# By their names in the tables. The precisions are from models/ of tt-metal: perf_e2e_resnet50.py,
# metal_BERT_large_11, sentence_bert, and the performance mode of tt_transformers.
TUNED = {
    "ResNet-50 (224x224)": TunedModel(
        "zoo:resnet50", {}, _BFP8_LOFI | {"rules.l1_small_bytes": 32768}
    ),
    "BERT-Large": TunedModel("zoo:bert-large", {"seq": 384}, _BFP8_LOFI),
    "Sentence-Bert (backbone: bert-base)": TunedModel(
        "zoo:bert-base",
        {"seq": 384},
        _BFP8_LOFI
        | {
            "weights": "bf16",
            "weights:*attention.self*": "bfp8_b",
            "fidelity:*intermediate*": "HiFi2",
        },
    ),
    "Llama 3.1 8B": TunedModel(
        "zoo:llama-3.1-8b-decode",
        {"context": 128},
        {"weights": "bfp8_b", "kv_cache": "bfp8_b"}
        | {f"weights:*{name}_proj*": "bfp4_b" for name in ("gate", "up")}
        | {f"fidelity:*{name}_proj*": "LoFi" for name in ("gate", "up")},
    ),
}


def list_graph_times() -> dict[str, list[float]]:
    """Return each timed graph's times in ms. The first is by the newest, greedy optimiser."""
    rows = [each for each in table(GRAPHS) if each["same_graph_at_commit"] == "yes"]
    found: dict[str, list[float]] = {}
    for cells in sorted(rows, key=lambda each: (each["date"], each["optimizer"]), reverse=True):
        found.setdefault(cells["graph"].partition(".")[0], []).append(int(cells["device_us"]) / 1e3)
    return dict(sorted(found.items()))


def sample_graphs() -> Iterator[Sample]:
    """Yield each timed graph as `simulate` runs it. Its time has no gaps between the kernels."""
    for name, (time_ms, *_) in list_graph_times().items():
        graph = load(FOLDER / "timed_graphs" / f"{name}.ttir.mlir.gz")
        run = Pipeline().run(Request(graph, "tt-n150", overrides={"weights": "bfp8_b"}))
        row = Row(0, name, time_ms, graph, workload=name_family(name))
        yield replace(sampling.sample_run(run, row), fixed_ms=0.0)


def sample_tuned(path: str, find_planner: Planner) -> Iterator[Sample]:
    """Yield each single-chip row of a table that is of a tuned model, as `tile` plans it."""
    for cells in table(path):
        name, board = cells["model"], _BOARDS.get(cells["system"])
        if name in TUNED and board and cells["batch"]:
            model, batch, family = TUNED[name], int(cells["batch"]), name_family(name)
            rate = (
                float(cells["value"]) / batch
                if path == PUBLISHED
                else float(cells["tokens_per_s_per_user"])
            )
            graph = load(model.source, dims={**model.dims, "batch": batch})
            with TemporaryDirectory() as folder:
                file = Path(folder) / f"{board}.toml"
                file.write_text(writer.write(find_planner(family, board), ""))
                _, result = plan_tiling(Request(graph, file, overrides=model.overrides))
                row = Row(0, name.partition(" (")[0], 1e3 / rate, graph, workload=family)
                yield replace(sampling.sample_run(result.run, row), chip=board)
