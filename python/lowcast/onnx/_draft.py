"""A working copy of a model, small enough for ONNX's tools, which stop at 2 GB."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, version_converter

from lowcast._ascend.node_schemas import DOMAIN

from ._functions import inline
from ._graphs import WORKING_DOMAIN, all_nodes, all_tensors, register_schemas, remove_where
from ._nodes import DEFAULT_DOMAINS, is_npu_node

# Smaller tensors stay, since shape inference and the checks on group_index read them.
_LEAST_DETACHED_SIZE = 2048
# ONNX looks for no file behind a location that starts with "#".
_DETACHED = "#lowcast-"
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def is_pending(node: NodeProto) -> bool:
    """Whether a node of a draft is an NPU node."""
    return bool(node.domain == WORKING_DOMAIN)


class Draft:
    """The model without its large tensors' data, with its NPU nodes out of their functions."""

    def __init__(self, source: ModelProto) -> None:
        register_schemas()
        self._detached: list[TensorProto] = []
        self.model = self._without_data(source)
        self._move_to_working_domain()
        # A node's standard form depends on its attributes and types, which each call sets anew.
        self._inline(is_pending)

    @property
    def opset(self) -> int | None:
        return next((entry.version for entry in self.model.opset_import if not entry.domain), None)

    def raise_opset(self, version: int) -> None:
        if self.opset is None:
            self.model.opset_import.append(helper.make_opsetid("", version))
        else:
            self._inline(lambda _: True)  # The converter leaves functions behind.
            with _as_value_error(f"ONNX cannot convert the model to opset {version}"):
                self.model = version_converter.convert_version(self.model, version)
        least = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
        if self.model.ir_version < least:
            _untie_initializers(self.model)
            self.model.ir_version = least

    def finish(self) -> ModelProto:
        """Puts the data back. No NPU node may be left."""
        for body in (self.model, *self.model.functions):
            remove_where(body.opset_import, lambda entry: entry.domain == WORKING_DOMAIN)
        for tensor in all_tensors(self.model):
            location = tensor.external_data[0].value if tensor.external_data else ""
            if location.startswith(_DETACHED):
                name = tensor.name
                tensor.CopyFrom(self._detached[int(location.removeprefix(_DETACHED))])
                if tensor.name != name:
                    tensor.name = name
        return self.model

    def _without_data(self, source: ModelProto) -> ModelProto:
        copy = ModelProto()
        copy.CopyFrom(source)
        for tensor, original in zip(all_tensors(copy), all_tensors(source), strict=True):
            is_large = math.prod(tensor.dims) >= _LEAST_DETACHED_SIZE
            if is_large or tensor.data_location == TensorProto.EXTERNAL:
                for field in (*_DATA_FIELDS, "string_data", "external_data"):
                    tensor.ClearField(field)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=f"{_DETACHED}{len(self._detached)}")
                self._detached.append(original)
        # Clearing a field does not free its memory.
        return ModelProto.FromString(copy.SerializeToString())

    def _move_to_working_domain(self) -> None:
        functions = {(function.domain, function.name) for function in self.model.functions}
        for node in all_nodes(self.model):
            if is_npu_node(node) and (node.domain, node.op_type) not in functions:
                node.domain = WORKING_DOMAIN
            elif node.domain == "ai.onnx":
                node.domain = ""
        is_domain_used = any(domain == DOMAIN for domain, _ in functions)
        for body in (self.model, *self.model.functions):
            imports = {
                "" if entry.domain in DEFAULT_DOMAINS else entry.domain: entry.version
                for entry in body.opset_import
                if entry.domain != DOMAIN or is_domain_used
            }
            del body.opset_import[:]
            for domain, version in (imports | {WORKING_DOMAIN: 1}).items():
                body.opset_import.add(domain=domain, version=version)

    def _inline(self, wanted: Callable[[NodeProto], bool]) -> None:
        with _as_value_error("ONNX cannot inline the model's functions"):
            self.model = inline(self.model, wanted)


def _untie_initializers(model: ModelProto) -> None:
    """Before IR version 4 every initializer is listed as an input, and is constant all the same."""
    if model.ir_version < 4:
        constants = {tensor.name for tensor in model.graph.initializer}
        remove_where(model.graph.input, lambda info: info.name in constants)


@contextmanager
def _as_value_error(what: str) -> Iterator[None]:
    try:
        yield
    except (
        RuntimeError,
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
    ) as error:
        raise ValueError(f"{what}: {error}") from error
