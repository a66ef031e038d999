"""Running a network under ONNX Runtime's profiler."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from placesim.calibration import onnx_model
from placesim.calibration.network import Network
from placesim.frontends.traces import Row, ort

NAME = f"ONNX Runtime {onnxruntime.__version__}"
FUSES = True
_ERRORS_ONLY = 3


class Runner:
    """One network, ready to run."""

    def __init__(self, net: Network, threads: int, scratch: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ERRORS_ONLY
        options.enable_profiling = True
        options.profile_file_prefix = str(scratch / net.name)
        # Idle threads would otherwise spin on, and take cores from the next network.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(
            onnx_model.encode(net), options, providers=["CPUExecutionProvider"]
        )
        self.feeds = {name: np.full(net.shapes[name], 0.5, np.float32) for name in net.inputs}

    def run(self) -> None:
        """Run it once."""
        self.session.run(None, self.feeds)

    def rows(self) -> Sequence[Row]:
        """Each kernel's least time. It cannot run after this."""
        return ort.trace_of("", json.loads(Path(self.session.end_profiling()).read_bytes())).rows
