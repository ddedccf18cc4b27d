// Products and quotients of floats, taken in doubles and rounded once.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/denormals.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/float_mode.h"
#include "cpu/simd/denormals-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// A product by an inverse is within 2 last places of the quotient. The quotient of two floats
/// either is a tie of float32, or lies 8 or more from one. Rounding to a multiple of 8 tells which.
HWY_INLINE F64 snapped(F64 x) {
  const hn::ScalableTag<uint64_t> d;
  return hn::BitCast(kF64, hn::AndNot(hn::Set(d, 7), hn::Add(hn::BitCast(d, x), hn::Set(d, 4))));
}

/// Writes x * scale, or x / scale.
void scale_in_doubles(const std::byte* x, int64_t n, Operand<float> scale, bool divide,
                      float* out) {
  const auto doubles = [](const std::byte* floats, int64_t i) LOWCAST_INLINE_LAMBDA {
    return hn::PromoteTo(kF64, load(kHalfF32, floats + i * sizeof(float)));
  };
  if (scale.each != nullptr && scale.run_bits == 0) {
    for (const int64_t i : Steps<kDoubles>(n)) {
      const F64 value = doubles(x, i);
      const F64 by = doubles(scale.each, i);
      store(hn::DemoteTo(kHalfF32, divide ? hn::Div(value, by) : hn::Mul(value, by)), out + i);
    }
    return;
  }
  const int64_t run = scale.each == nullptr ? n : int64_t{1} << scale.run_bits;
  for (int64_t first = 0; first < n; first += run) {
    const double own =
        scale.each == nullptr ? scale.value : load_unaligned<float>((scale + first).each, 0);
    const F64 factor = hn::Set(kF64, divide ? 1 / own : own);
    for (const int64_t i : Steps<kDoubles>(std::min(run, n - first))) {
      const F64 product = hn::Mul(doubles(x, first + i), factor);
      store(hn::DemoteTo(kHalfF32, divide ? snapped(product) : product), out + first + i);
    }
  }
}

HWY_INLINE F32 not_tiny(F32 x) {
  const I32 magnitude = as_bits(hn::Abs(x));
  const I32 raised = hn::Max(magnitude, as_bits(hn::Set(kF32, 0x1p-64F)));
  const F32 with_sign = hn::CopySignToAbs(as_floats(raised), x);
  return hn::IfThenElse(hn::RebindMask(kF32, hn::Eq(magnitude, hn::Zero(kI32))), x, with_sign);
}

/// Whether a sample holds a value so small that the residual of its quotient would be denormal.
bool holds_tiny_values(const std::byte* x, int64_t n) {
  const I32 bound = as_bits(hn::Set(kF32, 0x1p-100F));
  I32 tiny = hn::Zero(kI32);
  for (const int64_t i : Steps<kFloats>(std::min<int64_t>(n, 128))) {
    const I32 magnitude = as_bits(hn::Abs(load(kF32, x + i * sizeof(float))));
    tiny = hn::Or(tiny, hn::IfThenElseZero(hn::Lt(magnitude, bound), magnitude));
  }
  return !hn::AllTrue(kI32, hn::Eq(tiny, hn::Zero(kI32)));
}

}  // namespace

void scale_tiny_values(const std::byte* x, int64_t n, const Scaling& scaling, float* out) {
  alignas(64) TinyTile scaled;
  scale_in_doubles(x, n, scaling.scale, scaling.divide, scaled.data());
  Padding spread;
  const OperandReader<float> offset(scaling.offset, spread);
  const std::byte* products = Source::of(scaled.data()).data;
  for (const int64_t i : Blocks(n)) {
    const auto [a, b, c, d] = add(load_block<DType::Float32>(products, i), offset.block(i));
    store_floats({not_tiny(a), not_tiny(b), not_tiny(c), not_tiny(d)}, out + i);
  }
  if (holds_tiny_values(x, n)) expect_denormals();
}

void rescale_tiny_values(const std::byte* x, int64_t n, const Rescaling& rescaling, float* out) {
  alignas(64) TinyTile shifted;
  if (rescaling.has_zero_point()) {
    Padding spread;
    const OperandReader<float> zero_point(rescaling.zero_point, spread);
    for (const int64_t i : Blocks(n)) {
      store_floats(subtract(load_block<DType::Float32>(x, i), zero_point.block(i)), &shifted[i]);
    }
    x = Source::of(shifted.data()).data;
  }
  scale_in_doubles(x, n, rescaling.scale, rescaling.divide, out);
  for (const int64_t i : Blocks(n)) {
    const Block values = load_block<DType::Float32>(Source::of(out).data, i);
    if (may_hold_nan(values)) store_floats(replace_nan(values, kNaN), out + i);
  }
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
