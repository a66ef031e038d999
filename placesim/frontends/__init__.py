"""Readers of file formats, which are told apart by content and know no device."""

import codecs
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Protocol

from placesim import files
from placesim.errors import PlacesimError, located
from placesim.formatting import list_names
from placesim.frontends import cells, coreml_plan, folders, mlpackage, mlperf, onnx, plan, stages
from placesim.frontends.llm import hub
from placesim.frontends.mil import reader as mil
from placesim.frontends.source import Source
from placesim.frontends.stages import Stages
from placesim.frontends.traces import Trace
from placesim.gc_paused import gc_paused
from placesim.ir import Graph
from placesim.ir.sizes import Sizes, offer


class Format(Protocol):
    """The interface of a format's module."""

    def recognises(self, source: Source) -> bool:
        """Return whether the text is meant to be of this format, whole or not."""

    def read(self, source: Source) -> Graph | Trace | Stages:
        """Return the file's content, or raise a `PlacesimError` with the place and the cause."""


@dataclass(frozen=True, slots=True)
class _Lazy:
    """A format that is known by patterns, and whose reader is imported only when it is needed."""

    module: str
    patterns: tuple[str, ...] = ()
    magic: bytes = b""
    within: int | None = None
    """How many characters of the text are searched, or None for all."""

    def recognises(self, source: Source) -> bool:
        if self.magic:
            return source.head.startswith(self.magic)
        text = source.text[: self.within]
        return all(re.search(each, text, re.MULTILINE) for each in self.patterns)

    def read(self, source: Source) -> Graph | Trace | Stages:
        reader: Format = import_module(f"{__name__}.{self.module}")
        return reader.read(source)


_HEADER_CHARACTERS = 2**18
_TIMINGS = "tables of timings (CSV)"
_TIMINGS_HEADER = (
    r'(?i)(?:^|[,;\t|])[ "]*+(?:op(?:[_ ]?type)?|operator|plan|time_[mun]?s)[ "]*+(?:[,;\t|]|$)'
)
_CONFIG_KEYS = r'"(?:model_type|architectures|num_hidden_layers|num_attention_heads)"\s*:'
# A pattern that starts with plain letters is found many times faster.
# Binary formats come first, and text whose braces are not JSON's before the JSON formats.
FORMATS: dict[str, Format] = {
    "ONNX": onnx,
    ".mlpackage and .mlmodel": mlpackage,
    "PyTorch's .pt2": _Lazy("aten.pt2", magic=files.ZIP_MAGIC),
    "its own plans": plan,
    "Core ML's model.mil and analytics.mil": mil,
    "task graphs": _Lazy("task_graph", (r'"tasks"\s*:', r'"(?:devices|cost_ms)"\s*:')),
    "dnn-partitioning's graphs": _Lazy("partitioning", (r'"(?:maxFPGAs|fpgaLatency)"\s*:',)),
    "Tracy's ops_perf_results CSV": _Lazy(
        "traces.tracy",
        (r"(?i)\bOP.CODE\b", r"(?i)\bOP.TYPE\b", r"(?i)\bINPUT.0.W"),
        within=_HEADER_CHARACTERS,
    ),
    "CANN's kernel_details and op_summary CSV": _Lazy(
        "cann.msprof",
        (r"(?i)^(?=.*\b(?:Accelerator.Core|Task.Type)\b).*Duration\W{0,2}[mun]?s\b",),
        within=_HEADER_CHARACTERS,
    ),
    "MLIR text": _Lazy(
        "mlir.reader",
        (
            r"module|func\.func|util\.",
            r'^[| \t]*+"?(?:(?:builtin\.)?module\b.*\{|(?:func\.func|util\.(?:func|global))"?[ (])',
        ),
    ),
    "tt-torch op tables": _Lazy(
        "tt_table", (r"ttnn(?<!\wttnn)\.\w", r"tensor<\[|(?i:input.shapes)")
    ),
    "aten op tables and logs": _Lazy(
        "aten.table",
        (r"\b(?:aten|npu|atb|torch_npu)(?:\.|::)\w", r"\bS?T\(\s*\[|\{\}\)|(?i:Operator:)"),
    ),
    "CANN's kernel configs (*_binary.json)": _Lazy(
        "cann.kernel_configs", (r'"(?:op_list|binList)"\s*:',)
    ),
    "Core ML compute plans (*.mlcomputeplan.json)": coreml_plan,
    "Xcode's .mlperf reports": mlperf,
    "ONNX Runtime profiles": _Lazy("traces.ort", (r'"cat"\s*:\s*"(?:Session|Node)"',)),
    "LLMs' config.json": _Lazy("llm.reader", (_CONFIG_KEYS,)),
    _TIMINGS: _Lazy("traces.table", (_TIMINGS_HEADER,)),
}

