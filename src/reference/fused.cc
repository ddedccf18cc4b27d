#include "task/fused.h"

#include <vector>

#include "reference/reference.h"

namespace lowcast::reference {
namespace {

using Row = std::vector<float>;

void make_row(const RmsNorm& norm, int64_t row, int64_t /*expert*/, Row& values) {
  const int64_t columns = std::ssize(values);
  SquareSums sums{};
  for (int64_t j = 0; j < columns; ++j) {
    const int64_t i = row * columns + j;
    values[j] = norm.residual ? norm.x[i] + norm.residual[i] : norm.x[i];
    if (norm.sum) norm.sum.store(i, canonical(values[j]));
    sums[j % sums.size()] += static_cast<double>(values[j]) * values[j];
  }
  const float rstd = sums.rstd(columns, norm.eps);
  if (norm.rstd) norm.rstd.store(row, rstd);
  for (int64_t j = 0; j < columns; ++j) {
    values[j] *= rstd;
    if (norm.weight) values[j] *= norm.weight[j];
    if (norm.bias) values[j] += norm.bias[j];
  }
}

float one_plus_exp(float u) {
  using namespace exponential;
  u = std::clamp(u, kLeast, kGreatest);
  const float shifted = u * kLog2E + kShift;
  const float n = shifted - kShift;
  const float r = u - n * kLn2High - n * kLn2Low;
  const float square = r * r;
  const float rest = (kTerms[0] + kTerms[1] * r) + square * (kTerms[2] + kTerms[3] * r);
  return 1 + ((1 + r) + square * rest) * float_from(bits_of(shifted) << kFractionBits);
}

void make_row(const Swiglu& swiglu, int64_t row, int64_t expert, Row& values) {
  const int64_t columns = std::ssize(values);
  const Source x = swiglu.x + 2 * row * columns;
  const auto element = [&](int64_t j) {
    if (x.dtype != DType::Int32) return x[j];
    const int64_t sum = x.integer(j) + (swiglu.bias ? swiglu.bias.at(expert, j).integer(0) : 0);
    const float scaled = static_cast<float>(sum) * swiglu.weight_scale.at(expert, j)[0];
    return swiglu.token_scale ? scaled * swiglu.token_scale[row] : scaled;
  };
  const auto [alpha, limit, up_bias] = swiglu.rule;
  for (int64_t j = 0; j < columns; ++j) {
    const float gate = std::min(element(swiglu.gate_of(j, columns)), limit);
    const float up = std::clamp(element(swiglu.up_of(j, columns)), -limit, limit);
    values[j] = gate / one_plus_exp(gate * -alpha) * (up + up_bias);
  }
}

float rounded(float value, DType dtype) {
  std::array<std::byte, sizeof(int64_t)> bytes{};  // Room for any dtype.
  Sink{bytes.data(), dtype}.store(0, value);
  return Source{bytes.data(), dtype}[0];
}

void quantize_row(const RowQuantizer& quantizer, int64_t row, int64_t expert, Row& values) {
  const int64_t columns = std::ssize(values);
  for (int64_t j = 0; j < columns; ++j) {
    values[j] = rounded(values[j], quantizer.rounded_to);
    if (quantizer.smooth) values[j] *= quantizer.smooth.at(expert, j)[0];
  }
  const Source x = Source::of(values.data());
  std::byte* codes = quantizer.codes_at(row * columns);
  if (quantizer.mode == RowQuantMode::Mx) {
    run(quantizer.mx_task(x, columns, row, 0, columns));
  } else if (quantizer.mode == RowQuantMode::PerToken) {
    run(DynamicQuantTask{x,
                         1,
                         1,
                         columns,
                         QuantMode::PerToken,
                         {},
                         {},
                         quantizer.token_rule,
                         quantizer.encoding,
                         codes,
                         quantizer.scales + row,
                         {},
                         {}});
  } else {
    for (int64_t j = 0; j < columns; ++j) {
      const float scale = quantizer.scale.at(expert, j)[0];
      float value = quantizer.divide ? values[j] / scale : values[j] * scale;
      if (quantizer.offset) value += quantizer.offset.at(expert, j)[0];
      store_code(*quantizer.encoding.format, codes, j, encode(quantizer.encoding, value));
    }
  }
}

template <class Prologue>
void run_rows(const Prologue& prologue, const FusedRows& result) {
  Row values(result.columns);
  for (int64_t row = 0; row < result.rows; ++row) {
    const int64_t expert = result.expert_of(row);
    make_row(prologue, row, expert, values);
    if (result.quantizer) {
      quantize_row(*result.quantizer, row, expert, values);
      continue;
    }
    for (int64_t j = 0; j < result.columns; ++j) {
      result.out.store(row * result.columns + j, canonical(values[j]));
    }
  }
}

}  // namespace

void run(const RmsNormTask& task) { run_rows(task.prologue, task.result); }
void run(const SwigluTask& task) { run_rows(task.prologue, task.result); }

}  // namespace lowcast::reference
