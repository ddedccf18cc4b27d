#include <algorithm>
#include <utility>

#include "lowcast/linear.h"
#include "ops/call.h"

namespace lowcast {
namespace {

constexpr Check kCheck("int_mm");

/// The rows of `a` that are arranged at a time, so that scratch memory has a bound.
constexpr int64_t kBatch = 384;

/// Not empty, and no deeper than kMostExactColumns. `out` is dense.
void multiply(const Call& call, const TensorView& a, const TensorView& b, std::byte* out) {
  const int64_t depth = b.shape[0];
  const int64_t rows = b.shape[1];
  const bool is_ready = b.strides[0] == 1 || b.strides[1] == 1;
  const DenseInput x(call, a);
  const DenseInput copy(call, is_ready ? std::nullopt : std::optional(b));
  const Dims strides = is_ready ? b.strides : Dims{rows, 1};
  const auto* weight = is_ready ? static_cast<const std::byte*>(b.data) : copy.source().data;
  cpu::Span{0, a.shape[0]}.for_each_tile(kBatch, [&](cpu::Span some) {
    call.run(IntMmTask{x.source().data + some.begin * depth, some.size(), weight, rows, depth,
                       strides[1], strides[0], out + some.begin * rows * sizeof(int32_t)});
  });
}

TensorView slice(TensorView matrix, int axis, cpu::Span span) {
  matrix.data = static_cast<const std::byte*>(matrix.data) + span.begin * matrix.strides[axis];
  matrix.shape[axis] = span.size();
  return matrix;
}

/// Adds up products of a safe depth in int64, where an overflow of int32 shows.
void multiply_deep(const Call& call, const TensorView& a, const TensorView& b, std::byte* out) {
  const int64_t size = a.shape[0] * b.shape[1];
  const cpu::Scratch<int32_t> part(call.scratch(), size);
  const cpu::Scratch<int64_t> totals(call.scratch(), size);
  std::fill_n(totals.data(), size, 0);
  cpu::Span{0, b.shape[0]}.for_each_tile(kLongRun, [&](cpu::Span some) {
    multiply(call, slice(a, 1, some), slice(b, 0, some), reinterpret_cast<std::byte*>(part.data()));
    for (int64_t i = 0; i < size; ++i) totals[i] += part[i];
  });
  for (int64_t i = 0; i < size; ++i) {
    if (std::in_range<int32_t>(totals[i])) continue;
    kCheck.fail("a sum of ", b.shape[0], " products is ", totals[i], ", which int32 cannot hold. ",
                "Multiply parts of K of at most ", kMostExactColumns, ", and add them as int64");
  }
  for (int64_t i = 0; i < size; ++i) store_unaligned(out, i, static_cast<int32_t>(totals[i]));
}

}  // namespace

TensorSpec int_mm_spec(const TensorSpec& a, const TensorSpec& b) {
  kCheck.dtype("a", a.dtype, {DType::Int8});
  kCheck.dtype("b", b.dtype, {DType::Int8});
  if (a.shape.rank() != 2 || b.shape.rank() != 2 || a.shape[1] != b.shape[0]) {
    kCheck.fail("a and b must be [M, K] and [K, N], not ", a.shape, " and ", b.shape);
  }
  const Dims shape{a.shape[0], b.shape[1]};
  kCheck.shape("a", a.shape);
  kCheck.shape("b", b.shape);
  kCheck.shape("the result", shape);
  return {DType::Int32, shape};
}

void int_mm(const Context& context, const TensorView& a, const TensorView& b,
            const MutableTensorView& out) {
  kCheck.output("out", out, int_mm_spec(a.spec(), b.spec()));
  check_on_host(kCheck, context);
  const Call call(kCheck, context, {{"a", a}, {"b", b}}, {}, {{"out", out}});
  if (a.size() == 0 || b.size() == 0) return fill_zero(call, out);
  const DenseOutput output(call, out);
  (b.shape[0] > kMostExactColumns ? multiply_deep : multiply)(call, a, b, output.sink().data);
  output.commit();
}

}  // namespace lowcast
