"""A Hugging Face config.json of a language model."""

import re
from pathlib import Path

from placesim.errors import PlacesimError
from placesim.frontends.llm.architecture import read_decoder
from placesim.frontends.llm.steps import build_at_sizes
from placesim.frontends.source import Source
from placesim.ir import Graph
from placesim.on_demand import evolve

FORMAT = "llm-config"


def read(source: Source) -> Graph:
    """Return the graph of one step of the config's model."""
    if source.json is None:
        raise PlacesimError("a config must be one JSON object")
    decoder, notes = read_decoder(_name_model(source.name, source.path), source.json)
    graph = build_at_sizes(decoder, source.model, source.dims)
    source_with_notes = graph.llm and graph.llm._replace(notes=tuple(notes))
    return evolve(graph, format=FORMAT, llm=source_with_notes, notes=(*graph.notes, *notes))


def _name_model(name: str, path: Path | None) -> str:
    """Return a model's name by its file, its folder, or its place in the hub's cache."""
    if name != "config" or path is None:
        return re.sub(r"[._-]config$", "", name).rpartition("--")[2] or name
    folder = path.absolute().parent
    if folder.parent.name == "snapshots":
        folder = folder.parent.parent
    return folder.name.rpartition("--")[2] or name
