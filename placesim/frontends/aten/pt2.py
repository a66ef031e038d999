"""The archive that torch.export.save writes.

Only its JSON and its small raw tensors are read. PyTorch's own loader unpickles, which would run
code from the file.
"""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from placesim import files
from placesim.errors import PlacesimError, located, unknown_name
from placesim.formatting import format_bytes
from placesim.frontends import arithmetic
from placesim.frontends.aten.program import SCOPES, Program, is_unbacked, make_tensor
from placesim.frontends.source import Source
from placesim.ir import Graph, Tensor
from placesim.ir.dtypes import unpack_elements
from placesim.ir.graph import check_count
from placesim.ir.sizes import RunTimeSizes, offer, offer_axes
from placesim.ir.tensor import MAX_VALUE_ELEMENTS, check_rank, dense_strides, pack_value

_MEMBER = re.compile(r"(?:.*/)?(?:models/([^/]+)|serialized_exported_program)\.json")
_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")
# A member's stated size may be false. Only these methods stop unpacking at the size asked for.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# ScalarType, in torch/_export/serde/schema.py.
_DTYPES = dict(
    enumerate("u8 i8 i16 i32 i64 f16 f32 f64 c32 c64 c128 b8 bf16".split(), 1)  # noqa: SIM905
) | dict(
    zip(range(28, 36), ["u16", *["fp8_e4m3", "fp8_e5m2"] * 2, "u8", "u32", "u64"], strict=True)
)


class _Stored(NamedTuple):
    """The place of a weight or a constant in the archive."""

    member: str
    data: bytes = b""
    """Its raw elements in row-major order, if they are few."""


def read(source: Source) -> Graph:
    """Return the graph of the archive's model, at its example shapes unless `--dim` sets others."""
    try:
        with zipfile.ZipFile(source.stream) as archive:
            member = _choose_member(archive.namelist(), source.model)
            whole = _read_json(archive, member)
            stored = _find_stored(archive, member)
        data = whole["graph_module"]
        reader = _Reader(data["graph"], source.dims, whole.get("range_constraints", {}))
        return reader.graph(source.name, data, stored)
    except PlacesimError:
        raise
    except RecursionError:
        raise PlacesimError("its JSON is nested too deeply") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise PlacesimError(f"the archive is damaged or cut off ({error})") from None
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        raise PlacesimError("its JSON is not a program as torch.export.save writes it") from None


def strip_weights(source: Source) -> bytes:
    """Return a smaller file that gives the same graphs as this one, which has been read before."""
    small = io.BytesIO()
    with zipfile.ZipFile(source.stream) as archive, zipfile.ZipFile(small, "w") as copy:
        member = _choose_member(archive.namelist(), source.model)
        short = (each.member for each in _find_stored(archive, member).values() if each.data)
        for name in {member, *_name_configs(member), *short}.intersection(archive.namelist()):
            copy.writestr(name, archive.read(name))
    return small.getvalue()


def _name_configs(member: str) -> list[str]:
    """Return the names of the members that list a model's weights and its constants."""
    pattern, parts = r"models/(.+)\.json", ("weights", "constants")
    names = (re.sub(pattern, rf"data/{part}/\1_{part}_config.json", member) for part in parts)
    return [name for name in names if name != member]


def _find_stored(archive: zipfile.ZipFile, member: str) -> dict[str, _Stored]:
    """Return where each weight and constant of a model is stored, by its name in the model."""
    stored, members = {}, set(archive.namelist())
    for config in members.intersection(_name_configs(member)):
        for name, entry in _read_json(archive, config).get("config", {}).items():
            path = f"{config.rpartition('/')[0]}/{entry.get('path_name', name)}"
            is_raw = path in members and not entry.get("use_pickle", True)
            data = _read_short(archive, path, entry["tensor_meta"]) if is_raw else b""
            stored[name] = _Stored(path, data)
    return stored


def _read_short(archive: zipfile.ZipFile, member: str, meta: Mapping[str, Any]) -> bytes:
    """Return the bytes of a short, row-major tensor, and none for any other."""
    entry = archive.getinfo(member)
    if entry.file_size > 8 * MAX_VALUE_ELEMENTS or entry.compress_type not in _METHODS:
        return b""
    sizes, strides = (tuple(each["as_int"] for each in meta[key]) for key in ("sizes", "strides"))
    check_rank(len(sizes))
    if strides != dense_strides(tuple(map(int, sizes))):
        return b""
    with archive.open(entry) as stream:
        return stream.read(entry.file_size)


