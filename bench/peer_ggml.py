"""ggml's product on lowcast's codes and scales, through the library that environment.mk builds."""

import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

import lowcast
from data import Array
from product_work import Product, Work
from timing import THREADS

_LIBRARY = Path(__file__).parents[1] / "build/ggml/build/bin/libggml-cpu.so"
_F32, _Q4_0, _Q8_0, _MXFP4, _NVFP4 = 0, 2, 8, 39, 40
_METADATA_BYTES = 2**20


class _ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("holds_no_data", c_bool))


# Each function's result, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _ContextOptions),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "get_data": (ctypes.POINTER(ctypes.c_float), c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
}
# It would print a line for each weight that it rearranges.
_NO_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class _Library:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(_LIBRARY))
        self.log_set(_NO_LOG, None)
        self.cpu = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.cpu, THREADS)

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function

    def buffer_types(self) -> Iterator[int]:
        """In llama.cpp's order: first those that rearrange weights, such as CPU_REPACK."""
        address = self.backend_reg_get_proc_address(
            self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        list_them = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
        yield from iter(iter(list_them(self.backend_get_device(self.cpu))).__next__, None)
        yield self.backend_cpu_buffer_type()


_library = functools.cache(_Library)


class _Graph:
    """A node for each copy of the weight. Each node rounds x for itself."""

    def __init__(self, work: Work, kind: int, buffer_type: int) -> None:
        ggml, (tokens, columns) = _library(), work.x.shape
        constants, values = self._context(), self._context()
        self.weights = [
            ggml.new_tensor_2d(constants, kind, columns, work.rows) for _ in range(work.copies)
        ]
        self.x = ggml.new_tensor_2d(values, _F32, columns, tokens)
        self._graph = ggml.new_graph(values)
        for weight in self.weights:
            node = ggml.mul_mat(values, weight, self.x)
            ggml.build_forward_expand(self._graph, node)
        self._allocate(constants, buffer_type)
        self._allocate(values, ggml.backend_cpu_buffer_type())
        self.is_supported = ggml.backend_supports_op(ggml.cpu, node)
        self._result = np.ctypeslib.as_array(ggml.get_data(node), (tokens, work.rows))

    def __call__(self) -> Array:
        ggml = _library()
        ggml.backend_graph_compute(ggml.cpu, self._graph)
        return self._result

    def _context(self) -> Any:
        context = _library().init(_ContextOptions(_METADATA_BYTES, None, True))
        weakref.finalize(self, _library().free, context)
        return context

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = _library().backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        weakref.finalize(self, _library().backend_buffer_free, buffer)


def ggml(work: Work) -> Product:
    kind, band = _blocks(work.band)
    graphs = (_Graph(work, kind, buffer_type) for buffer_type in _library().buffer_types())
    graph = next(graph for graph in graphs if graph.is_supported)
    blocks = work.repeated(band)
    for tensor, data in [(graph.x, work.x), *((weight, blocks) for weight in graph.weights)]:
        _library().backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
    return graph


def _blocks(q: lowcast.QuantizedTensor) -> tuple[int, Array]:
    """ggml's type for a weight, and its rows of blocks. A block has its scales, then its codes."""
    if q.format == "int8":
        kind, scales, codes = _Q8_0, _half_scales(q), q.codes
    elif q.format == "int4":
        kind, scales, codes = _Q4_0, _half_scales(q), _halves_paired(q.codes ^ 0x88, 32)
    elif q.global_scale is None:
        kind, scales, codes = _MXFP4, q.scale, _halves_paired(q.codes, 32)
    else:
        kind, scales, codes = _NVFP4, q.scale, _halves_paired(q.codes, 16)
    shape = (len(q), q.shape[1] // (64 if kind == _NVFP4 else 32), -1)
    return kind, np.concatenate(
        [part.view(np.uint8).reshape(shape) for part in (scales, codes)], -1
    )


def _half_scales(q: lowcast.QuantizedTensor) -> Array:
    return q.scale.reshape(len(q), -1).astype(np.float16).repeat(q.block[1] // 32, axis=1)


def _halves_paired(codes: Array, group: int) -> Array:
    """lowcast puts neighbours in one byte, and ggml codes that are half a group apart."""
    halves = np.stack([codes & 15, codes >> 4], -1).reshape(-1, 2, group // 2)
    paired: Array = halves[:, 0] | halves[:, 1] << 4
    return paired
