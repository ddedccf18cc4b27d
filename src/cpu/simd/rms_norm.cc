// The two passes of RMS norm. The second adds the residual again, which costs less than keeping
// the sums would.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/rms_norm.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/prologue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

template <DType kType>
HWY_INLINE Block load_sum(Source x, Source residual, int64_t i) {
  const Block block = load_block<kType>(x.data, i);
  return residual ? add(block, load_block<kType>(residual.data, i)) : block;
}

/// `n` is a whole number of blocks.
template <DType kType>
HWY_NOINLINE void add_squares(const NormRow row, int64_t n, bool stream, Sink sum,
                              SquareSums& sums) {
  constexpr int64_t kVectors = sizeof(SquareSums) / kBytes;
  static_assert(kBlock / kDoubles % kVectors == 0);
  F64 totals[kVectors];  // On Arm, the constructor of a std::array could not inline theirs.
#pragma GCC unroll 8
  for (int64_t k = 0; k < kVectors; ++k) totals[k] = load(kF64, &sums[k * kDoubles]);
  const auto add_vector = [&](F32 x, int64_t k) LOWCAST_INLINE_LAMBDA {
    const F64 lower = hn::PromoteTo(kF64, hn::LowerHalf(kHalfF32, x));
    const F64 upper = hn::PromoteTo(kF64, hn::UpperHalf(kHalfF32, x));
    totals[2 * k % kVectors] = hn::MulAdd(lower, lower, totals[2 * k % kVectors]);
    totals[(2 * k + 1) % kVectors] = hn::MulAdd(upper, upper, totals[(2 * k + 1) % kVectors]);
  };

  const Stores stores = stores_for(stream, sum.data, n * size_of(sum.dtype));
  for (int64_t i = 0; i < n; i += kBlock) {
    const Block x = load_sum<kType>(row.x, row.residual, i);
    if (sum) store_block<kOwnType<kType>>(canonical_block(x), sum.data, i, stores);
    add_vector(x.a, 0);
    add_vector(x.b, 1);
    add_vector(x.c, 2);
    add_vector(x.d, 3);
  }
#pragma GCC unroll 8
  for (int64_t k = 0; k < kVectors; ++k) store(totals[k], &sums[k * kDoubles]);
}

void add_squares(const NormRow& row, int64_t n, bool stream, Sink sum, SquareSums& sums) {
  with_float_dtype(row.x.dtype,
                   [&]<DType kType>() { add_squares<kType>(row, n, stream, sum, sums); });
}

template <DType kType>
struct Normalizer {
  NormRow row;

  HWY_INLINE Block block(int64_t i) const {
    Block x = multiply(load_sum<kType>(row.x, row.residual, i), splat_block(row.rstd));
    if (row.weight) x = multiply(x, load_block<DType::Float32>(row.weight.data, i));
    return row.bias ? add(x, load_block<DType::Float32>(row.bias.data, i)) : x;
  }
};

Range normalize_long_row(const NormRow& row, int64_t n, bool stream, Sink out) {
  Range result;
  with_float_dtype(row.x.dtype, [&]<DType kType>() {
    result = write_row<kType>(Normalizer<kType>{row}, n, row.ahead, stream, out);
  });
  return result;
}

}  // namespace

SquareSums sum_squares(const NormRow& row, int64_t n, bool stream, Sink sum) {
  SquareSums sums{};
  const int64_t rest = n % kBlock;
  const int64_t whole = n - rest;
  add_squares(row, whole, stream && rest == 0, sum, sums);
  if (rest == 0) return sums;

  // An overlapping block would count some squares twice, and zeros add nothing.
  std::array<Padding, 3> padding;
  NormRow padded = row;
  padded.x = padding[0].hold(row.x + whole, rest);
  if (row.residual) padded.residual = padding[1].hold(row.residual + whole, rest);
  add_squares(padded, kBlock, /*stream=*/false, {padding[2].data(), sum.dtype}, sums);
  if (sum) std::memcpy((sum + whole).data, padding[2].data(), rest * size_of(sum.dtype));
  return sums;
}

Range normalize(const NormRow& row, int64_t n, bool stream, Sink out) {
  if (n >= kBlock) return normalize_long_row(row, n, stream, out);
  std::array<Padding, 4> padding;
  const NormRow padded{padding[0].hold(row.x, n),
                       hold_if_present(padding[1], row.residual, n),
                       hold_if_present(padding[2], row.weight, n),
                       hold_if_present(padding[3], row.bias, n),
                       row.rstd,
                       {}};
  return write_short_row(
      n, out, [&](Sink block) { normalize_long_row(padded, kBlock, /*stream=*/false, block); });
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
