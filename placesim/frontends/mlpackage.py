"""The model.mlmodel inside an .mlpackage. Reading one needs the `coreml` extra."""

import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

from placesim import files
from placesim.errors import PlacesimError, missing_extra
from placesim.frontends import functions, protobuf
from placesim.frontends.mil import proto, reader
from placesim.frontends.source import Source
from placesim.ir import Graph

# Field numbers of the message Model, in coremltools' Model.proto.
_FIRST_MODEL_FIELD = 200
_ML_PROGRAM = 502
_OTHER_MODELS = {
    (200, 201, 202): "this is a pipeline of models. Save each stage as an ML program of its own, "
    "with convert_to='mlprogram'",
    (303, 403, 500): "this is an older 'neuralnetwork' model. Convert its source again with "
    "convert_to='mlprogram'",
}
_PACKAGE = "coremltools"


def recognises(source: Source) -> bool:
    """Return whether the bytes are Core ML's Model message."""
    return max(protobuf.top_level_fields(source.stream), default=0) >= _FIRST_MODEL_FIELD


def read(source: Source) -> Graph:
    """Return the graph of one function of the model's ML program. Weight files are not opened."""
    _check_is_program(protobuf.top_level_fields(source.stream))
    model = _parse_model(files.read_all(source.stream))
    program, description = model.mlProgram, model.description
    default = description.defaultFunctionName or "main"
    name, warnings = functions.choose(sorted(program.functions), source.model, default)
    ports = next((each for each in description.functions if each.name == name), description)
    defaults = [[port.name, _read_default_shape(port.type)] for port in ports.input]
    attrs = {"FlexibleShapeInformation": ["DefaultShapes", defaults]}
    function = proto.convert_function(name, program.functions[name], attrs)
    return replace(
        reader.build(function, source, proto.describe_place, warnings), format="coreml-mlpackage"
    )


def _check_is_program(fields: set[int]) -> None:
    if _ML_PROGRAM in fields:
        return
    for numbers, cause in _OTHER_MODELS.items():
        if fields.intersection(numbers):
            raise PlacesimError(cause)
    raise PlacesimError(
        "this Core ML model holds no ML program. Export a network with convert_to='mlprogram'"
    )


def _parse_model(data: bytes) -> Any:
    try:
        return protobuf.parse_message(
            _import_schema().Model, data, "the Core ML model is damaged or cut off"
        )
    except ImportError:
        raise missing_extra("reading an .mlpackage", "coreml") from None


def _import_schema() -> Any:
    """Import coremltools' protobuf classes without the rest of the package.

    The package's own code imports every framework that is installed, which takes seconds and logs
    warnings. So an empty module stands in for it, and a later import of it shares these classes.
    """
    spec = None if _PACKAGE in sys.modules else find_spec(_PACKAGE)
    if spec:
        sys.modules[_PACKAGE] = module_from_spec(spec)
    try:
        return import_module(f"{_PACKAGE}.proto.Model_pb2")
    finally:
        if spec:
            del sys.modules[_PACKAGE]


def _read_default_shape(feature: Any) -> list[int]:
    if not feature.HasField("imageType"):
        return list(feature.multiArrayType.shape)
    image = feature.imageType
    return [1, 3 if image.colorSpace in (image.RGB, image.BGR) else 1, image.height, image.width]
