"""Which function to read, whether it can be read, and what its arguments are."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from placesim.errors import PlacesimError, unknown_name
from placesim.formats.functions import choose
from placesim.formats.mlir.syntax import SYMBOL, Function, Module, Statement
from placesim.formats.mlir.text import closing
from placesim.formats.mlir.types import TensorType, Types

MAX_CALL_DEPTH = 50
MAX_STATEMENTS = 5_000_000
CALLS = frozenset(
    {
        *("call", "func.call", "util.call", "stablehlo.composite", "ttcore.load_cached"),
        *("tt.load_cached", "ttnn.capture_or_execute_trace", "ttcore.composite"),
        "sdy.manual_computation",
    }
)
_READ = ("torch", "stablehlo", "mhlo", "chlo", "ttir", "ttnn")
_HELPERS = ("arith", "builtin", "call", "check", "func", "return", "tensor", "torch_c", "util")
_EXPORT = "Export torch MLIR or StableHLO, or give placesim the .onnx or .pt2 model"
_CONTROL_FLOW = re.compile(
    r"cf\.(?:br|cond_br|switch)|(?:scf|affine)\.(?:for|forall|while|if|parallel)"
    r"|\w+hlo\.(?:while|if|case)|torch\.prim\.(?:Loop|If)"
)
_ARGUMENT = re.compile(r"(%[\w$.-]+)\s*:")
_WEIGHT = re.compile(r'argument_type(?:<| = ")(?:parameter|constant)|name = "[^"]*(?:weight|bias)"')
_INPUT = re.compile(r'argument_type(?:<| = ")input')
_GIVEN_NAME = re.compile(r'(?:ttir\.name|jax\.arg_info) = "([^"]+)"')


@dataclass(frozen=True, slots=True)
class Argument:
    """An argument of a function."""

    value: str
    type: TensorType | None
    name: str | None
    """Its name in the model, where the exporter kept that."""
    is_weight: bool


def dialect_of(module: Module) -> str | None:
    """The file's main dialect. One that is not read raises, with what to export instead."""
    counts: Counter[str] = Counter()
    for function in module.functions.values():
        for statement in function.statements:
            is_onnx = statement.op == "torch.operator" and '"onnx.' in statement.text
            counts["onnx" if is_onnx else statement.op.partition(".")[0]] += 1
    if counts["onnx"]:
        raise PlacesimError("this is ONNX wrapped in MLIR. Give placesim the .onnx file itself")
    ranked = [name for name, _ in counts.most_common()]
    main = next((name for name in ranked if name in _READ), None)
    other = next((name for name in ranked if name not in (*_READ, *_HELPERS)), None)
    if main is None and (other or module.cut_line is None):
        found = f"the {other} dialect is not read" if other else "it holds no model's ops"
        raise PlacesimError(f"{found}. {_EXPORT}")
    return "stablehlo" if main in ("mhlo", "chlo") else main


def entry_point(module: Module, wanted: str | None) -> tuple[Function | None, list[str]]:
    """The function to read, if there is any, and a warning of others that nothing calls."""
    functions = module.functions
    if not functions:
        if wanted is not None:
            raise unknown_name("function", wanted, functions)
        return None, []
    called = {name for each in functions.values() for _, name in _calls(each)}
    roots = [name for name in functions if name not in called]
    roots = [name for name in roots if not functions[name].is_private] or roots or [*functions][:1]
    roots.sort(key=lambda name: name not in ("main", "forward"))
    name, warnings = choose(roots if wanted is None else functions, wanted, roots[0], most_named=8)
    _check(module, functions[name], (), {})
    return functions[name], warnings


def callee(statement: Statement) -> str:
    """The function that a call names."""
    if not (symbol := re.search(SYMBOL, statement.text)):
        raise PlacesimError(f"line {statement.line}: this call names no function")
    return symbol[1].strip('"')


def arguments(function: Function, types: Types) -> list[Argument]:
    """A function's arguments, in order."""
    header, start = function.header, function.header.find("(")
    if start < 0 or not _ARGUMENT.search(header):
        return []
    marks = (each for each in function.statements if "@tt.mark_argument" in each.text)
    marked = {"".join(each.operands[:1]): each.text for each in marks}
    _, *parts = _ARGUMENT.split(header[start : closing(header, start)])
    return [
        Argument(
            value,
            next(iter(types.listed(text.partition("{")[0])), None),
            named[1] if (named := _GIVEN_NAME.search(text)) else None,
            _WEIGHT.search(text) is not None and not _INPUT.search(text),
        )
        for value, declared in zip(parts[::2], parts[1::2], strict=True)
        for text in [f"{declared} {{{marked.get(value, '')}"]
    ]


def _calls(function: Function) -> Iterator[tuple[Statement, str]]:
    return ((each, callee(each)) for each in function.statements if each.op in CALLS)


def _check(module: Module, function: Function, path: tuple[str, ...], sizes: dict[str, int]) -> int:
    """Refuse loops, recursion and runaway inlining. Gives the statements once inlined."""
    if function.name in sizes:
        return sizes[function.name]
    for statement in function.statements:
        if _CONTROL_FLOW.fullmatch(statement.op):
            raise PlacesimError(
                f"line {statement.line}: {statement.op} is a loop or a branch, which is not "
                "simulated. Export the model unrolled, or export one step of it"
            )
    path, size = (*path, function.name), len(function.statements)
    for statement, name in _calls(function):
        if name in path or len(path) >= MAX_CALL_DEPTH:
            fault = "is recursive" if name in path else f"is over {MAX_CALL_DEPTH} calls deep"
            raise PlacesimError(f"line {statement.line}: the call of @{name} {fault}")
        size += (
            _check(module, module.functions[name], path, sizes) if name in module.functions else 0
        )
    if size > MAX_STATEMENTS:
        raise PlacesimError(
            f"line {function.line}: with its calls inlined, @{function.name} has more than the "
            f"limit of {MAX_STATEMENTS:,} statements"
        )
    return sizes.setdefault(function.name, size)
