"""Public architectures as graphs, named `zoo:NAME`."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from placesim.errors import PlacesimError, unknown_name
from placesim.frontends.llm.steps import PHASES
from placesim.frontends.zoo import bert, llama, unet, vision, whisper, whisperkit
from placesim.frontends.zoo.ane_attention import ATTENTIONS
from placesim.ir import Graph
from placesim.ir.sizes import offer
from placesim.on_demand import evolve

PREFIX = "zoo:"


@dataclass(frozen=True, slots=True)
class Model:
    """A built-in architecture."""

    title: str
    dims: Mapping[str, int]
    """The dimensions that can be set, with their defaults."""
    build: Callable[..., Graph]
    """A function that builds the graph from its name, and every dimension by keyword."""
    op_count: int | None = None
    """The number of ops, if the graph is op for op a Core ML export that a plan can match."""
    export: str | None = None
    """The name of the model that is this one's Core ML export, if the zoo has it."""


def _list_models() -> Iterator[tuple[str, Model]]:
    for depth in vision.RESNETS:
        yield f"resnet{depth}", Model(f"ResNet-{depth}", vision.DIMS, partial(vision.resnet, depth))
    yield "mobilenet-v2", Model("MobileNetV2", vision.DIMS, vision.mobilenet_v2)
    for variant, sizes in bert.SIZES.items():
        yield f"bert-{variant}", Model(f"BERT-{variant}", bert.DIMS | sizes, bert.encoder)
    title, dims = "DistilBERT of ml-ane-transformers", bert.DIMS | bert.DISTILLED
    yield "ane-distilbert", Model(title, dims, bert.ane_classifier)
    for variant, sizes in llama.SIZES.items():
        decoder = partial(llama.decoder, variant=variant)
        for phase, dims in PHASES.items():
            title = f"Llama-{variant.upper()} {phase}"
            yield f"llama-{variant}-{phase}", Model(title, dims | sizes, decoder)
    for variant, size in whisper.SIZES.items():
        title, export = f"Whisper-{variant} encoder", f"whisperkit-{variant}-encoder"
        encoder, exported = (partial(each.encoder, size=size) for each in (whisper, whisperkit))
        yield f"whisper-{variant}-encoder", Model(title, {"batch": 1}, encoder, export=export)
        yield export, Model(title, {"batch": 1}, exported, whisperkit.count_ops(size))
    for version, config in unet.CONFIGS.items():
        # A step of classifier-free guidance denoises with and without the prompt at once.
        dims = {"batch": 2, "size": config.image_size}
        for form, attend in (*ATTENTIONS.items(), ("diffusers", None)):
            maker = f"Apple's, with {form.upper().replace('-', '_')}" if attend else "diffusers'"
            denoiser = partial(unet.denoiser, config=config, attend=attend)
            title = f"The UNet of {config.title} ({maker})"
            yield f"sd-{version}-unet-{form}", Model(title, dims, denoiser)


MODELS = dict(_list_models())
_ALIASES = {
    "bert": "bert-base",
    "llama": "llama-3.2-1b-prefill",
    **{f"llama-{phase}": f"llama-3.2-1b-{phase}" for phase in PHASES},
    **{f"llama-{variant}": f"llama-{variant}-prefill" for variant in llama.SIZES},
    # Apple's README times each on the ANE with this attention.
    "sd-1.4-unet": "sd-1.4-unet-split-einsum",
    "sd-2.1-unet": "sd-2.1-unet-split-einsum-v2",
    "sd-xl-unet": "sd-xl-unet-split-einsum",
}


def build(name: str, dims: Mapping[str, int]) -> Graph:
    """Return the graph of a built-in model, with `dims` in place of its defaults."""
    name = _resolve_name(name)
    model = MODELS[name]
    offer(dims, model.dims)
    for key, size in dims.items():
        if key not in model.dims:
            raise unknown_name("dimension", key, model.dims)
        if size < 1:
            raise PlacesimError(f"--dim {key}={size}: must be 1 or more")
    sizes = {**model.dims, **dims}
    graph = model.build(name, **sizes)
    if not graph.needs_conversion:
        return graph
    listed = ", ".join(f"{key}={size}" for key, size in sizes.items())
    note = f"{model.title} in fp16, at {listed}. Change these with --dim."
    return evolve(graph, notes=(note, *graph.notes), format="zoo")


def find_export(graph: Graph) -> Graph:
    """Return the Core ML export of a built-in model that has one, and any other graph as it is."""
    model = MODELS.get(graph.name) if graph.format == "zoo" else None
    if model is None or model.export is None:
        return graph
    return build(model.export, {"batch": graph.inputs[0].shape[0]})


def _resolve_name(name: str) -> str:
    if name in MODELS:
        return name
    for spelling in (*MODELS, *_ALIASES):
        if _normalise_name(spelling) == _normalise_name(name):
            return _ALIASES.get(spelling, spelling)
    raise PlacesimError(
        f"{unknown_name('zoo model', name, MODELS)} There are: {', '.join(MODELS)}."
    )


def _normalise_name(name: str) -> str:
    return re.sub(r"[-_.]", "", name.lower())
