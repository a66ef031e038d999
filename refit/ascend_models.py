"""Whole models that ATC compiled for a 310P or a 310B, as samples."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from placesim import load
from placesim.api.validation import sampling
from placesim.config.setup import Setup
from placesim.cost.fitting.samples import Sample
from placesim.frontends.traces import Row
from placesim.hardware import Figure
from placesim.hardware.loader import changed_profile, published_profile
from placesim.ir import Graph
from placesim.loading.sizing import at_sizes
from placesim.lowering.target import Target
from placesim.passes.precision import Precision
from placesim.targets import target_of
from refit.ascend_data import FOLDER, table

TIMINGS = "models/timings.csv"
# A model's family is the first of these that its name has.
_FAMILIES = (
    *("ResNet", "AlexNet", "ConvNeXt", "GoogLeNet", "EfficientNet", "VGG", "SqueezeNet"),
    *("MobileNet", "ViT", "BERT"),
)
# The ATC command on this model's page has --enable_small_channel=1.
_SMALL_CHANNEL_SOURCE = "/Resnet50_mlperf/"
_SMALL_CHANNEL = {"rules.small_channel": Figure("always")}


def sample_models(usual: Target, chip: str) -> Iterator[Sample]:
    """Yield each row of a chip that has a graph, as `simulate` runs it at the row's batch."""
    small_channel = target_of(changed_profile(published_profile(chip), _SMALL_CHANNEL))
    for number, cells in enumerate(table(TIMINGS), 1):
        if chip.startswith(f"ascend-{cells['chip'].lower()}") and (cells["zoo"] or cells["graph"]):
            name, graph = _name_model(cells), _load_graph(cells)
            family = next(each for each in _FAMILIES if each in name)
            row = Row(number, name, float(cells["ms_per_batch_calc"]), graph, workload=family)
            target = small_channel if _SMALL_CHANNEL_SOURCE in cells["source"] else usual
            asked = Precision(activations="int8" if "int8" in cells["precision"] else None)
            setup = Setup(target, chip, {}, target.options.own(asked))
            yield replace(sampling.sample_model(target, row, graph, setup), device="cube")


def _name_model(cells: Mapping[str, str]) -> str:
    name = cells["model"].partition(" (")[0]
    return f"{name}, {cells['image_or_seq']} tokens" if "BERT" in name else name


def _load_graph(cells: Mapping[str, str]) -> Graph:
    dims = {"batch": int(cells["batch"])}
    if not cells["zoo"]:
        return at_sizes(_load_plan(cells["graph"]), dims)
    length = {"seq": int(cells["image_or_seq"])} if "bert" in cells["zoo"] else {}
    return load(f"zoo:{cells['zoo']}", dims=dims | length)


@cache
def _load_plan(path: str) -> Graph:
    return load(FOLDER / "models" / path)
