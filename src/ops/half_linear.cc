#include <algorithm>

#include "cpu/copy.h"
#include "lowcast/linear.h"
#include "ops/float_parameters.h"
#include "ops/products.h"

namespace lowcast {
namespace {

constexpr Check kCheck("half_linear");

/// So many tokens stay in the cache while the weight passes by.
constexpr int64_t kBatch = 32;

}  // namespace

TensorSpec half_linear_spec(const TensorSpec& x, const TensorSpec& weight) {
  kCheck.float_input("x", x.dtype);
  kCheck.dtype("weight", weight.dtype, {DType::Float16, DType::BFloat16});
  kCheck.rank("weight", weight.shape, 2, 2);
  return {result_dtype(x.dtype), product_shape(kCheck, x.shape, weight.shape)};
}

void half_linear(const Context& context, const TensorView& x, const TensorView& weight,
                 const std::optional<TensorView>& bias, const MutableTensorView& out) {
  kCheck.output("out", out, half_linear_spec(x.spec(), weight.spec()));
  const int64_t rows = weight.shape[0];
  const int64_t columns = weight.shape[1];
  check_bias(kCheck, bias, {rows});
  check_on_host(kCheck, context);
  const Call call(kCheck, context, {{"x", x}, {"weight", weight}}, {{"bias", bias}},
                  {{"out", out}});
  if (out.size() == 0) return;

  const int64_t tokens = token_count(x.shape);
  const DenseInput input(call, x);
  const DenseInput values(call, weight);
  const FloatParameters addend(call, bias, rows);
  const cpu::Scratch<float> floats(call.scratch(), std::min(tokens, kBatch) * columns + 1);
  const DenseOutput output(call, out);
  cpu::Span{0, tokens}.for_each_tile(kBatch, [&](cpu::Span some) {
    if (columns > 0) {
      cpu::widen(call.runtime(), input.source() + some.begin * columns, some.size() * columns,
                 floats.data());
    }
    call.run(HalfLinearTask{Source::of(floats.data()), some.size(), values.source(), rows, columns,
                            addend.source(), output.sink() + some.begin * rows});
  });
  output.commit();
}

}  // namespace lowcast