_BUNDLES = {
    ".mlmodelc": "model.mil",
    ".mlpackage": "Data/com.apple.CoreML/model.mlmodel",
    ".mlperf": "report.json",
}
_PROFILER_FILES = (
    *("kernel_details.csv", "ASCEND_PROFILER_OUTPUT/kernel_details.csv"),
    *("op_summary*.csv", "mindstudio_profiler_output/op_summary*.csv"),
)
_ENDINGS = re.compile(
    r"(\.(gz|zip|txt|json|csv|md|mil|mlcomputeplan|mlmodelc?|mlpackage|mlperf|model|analytics|mlir|onnx"
    r"|pt2))+$",
    re.IGNORECASE,
)
_PAGE = "this is a web page's HTML. Download the raw file instead"
# By patterns of a file's first bytes, in lower case.
_LOOKALIKES = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the file. Run `git lfs pull`",
    b"<!doctype html": _PAGE,
    b"<html": _PAGE,
    b"hlomodule": "this is HLO text. Export StableHLO instead, as JAX's `lower().as_text()` does",
    b"ml\xefr": "this is MLIR bytecode. Export it as text, for example with `iree-opt` or "
    "`torch-mlir-opt` and `--mlir-elide-elementsattrs-if-larger=16`",
    rb".*(?:api name,time|computing,communication|op type,core type,count)": "this is one of "
    "the profiler's summaries. Give kernel_details.csv or op_summary*.csv, which has the kernels",
    rb"(?ms).*^\[version\]\s+soc_version": "this is a platform_config file, which describes a "
    "chip. Give it as --hw",
}


def read(path: str | Path, dims: Mapping[str, int], model: str | None = None) -> Graph:
    """Read the graph in a file, in a compiled model's folder, or on standard input for '-'."""
    found = read_timed(path, dims, model)
    with located(describe(path)):
        return found.graph(model) if isinstance(found, Trace) else found


def read_models(path: str | Path, dims: Mapping[str, int], model: str | None) -> Graph | Stages:
    """Read a graph as `read` does, or list the stages of a pipeline."""
    found = _read_any(path, dims, model)
    with located(describe(path)):
        return found.graph(model) if isinstance(found, Trace) else found


def list_folder(path: str | Path) -> folders.Folder | None:
    """Return the contents of a folder of models, or None if the path is anything else."""
    folder = Path(path)
    if path == files.STANDARD_STREAM or not files.is_folder(folder) or _is_bundle(folder):
        return None
    listing = folders.list_folder(folder)
    return listing if listing.models and not _find_trace(folder) else None


def read_timed(path: str | Path, dims: Mapping[str, int], model: str | None) -> Graph | Trace:
    """Read a file or a folder as a graph, or as a `Trace` if it holds timings."""
    if isinstance(found := _read_any(path, dims, model), Stages):
        raise PlacesimError(f"{describe(path)}: it is a pipeline of models, where one is needed")
    return found


def _read_any(
    path: str | Path, dims: Mapping[str, int], model: str | None
) -> Graph | Trace | Stages:
    if isinstance(path, str) and path.startswith(hub.PREFIX):
        with located(path):
            path = hub.download_config(path)
    if path != files.STANDARD_STREAM and files.is_folder(Path(path)):
        if pipeline := stages.list_compiled(Path(path), read):
            return pipeline
        trace = _find_trace(Path(path))
        if configs := not trace and _read_configs(Path(path), dims, model):
            if isinstance(dims, Sizes):
                dims.read_again = partial(_resize_kernels, configs)
            return configs
        path = trace or _find_model_file(Path(path))
    with located(describe(path)), files.open_input(path) as stream, gc_paused():
        source = Source(model_name(path), stream, dims, model, Path(path))
        opening = source.head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
        for pattern, cause in _LOOKALIKES.items():
            if re.match(pattern, opening):
                raise PlacesimError(cause)
        found = _dispatch_to_reader(source)
        if isinstance(found, Trace) and (asked := offer(dims, ())):
            raise PlacesimError(f"--dim {min(asked)}: a trace's shapes are fixed")
        if isinstance(found, Graph) and isinstance(dims, Sizes) and dims.offered:
            data = _copy_bytes(source, found.format)
            dims.read_again = partial(_read_copy, source.name, data, model, Path(path).absolute())
        return found


