"""The reader of a PyTorch module, through torch.export. It needs the `torch` extra."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError, missing_extra
from placesim.frontends.aten.program import SCOPES, Program, is_unbacked, make_tensor
from placesim.ir import Graph, Tensor
from placesim.ir.sizes import RunTimeSizes
from placesim.ir.tensor import MAX_VALUE_ELEMENTS, pack_value


def read(module: Any, example_inputs: Any, keywords: Mapping[str, Any]) -> Graph:
    """Return the graph of a module or an ExportedProgram, at the shapes of its example inputs."""
    exported = _export(module, example_inputs, keywords)
    program, sizes, given = Program(), RunTimeSizes({}), []
    shared: dict[int, Tensor] = {}
    placeholders = (node for node in exported.graph.nodes if node.op == "placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        value = _convert_value(spec.target or node.name, node.meta.get("val"), sizes)
        if isinstance(value, Tensor):
            # Tied weights are one parameter under several names.
            key = id(exported.state_dict.get(spec.target, node))
            if key not in shared:
                stored = exported.state_dict.get(spec.target, exported.constants.get(spec.target))
                value = _attach_value(value, stored)
                shared[key] = program.placeholder(value, spec.kind.name.lower())
            value = shared[key]
        given.append(value)
    outputs = _run(program, sizes, exported.graph_module, given, "")
    program.uncounted += sizes.uncounted("Save the program with torch.export.save, and give")
    name = "exported program" if exported is module else type(module).__name__
    return program.graph(name, list(_list_tensors(outputs)), format="torch-export")


def _attach_value(tensor: Tensor, stored: Any) -> Tensor:
    """Return a small constant with the elements of the PyTorch tensor `stored`, if it has any."""
    if stored is None or tensor.elements > MAX_VALUE_ELEMENTS:
        return tensor
    try:
        numbers = stored.flatten().tolist()
    except RuntimeError:  # Meta, fake and sparse tensors have no list of elements.
        return tensor
    return replace(tensor, value=pack_value(numbers, tensor.elements, tensor.dtype))


def _export(module: Any, example_inputs: Any, keywords: Mapping[str, Any]) -> Any:
    try:
        import torch
    except ImportError:
        raise missing_extra("from_torch", "torch") from None
    if isinstance(module, torch.export.ExportedProgram):
        return module
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    try:
        return torch.export.export(module, args, dict(keywords), strict=False)
    except Exception as error:  # The module's own code runs here, and may raise anything.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise PlacesimError(f"torch.export failed on {type(module).__name__}: {cause}") from error


def _run(
    program: Program, sizes: RunTimeSizes, graph_module: Any, given: Sequence[Any], prefix: str
) -> Any:
    from torch.fx.node import map_arg

    values: dict[Any, Any] = {}
    arguments = iter(given)
    for node in graph_module.graph.nodes:
        args, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return args[0]
        if node.op == "placeholder":
            values[node] = next(arguments)
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(graph_module)
        elif node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif str(node.target) in SCOPES:
            at = next(at for at, arg in enumerate(args) if hasattr(arg, "graph"))
            values[node] = _run(program, sizes, args[at], args[at + 1 :], f"{prefix}{node.name}/")
        else:
            described = _convert_value(prefix + node.name, node.meta.get("val"), sizes)
            values[node] = _call(program, node, args, keywords, described)
    return ()


def _call(program: Program, node: Any, args: Any, keywords: Any, described: Any) -> Any:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = paths[-1] if paths and not paths[-1].startswith("_empty") else ""
    plain = [list(arg) if isinstance(arg, tuple) else arg for arg in args]
    outputs = list(_list_tensors(described))
    made = iter(program.call(str(node.target), plain, keywords, outputs, module))
    if isinstance(described, list):
        return [next(made) if isinstance(each, Tensor) else each for each in described]
    return next(made, described)


def _convert_value(name: str, value: Any, sizes: RunTimeSizes) -> Any:
    """Return a traced value as placesim's tensors and plain numbers."""
    if isinstance(value, tuple | list):
        parts = enumerate(value)
        return [_convert_value(f"{name}:{at}" if at else name, each, sizes) for at, each in parts]
    if hasattr(value, "shape"):
        known = [_convert_value(name, size, sizes) for size in value.shape]
        pairs = zip(known, value.shape, strict=True)
        shape = [_choose_stand_in(name, size.node, sizes) if n is None else n for n, size in pairs]
        return make_tensor(name, shape, str(value.dtype), dynamic=None in known)
    return value.node.hint if hasattr(value, "node") else value


def _choose_stand_in(name: str, size: Any, sizes: RunTimeSizes) -> int:
    """Return the value of a size that the data decides, with each such symbol at its least."""
    chosen = {}
    for symbol in sorted(size.expr.free_symbols, key=str):
        if is_unbacked(symbol.name):
            least = int(max(size.shape_env.var_to_range[symbol].lower, 0))
            chosen[symbol] = sizes.symbol(symbol.name, f"the shape of '{name}'", least)
    rest = size.shape_env.create_symintnode(size.expr.subs(chosen), hint=None)
    return int(_convert_value(name, rest, sizes))


def _list_tensors(value: Any) -> Iterator[Tensor]:
    parts = value if isinstance(value, tuple | list) else [value]
    return (each for each in parts if isinstance(each, Tensor))
