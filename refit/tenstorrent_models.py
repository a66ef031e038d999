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
from placesim.pipeline import Pipeline, Run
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

    name: str
    source: str
    dims: Mapping[str, int]
    overrides: Mapping[str, object]
    pins: Mapping[str, str] | None = None
    is_fitted: bool = True
    is_scored: bool = True
    """False if the vendor's code is known to run otherwise. It then sets no interval."""


# The settings are from models/ of tt-metal: perf_e2e_resnet50.py, metal_BERT_large_11,
# sentence_bert, and the performance mode of tt_transformers.
_SENTENCE_BERT = TunedModel(
    "Sentence-BERT",
    "zoo:bert-base",
    {"seq": 384},
    _BFP8_LOFI
    | {"weights": "bf16", "weights:*attention.self*": "bfp8_b", "fidelity:*intermediate*": "HiFi2"},
)
_BERT = TunedModel("BERT-large", "zoo:bert-large", {"seq": 384}, _BFP8_LOFI, is_fitted=False)
_GATED = ("*gate_proj*", "*up_proj*")
TUNED = {
    "ResNet-50 (224x224)": [
        TunedModel("ResNet-50", "zoo:resnet50", {}, _BFP8_LOFI | {"rules.l1_small_bytes": 32768})
    ],
    # Its code captures no trace. The host's part of that time says nothing of the kernels.
    "BERT-Large": [
        _BERT._replace(is_scored=False),
        _BERT._replace(
            name="BERT-large, untraced", overrides=_BFP8_LOFI | {"rules.dispatch": "untraced"}
        ),
    ],
    # Its configs use 6x8 cores on either board, and 16 of those for a layer's last matmul.
    "Sentence-Bert (backbone: bert-base)": [
        _SENTENCE_BERT._replace(is_fitted=False, is_scored=False),
        _SENTENCE_BERT._replace(
            name="Sentence-BERT, on the vendor's cores",
            overrides={**_SENTENCE_BERT.overrides, "rules.grid": "6x8"},
            pins={f"encoder.layer.{at}.output.dense": "block_sharded:2x8" for at in ("?", "1?")},
        ),
    ],
    "Llama 3.1 8B": [
        TunedModel(
            "Llama-3.1-8B decode",
            "zoo:llama-3.1-8b-decode",
            {"context": 128},
            {"weights": "bfp8_b", "kv_cache": "bfp8_b"}
            | {f"weights:{ops}": "bfp4_b" for ops in _GATED}
            | {f"fidelity:{ops}": "LoFi" for ops in _GATED},
        )
    ],
}
"""The ways to plan each published model, by its name in the tables."""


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
        if cells["model"] in TUNED and (board := _BOARDS.get(cells["system"])):
            batch, family = int(cells["batch"]), name_family(cells["model"])
            runs_per_s = float(cells.get("tokens_per_s_per_user") or float(cells["value"]) / batch)
            for model in TUNED[cells["model"]]:
                run = _tile(model, batch, find_planner(family, board))
                row = Row(0, model.name, 1e3 / runs_per_s, run.graph, workload=family)
                sample = sampling.sample_run(run, row)
                yield replace(
                    sample, chip=board, is_fitted=model.is_fitted, is_scored=model.is_scored
                )


def _tile(model: TunedModel, batch: int, profile: Profile) -> Run:
    graph = load(model.source, dims={**model.dims, "batch": batch})
    with TemporaryDirectory() as folder:
        file = Path(folder) / "unseen.toml"
        file.write_text(writer.write(profile, ""))
        request = Request(graph, file, overrides=model.overrides, pins=model.pins or {})
        return plan_tiling(request)[1].run
