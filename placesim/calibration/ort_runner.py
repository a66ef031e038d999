"""Running a network under ONNX Runtime's profiler."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from placesim.calibration.suite import Network
from placesim.frontends.traces import Row, ort

NAME = f"ONNX Runtime {onnxruntime.__version__}"
FUSES = True
_ERRORS_ONLY = 3
_IR_VERSION, _OPSET = 8, 17


class Runner:
    """Runs one network in ONNX Runtime, with its profiler on."""

    def __init__(self, net: Network, threads: int, scratch: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ERRORS_ONLY
        options.enable_profiling = True
        options.profile_file_prefix = str(scratch / net.name)
        # Idle threads would otherwise spin on, and take cores from the next network.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(
            to_onnx(net), options, providers=["CPUExecutionProvider"]
        )
        self.feeds = {name: np.full(net.shapes[name], 0.5, np.float32) for name in net.inputs}

    def run(self) -> None:
        self.session.run(None, self.feeds)

    def rows(self) -> Sequence[Row]:
        """End the profiling, and return each kernel's least time."""
        return ort.trace_of("", json.loads(Path(self.session.end_profiling()).read_bytes())).rows


def to_onnx(net: Network) -> bytes:
    """Return the network as a serialised ONNX model, whose weights the runtime fills on loading."""
    nodes, weight_shapes = [], []
    for name, value in net.weights.items():
        shape, fill = net.shapes[name], helper.make_tensor("", TensorProto.FLOAT, [1], [value])
        sizes = helper.make_tensor(f"{name}_shape", TensorProto.INT64, [len(shape)], shape)
        weight_shapes.append(sizes)
        nodes.append(helper.make_node("ConstantOfShape", [sizes.name], [name], name, value=fill))
    nodes += [
        helper.make_node(node.op_type, node.inputs, [node.output], node.output, **node.settings)
        for node in net.nodes
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, net.shapes[name]) for name in names]
        for names in (net.inputs, net.outputs)
    )
    graph = helper.make_graph(nodes, net.name, inputs, outputs, weight_shapes)
    opsets = [helper.make_opsetid("", _OPSET)]
    return bytes(
        helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets).SerializeToString()
    )
