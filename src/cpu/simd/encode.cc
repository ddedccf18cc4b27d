// Floats to codes: one loop, instantiated for each input type and family of formats.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/encode.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/float_mode.h"
#include "cpu/simd/denormals-inl.h"
#include "cpu/simd/encode_row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

class Scaler {
 public:
  HWY_INLINE Scaler(const Scaling& scaling, Padding& scales, Padding& offsets)
      : scale_(scaling.scale, scales),
        offset_(scaling.offset, offsets),
        divides_(scaling.divide),
        shifts_(scaling.has_offset()) {}

  HWY_INLINE Block operator()(const Block& x, int64_t i) const {
    const Block scaled = divides_ ? divide(x, scale_.block(i)) : multiply(x, scale_.block(i));
    return shifts_ ? add(scaled, offset_.block(i)) : scaled;
  }

 private:
  OperandReader<float> scale_;
  OperandReader<float> offset_;
  bool divides_;
  bool shifts_;
};

HWY_INLINE I32 nan_mask(F32 x) { return as_bits(hn::VecFromMask(kF32, hn::IsNaN(x))); }

template <DType kType, class Encoder>
HWY_NOINLINE void encode_row(const Row row) {
  std::array<Padding, 3> spread;
  const Scaler scaler(row.scaling, spread[0], spread[1]);
  const OperandReader<int32_t> zero_points(row.scaling.zero_point, spread[2]);
  const bool has_zero_points = row.scaling.zero_point.each != nullptr;
  const auto encoder = encoder_for<Encoder>(row);
  const CodeWriter writer(row);
  Prefetcher<kType> prefetcher(row);
  const bool keep_nan = row.encoding.keep_nan;

  for (const int64_t i : Blocks(row.n)) {
    prefetcher.next_block();
    Block x = scaler(load_block<kType>(row.x, i), i);
    // NaN is encoded as +0 is. Where it is to be kept, its code is laid over that zero.
    U8 nan_codes = hn::Zero(kU8);
    if (HWY_UNLIKELY(may_hold_nan(x))) {
      if (keep_nan) {
        const U8 is_nan = pack_signed(nan_mask(x.a), nan_mask(x.b), nan_mask(x.c), nan_mask(x.d));
        nan_codes = hn::And(is_nan, encoder.nan_codes(x));
      }
      x = replace_nan(x, 0);
    }
    if constexpr (std::is_same_v<Encoder, IntegerEncoder>) {
      x = IntegerEncoder::capped(x);
      writer.write(sort_packed(has_zero_points ? encoder(x, zero_points.block(i)) : encoder(x)), i);
    } else {
      writer.write(sort_packed(hn::Or(encoder(x), nan_codes)), i);
    }
  }
}

/// clamp(rint(x) + zero_point) in the low word of each lane.
HWY_INLINE F64 round_to_int32(F64 x, F64 zero_point) {
  const F64 bias = hn::Set(kF64, kDoubleRoundingBias);
  const F64 rounded = hn::Add(hn::Add(hn::IfThenZeroElse(hn::IsNaN(x), x), bias), zero_point);
  return hn::Min(hn::Max(rounded, hn::Set(kF64, kDoubleRoundingBias + INT32_MIN)),
                 hn::Set(kF64, kDoubleRoundingBias + INT32_MAX));
}

HWY_INLINE F32 int32_codes(F32 x, F32 zero_point_bits) {
  const hn::RebindToSigned<decltype(hn::Half<hn::ScalableTag<float>>())> half;
  const I32 zero_point = as_bits(zero_point_bits);
  return as_floats(low_words(round_to_int32(hn::PromoteTo(kF64, hn::LowerHalf(kHalfF32, x)),
                                            hn::PromoteTo(kF64, hn::LowerHalf(half, zero_point))),
                             round_to_int32(hn::PromoteTo(kF64, hn::UpperHalf(kHalfF32, x)),
                                            hn::PromoteTo(kF64, hn::UpperHalf(half, zero_point)))));
}

