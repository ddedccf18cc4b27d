// Numbers of any type to floats of any type, with a zero point and a scale on the way.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/convert.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/convert_row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// Folds the low bits of an int32 that float32 cannot hold into a higher one, so that converting it
/// is exact and rounding the result to 16 bits is the only rounding.
HWY_INLINE F32 int32_for_narrowing(const std::byte* from) {
  const I32 x = load(kI32, from);
  const I32 dropped = hn::Set(kI32, 0xFF);
  const I32 odd = hn::AndNot(dropped, hn::Or(x, hn::Add(hn::And(x, dropped), dropped)));
  const auto is_exact = hn::Lt(hn::Abs(hn::ShiftRight<1>(x)), hn::Set(kI32, 1 << 22));
  return hn::ConvertTo(kF32, hn::IfThenElse(is_exact, x, odd));
}

template <DType kFrom>
struct NumberReader {
  const std::byte* row;

  HWY_INLINE Block block(int64_t i) const {
    if constexpr (size_of(kFrom) == 1) prefetch_in_order<1>(row + i);
    return load_block<kFrom>(row, i);
  }

  template <DType kTo>
  HWY_INLINE Block unscaled(int64_t i) const {
    if constexpr (kFrom != DType::Int32 || kTo == DType::Float32) return block(i);
    const std::byte* from = row + i * sizeof(int32_t);
    return {int32_for_narrowing(from), int32_for_narrowing(from + kBytes),
            int32_for_narrowing(from + 2 * kBytes), int32_for_narrowing(from + 3 * kBytes)};
  }
};

void convert_long_row(Source x, int64_t n, const Rescaling& rescaling, Stores stores, Sink out) {
  using enum DType;
  with_dtype<Int8, BFloat16, Float32, UInt8, Int32>(x.dtype, [&]<DType kFrom>() {
    convert_row(NumberReader<kFrom>{x.data}, n, rescaling, stores, out);
  });
  with_dtype<Float16, Float64>(x.dtype, [&]<DType kFrom>() {
    convert_row<Float32>(NumberReader<kFrom>{x.data}, n, rescaling, stores, out.data);
  });
}

}  // namespace

void convert(Source x, int64_t n, const Rescaling& rescaling, bool stream, Sink out) {
  convert_any_row(x.data, 8 * size_of(x.dtype), n, rescaling, stream, out,
                  [&](const std::byte* row, const auto&... rest) {
                    convert_long_row({row, x.dtype}, rest...);
                  });
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
