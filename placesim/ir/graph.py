"""A model as a directed acyclic graph of ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

from placesim.errors import PlacesimError
from placesim.formatting import pluralise
from placesim.frames import Rows, Table
from placesim.ir.choices import Choices
from placesim.ir.decoder import LlmSource
from placesim.ir.diagnostics import Diagnostic
from placesim.ir.export import Export
from placesim.ir.flexible_inputs import FlexibleInput
from placesim.ir.kernel_catalog import Catalog
from placesim.ir.op import Op, form_of
from placesim.ir.recording import SHAPES_FROM, Recording
from placesim.ir.repeats import Repeat, count_items
from placesim.ir.settings import Settings
from placesim.ir.task_costs import Costs
from placesim.ir.tensor import Tensor
from placesim.ir.uncounted import Uncounted
from placesim.ir.use_def import UseDef
from placesim.on_demand import OnDemand, derive

if TYPE_CHECKING:
    import networkx

Structure = Literal["dag", "chain", "bag", "tasks"]
MAX_OPS = 1_000_000


def check_count(count: int, what: str = "ops", most: int = MAX_OPS) -> None:
    """Refuse a model with too many of something. A reader calls this before it does the work."""
    if count > most:
        raise PlacesimError(f"the model has more than the limit of {most:,} {what}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """One model of a job: a file's model or function, or a stage of a pipeline."""

    name: str
    graph: Graph
    calls: int = 1
    group: str
    """The name of what is loaded as a whole: its pipeline, all of its chunks, or itself."""
    owner: str
    """The name of the model whose weights and states it uses. A file's functions share theirs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """Models that run one after another, with the remarks and gaps that are of none of them."""

    members: tuple[Member, ...]
    one_at_a_time: bool = False
    """Each group is unloaded before the next is loaded. Otherwise all stay in memory."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    uncounted: tuple[Uncounted, ...] = ()


