// SwiGLU, in the reference's steps. None is fused, since the older instruction sets cannot.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/swiglu.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/prologue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

template <class Function>
HWY_INLINE Block each_vector(const Block& x, Function function) {
  return {function(x.a), function(x.b), function(x.c), function(x.d)};
}

/// a + b * x.
HWY_INLINE Block line(float a, float b, const Block& x) {
  return add(splat_block(a), multiply(splat_block(b), x));
}

/// A NaN gives any value. Each step covers the block, so that four chains run side by side.
HWY_INLINE Block one_plus_exp(const Block& unbounded) {
  using namespace exponential;
  const Block u = each_vector(unbounded, [](F32 x) LOWCAST_INLINE_LAMBDA {
    return hn::Min(hn::Max(x, hn::Set(kF32, kLeast)), hn::Set(kF32, kGreatest));
  });
  const Block shifted = line(kShift, kLog2E, u);
  const Block n = subtract(shifted, splat_block(kShift));
  const Block r =
      subtract(subtract(u, multiply(n, splat_block(kLn2High))), multiply(n, splat_block(kLn2Low)));
  const Block square = multiply(r, r);
  const Block rest =
      add(line(kTerms[0], kTerms[1], r), multiply(square, line(kTerms[2], kTerms[3], r)));
  const Block power = each_vector(shifted, [](F32 x) LOWCAST_INLINE_LAMBDA {
    return as_floats(hn::ShiftLeft<kFractionBits>(as_bits(x)));
  });
  const Block one = splat_block(1);
  return add(one, multiply(add(add(one, r), multiply(square, rest)), power));
}

// Unlike Min and Max, these two keep a NaN on every processor.
HWY_INLINE Block at_most(const Block& block, float bound) {
  const F32 most = hn::Set(kF32, bound);
  return each_vector(
      block, [&](F32 x) LOWCAST_INLINE_LAMBDA { return hn::IfThenElse(hn::Gt(x, most), most, x); });
}

HWY_INLINE Block at_least(const Block& block, float bound) {
  const F32 least = hn::Set(kF32, bound);
  return each_vector(block, [&](F32 x) LOWCAST_INLINE_LAMBDA {
    return hn::IfThenElse(hn::Lt(x, least), least, x);
  });
}

struct Pairs {
  Block gates;
  Block ups;
};

template <DType kType>
HWY_INLINE Pairs load_pairs(const GateRow& row, int64_t i) {
  if (row.ups) return {load_block<kType>(row.gates.data, i), load_block<kType>(row.ups.data, i)};
  const Block x = load_block<kType>(row.gates.data, 2 * i);
  const Block y = load_block<kType>(row.gates.data, 2 * i + kBlock);
  return {{hn::ConcatEven(kF32, x.b, x.a), hn::ConcatEven(kF32, x.d, x.c),
           hn::ConcatEven(kF32, y.b, y.a), hn::ConcatEven(kF32, y.d, y.c)},
          {hn::ConcatOdd(kF32, x.b, x.a), hn::ConcatOdd(kF32, x.d, x.c),
           hn::ConcatOdd(kF32, y.b, y.a), hn::ConcatOdd(kF32, y.d, y.c)}};
}

template <DType kType>
struct Gater {
  GateRow row;

  HWY_INLINE Block block(int64_t i) const {
    const auto [alpha, limit, up_bias] = row.rule;
    auto [gates, ups] = load_pairs<kType>(row, i);
    if (limit < kInf) {
      gates = at_most(gates, limit);
      ups = at_least(at_most(ups, limit), -limit);
    }
    const Block denominators = one_plus_exp(multiply(gates, splat_block(-alpha)));
    return multiply(divide(gates, denominators), add(ups, splat_block(up_bias)));
  }
};

Range gate_long_row(const GateRow& row, int64_t n, bool stream, Sink out) {
  using enum DType;
  Range result;
  with_dtype<Float32, BFloat16, Float16>(row.gates.dtype, [&]<DType kType>() {
    result = write_row<kType>(Gater<kType>{row}, n, row.ahead, stream, out);
  });
  return result;
}

}  // namespace

Range gate(const GateRow& row, int64_t n, bool stream, Sink out) {
  if (n >= kBlock) return gate_long_row(row, n, stream, out);
  std::array<Padding, 2> padding;
  const GateRow padded{padding[0].hold(row.gates, row.ups ? n : 2 * n),
                       hold_if_present(padding[1], row.ups, n),
                       row.rule,
                       {}};
  return write_short_row(
      n, out, [&](Sink block) { gate_long_row(padded, kBlock, /*stream=*/false, block); });
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
