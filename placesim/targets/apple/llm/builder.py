"""What the graphs for the ANE and for the GPU share: compressed weights, states and lookups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from placesim.frontends.llm.builder import EMBEDDING, HEAD, DecoderBuilder
from placesim.frontends.llm.decoder_net import CACHE_SUFFIX, STATE_SUFFIX
from placesim.frontends.net import Shape
from placesim.integers import round_up
from placesim.ir import Attribute, Graph, Tensor
from placesim.ir.builder import Operands
from placesim.ir.decoder import Decoder, Step, WeightFormat
from placesim.ir.diagnostics import warning
from placesim.ir.rewriting import add_diagnostics
from placesim.ir.shapes import replace_axis
from placesim.ir.tensor import Number
from placesim.passes.precision import FLOATS, MOST_UNCOMPRESSED, WeightType
from placesim.targets.apple.llm.package import Package
from placesim.targets.apple.weight_compression import choose_form

_PER_LAYER_TABLE = f"{EMBEDDING}_per_layer"


class States(NamedTuple):
    """How a package keeps its caches."""

    alignment: int
    """What the last axis of a state must be a multiple of."""
    ring_tokens: int | None
    """The new tokens that a layer keeps beside its window, or None if it keeps every position."""

    def count_kept(self, length: int, window: int, seq: int = 1) -> int:
        """Return the positions that a layer keeps of a cache, for a step of `seq` tokens."""
        if not window or self.ring_tokens is None:
            return length
        return min(length, round_up(window + max(self.ring_tokens, seq), self.alignment))


class PackageBuilder(DecoderBuilder):
    """A builder of one step of a package. The states of `users` users are held meanwhile."""

    def __init__(
        self, decoder: Decoder, step: Step, package: Package, states: States, users: int
    ) -> None:
        super().__init__(decoder, step)
        self.package, self.states, self.users = package, states, users

    def build(
        self, numbers: Sequence[int], *, is_first: bool = True, is_last: bool = True
    ) -> Graph:
        """Return the graph, with a warning if it is only one of the turns that a batch takes."""
        graph = super().build(numbers, is_first=is_first, is_last=is_last)
        if self.users == self.step.batch:
            return graph
        turn = warning("apple_llm.one_turn", batch=self.step.batch, users=self.users)
        return add_diagnostics(graph, turn)

    def store(self, weight: Tensor, form: WeightFormat | None) -> Tensor:
        """Return a matrix, or a stack of experts, in the package's type for it."""
        package, shape = self.package, weight.shape
        dtype = package.head if weight.name.startswith(HEAD) else package.choose_type(form)
        return compress(weight, dtype, shape[1])

    def add_embedding(self, ids: Tensor) -> Tensor:
        """Add the lookup of each token."""
        decoder = self.decoder
        table = Tensor(f"{EMBEDDING}.weight", (decoder.vocab, decoder.width), self.dtype)
        self._table = self.parameter(compress(table, self.package.embedding, decoder.width))
        return self.add_other_embeddings(ids, self.embedding(EMBEDDING, self._table, ids))

    def embedding(self, name: str, table: Tensor, indices: Tensor) -> Tensor:
        """Add a lookup. The app reads each layer's own embeddings from a file that it maps."""
        if name != _PER_LAYER_TABLE:
            return super().embedding(name, table, indices)
        self.parameters.remove(table)
        return self.input(Tensor("per_layer_inputs", (*indices.shape, table.shape[1]), self.dtype))

    def count_keys(self, window: int = 0) -> int:
        """Return the positions of a layer's state, all of which its attention works through."""
        assert self.step.context
        return self.states.count_kept(self.step.context, window, self.step.seq)

    def write_cache(self, name: str, new: Tensor, window: int = 0) -> Tensor:
        """Write into a state. Where a head's size is not aligned, its positions come last."""
        is_turned = bool(new.shape[3] % self.states.alignment)
        new = self.transpose(f"{name}_turn", new, (0, 1, 3, 2)) if is_turned else new
        axis = 3 if is_turned else 2
        shape = replace_axis((self.users, *new.shape[1:]), axis, self.count_keys(window))
        cache = self.input(Tensor(name + CACHE_SUFFIX, shape, self.dtype))
        cache = self.op(f"{name}_update", "cache_update", {"x": cache, "update": new}, axis=axis)
        self.results.append(cache)
        if self.users > self.step.batch:
            cache = self.slice(f"{name}_own", cache, 0, 0, self.step.batch)
        return self.transpose(f"{name}_back", cache, (0, 1, 3, 2)) if is_turned else cache

    def emit(
        self,
        name: str,
        operator: str,
        operands: Operands,
        shape: Shape,
        attrs: Mapping[str, Attribute] | None = None,
        *,
        dtype: str | None = None,
        scalars: Mapping[str, Number] | None = None,
    ) -> Tensor:
        """Add an op. A linear attention's state is not updated, but goes out as a plain output."""
        if operator == "cache_update" and operands[0][1].name.endswith(STATE_SUFFIX):
            return operands[1][1]
        return super().emit(name, operator, operands, shape, attrs, dtype=dtype, scalars=scalars)


def compress(weight: Tensor, dtype: str, inputs: int) -> Tensor:
    """Return a weight with some input channels in a type, unless coremltools would skip it."""
    if dtype in FLOATS or weight.elements <= MOST_UNCOMPRESSED:
        return weight
    form = choose_form(weight, WeightType.parse(dtype), weight.elements // inputs, inputs)
    is_smaller = form and form.stored_bytes < weight.stored_bytes
    return replace(weight, compression=form) if is_smaller else weight