@dataclass(frozen=True, slots=True, repr=False)
class Graph(Table, OnDemand):
    """Ops joined by the tensors that they share.

    A graph is checked when it is made, and `ops` is put in an order that can run: the given
    order, where that one can.
    """

    name: str
    ops: tuple[Op, ...]
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    _: KW_ONLY
    structure: Structure = "dag"
    """'chain' where the source gives an order of ops but no tensors. 'bag' where it gives each
    op's tensors, but no order and no edges. 'tasks' where it gives `costs` and no tensors."""
    parameters: tuple[Tensor, ...] = ()
    """The weights as the source declares them, where ops read folded forms of them or none."""
    other_weights: tuple[Tensor, ...] = ()
    """In a multifunction Core ML model, what only the other functions read of its weight file."""
    needs_conversion: bool = False
    """It is a framework's or another vendor's graph, so a runtime's converter comes first."""
    export: Export | None = None
    """What its source says about itself, if that is an ONNX file."""
    cut_off: bool = False
    """The source ends early, so this is only the start of the model."""
    uncounted: tuple[Uncounted, ...] = ()
    """What its reader could not turn into ops. Unknown ops need no entry here."""
    recording: Recording | None = None
    choices: Choices | None = None
    settings: Settings | None = None
    """The chip and the flags that `tile` or `place` made it with."""
    costs: Costs | None = None
    notes: tuple[str, ...] = ()
    """How the graph came about, where a reader of results should know."""
    warnings: tuple[str, ...] = ()
    batch_size: int | None = None
    """The size that resizing last gave its batch, which tells the batch from other axes."""
    flexible_inputs: tuple[FlexibleInput, ...] = ()
    """The shapes that a compiled model takes, for each input that has several."""
    untyped: bool = False
    """Each device picks its own type for the floats, as in Core ML's neuralnetwork models."""
    format: str | None = field(default=None, compare=False)
    """The format of the file that it was read from."""
    catalog: Catalog = field(default=(), compare=False)
    """Where that file lists compiled kernels, those kernels. Each has an op here."""
    anchor: Graph | None = field(default=None, compare=False)
    """The graph that was timed, where this one is that at another size."""
    origin: Any = field(default=None, compare=False)
    """How to read it again at other sizes, where its source has flexible ones."""
    repeats: tuple[Repeat, ...] = ()
    """In a graph that the pipeline has folded, the stretches of `ops` that run several times."""
    diagnostics: tuple[Diagnostic, ...] = field(default=(), compare=False)
    """What the pipeline's passes have to say about it."""
    written_ops: tuple[Op, ...] = field(default=(), compare=False)
    """The user's own ops, if a pass has replaced some. The `sources` of `ops` name these."""
    job: Job | None = None
    """The models that it is made of, if it is a job. Each is simulated as a graph of its own."""
    llm: LlmSource | None = field(default=None, compare=False)
    """The language model that it is one step of, if it was built so. A plan leaves this out."""

    _derived_from = frozenset(("ops", "inputs", "outputs", "parameters"))

    def __post_init__(self) -> None:
        self._check_names()
        self._check_tensors()
        place = {op.name: index for index, op in enumerate(self.ops)}
        if (self.structure == "tasks") != (self.costs is not None):
            raise PlacesimError("a graph has costs if, and only if, its structure is 'tasks'")
        if self.costs:
            self.costs.check(place)
        if not self._is_in_order(place):
            object.__setattr__(self, "ops", self._sorted(place))

    def __repr__(self) -> str:
        return f"<Graph '{self.name}': {pluralise(self.op_count, 'op')}>"

    @property
    def has_shapes(self) -> bool:
        """Whether tensors are known, and so FLOPs, bytes and times can be."""
        return self.structure not in ("chain", "tasks")

    @property
    def has_edges(self) -> bool:
        """Whether it is a model, whose ops pass tensors on to each other."""
        return self.structure == "dag"

    @property
    def is_op_table(self) -> bool:
        """Whether it lists ops with their tensors but no edges, as a trace or an op log does."""
        return self.structure == "bag"

    @property
    def use_def(self) -> UseDef:
        """The op that writes each tensor, and the ops that read it."""
        return derive(self, "use_def", lambda graph: UseDef(graph.ops, graph.outputs))

    @property
    def outlines(self) -> Sequence[int]:
        """A number for each op, which is equal for ops of one type and one shape of result."""
        return derive(self, "outlines", _number_outlines)

    @property
    def forms(self) -> Sequence[int]:
        """A number for each op, which is equal for ops that differ only in names and records."""
        return derive(self, "forms", _number_forms)

    @property
    def counts(self) -> list[int]:
        """How many times each op runs, which is once unless the graph is folded."""
        return count_items(len(self.ops), self.repeats)

    @property
    def op_count(self) -> int:
        """The number of ops, with every repeat written out."""
        return sum(self.counts)

    @property
    def shapes_from(self) -> str:
        """What a user can do to get shapes for a graph that has none."""
        if self.costs:
            return "A task graph has its own devices and costs, for `simulate` and `place`"
        return SHAPES_FROM.get(
            self.recording.family if self.recording else "", SHAPES_FROM["apple"]
        )

    @property
    def is_laid_out(self) -> bool:
        """Whether a compiler or a profiler has said how its ops' results are stored."""
        return derive(self, "is_laid_out", _has_layouts)

    @property
    def is_timed(self) -> bool:
        """Whether the graph holds a measured time, of its ops or of the whole model."""
        is_whole = self.recording and self.recording.measured
        return bool(is_whole or any(op.recorded and op.recorded.measured_ms for op in self.ops))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by name, in order of first use."""
        return {tensor.name: tensor for tensor in self._mentions()}

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """A framework's declared parameters, or the constants that a compiled model reads."""
        if self.parameters or self.needs_conversion:
            return self.parameters
        # A lone number, such as the scale of a `mul`, is part of the formula.
        return tuple(each for each in self.tensors.values() if each.constant and each.shape)

    @property
    def given(self) -> tuple[Tensor, ...]:
        """The tensors that no op computes and that are not constants."""
        if not self.is_op_table:
            return self.inputs
        operands = (*self.inputs, *(tensor for op in self.ops for tensor in op.inputs))
        return tuple({each.name: each for each in operands if not each.constant}.values())

    def shares_ops_with(self, other: Graph) -> bool:
        """Return whether one graph is a copy of the other in which the ops were left alone."""
        return self._derived is other._derived or self.ops is other.ops

    def to_networkx(self) -> networkx.DiGraph[str]:
        """Return a node for each op, and an edge wherever one op reads another's output.

        Nodes have `op`, `kind` and `flops`. Edges have `tensors` (names) and `bytes`. In a chain,
        edges only give the order. There and in a task graph, `flops` and `bytes` are None.
        """
        import networkx

        graph: networkx.DiGraph[str] = networkx.DiGraph(name=self.name)
        for op in self.ops:
            graph.add_node(
                op.name, op=op, kind=op.kind, flops=op.flops if self.has_shapes else None
            )
        if not self.has_shapes:
            edges = [(edge.source, edge.target) for edge in self.costs.edges] if self.costs else ()
            pairs = edges if self.costs else pairwise(op.name for op in self.ops)
            graph.add_edges_from(pairs, tensors=(), bytes=None)
        for source, target, tensor in self._edges():
            known = graph.get_edge_data(source, target) or {"tensors": (), "bytes": 0}
            names, size = (*known["tensors"], tensor.name), known["bytes"] + tensor.stored_bytes
            graph.add_edge(source, target, tensors=names, bytes=size)
        return graph

    def _tables(self) -> dict[str, Rows]:
        keys = ("name", "shape", "dtype", "constant", "logical_bytes", "stored_bytes")
        tensors = ({key: getattr(each, key) for key in keys} for each in self.tensors.values())
        return {"ops": map(self._row, self.ops), "tensors": tensors}

    def _row(self, op: Op) -> dict[str, Any]:
        out = next(iter(op.outputs), None)
        work = {key: getattr(op, key) for key in ("flops", "read_bytes", "written_bytes")}
        names = {key: getattr(op, key) for key in ("name", "type", "kind", "module")}
        sizes = {"shape": out and out.shape, "dtype": out and out.dtype}
        return names | sizes | (work if self.has_shapes else dict.fromkeys(work))

    def _mentions(self) -> list[Tensor]:
        mentions = list(self.inputs)
        for op in self.ops:
            mentions += op.inputs
            mentions += op.outputs
        return [*mentions, *self.outputs]

    def _is_in_order(self, place: dict[str, int]) -> bool:
        if self.costs:
            return all(place[edge.source] < place[edge.target] for edge in self.costs.edges)
        made = {tensor.name: at for at, op in enumerate(self.ops) for tensor in op.outputs}
        return all(made.get(t.name, -1) < at for at, op in enumerate(self.ops) for t in op.inputs)

    def _edges(self) -> Iterator[tuple[str, str, Tensor]]:
        producer = {tensor.name: op.name for op in self.ops for tensor in op.outputs}
        for op in self.ops:
            for name, tensor in {tensor.name: tensor for tensor in op.inputs}.items():
                if name in producer:
                    yield producer[name], op.name, tensor

    def _check_names(self) -> None:
        if not (self.ops or self.parameters or self.catalog):
            raise PlacesimError("the model has no ops to simulate")
        names: set[str] = set()
        for op in self.ops:
            if op.name in names:
                raise PlacesimError(f"two ops are named '{op.name}'")
            if self.has_shapes != bool(op.inputs or op.outputs):
                have = "no tensors" if self.has_shapes else "tensors"
                what = "task graph" if self.costs else self.structure
                raise PlacesimError(f"op '{op.name}' has {have}, but this is a {what}")
            if op.recorded and not self.recording:
                raise PlacesimError(f"op '{op.name}' has a record, but no recording says whose")
            names.add(op.name)
        if self.choices and (strangers := self.choices.ops.keys() - names):
            raise PlacesimError(f"a choice is made for '{min(strangers)}', which is not an op")
        if self.choices and self.choices.order and sorted(self.choices.order) != sorted(names):
            raise PlacesimError("the order of the choices must name each op once")

    def _check_tensors(self) -> None:
        mentions = self._mentions()
        tensors = {tensor.name: tensor for tensor in mentions}
        defined = {name for name, tensor in tensors.items() if tensor.constant}
        for tensor in (*self.given, *(tensor for op in self.ops for tensor in op.outputs)):
            if tensor.name in defined:
                raise PlacesimError(f"tensor '{tensor.name}' is defined twice")
            defined.add(tensor.name)
        for tensor in mentions:
            if tensor.name not in defined:
                raise PlacesimError(
                    f"tensor '{tensor.name}' is used, but is no input, constant or op's output"
                )
            if tensor is not tensors[tensor.name] and tensor != tensors[tensor.name]:
                raise PlacesimError(f"two different tensors are named '{tensor.name}'")

    def _sorted(self, place: dict[str, int]) -> tuple[Op, ...]:
        import networkx

        graph = self.to_networkx()
        try:
            order = networkx.lexicographical_topological_sort(graph, key=place.__getitem__)
            return tuple(self.ops[place[name]] for name in order)
        except networkx.NetworkXUnfeasible:
            loop = [edge[0] for edge in networkx.find_cycle(graph)]
            shown = loop if len(loop) <= 6 else [*loop[:3], "...", *loop[-2:]]
            raise PlacesimError(f"the ops form a cycle: {' -> '.join([*shown, loop[0]])}") from None


def _number_outlines(graph: Graph) -> list[int]:
    return number_keys([(op.type, op.outputs[0].shape if op.outputs else ()) for op in graph.ops])


def _number_forms(graph: Graph) -> list[int]:
    # An op that is alone with its outline is alone with its form, which takes longer to find.
    counts, ops = Counter(graph.outlines), zip(graph.ops, graph.outlines, strict=True)
    return number_keys(form_of(op) if counts[outline] > 1 else outline for op, outline in ops)


def number_keys(keys: Iterable[Hashable]) -> list[int]:
    """Return a number for each key, which is equal for equal keys."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _has_layouts(graph: Graph) -> bool:
    return any(tensor.layout for op in graph.ops for tensor in op.outputs)
