// Bias, scales and one cast, for a row of a matrix product.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/epilogue.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/narrow-inl.h"
#include "cpu/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE F32 add_words(F32 a, F32 b) { return as_floats(hn::Add(as_bits(a), as_bits(b))); }
HWY_INLINE F32 to_float(F32 word) { return hn::ConvertTo(kF32, as_bits(word)); }

/// The sum of two int32s may need 33 bits. The sums of their halves are exact in float32, so it is
/// rounded once.
HWY_INLINE F32 sum_to_float(F32 a, F32 b) {
  const I32 high = hn::Add(hn::ShiftRight<16>(as_bits(a)), hn::ShiftRight<16>(as_bits(b)));
  const I32 low = hn::Sub(as_bits(add_words(a, b)), hn::ShiftLeft<16>(high));
  return hn::MulAdd(hn::ConvertTo(kF32, high), hn::Set(kF32, 0x1p16F), hn::ConvertTo(kF32, low));
}

/// rint(x) within nine bits.
HWY_INLINE I32 s9(F32 x) {
  const F32 finite = replace_nan(x, hn::Zero(kF32));
  return nearest_int(hn::Min(hn::Max(finite, hn::Set(kF32, kLeastS9)), hn::Set(kF32, kGreatestS9)));
}

HWY_INLINE I32 s9_sum(F32 x, F32 offset) { return hn::Add(s9(x), s9(offset)); }

template <DType kTo>
HWY_NOINLINE void epilogue_row(Source product, int64_t n, const EpilogueRow& row, Stores stores,
                               std::byte* out) {
  std::array<Padding, 3> spread;
  const OperandReader<int32_t> integer_bias(row.integer_bias, spread[0]);
  const OperandReader<float> scale(row.scale, spread[1]);
  const OperandReader<float> addend(row.addend, spread[2]);
  const Block row_scale = splat_block(row.row_scale);
  const bool is_integer = product.dtype == DType::Int32;
  const bool has_bias = row.integer_bias.each != nullptr || row.integer_bias.value != 0;

  for (const int64_t i : Blocks(n)) {
    // An int32 travels as its bits until it is converted.
    Block x = load_block<DType::Float32>(product.data, i);
    if constexpr (kTo == DType::Int32) {
      const Block bias = integer_bias.block(i);
      x = {add_words(x.a, bias.a), add_words(x.b, bias.b), add_words(x.c, bias.c),
           add_words(x.d, bias.d)};
    } else if (has_bias) {
      const Block bias = integer_bias.block(i);
      x = {sum_to_float(x.a, bias.a), sum_to_float(x.b, bias.b), sum_to_float(x.c, bias.c),
           sum_to_float(x.d, bias.d)};
    } else if (is_integer) {
      x = {to_float(x.a), to_float(x.b), to_float(x.c), to_float(x.d)};
    }
    if constexpr (kTo == DType::Int32) {
      store_block<DType::Float32>(x, out, i, stores);
    } else if constexpr (kTo == DType::Int8) {
      x = multiply(x, scale.block(i));
      const Block offset = addend.block(i);
      store(sort_packed(pack_signed(s9_sum(x.a, offset.a), s9_sum(x.b, offset.b),
                                    s9_sum(x.c, offset.c), s9_sum(x.d, offset.d))),
            out + i, stores);
    } else {
      x = add(multiply(multiply(x, scale.block(i)), row_scale), addend.block(i));
      if (HWY_UNLIKELY(may_hold_nan(x))) x = replace_nan(x, kNaN);
      store_block<kTo>(x, out, i, stores);
    }
  }
}

void epilogue_long_row(Source product, int64_t n, const EpilogueRow& row, Stores stores, Sink out) {
  using enum DType;
  with_dtype<Float32, BFloat16, Float16, Int8, Int32>(
      out.dtype, [&]<DType kTo>() { epilogue_row<kTo>(product, n, row, stores, out.data); });
}

}  // namespace

void epilogue(Source product, int64_t n, const EpilogueRow& row, bool stream, Sink out) {
  const int64_t bytes = n * size_of(out.dtype);
  if (n >= kBlock)
    return epilogue_long_row(product, n, row, stores_for(stream, out.data, bytes), out);
  std::array<Padding, 5> padding;
  const EpilogueRow padded{padding[0].hold(row.integer_bias, n), padding[1].hold(row.scale, n),
                           row.row_scale, padding[2].hold(row.addend, n)};
  epilogue_long_row(padding[3].hold(product, n), kBlock, padded, Stores::Cached,
                    {padding[4].data(), out.dtype});
  std::memcpy(out.data, padding[4].data(), bytes);
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
