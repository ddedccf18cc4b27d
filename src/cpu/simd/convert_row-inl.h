// The loop that writes floats, with a zero point and a scale on the way. A reader turns a block of
// its row into floats.
#if defined(LOWCAST_CONVERT_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_CONVERT_ROW_INL_H
#undef LOWCAST_CONVERT_ROW_INL_H
#else
#define LOWCAST_CONVERT_ROW_INL_H
#endif

#include "cpu/float_mode.h"
#include "cpu/simd/denormals-inl.h"
#include "cpu/simd/narrow-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

/// For a row of at least a block.
template <DType kTo, class Reader>
HWY_NOINLINE void convert_row(const Reader reader, int64_t n, const Rescaling& rescaling,
                              Stores stores, std::byte* out) {
  if (!rescaling.enabled) {
    for (const int64_t i : Blocks(n)) {
      store_block<kTo>(reader.template unscaled<kTo>(i), out, i, stores);
    }
    return;
  }
  const auto store_scaled = [&](Block values, int64_t i) LOWCAST_INLINE_LAMBDA {
    if (HWY_UNLIKELY(may_hold_nan(values))) values = replace_nan(values, kNaN);
    store_block<kTo>(values, out, i, stores);
  };
  const bool divides = rescaling.divide;
  const bool shifts = rescaling.has_zero_point();
  if (!divides && !shifts && rescaling.scale.each == nullptr) {
    const Block scale = splat_block(rescaling.scale.value);
    for (const int64_t i : Blocks(n)) store_scaled(multiply(reader.block(i), scale), i);
    return;
  }
  std::array<Padding, 2> spread;
  const OperandReader<float> scale(rescaling.scale, spread[0]);
  const OperandReader<float> zero_point(rescaling.zero_point, spread[1]);
  for (const int64_t i : Blocks(n)) {
    const Block values = shifts ? subtract(reader.block(i), zero_point.block(i)) : reader.block(i);
    store_scaled(divides ? divide(values, scale.block(i)) : multiply(values, scale.block(i)), i);
  }
}

template <class Reader>
HWY_INLINE void convert_row(const Reader& reader, int64_t n, const Rescaling& rescaling,
                            Stores stores, Sink out) {
  with_dtype<DType::Float32, DType::BFloat16, DType::Float16>(
      out.dtype, [&]<DType kTo>() { convert_row<kTo>(reader, n, rescaling, stores, out.data); });
}

/// `long_row` is as in `convert_any_row`.
template <class LongRow>
HWY_NOINLINE void convert_tiny_values(const std::byte* x, int64_t x_bits, int64_t n,
                                      const Rescaling& rescaling, bool stream, Sink out,
                                      LongRow long_row) {
  alignas(64) TinyTile widened;
  alignas(64) TinyTile scaled;
  for_each_stretch(n, kTinyTile, [&](int64_t first, int64_t count) {
    long_row(x + first * x_bits / 8, count, Rescaling{}, Stores::Cached, Sink::of(widened.data()));
    rescale_tiny_values(Source::of(widened.data()).data, count, rescaling + first, scaled.data());
    convert(Source::of(scaled.data()), count, {}, stream, out + first);
  });
}

/// Calls `long_row(x, n, rescaling, stores, out)`, on padded copies if the row is short. `x_bits`
/// is the width of an element.
template <class LongRow>
HWY_INLINE void convert_any_row(const std::byte* x, int64_t x_bits, int64_t n,
                                const Rescaling& rescaling, bool stream, Sink out,
                                LongRow long_row) {
  if (n < kBlock) {
    std::array<Padding, 4> padding;
    const Rescaling padded{rescaling.enabled, padding[0].hold(rescaling.scale, n),
                           padding[1].hold(rescaling.zero_point, n), rescaling.divide};
    long_row(padding[2].hold(x, (n * x_bits + 7) / 8), kBlock, padded, Stores::Cached,
             Sink{padding[3].data(), out.dtype});
    std::memcpy(out.data, padding[3].data(), n * size_of(out.dtype));
    return;
  }
  for_each_stretch(n, kStretch, [&](int64_t first, int64_t count) {
    const std::byte* from = x + first * x_bits / 8;
    const Sink to = out + first;
    if (rescaling.enabled && forget_denormals()) {
      return convert_tiny_values(from, x_bits, count, rescaling + first, stream, to, long_row);
    }
    long_row(from, count, rescaling + first, stores_for(stream, to.data, count * size_of(to.dtype)),
             to);
  });
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
