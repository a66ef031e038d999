"""A MIL program as a graph."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from placesim import words
from placesim.errors import PlacesimError
from placesim.formats import functions
from placesim.formats.mil import analytics, flexible, shapes, values
from placesim.formats.mil.syntax import Blob, Function, Operand, Parser, Statement, Type
from placesim.formats.mil.values import Value
from placesim.formats.mil.vocabulary import COMPRESSION_OF, DATA_ROLES, WRAPPERS
from placesim.formats.source import Source
from placesim.graph import Attribute, Graph, Op, Tensor, work
from placesim.graph.operators import KIND_OF

_HEADER = re.compile(r"program\s*\(\s*\d+\.\d+\s*\)")
_PROGRAM = re.compile(rf"^[ \t]*{_HEADER.pattern}", re.MULTILINE)
_MOST_FOLLOWED_ELEMENTS = 16


def recognises(source: Source) -> bool:
    """Whether the text holds a MIL program."""
    return "program" in source.text and _PROGRAM.search(source.text) is not None


def read(source: Source) -> Graph:
    """The graph of the function that the source asks for, or else of `main`."""
    header = _PROGRAM.search(source.text)
    parser = Parser(source.text, header.start() if header else 0)
    program = parser.program()
    name, warnings = functions.choose(program, source.model)
    if header and _HEADER.search(source.text, header.end()):
        warnings.append("The file holds more than one program. Only the first is read.")
    return build(program[name], source, parser.place, warnings)


def build(
    function: Function, source: Source, place: Callable[[int], str], warnings: list[str]
) -> Graph:
    """The graph of a function. `place` words a statement's token for a message."""
    builder = _Builder(function, source.dims, warnings)
    for position, statement in enumerate(function.statements):
        try:
            builder.add(statement, position)
        except PlacesimError as error:
            raise PlacesimError(f"{place(statement.token)}: {statement.op}: {error}") from None
    return builder.graph(source.name)