template <DType kType>
HWY_NOINLINE void encode_int32_row(const Row row) {
  std::array<Padding, 3> spread;
  const Scaler scaler(row.scaling, spread[0], spread[1]);
  const OperandReader<int32_t> zero_point(row.scaling.zero_point, spread[2]);
  const Stores stores = stores_for(row.traffic.stream, row.codes, row.n * 4);
  for (const int64_t i : Blocks(row.n)) {
    const Block x = scaler(load_block<kType>(row.x, i), i);
    const Block zero = zero_point.block(i);
    const Block codes{int32_codes(x.a, zero.a), int32_codes(x.b, zero.b), int32_codes(x.c, zero.c),
                      int32_codes(x.d, zero.d)};
    store_floats(codes, row.codes + i * sizeof(int32_t), stores);
  }
}

template <DType kType>
void choose_encoder(const Row& row) {
  const FormatRow& format = *row.encoding.format;
  const Rounding rounding = row.encoding.rounding;
  if (format.family == Family::Integer) {
    return format.bits == 32 ? encode_int32_row<kType>(row)
                             : encode_row<kType, IntegerEncoder>(row);
  }
  if (format.family == Family::HiFloat) {
    return rounding == Rounding::Hybrid ? encode_row<kType, HiFloatEncoder<Rounding::Hybrid>>(row)
                                        : encode_row<kType, HiFloatEncoder<Rounding::Round>>(row);
  }
  if (rounding == Rounding::Rint) return encode_row<kType, MinifloatEncoder<Rounding::Rint>>(row);
  return rounding == Rounding::Round ? encode_row<kType, MinifloatEncoder<Rounding::Round>>(row)
                                     : encode_row<kType, MinifloatEncoder<Rounding::Floor>>(row);
}

void encode_long_row(DType dtype, const Row& row) {
  with_float_dtype(dtype, [&]<DType kType>() { choose_encoder<kType>(row); });
}

HWY_NOINLINE void encode_short_row(DType dtype, const Row& row) {
  std::array<Padding, 5> padding;
  const Scaling scaling{padding[0].hold(row.scaling.scale, row.n), row.scaling.divide,
                        padding[1].hold(row.scaling.offset, row.n),
                        padding[2].hold(row.scaling.zero_point, row.n)};
  const Source x = padding[3].hold(Source{row.x, dtype}, row.n);
  encode_long_row(dtype, {x.data, kBlock, scaling, row.encoding, {}, padding[4].data()});
  std::memcpy(row.codes, padding[4].data(), row.encoding.format->bytes(row.n));
}

HWY_NOINLINE void encode_tiny_values(DType dtype, const Row& row) {
  alignas(64) TinyTile widened;
  alignas(64) TinyTile scaled;
  for_each_stretch(row.n, kTinyTile, [&](int64_t first, int64_t count) {
    const Scaling scaling = row.scaling + first;
    const Scaling rest{.zero_point = scaling.zero_point};
    Row part = row.part(dtype, first, count, rest);
    if (dtype != DType::Float32) {
      convert({part.x, dtype}, count, {}, /*stream=*/false, Sink::of(widened.data()));
      part.x = Source::of(widened.data()).data;
    }
    scale_tiny_values(part.x, count, scaling, scaled.data());
    part.x = Source::of(scaled.data()).data;
    choose_encoder<DType::Float32>(part);
  });
}

/// Scaling a row and its divisor by this changes no quotient, unless a value overflows.
constexpr float kLift = 0x1p96F;

bool has_tiny_divisor(const Scaling& scaling) {
  const float scale = scaling.scale.value;
  return scaling.divide && scaling.scale.each == nullptr && scale > 0 && scale < 0x1p-64F;
}

