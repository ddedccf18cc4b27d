// Codes to floats: the general loop, and two shorter ways to 16 bits.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/decode.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/code_reader-inl.h"
#include "cpu/simd/convert_row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// Whether each run of the row is only multiplied, by a power of two that keeps the values of any
/// signed format normal. MX scales nearly always are such.
bool only_moves_exponents(const Rescaling& rescaling, int64_t n) {
  const Operand<float>& scale = rescaling.scale;
  const bool has_runs =
      rescaling.enabled && scale.each != nullptr && scale.run_bits > kShortRunBits;
  if (!has_runs || rescaling.divide || rescaling.has_zero_point()) return false;
  // Counted from the least, such powers differ in six bits of the exponent and no others.
  const uint32_t least = bits_of(0x1p-40F);
  const int64_t runs = ((n - 1) >> scale.run_bits) + 1;
  if (runs < kFloats) return false;
  auto seen = hn::Zero(kU32);
  for (const int64_t run : Steps<kFloats>(runs)) {
    seen =
        hn::Or(seen, hn::Sub(load(kU32, scale.each + run * sizeof(float)), hn::Set(kU32, least)));
  }
  return hn::AllTrue(kU32,
                     hn::Eq(hn::AndNot(hn::Set(kU32, 63 << kFractionBits), seen), hn::Zero(kU32)));
}

constexpr bool packed_codes_are_finite() {
  for (const FormatRow& format : table::kRows) {
    for (uint32_t code = 0; format.packed() && code < 16; ++code) {
      if (!is_finite(lowcast::decode(format, code))) return false;
    }
  }
  return true;
}

/// Such products are exact in bfloat16, so nothing is widened or rounded.
template <auto kExpand, bool kPacked>
HWY_NOINLINE void decode_by_exponents(const CodeReader<kExpand, kPacked> reader, int64_t n,
                                      const Operand<float> scale, Stores stores, std::byte* out) {
  static_assert(kBlock / 2 <= kLeastRun);
  const auto splat = [](uint32_t bits) LOWCAST_INLINE_LAMBDA {
    return hn::Set(kI16, static_cast<int16_t>(bits >> 16));
  };
  const auto write = [&](U8 bytes, int64_t i) LOWCAST_INLINE_LAMBDA {
    const I16 values = hn::BitCast(kI16, bytes);
    const I16 magnitudes = hn::And(values, splat(kMagnitudeMask));
    const I16 step = splat(load_unaligned<uint32_t>(scale.each, i >> scale.run_bits) - bits_of(1));
    I16 scaled = hn::Add(values, hn::IfThenZeroElse(hn::Eq(magnitudes, hn::Zero(kI16)), step));
    if constexpr (!kPacked || !packed_codes_are_finite()) {
      scaled = hn::IfThenElse(hn::Eq(magnitudes, splat(kInfBits)), values, scaled);
      scaled = hn::IfThenElse(hn::Gt(magnitudes, splat(kInfBits)), splat(bits_of(kNaN)), scaled);
    }
    store(scaled, out + 2 * i, stores);
  };
  for (const int64_t i : Blocks(n)) {
    const auto [low, high] = kExpand(reader.table, deal(reader.codes(i), kHalvesOrder));
    write(hn::InterleaveLower(kU8, low, high), i);
    write(hn::InterleaveUpper(kU8, low, high), i + kBlock / 2);
  }
}

void decode_long_row(const FormatRow& format, const std::byte* codes, int64_t n,
                     const Rescaling& rescaling, Stores stores, Sink out) {
  const ValueTable& table = kValueTables[static_cast<size_t>(format.format)];
  if (format.family == Family::PowerOfTwo) {
    return convert_row(CodeReader<expand_powers_of_two>{codes, table}, n, rescaling, stores, out);
  }
  const auto read = [&](const auto& reader) {
    if (out.dtype == DType::BFloat16 && only_moves_exponents(rescaling, n)) {
      return decode_by_exponents(reader, n, rescaling.scale, stores, out.data);
    }
    convert_row(reader, n, rescaling, stores, out);
  };
  if (format.packed()) return read(CodeReader<expand_nibbles, true>{codes, table});
  if constexpr (HWY_TARGET != HWY_AVX3_DL) {
    if (table.is_short) return read(CodeReader<expand_minifloats>{codes, table});
  }
  read(CodeReader<expand_bytes>{codes, table});
}

#if HWY_TARGET == HWY_AVX3_DL
/// With one scale, a row has only 256 values. Looking up their 16 bits takes a quarter of the
/// instructions that scaling and rounding each element does.
HWY_NOINLINE void decode_by_table(const std::byte* codes, int64_t n, const FormatRow& format,
                                  const Rescaling& rescaling, bool stream, Sink out) {
  static constexpr auto kEveryCode = [] {
    std::array<std::byte, 256> every{};
    for (int code = 0; code < 256; ++code) every[code] = static_cast<std::byte>(code);
    return every;
  }();
  alignas(64) std::array<std::byte, 512> values;
  decode(kEveryCode.data(), 256, format, rescaling, /*stream=*/false, {values.data(), out.dtype});
  alignas(64) std::array<uint8_t, 256> low;
  alignas(64) std::array<uint8_t, 256> high;
#pragma GCC unroll 4
  for (int64_t i = 0; i < 256; i += kBytes) {
    const U16 first = load(kU16, &values[2 * i]);
    const U16 second = load(kU16, &values[2 * i + kBytes]);
    store(low_bytes(first, second), &low[i]);
    store(low_bytes(hn::ShiftRight<8>(first), hn::ShiftRight<8>(second)), &high[i]);
  }

  const Stores stores = stores_for(stream, out.data, 2 * n);
  for (const int64_t i : Blocks(n)) {
    prefetch_in_order<1>(codes + i);
    const U8 index = deal(load(kU8, codes + i), kHalvesOrder);
    const U8 lows = lookup<256>(low.data(), index);
    const U8 highs = lookup<256>(high.data(), index);
    store(hn::InterleaveLower(kU8, lows, highs), out.data + 2 * i, stores);
    store(hn::InterleaveUpper(kU8, lows, highs), out.data + 2 * i + kBytes, stores);
  }
}
#endif

}  // namespace

void decode(const std::byte* codes, int64_t n, const FormatRow& format, const Rescaling& rescaling,
            bool stream, Sink out) {
#if HWY_TARGET == HWY_AVX3_DL
  if (n >= 1024 && format.bits == 8 && size_of(out.dtype) == 2 && rescaling.scale.each == nullptr &&
      rescaling.zero_point.each == nullptr) {
    return decode_by_table(codes, n, format, rescaling, stream, out);
  }
#endif
  if (format.family == Family::Integer && !format.packed()) {
    return convert({codes, format.storage}, n, rescaling, stream, out);
  }
  convert_any_row(codes, format.bits, n, rescaling, stream, out,
                  [&](const auto&... row) { decode_long_row(format, row...); });
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
