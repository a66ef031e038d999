"""Pictures of results. Each function draws on the matplotlib axes `ax`, or on new ones, and
returns them. The names in `__all__` are public."""

from placesim.plots.llm import throughput
from placesim.plots.options import latencies, pareto
from placesim.plots.rates import roofline
from placesim.plots.schedules import memory, timeline
from placesim.plots.structure import dag
from placesim.plots.tensors import padding, shards

__all__ = [
    "dag",
    "latencies",
    "memory",
    "padding",
    "pareto",
    "roofline",
    "shards",
    "throughput",
    "timeline",
]