/// Lifts the divisor into the range that Reciprocal serves. The lean loop refuses an overflow.
HWY_NOINLINE void encode_lifted_values(DType dtype, const Row& row) {
  alignas(64) TinyTile lifted;
  for_each_stretch(row.n, kTinyTile, [&](int64_t first, int64_t count) {
    const Scaling own = row.scaling + first;
    Scaling scaling = own;
    scaling.scale.value *= kLift;
    Row part = row.part(dtype, first, count, scaling);
    convert({part.x, dtype}, count, {true, {kLift}}, /*stream=*/false, Sink::of(lifted.data()));
    part.x = Source::of(lifted.data()).data;
    if (!try_lean_loop(DType::Float32, part)) {
      encode_long_row(dtype, row.part(dtype, first, count, own));
    }
  });
}

/// A double that float32 holds exactly, and that any format of ours rounds as it would round `x`:
/// the bits that float32 lacks are folded into the last one that it has.
HWY_INLINE F64 round_to_odd(F64 x) {
  const hn::ScalableTag<uint64_t> d;
  const auto dropped = hn::Set(d, (uint64_t{1} << 29) - 1);
  const auto bits = hn::BitCast(d, x);
  const F64 odd = hn::BitCast(
      kF64, hn::AndNot(dropped, hn::Or(bits, hn::Add(hn::And(bits, dropped), dropped))));
  // Rounding toward -Inf must see that a tiny value is not zero.
  const F64 tiny = hn::Set(kF64, 0x1p-126);
  const auto would_vanish = hn::And(hn::Lt(hn::Abs(x), tiny), hn::Ne(x, hn::Zero(kF64)));
  return hn::IfThenElse(would_vanish, hn::CopySign(tiny, x), odd);
}

}  // namespace

void encode(Source x, int64_t n, const Scaling& scaling, const Encoding& encoding, Traffic traffic,
            std::byte* codes) {
  const Row row{x.data, n, scaling, encoding, traffic, codes};
  if (n < kBlock) return encode_short_row(x.dtype, row);
  // Setting the lean loop up takes a while, and a row that defeats it once is likely to again.
  bool is_lean = n >= 4 * kBlock;
  for_each_stretch(n, kStretch, [&](int64_t first, int64_t count) {
    const Scaling own = scaling + first;
    const Row part = row.part(x.dtype, first, count, own);
    if (forget_denormals()) return encode_tiny_values(x.dtype, part);
    if (has_tiny_divisor(own)) return encode_lifted_values(x.dtype, part);
    is_lean = is_lean && try_lean_loop(x.dtype, part);
    if (!is_lean) encode_long_row(x.dtype, part);
  });
}

void cast_doubles(const std::byte* x, int64_t n, const Encoding& encoding, std::byte* codes) {
  constexpr int64_t kLength = 1024;
  const FormatRow& format = *encoding.format;
  alignas(64) std::array<float, kLength> narrowed;
  Padding padding;
  for (int64_t first = 0; first < n; first += kLength) {
    const int64_t count = std::min(kLength, n - first);
    for (int64_t i = 0; i < count; i += kFloats) {
      const std::byte* from = x + (first + i) * sizeof(double);
      if (count - i < kFloats) from = padding.hold(from, (count - i) * sizeof(double));
      const F64 a = load(kF64, from);
      const F64 b = load(kF64, from + kBytes);
      if (format.bits == 32) {
        const F64 zero = hn::Zero(kF64);
        store(low_words(round_to_int32(a, zero), round_to_int32(b, zero)), &narrowed[i]);
      } else {
        store(hn::DemoteTo(kHalfF32, round_to_odd(a)), &narrowed[i]);
        store(hn::DemoteTo(kHalfF32, round_to_odd(b)), &narrowed[i + kDoubles]);
      }
    }
    std::byte* to = codes + format.bytes(first);
    if (format.bits == 32) {
      std::memcpy(to, narrowed.data(), format.bytes(count));
    } else {
      encode(Source::of(narrowed.data()), count, {}, encoding, {}, to);
    }
  }
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
