// Rounds floats to a format's values, and leaves them floats.
#if defined(LOWCAST_GRID_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_GRID_INL_H
#undef LOWCAST_GRID_INL_H
#else
#define LOWCAST_GRID_INL_H
#endif

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

/// NaN becomes `least`, on every processor.
HWY_INLINE F32 clamp(F32 x, F32 least, F32 greatest) {
  return hn::Min(hn::IfThenElse(hn::Gt(x, least), x, least), greatest);
}

/// Rounds by adding and taking away a bias whose last bit is worth one step. An integer format is a
/// float whose values are all denormal.
class Grid {
 public:
  HWY_INLINE explicit Grid(const FormatRow& format)
      : least_(hn::Set(kF32, static_cast<float>(format.min))),
        greatest_(hn::Set(kF32, static_cast<float>(format.max))) {
    const bool is_integer = format.family == Family::Integer;
    const int mantissa_bits = is_integer ? format.bits : format.minifloat.mantissa_bits;
    least_normal_ =
        hn::Set(kF32, power_of_two(is_integer ? format.bits : 1 - format.minifloat.bias));
    spread_ = hn::Set(kF32, kRoundingBias * power_of_two(-mantissa_bits));
  }

  /// The nearest of the values less `zero_point`, which only an integer format may have.
  HWY_INLINE F32 nearest(F32 x, F32 zero_point) const {
    return round(clamp(x, hn::Sub(least_, zero_point), hn::Sub(greatest_, zero_point)));
  }

  /// For an `x` that is neither negative nor NaN.
  HWY_INLINE F32 nearest_magnitude(F32 x) const { return round(hn::Min(x, greatest_)); }

 private:
  HWY_INLINE F32 round(F32 x) const {
    const F32 binade = hn::Max(hn::And(x, hn::Set(kF32, kInf)), least_normal_);
    // The products are exact, so it does not matter whether they are fused.
    return hn::NegMulAdd(binade, spread_, hn::MulAdd(binade, spread_, x));
  }

  F32 least_;
  F32 greatest_;
  F32 least_normal_;
  F32 spread_;
};

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
