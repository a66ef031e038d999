"""The graph of a decoder at the sizes that `--dim` and `--model` ask for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from placesim.errors import PlacesimError, unknown_name
from placesim.frontends.llm.builder import DecoderBuilder
from placesim.frontends.llm.sharding import check_split, format_split, list_stages, shard
from placesim.frontends.net import stack_layers
from placesim.ir import Graph
from placesim.ir.decoder import Decoder, LlmSource, Split, Step
from placesim.ir.sizes import check_names, offer
from placesim.on_demand import evolve

PHASES = {"prefill": {"batch": 1, "seq": 128}, "decode": {"batch": 1, "seq": 1, "context": 1024}}
"""The sizes of each phase, unless the user gives others."""
DIMS = ("batch", "seq", "context", *Split._fields, "stage")
MOST_BATCH = 2**20


def build_at_sizes(decoder: Decoder, phase: str | None, dims: Mapping[str, int]) -> Graph:
    """Return the graph of one rank in a prefill, which is the default, or in a decode step."""
    if (phase := (phase or "prefill").lower()) not in PHASES:
        raise PlacesimError(f"--model: {unknown_name('step', phase, PHASES)}")
    check_names(offer(dims, DIMS), DIMS, "dimension")
    step = read_step(decoder, "decode" if phase == "decode" else "prefill", dims)
    split = Split(*(dims.get(key, 1) for key in Split._fields))
    check_split(decoder, split)
    if (stage := dims.get("stage", split.pp)) > split.pp:
        raise PlacesimError(f"--dim stage={stage}: with pp={split.pp} it can be 1 to {split.pp}")
    graph = build_stage(shard(decoder, split), step, stage - 1)
    is_asked = not dims.keys().isdisjoint(Split._fields)
    source = LlmSource(decoder, step, split if is_asked else None, stage - 1)
    return evolve(graph, llm=source, notes=describe_source(source))


def read_step(
    decoder: Decoder, phase: Literal["prefill", "decode"], dims: Mapping[str, int]
) -> Step:
    """Return the step of some sizes. A length past the model's limit raises."""
    usual = {key: min(size, decoder.max_context) for key, size in PHASES[phase].items()}
    sizes = usual | {key: dims[key] for key in Step._fields if key in dims}
    if sizes["batch"] > MOST_BATCH:
        raise PlacesimError(f"--dim batch={sizes['batch']}: the limit is {MOST_BATCH:,}")
    for key in ("seq", "context"):
        check_length(decoder, f"--dim {key}={sizes.get(key)}", sizes.get(key, 1))
    if sizes["seq"] > sizes.get("context", sizes["seq"]):
        raise PlacesimError(
            f"seq={sizes['seq']} does not fit a cache of context={sizes['context']}"
        )
    return Step(phase, sizes["batch"], sizes["seq"], sizes.get("context"))


def check_length(decoder: Decoder, what: str, tokens: int) -> None:
    """Raise if a sequence is longer than the model was made for."""
    if tokens > decoder.max_context:
        raise PlacesimError(
            f"{what} is past the model's limit of {decoder.max_context:,} tokens, which its "
            "max_position_embeddings sets"
        )


def build_stage(
    rank: Decoder,
    step: Step,
    stage: int = 0,
    make_builder: Callable[[Decoder, Step], DecoderBuilder] = DecoderBuilder,
) -> Graph:
    """Return one pipeline stage of a rank. A deep stack of equal layers is built on demand."""
    numbers = list_stages(len(rank.layers), rank.split.pp)[stage]
    ends = {"is_first": stage == 0, "is_last": stage == rank.split.pp - 1}

    def build(places: Sequence[int]) -> Graph:
        return make_builder(rank, step).build([numbers[at] for at in places], **ends)

    is_uniform = len({rank.layers[at] for at in numbers}) == 1 and not rank.per_layer_width
    return stack_layers(len(numbers), build) if is_uniform else build(range(len(numbers)))


def describe_source(source: LlmSource) -> tuple[str, ...]:
    """Return the notes that say which step of which rank a graph is."""
    decoder, step, split, stage, _ = source
    sizes = ", ".join(f"{key}={n}" for key, n in step._asdict().items() if isinstance(n, int))
    other = "decode" if step.phase == "prefill" else "prefill"
    notes = [f"This is a {step.phase} step at {sizes}. Change it with --dim, or --model {other}."]
    if form := decoder.weight_format:
        notes.append(f"The checkpoint's weights are quantised as {form.name}.")
    if split and split.chips > 1:
        notes.append(f"It is the share of one of {split.chips} chips, at {format_split(split)}.")
    if split and split.pp > 1:
        notes.append(
            f"It is stage {stage + 1} of {split.pp}, so a token takes the sum of this and the "
            "others, which --dim stage=N gives."
        )
    return tuple(notes)
