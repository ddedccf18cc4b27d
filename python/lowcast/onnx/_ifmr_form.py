"""NPUIfmr as standard operators. A Scan takes the candidates in turn, so memory stays that of x."""

import numpy as np
from onnx import TensorProto, helper

from ._builder import Builder
from ._checks import NpuNode
from ._nodes import Attributes
from ._run_time_checks import checked

_FLOAT, _DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
_FLOAT32 = np.finfo(np.float32)


def ifmr(b: Builder, node: NpuNode) -> list[str]:
    data = b.reshape(b.float32(node.inputs["data"]), [-1])
    count = b.cast(b("Size", data), _FLOAT)
    bounds = [b.scalar(b.float32(node.inputs[name])) for name in ("data_min", "data_max")]
    low, high = _starting_range(b, node, bounds, count)
    scales, offsets = _candidates(b, node.attributes, low, high)
    best = b("ArgMin", _losses(b, data, scales, offsets), keepdims=0)

    # This is NaN where the data is empty, or it or its bounds are not finite. Otherwise it is 0.
    fault = b("Div", b.reduce("ReduceSum", b("Sub", data, data), None), count)
    for bound in bounds:
        fault = b("Add", fault, b("Sub", bound, bound))
    fault = checked(b, node, fault)
    shape = b("Shape", node.inputs["data_min"].name)
    return [
        b.reshape(b("Add", b("Gather", all_, best), fault), shape) for all_ in (scales, offsets)
    ]


def _step(b: Builder, exact: str) -> str:
    """Rounds a float64 to float32's precision, unless that would overflow."""
    rounded = b.cast(exact, _FLOAT)
    return b("Where", b("IsInf", rounded), exact, b.cast(rounded, _DOUBLE))


def _starting_range(b: Builder, node: NpuNode, bounds: list[str], count: str) -> tuple[str, str]:
    least, greatest = (b.cast(bound, _DOUBLE) for bound in bounds)
    cdf = b("Div", b.float32(node.inputs["cumsum"]), count)
    bins = b.cast(b("Size", cdf), _FLOAT)
    width = _step(b, b("Sub", greatest, least))

    def value_at(percentile: float) -> str:
        below = b.reduce("ReduceSum", b.cast(b("Less", cdf, percentile), TensorProto.INT32), None)
        share = b.cast(b("Div", b.cast(below, _FLOAT), bins), _DOUBLE)
        return _step(b, b("Add", _step(b, b("Mul", share, width)), least))

    return value_at(1 - node.attributes["min_percentile"]), value_at(
        node.attributes["max_percentile"]
    )


def _candidates(b: Builder, attributes: Attributes, low: str, high: str) -> tuple[str, str]:
    start, end, step = (np.float32(attributes[f"search_{n}"]) for n in ("start", "end", "step"))
    steps = int(float((end - start) / step) + 0.5)
    factors = (start + np.arange(steps + 1, dtype=np.float32) * step).astype(np.float64)
    if attributes["with_offset"]:
        low, high = b("Min", low, np.float64(0)), b("Max", high, np.float64(0))
        span = _step(b, b("Sub", _step(b, b("Mul", factors, high)), low))
        exact = b("Div", span, np.float64(255))
    else:
        high = b("Max", b("Abs", high), b("Abs", low))
        exact = b("Div", _step(b, b("Mul", factors, high)), np.float64(127))
    scales = b("Min", b.cast(exact, _FLOAT), _FLOAT32.max)
    scales = b("Where", b("Less", scales, _FLOAT32.eps), 1.0, scales)
    if not attributes["with_offset"]:
        return scales, b("Identity", np.zeros(len(factors), np.float32))
    lowest = b("Round", b.cast(b("Div", low, b.cast(scales, _DOUBLE)), _FLOAT))
    return scales, b("Sub", -128.0, lowest)


def _losses(b: Builder, data: str, scales: str, offsets: str) -> str:
    wide = b.cast(data, _DOUBLE)
    body = b.inner("candidate")
    scale, offset = body.new_name("scale"), body.new_name("offset")
    bounds = (body("Sub", limit, offset) for limit in (-128.0, 127.0))
    level = body("Clip", body("Round", body("Div", data, scale)), *bounds)
    value = _step(body, body("Mul", body.cast(level, _DOUBLE), body.cast(scale, _DOUBLE)))
    error = body("Sub", value, wide)
    loss = body.reduce("ReduceSum", body("Mul", error, error), None)
    graph = helper.make_graph(
        body.nodes,
        body.prefix,
        [helper.make_tensor_value_info(name, _FLOAT, []) for name in (scale, offset)],
        [helper.make_tensor_value_info(loss, _DOUBLE, [])],
    )
    return b("Scan", scales, offsets, body=graph, num_scan_inputs=2)
