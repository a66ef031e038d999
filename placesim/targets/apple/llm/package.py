"""The choices with which a model is exported: its device, its runtime and its weights' types."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from placesim.errors import PlacesimError
from placesim.hardware import Profile
from placesim.ir.decoder import Decoder, WeightFormat
from placesim.passes.precision import BITS, FLOATS, Precision, WeightType, list_op_precisions
from placesim.targets.apple.llm.rules import CoreMlRules
from placesim.targets.apple.runtime_options import CoreML

_PALETTE_BITS = (1, 2, 3, 4, 6, 8)
USUAL_BITS = 4
_UNCOMPRESSED = "fp16"


class Package(NamedTuple):
    """One export of a model. Its types are values of `--set weights`."""

    device: Literal["ane", "gpu"]
    is_core_ai: bool
    """Whether it runs under Core AI, which is modelled only on the GPU."""
    palette_group: int
    precision: Precision
    """What the user asks of the whole model, in Core ML's types."""
    op_precisions: tuple[Precision, ...]
    """What the user asks of some ops."""
    layers: str
    """The type of the layers' matrices. Of a quantised checkpoint, that of the narrowest."""
    head: str
    embedding: str
    obstacle: str | None
    """What the ANE could not run, if anything."""
    follows_checkpoint: bool

    def list_types(self) -> list[WeightType]:
        """Return the type of the layers' matrices, and each that the user gives some ops."""
        names = (self.layers, *(each.weights for each in self.op_precisions))
        return [WeightType.parse(name) for name in names if name]

    def choose_type(self, form: WeightFormat | None) -> str:
        """Return the type of one of the layers' matrices, given its format in the checkpoint."""
        if not self.follows_checkpoint:
            return self.layers
        return _convert(form, self.device, self.palette_group)


def choose_package(
    profile: Profile, rules: CoreMlRules, decoder: Decoder, given: Mapping[str, Any]
) -> Package:
    """Return the usual export under a user's settings. One that cannot run as asked raises."""
    own = CoreML(profile).own
    wanted = own(Precision.of(given))
    asked, of_ops = wanted.weights, [own(each) for _, _, each in list_op_precisions(given)]
    obstacle = _find_obstacle(decoder, [wanted, *of_ops])
    if obstacle and rules.device == "ane":
        raise PlacesimError(
            f"--set llm.device=ane: the ANE does not run {obstacle}. Give --set llm.device=gpu"
        )
    if decoder.has_experts and rules.gpu_runtime == "coreml":
        raise PlacesimError(
            "--set llm.gpu_runtime=coreml: Core ML has no matmul that picks its experts. Give "
            "--set llm.gpu_runtime=coreai"
        )
    device: Literal["ane", "gpu"] = "gpu" if obstacle or rules.device == "gpu" else "ane"
    if rules.gpu_runtime == "coreai" and rules.device == "auto":
        device = "gpu"
    is_core_ai = device == "gpu" and (rules.gpu_runtime == "coreai" or decoder.has_experts)
    group, form = rules.palette_group, decoder.weight_format
    follows_checkpoint = bool(form) and not asked
    layers = asked or _convert(form or WeightFormat("", USUAL_BITS), device, group)
    head = embedding = layers
    if follows_checkpoint:
        head, embedding = _convert(decoder.head_format, device, group), _UNCOMPRESSED
    elif device == "ane" and layers not in FLOATS:
        head = _name_palette(max(count_bits(layers), rules.head_bits), group)
        embedding = _UNCOMPRESSED
    return Package(
        device=device,
        is_core_ai=is_core_ai,
        palette_group=group,
        precision=wanted,
        op_precisions=tuple(of_ops),
        layers=layers,
        head=head,
        embedding=embedding,
        obstacle=obstacle,
        follows_checkpoint=follows_checkpoint,
    )


def count_bits(dtype: str) -> int:
    """Return the width of a type of weights, such as 4 for 'palette4_group8'."""
    return BITS[WeightType.parse(dtype).name]


def _find_obstacle(decoder: Decoder, precisions: list[Precision]) -> str | None:
    if decoder.has_experts:
        return "a mixture of experts"
    types = (WeightType.parse(each.weights) for each in precisions if each.weights)
    if any(each.name.startswith("int") and each.group for each in types):
        return "weights with a scale to each block"
    is_wide = any("fp32" in (each.weights, each.activations) for each in precisions)
    return "fp32" if is_wide else None


def _convert(form: WeightFormat | None, device: str, group: int) -> str:
    """Return the narrowest type of a device that is as wide as a checkpoint's format."""
    if form is None or form.bits > _PALETTE_BITS[-1]:
        return _UNCOMPRESSED
    if device == "gpu":
        return "int4" if form.bits <= USUAL_BITS else "int8"
    return _name_palette(next(bits for bits in _PALETTE_BITS if bits >= form.bits), group)


def _name_palette(bits: int, group: int) -> str:
    return f"palette{bits}_group{group}"
