"""ONNX Runtime, made to give every value of a graph, as an independent check of an ONNX file."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrt.errors import Error, require
from jaxrt.formats import download
from jaxrt.formats.sources.hub import SCHEME

_NUMPY_TENSOR = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")


def import_onnxruntime() -> Any:
    return require("onnxruntime", "compare", "--onnxruntime")


class Peer:
    """Runs the nodes that `outputs` need, as the file has them, on inputs of any size."""

    def __init__(self, source: str, outputs: Collection[str]) -> None:
        runtime = import_onnxruntime()
        import onnx

        path = download(source) if source.startswith(SCHEME) else Path(source)
        model = onnx.load(path, format="protobuf", load_external_data=False)
        graph = model.graph
        self.nodes = _needed(graph, outputs)
        """In the file's order. Constants are left out."""
        self._declared = {
            info.name: (onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), len(tensor.shape.dim))
            for info in graph.input
            if (tensor := info.type.tensor_type).elem_type
        }
        # The sizes that an exporter noted may have been overridden.
        for dim in (dim for info in graph.input for dim in info.type.tensor_type.shape.dim):
            dim.Clear()
        del graph.value_info[:], graph.output[:], graph.node[:]
        graph.node.extend(self.nodes)
        self.nodes = [node for node in self.nodes if node.op_type != "Constant"]
        made = (name for node in self.nodes for name in node.output if name)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys([*made, *outputs]))

        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent)
        )
        with _blaming_onnxruntime("load the file"):
            self._session = runtime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        self._names = [x.name for x in self._session.get_outputs() if _NUMPY_TENSOR.fullmatch(x.type)]
        if missing := [name for name in outputs if name not in self._names]:
            raise Error(
                f"ONNX Runtime cannot give {missing[0]!r} as a NumPy array. Choose another --output-name."
            )

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Each value that NumPy can hold, by name."""
        feeds = {}
        for name, value in inputs.items():
            dtype, rank = self._declared.get(name, (None, 0))
            feeds[name] = np.array(value, dtype, ndmin=rank)
        with _blaming_onnxruntime("run these inputs"):
            return dict(zip(self._names, self._session.run(self._names, feeds), strict=True))


def reads(node: Any) -> Iterator[str]:
    """A node's inputs, and every name that its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        yield from (info.name for info in attribute.g.output)
        for inner in attribute.g.node:
            yield from reads(inner)


def _needed(graph: Any, outputs: Collection[str]) -> list[Any]:
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needed, names = set(), list(outputs)
    while names:
        if (index := makers.get(names.pop())) is not None and index not in needed:
            needed.add(index)
            names += reads(graph.node[index])
    return [graph.node[index] for index in sorted(needed)]


@contextlib.contextmanager
def _blaming_onnxruntime(task: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions have no base of their own.
        raise Error(
            f"ONNX Runtime cannot {task}: {str(error).strip()}\n"
            "To check the outputs another way, use --reference."
        ) from None
