#include "lowcast/matmul_epilogue.h"

#include <atomic>
#include <utility>

#include "ops/float_parameters.h"

namespace lowcast {
namespace {

constexpr Check kCheck("matmul_epilogue");

void check_length(std::string_view name, const TensorView& view, int64_t one, int64_t other) {
  if (view.rank() <= 1 && (view.size() == one || view.size() == other)) return;
  if (one == other) kCheck.fail(name, " must have shape [", one, "], not ", view.shape);
  kCheck.fail(name, " must have shape [", one, "] or [", other, "], not ", view.shape);
}

void check_operands(const TensorView& product, int64_t rows, const MatmulEpilogue& epilogue,
                    DType result) {
  const int64_t columns = product.shape.back();
  const auto require = [&](bool applies, std::string_view what) {
    if (!applies) kCheck.fail(what, " does not apply to a result of ", result);
  };
  const bool gives_floats = result != DType::Int8 && result != DType::Int32;

  kCheck.float_input("scale", epilogue.scale.dtype);
  check_length("scale", epilogue.scale, 1, columns);
  if (const auto& scale = epilogue.pertoken_scale) {
    require(gives_floats, "pertoken_scale");
    kCheck.float_input("pertoken_scale", scale->dtype);
    check_length("pertoken_scale", *scale,
                 product.rank() > 1 ? product.shape[product.rank() - 2] : 1, rows);
  }
  if (const auto& bias = epilogue.bias) {
    if (bias->dtype != DType::Int32 || product.dtype != DType::Int32) {
      kCheck.float_input("a bias that is not an int32 for an int32 product", bias->dtype);
      require(gives_floats, "a float bias");
    }
    check_length("bias", *bias, columns, columns);
  }
  if (const auto& offset = epilogue.offset) {
    require(result == DType::Int8, "offset");
    check_real(kCheck, "offset", *offset);
    check_length("offset", *offset, 1, columns);
  }
}

/// It has no branch, so it vectorises.
bool any_sum_overflows(Source a, Source b, int64_t count) {
  uint32_t flipped_signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto x = load_unaligned<uint32_t>(a.data, i);
    const auto y = load_unaligned<uint32_t>(b.data, i);
    flipped_signs |= (x ^ (x + y)) & (y ^ (x + y));
  }
  return (flipped_signs & kSignBit) != 0;
}

void check_sums_fit(const Call& call, Source product, Source bias, int64_t rows, int64_t columns) {
  std::atomic<bool> overflows{false};
  call.runtime().split(rows, 1, rows * columns, [&](cpu::Span some) {
    for (int64_t row = some.begin; row < some.end; ++row) {
      if (any_sum_overflows(product + row * columns, bias, columns)) overflows = true;
    }
  });
  for (int64_t i = 0; overflows && i < rows * columns; ++i) {
    const int64_t sum = product.integer(i) + bias.integer(i % columns);
    if (std::in_range<int32_t>(sum)) continue;
    kCheck.fail("element ", i, " of the product plus its bias is ", sum,
                ", which does not fit int32; ask for a float dtype");
  }
}

}  // namespace

TensorSpec matmul_epilogue_spec(const TensorSpec& product, DType dtype) {
  using enum DType;
  kCheck.dtype("product", product.dtype, {Int32, Float32});
  kCheck.rank("product", product.shape, 1, kMaxRank);
  kCheck.dtype("dtype", dtype, {Float32, Float16, BFloat16, Int32, Int8});
  if (dtype == Int32) kCheck.dtype("the product for an int32 result", product.dtype, {Int32});
  return {dtype, product.shape};
}

void matmul_epilogue(const Context& context, const TensorView& product,
                     const MatmulEpilogue& epilogue, const MutableTensorView& out) {
  const auto& [scale, pertoken_scale, bias, offset] = epilogue;
  kCheck.output("out", out, matmul_epilogue_spec(product.spec(), out.dtype));
  Dims leading = product.shape;
  const int64_t columns = std::exchange(leading.back(), 1);
  check_operands(product, leading.product(), epilogue, out.dtype);
  const Call call(
      kCheck, context, {{"product", product}},
      {{"scale", scale}, {"pertoken_scale", pertoken_scale}, {"bias", bias}, {"offset", offset}},
      {{"out", out}});
  if (out.size() == 0) return;

  const bool bias_is_integer = bias && bias->dtype == DType::Int32;
  const int64_t row_scales = pertoken_scale ? pertoken_scale->size() : 1;
  const DenseInput input(call, product);
  const DenseInput integer_bias(call, bias_is_integer ? bias : std::nullopt);
  if (bias_is_integer && out.dtype == DType::Int32 && call.memory() == Memory::Host) {
    check_sums_fit(call, input.source(), integer_bias.source(), leading.product(), columns);
  }
  const FloatParameters scales(call, scale, columns);
  const FloatParameters row_scale(call, pertoken_scale, row_scales);
  const FloatParameters addend(call, bias && !bias_is_integer ? bias : offset, columns);
  const DenseOutput output(call, out);
  call.run(EpilogueTask{.product = input.source(),
                        .rows = leading.product(),
                        .columns = columns,
                        .integer_bias = integer_bias.source(),
                        .scale = scales.source(),
                        .row_scale = row_scale.source(),
                        .row_scales = row_scales,
                        .addend = addend.source(),
                        .out = output.sink()});
  output.commit();
}

}  // namespace lowcast