def _choose_member(members: Sequence[str], wanted: str | None) -> str:
    found = {each[1] or "model": each[0] for each in map(_MEMBER.fullmatch, members) if each}
    if any(member.startswith("xl/") for member in members):
        raise PlacesimError("this is a spreadsheet. Save it as CSV")
    if not found:
        raise PlacesimError(
            "this zip archive holds no exported program. Unzip it, or if it is a checkpoint or "
            "TorchScript, save the model with torch.export.save"
        )
    if wanted is None and len(found) > 1:
        raise PlacesimError(f"it holds several models. Give --model: {', '.join(found)}")
    if wanted is not None and wanted not in found:
        raise unknown_name("model", wanted, found)
    return found[wanted or next(iter(found))]


def _read_json(archive: zipfile.ZipFile, member: str) -> Any:
    entry = archive.getinfo(member)
    if entry.file_size > files.MAX_FILE_BYTES:
        raise PlacesimError(f"{member} is over the limit of {format_bytes(files.MAX_FILE_BYTES)}")
    if entry.compress_type not in _METHODS:
        raise PlacesimError(f"{member} is compressed in a way that torch.export.save does not use")
    with archive.open(entry) as stream:
        return json.loads(stream.read(entry.file_size + 1))


class _Values(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise PlacesimError(f"tensor '{name}' is used but never defined")

    def define(self, names: Iterable[str], tensors: Iterable[Tensor]) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            if name in self:
                raise PlacesimError(f"tensor '{name}' is defined twice")
            self[name] = tensor


class _Reader:
    def __init__(
        self, graph: Mapping[str, Any], dims: Mapping[str, int], ranges: Mapping[str, Any]
    ) -> None:
        self.program, self.sizes, self.ranges = Program(), RunTimeSizes(dims), ranges
        # A symbol's name is PyTorch's own invention, so it is set by its input's axis.
        self.symbols: dict[str, int] = {}
        open_axes = {}
        for name in _list_tensor_names(graph["inputs"]):
            for axis, size in enumerate(graph["tensor_values"][name]["sizes"]):
                if expression := size.get("as_expr"):
                    open_axes[f"{name}.{axis}"] = expression["expr_str"]
                    self._solve(expression["expr_str"], expression["hint"]["as_int"])
        leading = [expression for key, expression in open_axes.items() if key.endswith(".0")]
        keys = open_axes | ({"batch": leading[0]} if leading else {})
        symbols = {key: _SYMBOL.findall(each)[0] for key, each in open_axes.items()}
        first_keys = {symbol: key for key, symbol in reversed(symbols.items())}
        offer_axes(dims, {key: first_keys[symbol] for key, symbol in symbols.items()})
        for key, size in offer(dims, keys).items():
            if key in keys:
                with located(f"--dim {key}"):
                    self._solve(keys[key], size)
        self.input_dims = list(keys)
        if sizes := [f"{key}={self._evaluate_size(key, each)}" for key, each in open_axes.items()]:
            self.program.notes.append(f"Dynamic sizes, which --dim sets: {', '.join(sizes)}.")

    def graph(self, name: str, data: Mapping[str, Any], stored: Mapping[str, _Stored]) -> Graph:
        given: list[Any] = []
        shared: dict[str, Tensor] = {}
        for arg, spec in zip(
            data["graph"]["inputs"], data["signature"]["input_specs"], strict=True
        ):
            [(kind, fields)] = spec.items()
            for key in _list_tensor_names([arg]):
                label = str(fields.get(f"{kind}_name", key))
                # Tied weights are stored once, under several names.
                member, raw = stored.get(label, _Stored(label))
                if member not in shared:
                    tensor = self._make_tensor(label, data["graph"]["tensor_values"][key])
                    if raw and kind != "user_input" and len(raw) == tensor.logical_bytes:
                        numbers = unpack_elements(raw, tensor.dtype)
                        value = pack_value(numbers, tensor.elements, tensor.dtype)
                        tensor = replace(tensor, value=value)
                    shared[member] = self.program.placeholder(tensor, kind)
                given.append(shared[member])
        outputs = self._run(data["graph"], given, "")
        self.sizes.check(self.input_dims)
        self.program.uncounted += self.sizes.uncounted()
        return self.program.graph(name, outputs, format="torch-export")

    def _run(self, graph: Mapping[str, Any], given: Sequence[Any], prefix: str) -> list[Tensor]:
        check_count(len(graph["nodes"]), "nodes")
        values = _Values()
        values.define(_list_tensor_names(graph["inputs"]), given)
        for node in graph["nodes"]:
            names = list(_list_tensor_names(node["outputs"]))
            passed = [each["arg"] for each in node["inputs"]]
            if node["target"].endswith(SCOPES):
                [inner] = (arg["as_graph"] for arg in passed if "as_graph" in arg)
                operands = [values[name] for name in _list_tensor_names(passed)]
                made = self._run(inner["graph"], operands, f"{prefix}{inner['name']}/")
            else:
                outputs = [
                    self._make_tensor(prefix + key, graph["tensor_values"][key]) for key in names
                ]
                made = list(self._call(node, values, outputs))
            values.define(names, made)
        return [values[name] for name in _list_tensor_names(graph["outputs"])]

    def _call(
        self, node: Mapping[str, Any], values: Mapping[str, Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        args, keywords = [], {}
        for each in node["inputs"]:
            if each.get("kind") == 2:
                keywords[each["name"]] = _decode_argument(each["arg"], values)
            else:
                args.append(_decode_argument(each["arg"], values))
        scope = node.get("metadata", {}).get("nn_module_stack", "").rpartition(";")[2].split(",")
        module = scope[1] if len(scope) > 2 and not scope[1].startswith("_empty") else ""
        return self.program.call(node["target"], args, keywords, outputs, module)

    def _make_tensor(self, name: str, meta: Mapping[str, Any]) -> Tensor:
        sizes = [
            size["as_int"]
            if "as_int" in size
            else self._evaluate_size(name, size["as_expr"]["expr_str"])
            for size in meta["sizes"]
        ]
        written = (size["as_expr"]["expr_str"] for size in meta["sizes"] if "as_expr" in size)
        unbacked = (each for text in written for each in _SYMBOL.findall(text) if is_unbacked(each))
        dynamic = any(self.sizes.given(each) is None for each in unbacked)
        return make_tensor(name, sizes, _DTYPES[meta["dtype"]], dynamic)

    def _solve(self, expression: str, size: int) -> None:
        """Give an input's axis a size. PyTorch allows only `a * symbol + b` there."""
        [symbol] = set(_SYMBOL.findall(expression))
        offset, at_one = (arithmetic.evaluate(expression, {symbol: n})[0] for n in (0, 1))
        self.symbols[symbol], left_over = divmod(size - offset, at_one - offset or 1)
        if left_over:
            raise PlacesimError(f"the size must be {at_one - offset} * N + {offset}")

    def _evaluate_size(self, name: str, expression: str) -> int:
        for symbol in _SYMBOL.findall(expression):
            if symbol not in self.symbols and is_unbacked(symbol):
                limits = self.ranges.get(symbol, {})
                self.symbols[symbol] = self.sizes.symbol(
                    symbol,
                    f"the shape of '{name}'",
                    limits.get("min_val") or 0,
                    limits.get("max_val"),
                )
        return arithmetic.evaluate(expression, self.symbols)[0]


def _list_tensor_names(args: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the names of the tensors among serialised arguments."""
    for arg in args:
        tensors = [arg["as_tensor"]] if "as_tensor" in arg else arg.get("as_tensors", [])
        yield from (tensor["name"] for tensor in tensors)


def _decode_argument(arg: Mapping[str, Any], values: Mapping[str, Tensor]) -> Any:
    [(kind, value)] = arg.items()
    if kind in ("as_tensor", "as_tensors"):
        tensors = [values[name] for name in _list_tensor_names([arg])]
        return tensors[0] if kind == "as_tensor" else tensors
    if kind in ("as_optional_tensors", "as_sym_ints"):
        return [_decode_argument(each, values) for each in value]
    is_plain = kind.removesuffix("s") in ("as_bool", "as_int", "as_float", "as_string")
    if kind == "as_float":  # Infinity is written as a string.
        return float(value)
    return value if is_plain else None
