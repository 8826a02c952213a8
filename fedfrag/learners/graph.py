"""ONNX graphs, built where they run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from fedfrag.data.images import Pixels

CROPS = "crops"
_PIXELS_A_RUN = 2**14  # more at a time would spill the feature maps out of the processor's cache


class Graph:
    """A graph under construction, whose one input is `CROPS`."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self._input = helper.make_tensor_value_info(CROPS, TensorProto.UINT8, ["images", *shape])
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self.outputs: list[str] = []

    def add(self, operator: str, *inputs: str | NDArray[Any], output: str = "", **attributes: Any) -> str:
        """Add a node and give its value's name. Naming an `output` makes it one of the graph's."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = output or f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [name], **attributes))
        self.outputs += [output] if output else []
        return name

    def _constant(self, value: NDArray[Any]) -> str:
        self._constants.append(numpy_helper.from_array(value, f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def serialized(self) -> bytes:
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in self.outputs]
        graph = helper.make_graph(self._nodes, "member", [self._input], outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        serialized: bytes = model.SerializeToString()
        return serialized


class Runner:
    """A graph that is ready to run, on one thread: callers spread whole members over the cores."""

    def __init__(self, graph: Graph) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False  # or every member of a pool would keep its own megabytes
        options.log_severity_level = 3
        self._outputs = graph.outputs
        self._session = onnxruntime.InferenceSession(graph.serialized(), options, ["CPUExecutionProvider"])

    def __call__(self, crops: Pixels) -> dict[str, NDArray[np.float32]]:
        size = max(1, _PIXELS_A_RUN // (crops.shape[2] * crops.shape[3]))
        runs: Sequence[Any] = [
            self._session.run(self._outputs, {CROPS: np.ascontiguousarray(crops[start : start + size])})
            for start in range(0, len(crops), size)
        ]
        return {name: np.concatenate([run[i] for run in runs]) for i, name in enumerate(self._outputs)}