class _Builder:
    def __init__(self, function: Function, dims: Mapping[str, int], warnings: list[str]) -> None:
        self.function = function
        input_shapes, self.notes = flexible.input_shapes(function, dims)
        self.inputs = tuple(
            values.tensor_of(name, declared, input_shapes[name])
            for declared, name in function.inputs
        )
        self.scope = {tensor.name: Value(tensor) for tensor in self.inputs}
        self.is_flexible = bool(self.notes)
        self.blobs: dict[tuple[Blob, Type], Value] = {}
        self.ops: list[Op] = []
        self.guessed: list[str] = []
        self.warnings = list(warnings)

    def add(self, statement: Statement, position: int) -> None:
        operands = {
            role: [self._value(each, f"{position}:{role}:{at}") for at, each in enumerate(passed)]
            for role, passed in statement.args.items()
        }
        if statement.op == "const":
            data = statement.attrs.get("val")
            results = [values.constant(name, kind, data) for kind, name in statement.outputs]
        elif statement.op in COMPRESSION_OF:
            results = self._weights(statement, operands)
        elif statement.op in WRAPPERS and operands.get("input"):
            results = operands["input"][:1] * len(statement.outputs)
        else:
            results = self._op(statement, position, operands)
        for (_, name), value in zip(statement.outputs, results, strict=True):
            if name in self.scope:
                raise PlacesimError(f"'{name}' is defined twice")
            self.scope[name] = value

    def graph(self, name: str) -> Graph:
        outputs = tuple(self._value(output, output).tensor for output in self.function.outputs)
        records = [op.recorded for op in self.ops if op.recorded]
        if marks := sum(statement.op in WRAPPERS for statement in self.function.statements):
            self.notes.append(
                f"The compiler's {words.count(marks, 'marker')} of inputs and outputs "
                "(tensor_buffer statements) do no work and are not counted as ops."
            )
        if self.guessed:
            self.warnings.append(
                f"{words.count(len(self.guessed), 'tensor')} with sizes known only at run time "
                f"({words.tally(self.guessed, 3)}): each such size is counted as 1, so times "
                "and memory are too low."
            )
        return Graph(
            name,
            tuple(self.ops),
            self.inputs,
            outputs,
            recording=analytics.recording(self.function.attrs, records) if records else None,
            notes=tuple(self.notes),
            warnings=tuple(self.warnings),
            format="coreml-analytics-mil" if records else "coreml-mil",
        )

    def _value(self, operand: Operand, place: str) -> Value:
        if not isinstance(operand, str):
            value = values.constant(f"const:{place}", operand.type, operand.data)
            if isinstance(operand.data, Blob):
                # analytics.mil writes a shared weight out again at each use.
                return self.blobs.setdefault((operand.data, operand.type), value)
            return value
        if operand in self.scope:
            return self.scope[operand]
        if any(operand == name for each in self.function.statements for _, name in each.outputs):
            raise PlacesimError(
                f"'{operand}' is used before it is defined: a cycle, or ops out of order"
            )
        raise PlacesimError(f"'{operand}' is used but never defined")

    def _weights(self, statement: Statement, operands: dict[str, list[Value]]) -> list[Value]:
        parts = {role: passed[0] for role, passed in operands.items() if passed}
        for role, literal in values.literals(statement.attrs).items():
            parts[role] = values.constant(role, literal.type, literal.data)
        tensors = [values.tensor_of(name, declared) for declared, name in statement.outputs]
        # Where a statement hands on a mask too, all the bytes are counted with the data.
        return [
            values.compressed(statement.op, tensor, parts if tensor is tensors[-1] else {})
            for tensor in tensors
        ]

    def _op(
        self, statement: Statement, position: int, operands: dict[str, list[Value]]
    ) -> list[Value]:
        inputs, attrs = _data_and_settings(operands)
        kind = KIND_OF.get(statement.op, "unknown")
        work.check_window(kind, attrs)
        captured = (self.scope[name] for name in statement.nested_names if name in self.scope)
        inputs += [("captured", value.tensor) for value in captured if value.items is None]
        results = [
            self._result(statement, name, declared, shapes.Operands(operands, index))
            for index, (declared, name) in enumerate(statement.outputs)
        ]
        outputs = tuple(value.tensor for value in results)
        call = work.Call(
            tuple((role, tensor.shape) for role, tensor in inputs),
            attrs,
            outputs[0].shape if outputs else (),
            guessed=any(tensor.dynamic for _, tensor in inputs),
        )
        op = Op(
            outputs[0].name if outputs else f"{statement.op}:{position}",
            kind,
            statement.op,
            tuple(tensor for _, tensor in inputs),
            outputs,
            roles=tuple(role for role, _ in inputs),
            attrs=attrs,
            dims=work.dims_of(statement.op, call),
            position=position,
            recorded=analytics.recorded(statement.attrs),
        )
        self.ops.append(op)
        return results

    def _result(
        self, statement: Statement, name: str, declared: Type, operands: shapes.Operands
    ) -> Value:
        sizes, dynamic = declared.shape, False
        if None in sizes:
            inferred = shapes.infer_shape(statement.op, operands)
            dynamic = any(each.tensor.dynamic for part in operands.values.values() for each in part)
            if inferred is None or len(inferred) != len(sizes):
                inferred, dynamic = (1,) * len(sizes), True
            sizes = tuple(
                new if old is None else old for old, new in zip(sizes, inferred, strict=True)
            )
        tensor = values.tensor_of(name, declared, tuple(size or 0 for size in sizes))
        if dynamic:
            self.guessed.append(name)
            return Value(replace(tensor, dynamic=True))
        followed = self.is_flexible and tensor.elements <= _MOST_FOLLOWED_ELEMENTS
        if followed and "int" in tensor.dtype:
            items = shapes.infer_items(statement.op, operands)
            return Value(tensor, items if len(items or ()) <= _MOST_FOLLOWED_ELEMENTS else None)
        return Value(tensor)


def _data_and_settings(
    operands: dict[str, list[Value]],
) -> tuple[list[tuple[str, Tensor]], dict[str, Attribute]]:
    inputs, attrs = [], {}
    for role, passed in operands.items():
        for value in passed:
            small = value.tensor.constant and value.items is not None and len(passed) == 1
            # An activation's `beta` is a setting, where a norm's is a tensor.
            if small and (role not in DATA_ROLES or (role == "beta" and not value.tensor.shape)):
                attrs[role] = value.setting
            else:
                inputs.append((role, value.tensor))
    # Compilers list parameters by name. Putting the data first makes it inputs[0] everywhere.
    inputs.sort(key=lambda pair: pair[0] not in ("x", "data", "input", "query"))
    return inputs, attrs