def _copy_bytes(source: Source, format_name: str | None) -> bytes:
    """Return all of a file that is needed to read it again. That leaves out the weights."""
    if format_name == "onnx":
        from placesim.frontends.onnx import weights

        return weights.strip_weights(source)
    if format_name == "torch-export":
        from placesim.frontends.aten import pt2

        return pt2.strip_weights(source)
    return files.read_all(source.stream, mlpackage.MAX_BYTES)


def _read_copy(name: str, data: bytes, model: str | None, path: Path, dims: Sizes) -> Graph:
    with gc_paused():
        found = _dispatch_to_reader(Source(name, io.BytesIO(data), dims, model, path))
    assert isinstance(found, Graph)  # A trace offers no sizes.
    return found


def _resize_kernels(graph: Graph, dims: Sizes) -> Graph:
    """Return the graph of a folder of kernel configs at another size."""
    from placesim.frontends.cann import kernel_configs

    again = kernel_configs.build_graph(graph.name, graph.catalog, dims, None)
    skipped = (each for each in graph.uncounted if each.code == "skipped_row")
    return replace(again, warnings=graph.warnings, uncounted=(*skipped, *again.uncounted))


def _dispatch_to_reader(source: Source) -> Graph | Trace | Stages:
    try:
        for name, file_format in FORMATS.items():
            if name == _TIMINGS and _has_only_a_header(source):
                raise PlacesimError(cells.NO_ROWS)
            if file_format.recognises(source):
                return file_format.read(source)
    except RecursionError:
        raise PlacesimError("it is nested too deeply") from None
    except MemoryError:
        raise PlacesimError("there is not enough memory to read it") from None
    raise PlacesimError(f"not a known format. placesim reads {'; '.join(FORMATS)}")


def _has_only_a_header(source: Source) -> bool:
    """Return whether the source is an op table with a header and no rows.

    Op tables are recognised by their rows, so none of their readers claims an empty one.
    """
    match source.json:
        case {"rows": []} | {"data": []} | {"args": []} | {"inputs": []}:
            return True
    return cells.ends_with_header(source.text)


def describe(path: str | Path) -> str:
    """Return the name of an input for a message."""
    return "standard input" if path == files.STANDARD_STREAM else str(path)


def model_name(path: str | Path) -> str:
    """Return a model's name from its path, such as 'Encoder' for Encoder.mlmodelc/model.mil."""
    if path == files.STANDARD_STREAM:
        return describe(path)
    file = Path(path).absolute()
    name = _ENDINGS.sub("", file.name)
    bundles = [folder.stem for folder in file.parents[:3] if folder.suffix in _BUNDLES]
    if name in ("model", "analytics", "report") and bundles:
        return bundles[0]
    return name or file.name


def _find_trace(folder: Path) -> Path | None:
    """Return the file of kernels in a folder that CANN's profiler wrote, if there is one."""
    for pattern in _PROFILER_FILES:
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise PlacesimError(f"{folder}: it holds {len(found)} traces. Give one, as {found[0]}")
        if found:
            return found[0]
    return None


def _is_bundle(folder: Path) -> bool:
    """Return whether a folder is one model or report, by its name or by what it holds."""
    marks = (*_BUNDLES.values(), "coremldata.bin")
    return folder.suffix in _BUNDLES or any(files.is_file(folder / each) for each in marks)


def _read_configs(folder: Path, dims: Mapping[str, int], model: str | None) -> Graph | None:
    if _is_bundle(folder) or files.is_file(folder / hub.CONFIG_FILE):
        return None
    from placesim.frontends.cann import kernel_configs

    with located(str(folder)), gc_paused():
        return kernel_configs.read_folder(folder, dims, model)


def _find_model_file(folder: Path) -> Path:
    for inside in (*_BUNDLES.values(), hub.CONFIG_FILE):
        if files.is_file(folder / inside):
            return folder / inside
    if files.is_file(folder / "model.espresso.net"):
        cause = (
            "this is a compiled neuralnetwork model, whose format Apple does not document. Give "
            "the .mlmodel or .mlpackage that it was compiled from"
        )
    elif folder.suffix in _BUNDLES:
        cause = f"this folder holds no {_BUNDLES[folder.suffix]}"
    elif (listing := folders.list_folder(folder)).models:
        cause = "it is a folder of models, where one model is needed"
    elif listing.below:
        cause = (
            f"its models are in folders under it. Give one: {list_names(map(str, listing.below))}"
        )
    else:
        cause = (
            "this folder holds no model.mil, config.json, kernel_details.csv or kernel configs. "
            f"Give a file, a {', '.join(_BUNDLES)} folder, or a folder of models"
        )
    raise PlacesimError(f"{folder}: {cause}")
