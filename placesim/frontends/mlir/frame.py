"""One call of a function: its statements are followed in order, and its ops go to the graph."""

import re
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from copy import copy
from dataclasses import replace
from types import ModuleType
from typing import Any, Self

from placesim.errors import PlacesimError
from placesim.frontends.aten import shapes as aten_shapes
from placesim.frontends.aten.call_site import CallSite
from placesim.frontends.aten.calls import Call
from placesim.frontends.aten.translation import add_call
from placesim.frontends.aten.vocabulary import OPERATOR_OF as ATEN_OPERATOR_OF
from placesim.frontends.mlir import (
    attributes,
    bodies,
    control,
    dynamic,
    fused_calls,
    helpers,
    plumbing,
    scalars,
    stablehlo,
    tenstorrent,
)
from placesim.frontends.mlir.dialect import Node
from placesim.frontends.mlir.functions import CALLS, parse_arguments, parse_callee
from placesim.frontends.mlir.program import Program, make_tensor
from placesim.frontends.mlir.syntax import LABEL, QUOTED, VALUE, Function, Statement
from placesim.frontends.mlir.types import TensorType
from placesim.frontends.parts import Parts
from placesim.ir import Op, Tensor
from placesim.ir.builder import CAPTURED, make_op, skipped_body
from placesim.ir.constant_folding import expand_value
from placesim.ir.shapes import Shape

_DIALECTS = {
    **dict.fromkeys(("stablehlo", "mhlo", "chlo"), stablehlo),
    **dict.fromkeys(("ttir", "ttnn"), tenstorrent),
}
_JUMPS = ("cf.br", "cf.cond_br", "cf.switch")
_ENDINGS = (".return", ".yield", ".condition")
_PREDICATE = re.compile(r"\w*")


