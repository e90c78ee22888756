"""Writing an ONNX graph an operator at a time."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bertie.batch import Array

_OPSET, _IR_VERSION = 17, 8
_RUNTIME_DOMAIN = "com.microsoft"
_RUNTIME_OPERATORS = ("FastGelu", "Gelu", "MatMulIntegerToFloat", "MultiHeadAttention")
_LARGE_BYTES = 2**12


class Graph:
    """A graph that is being written. Its values are names.

    An array or a number among an operator's inputs becomes a constant, and None leaves one out.
    """

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._numbers = count()
        self._uses_runtime = False
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[int, tuple[str, Array]] = {}  # by identity, so a tied table is one

    def input(self, name: str, dtype: Any, *shape: str | int) -> str:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, *shape: str | int, dtype: Any = np.float32) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        result = f"{operator}_{next(self._numbers)}"
        if "to" in attributes:
            attributes["to"] = helper.np_dtype_to_tensor_dtype(np.dtype(attributes["to"]))
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        while not names[-1]:  # ONNX Runtime's optimiser crashes on some that end in a gap
            names.pop()
        domain = _RUNTIME_DOMAIN if operator in _RUNTIME_OPERATORS else None
        self._uses_runtime |= domain is not None
        node = helper.make_node(operator, names, [result], result, None, domain, **attributes)
        self._nodes.append(node)
        return result

    def either(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """The value that one of two functions writes. Only the one that is chosen runs."""
        outer, branches = self._nodes, {}
        for name, write in (("then_branch", then), ("else_branch", otherwise)):
            self._nodes = []
            result = helper.make_tensor_value_info(write(), onnx.TensorProto.FLOAT, None)
            branches[name] = helper.make_graph(self._nodes, result.name, [], [result])
        self._nodes = outer
        return self("If", condition, **branches)

    def model(self, whole: bool, fed: bool = False) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """Unless `whole`, large constants are returned beside it. If `fed`, they are inputs."""
        inside, outside, inputs = [], {}, list(self._inputs)
        for name, array in self._constants.values():
            if whole or array.nbytes < _LARGE_BYTES:
                inside.append(numpy_helper.from_array(array, name))
                continue
            outside[name] = np.ascontiguousarray(array)
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            if fed:
                inputs.append(helper.make_tensor_value_info(name, kind, array.shape))
                continue
            stub = onnx.TensorProto(
                name=name, data_type=kind, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL
            )
            stub.external_data.add(key="location", value="memory")
            inside.append(stub)
        versions = [helper.make_opsetid("", _OPSET)]
        if self._uses_runtime:
            versions.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))
        graph = helper.make_graph(self._nodes, "bert", inputs, self._outputs, inside)
        model = helper.make_model(
            graph, opset_imports=versions, ir_version=_IR_VERSION, producer_name="bertie"
        )
        return model, outside

    def _constant(self, value: Any) -> str:
        if value is None:
            return ""
        if not isinstance(value, np.ndarray | np.generic):
            value = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        array = np.asarray(value)
        return self._constants.setdefault(id(array), (f"constant_{len(self._constants)}", array))[0]