class Frame:
    """The values of one call, by their names in the file. `once` folds all that it computes."""

    def __init__(
        self, program: Program, function: Function, prefix: str = "", once: bool = False
    ) -> None:
        self.program, self.function, self.prefix, self.once = program, function, prefix, once
        self.bindings = dynamic.Bindings(program.module, function, program.dims)
        self.first_prefix = prefix
        """Inside a loop, the prefix that it has in the first step."""
        self.is_body = False
        """Whether it runs as part of a loop or a branch."""
        self.own: dict[str, Any] = {}
        self.values: MutableMapping[str, Any] = self.own
        """Its own values, and in a body those of the scopes around it."""
        self.open_sizes: dict[str, set[int]] = {}
        """For each value with a `?` in its type, the sizes that stand there."""
        self.run_time: set[str] = set()
        """The numbers, and the lists of them, that only a run can tell."""

    def define(self, name: str, value: Any, declared: TensorType | None = None) -> None:
        """Give a name its value."""
        if name in self.own:
            raise PlacesimError(f"{name} is defined twice")
        self.own[name] = value
        if self.is_body:
            (self.run_time.add if value is None else self.run_time.discard)(name)
        if declared and not declared.is_fixed and isinstance(value, Tensor):
            axes = zip(declared.shape or (), value.shape, strict=False)
            self.open_sizes[name] = {size for written, size in axes if written is None}

    def run(self) -> list[Any]:
        """Follow the function's statements, and return its results.

        Raise EOFError where the file is cut off.
        """
        results = self._run(self.function.statements, self.function)
        if results is None and self.program.module.cut_line is not None:
            raise EOFError
        return results or []

    def run_block(self, statements: Sequence[Statement]) -> list[Any]:
        """Follow the statements of a body, and return the operands of the one that ends it."""
        return self._run(statements, None) or []

    def enter(self, label: str, first_label: str | None = None) -> Self:
        """Return the frame of a body. `first_label` is its label in a loop's first step."""
        inner = copy(self)
        inner.prefix += label
        inner.first_prefix += first_label or label
        inner.own, inner.is_body = {}, True
        inner.values = ChainMap(inner.own, self.values)
        return inner

    def adopt(self, inner: Self) -> None:
        """Make the values of a body's frame its own."""
        self.own |= inner.own

    def look_up(self, names: Sequence[str]) -> list[Any]:
        """Return the values of some names."""
        try:
            return [self.values[name] for name in names]
        except KeyError as error:
            raise PlacesimError(f"{error.args[0]} is used but never defined") from None

    def _run(self, statements: Sequence[Statement], function: Function | None) -> list[Any] | None:
        """Return the operands of the statement that ends a run. Only a function's jumps lead on."""
        at = 0
        while at < len(statements):
            statement, at = statements[at], at + 1
            op = statement.op
            try:
                if op in _JUMPS and function:
                    at = control.follow_jump(self, function, at - 1)
                elif op == LABEL or (op in _JUMPS and at < len(statements)):
                    raise PlacesimError("no jump that is read leads to the next block")
                elif op == "return" or op in _JUMPS or op.endswith(_ENDINGS):
                    return self._get_operands(statement)
                else:
                    self._follow(statement)
            except PlacesimError as error:
                is_outer = op in CALLS or op in _JUMPS or statement.regions
                if is_outer and str(error).startswith("line "):
                    raise
                raise PlacesimError(f"line {statement.line}: {op}: {error}") from None
        return None

    def _follow(self, statement: Statement) -> None:
        op = statement.op
        if op.startswith("torch.constant.") and statement.results:  # Half of a torch file's lines.
            self.define(statement.results[0], scalars.parse_literal(statement.text))
            return
        types = None
        if statement.regions:
            results = control.follow(self, statement)
        elif statement.is_control_flow:
            types = bodies.read_result_types(self.program, statement)
            results = self._skip_body(statement, types)
        elif self.is_body and statement.results:
            results, types = self._evaluate_once(statement)
        else:
            results, types = self._evaluate(statement)
        if len(results) < len(statement.results):
            raise PlacesimError(f"it gives {len(results)} results, not {len(statement.results)}")
        for at, name in enumerate(statement.results):
            self.define(name, results[at], types[at] if types else None)
            is_open = isinstance(results[at], list) and self._reads_run_time(statement)
            if results[at] is None or is_open:
                self.run_time.add(name)

    def _evaluate(self, statement: Statement) -> tuple[list[Any], list[TensorType | None] | None]:
        """Return the values of a statement's results, and their types if it is an op."""
        if handler := plumbing.HANDLERS.get(statement.op):
            name = self.prefix + "".join(statement.results[:1])
            return handler(self.program, statement, self._get_operands(statement), name), None
        types = self._read_types(statement)
        return self._compute(statement, types), types

    def _evaluate_once(
        self, statement: Statement
    ) -> tuple[list[Any], list[TensorType | None] | None]:
        """Evaluate a statement of a body, so that all steps share the constants that stay alike."""
        key, operands = self.first_prefix + statement.results[0], self._get_operands(statement)
        if (earlier := self.program.invariants.get(key)) and earlier[0] == operands:
            return earlier[1], None
        count = len(self.program.ops)
        results, types = self._evaluate(statement)
        are_constant = all(isinstance(each, Tensor) and each.constant for each in results)
        if are_constant and len(self.program.ops) == count:
            self.program.invariants[key] = operands, results
        return results, types

    def _reads_run_time(self, statement: Statement) -> bool:
        return not statement.regions and not self.run_time.isdisjoint(statement.operands)

    def _skip_body(self, statement: Statement, types: list[TensorType | None]) -> list[Any]:
        """Add a parallel or an affine loop as one op, which reads all that its body does."""
        outputs = [
            self._bind_open_sizes(statement, name, declared)
            for name, declared in zip(statement.results, types, strict=True)
            if declared
        ]
        name = outputs[0].name if outputs else f"{self.prefix}line {statement.line}"
        read = [self.values.get(each) for each in VALUE.findall(statement.text)]
        parts = (part for each in read for part in (each if isinstance(each, list) else [each]))
        tensors = [each for each in parts if isinstance(each, Tensor)]
        tensors += bodies.find_weights(self.program, statement, name)
        operands = [(CAPTURED, each) for each in dict.fromkeys(tensors)]
        op = make_op(name, statement.op, None, operands, outputs)
        self.program.uncounted.append(skipped_body(op, f"line {statement.line:,}"))
        return self._align_with_types(self.program.add(op), types)

    def _read_types(self, statement: Statement) -> list[TensorType | None]:
        if not statement.results:
            return []
        return self.program.types.of_results(statement.text, len(statement.results))

    def _get_operands(self, statement: Statement) -> list[Any]:
        return self.look_up(statement.operands)

    def _compute(self, statement: Statement, types: list[TensorType | None]) -> list[Any]:
        operands, target = self._get_operands(statement), statement.op
        if target in plumbing.PASSING:
            return operands
        if fused := fused_calls.name_composite(statement):
            return self._add_node(replace(statement, op=fused), operands, types, fused_calls)
        if target in CALLS and (function := self._find_callee(statement)):
            results = self._inline(statement, function, operands)
            names = (self.prefix + name for name in statement.results)
            return list(map(self._reshard, names, results, types))
        if target == "torch.operator" and (quoted := QUOTED.search(statement.text)):
            target = quoted[1]
        if target.startswith("torch."):
            return self._add_aten(statement, Call.of(target, operands, {}), types)
        if target == "arith.cmpi" and not any(types):
            target += "." + "".join(_PREDICATE.findall(statement.text.lstrip())[:1])
        if types and not any(types):
            return [scalars.evaluate(target, operands)] * len(types)
        dialect = _DIALECTS.get(statement.op.partition(".")[0], helpers)
        return self._add_node(statement, operands, types, dialect)

    def _find_callee(self, statement: Statement) -> Function | None:
        functions = self.program.module.functions
        function = functions.get(parse_callee(statement))
        if function is None and self.program.module.cut_line is not None:
            raise EOFError
        if function and statement.op == "ttnn.capture_or_execute_trace":
            # The capturing function runs the model twice. A later run replays it once.
            traced = (parse_callee(each) for each in function.statements if each.op in CALLS)
            return functions.get(next(traced, ""))
        return function

    def _inline(self, statement: Statement, function: Function, operands: list[Any]) -> list[Any]:
        once = self.once or statement.op.endswith("load_cached")
        frame = Frame(self.program, function, self.program.prefix(function.name), once)
        if self.is_body:
            label = f"{''.join(statement.results[:1]) or f'line {statement.line}'}/"
            frame.prefix, frame.first_prefix = self.prefix + label, self.first_prefix + label
            frame.is_body = True
        declared = parse_arguments(function, self.program.types)
        operands = operands[statement.op == "ttnn.capture_or_execute_trace" :]
        if len(operands) < len(declared):
            raise PlacesimError(f"@{function.name} takes {len(declared)} arguments")
        for argument, value in zip(declared, operands, strict=False):
            value = frame._reshard(frame.prefix + argument.value, value, argument.type)
            frame.define(argument.value, value, argument.type)
        return frame.run()

    def _reshard(self, name: str, value: Any, declared: TensorType | None) -> Any:
        """Return a value at the shape that is declared for it.

        At the edge of a sharded region, a tensor's shape changes between the whole and a shard.
        """
        if not (isinstance(value, Tensor) and declared and declared.is_fixed):
            return value
        if declared.shape == value.shape:
            return value
        self.program.note("The model is sharded, and one device's share of it is simulated.")
        return self._add(
            make_op(name, "shard", "identity", [("x", value)], [make_tensor(name, declared)])
        )[0]

    def _add_aten(
        self, statement: Statement, call: Call, types: list[TensorType | None]
    ) -> list[Any]:
        operator = ATEN_OPERATOR_OF.get(call.name)
        if not any(types):
            name = self.prefix + "".join(statement.results[:1])
            if operator == "split" and (parts := aten_shapes.infer_outputs(call, name)):
                return [list(self._add(call.op(name, parts)))]
            return [scalars.evaluate(statement.op, self._get_operands(statement))] * len(types)
        outputs = self._build_outputs(statement, types, operator, call)
        writer = Parts(self._add, outputs[0].name, call.op_type)
        made = add_call(CallSite(call, writer, outputs, self.program.notes))
        return self._align_with_types(made, types)

    def _add_node(
        self,
        statement: Statement,
        operands: list[Any],
        types: list[TensorType | None],
        dialect: ModuleType,
    ) -> list[Any]:
        table = dialect.OPERATOR_OF
        operator = table.get(statement.op) or table.get(statement.op.partition(".")[2])
        outputs = self._build_outputs(statement, types, operator)
        inputs = [each for each in operands if isinstance(each, Tensor)]
        for _ in outputs:
            if len(inputs) > 1 and inputs[-1].name in self.program.destinations:
                inputs.pop()
        region = statement.text[len(statement.head) :]
        captured = (self.values.get(name) for name in dict.fromkeys(VALUE.findall(region)))
        inputs += [each for each in captured if isinstance(each, Tensor)]
        name = outputs[0].name if outputs else f"{self.prefix}line {statement.line}"
        attrs = attributes.parse(statement.head + region.rpartition("\n")[2])
        node = Node(
            name, statement.op, inputs, outputs, attrs, statement.text, mesh=self.program.mesh
        )
        node.aliases, node.producers = self.program.module.aliases, self.program.producers
        dialect.describe(node)
        if not (node.inputs or node.outputs):
            return []
        made = self._add(op := node.op())
        if made and made[0].constant:
            made = (scalars.evaluate_condition(op, made[0]), *made[1:])
        self.program.producers.update((tensor.name, op) for tensor in made)
        for note in node.notes:
            self.program.note(note)
        if made and not types:  # It wrote into its first operand.
            self.own.update(zip(statement.operands[:1], made, strict=False))
            self.program.stored.append(made[0])
        return self._align_with_types(made, types)

    def _add(self, op: Op) -> tuple[Tensor, ...]:
        return self.program.add(op, once=self.once)

    @staticmethod
    def _align_with_types(made: Sequence[Tensor], types: list[TensorType | None]) -> list[Any]:
        tensors = iter(made)
        return [next(tensors) if declared else None for declared in types]

    def _build_outputs(
        self,
        statement: Statement,
        types: list[TensorType | None],
        operator: str | None,
        call: Call | None = None,
    ) -> list[Tensor]:
        """Return the results that are tensors, with every open size in their types filled in."""
        named = ((name, each) for name, each in zip(statement.results, types, strict=True) if each)
        return [
            make_tensor(self.prefix + name, declared)
            if declared.is_fixed and declared.dtype
            else self._infer_open_output(statement, at, name, declared, operator, call)
            for at, (name, declared) in enumerate(named)
        ]

    def _infer_open_output(
        self,
        statement: Statement,
        at: int,
        name: str,
        declared: TensorType,
        operator: str | None,
        call: Call | None,
    ) -> Tensor:
        sizes, full_name = self.program.sizes, self.prefix + name
        stands_in = self.bindings.fill_unbacked(name, sizes, self._describe_place(statement, name))
        shape = declared.shape if declared.is_fixed else self.bindings.shape(name)
        # A shape rule would take a number that only a run can tell for one that is left out.
        is_certain = not self._reads_run_time(statement)
        if call and (
            declared.dtype is None or (shape is None and (is_certain or not declared.shape))
        ):
            for inferred in (aten_shapes.infer_outputs(call, name) or ())[at : at + 1]:
                declared = replace(declared, dtype=declared.dtype or inferred.dtype)
                if shape is None and inferred.dynamic:
                    written = declared.shape or (None, *inferred.shape[1:])
                    return self._bind_open_sizes(statement, name, replace(declared, shape=written))
                shape = inferred.shape if shape is None else shape
        if shape is None and declared.shape is not None:
            axes = (axis for axis, size in enumerate(declared.shape) if size is None)
            if any(sizes.gives_axis(full_name, axis) for axis in axes):
                return self._bind_open_sizes(statement, name, declared)
            shape = self._follow_shape(statement, declared.shape, operator, is_certain)
            if shape is None or operator is None:
                return self._bind_open_sizes(statement, name, declared, shape or ())
        operands = (each for each in self._get_operands(statement) if isinstance(each, Tensor))
        stands_in |= not declared.is_fixed and any(each.dynamic for each in operands)
        tensor = make_tensor(full_name, declared, shape)
        return replace(tensor, dynamic=True) if stands_in else tensor

    def _bind_open_sizes(
        self, statement: Statement, name: str, declared: TensorType, like: Shape = ()
    ) -> Tensor:
        """Return a result whose open sizes only the file's bindings or the user can give."""
        sizes, place = self.program.sizes, self._describe_place(statement, name)
        stands_in = self.bindings.fill_unbacked(name, sizes, place)
        shape = self.bindings.shape(name)
        if shape is None and declared.shape is not None:
            shape, stands_in = sizes.shape(self.prefix + name, declared.shape, place, like)
        return replace(make_tensor(self.prefix + name, declared, shape), dynamic=stands_in)

    @staticmethod
    def _describe_place(statement: Statement, name: str) -> str:
        return f"the shape of {name} on line {statement.line:,}, from {statement.op}"

    def _follow_shape(
        self, statement: Statement, declared: dynamic.Open, operator: str | None, is_certain: bool
    ) -> Shape | None:
        operands = self._get_operands(statement)
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if "dynamic_" in statement.op:
            given = (expand_value(t) if isinstance(t, Tensor) else t for t in operands)
            if shape := dynamic.find_stated_shape(declared, statement.op, list(given)):
                return shape
            is_certain &= not statement.op.endswith(("iota", "real_dynamic_slice", "dynamic_pad"))
            if statement.op.endswith("broadcast_in_dim"):
                is_certain &= all(each.constant for each in tensors[1:])
        if shape := stablehlo.infer_shape(statement, [each.shape for each in tensors]):
            return shape if len(shape) == len(declared) else None
        open_sizes = set().union(*(self.open_sizes.get(name, ()) for name in statement.operands))
        return dynamic.follow(declared, operator, tensors, open_sizes if is_certain else set())
