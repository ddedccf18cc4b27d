// Codes to floats. Every value of a format of 8 bits or fewer is a bfloat16, so tables that are
// made from the scalar codec expand the codes exactly.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/decode.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/convert_row-inl.h"
#include "cpu/simd/lookup-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// One byte of each code's bfloat16. For an 8-bit format, of the codes without a sign bit.
struct alignas(16) ByteTable {
  std::array<uint8_t, 128> entries;
  /// The entries of the 8 greatest codes and then the 8 least: NaN, Inf and the denormals.
  std::array<uint8_t, 16> ends;
  /// Between the ends, IEEE's layout makes the entry follow from four of the code's bits.
  std::array<uint8_t, 16> middle;

  /// Fills the short tables, and returns whether they tell all that the long one does.
  constexpr bool shorten(int shift) {
    for (int i = 0; i < 16; ++i) ends[i] = entries[(i + 120) % 128];
    for (int code = 8; code < 120; ++code) middle[(code >> shift) % 16] = entries[code];
    for (int code = 8; code < 120; ++code) {
      if (middle[(code >> shift) % 16] != entries[code]) return false;
    }
    return true;
  }
};

inline constexpr int kHighByteShift = 3;

struct ValueTable {
  ByteTable low;
  ByteTable high;
  uint32_t negative_zero;  ///< What the sign bit alone stands for: NaN in HiFloat8.
  bool is_short;
};

constexpr auto kValueTables = [] {
  std::array<ValueTable, table::kRows.size()> tables{};
  for (size_t i = 0; i < tables.size(); ++i) {
    const FormatRow& format = table::kRows[i];
    auto& [low, high, negative_zero, is_short] = tables[i];
    for (uint32_t code = 0; code < (format.packed() ? 16 : 128); ++code) {
      const uint32_t bits = bits_of(lowcast::decode(format, code));
      low.entries[code] = static_cast<uint8_t>(bits >> 16);
      high.entries[code] = static_cast<uint8_t>(bits >> 24);
    }
    if (format.packed()) continue;
    negative_zero = bits_of(lowcast::decode(format, 0x80)) >> 16;
    is_short = negative_zero == 0x8000 && low.shorten(0) && high.shorten(kHighByteShift);
  }
  return tables;
}();

/// The bytes of a block of bfloat16 values.
struct Halves {
  U8 low;
  U8 high;
};

HWY_INLINE Halves expand_nibbles(const ValueTable& table, U8 codes) {
  return {lookup<16>(table.low.entries.data(), codes),
          lookup<16>(table.high.entries.data(), codes)};
}

HWY_INLINE Halves expand_bytes(const ValueTable& table, U8 codes) {
  const U8 sign = byte_splat(0x80);
  const auto only_sign = hn::Eq(codes, sign);
  const U8 low = lookup<128>(table.low.entries.data(), codes);
  const U8 high = hn::OrAnd(lookup<128>(table.high.entries.data(), codes), codes, sign);
  return {hn::IfThenElse(only_sign, byte_splat(table.negative_zero), low),
          hn::IfThenElse(only_sign, byte_splat(table.negative_zero >> 8), high)};
}

HWY_INLINE Halves expand_minifloats(const ValueTable& table, U8 codes) {
  const U8 end = hn::And(hn::Add(codes, byte_splat(8)), byte_splat(0x7F));
  const auto entry = [&](const ByteTable& bytes, U8 middle) LOWCAST_INLINE_LAMBDA {
    return hn::IfThenElse(greater(byte_splat(16), end), lookup<16>(bytes.ends.data(), end),
                          lookup<16>(bytes.middle.data(), middle));
  };
  const U8 high = entry(table.high, hn::ShiftRight<kHighByteShift>(codes));
  return {entry(table.low, codes), hn::OrAnd(high, codes, byte_splat(0x80))};
}

/// The code is bfloat16's exponent field. Codes 0 and 255 also need the fraction's top bit.
HWY_INLINE Halves expand_powers_of_two(const ValueTable& /*table*/, U8 codes) {
  const auto at_an_end = hn::Or(hn::Eq(codes, hn::Zero(kU8)), hn::Eq(codes, byte_splat(255)));
  return {hn::Or(hn::ShiftLeft<7>(codes), hn::IfThenElseZero(at_an_end, byte_splat(0x40))),
          hn::ShiftRight<1>(codes)};
}

/// Interleaving works within 16 bytes at a time, so runs of four codes are first dealt out to where
/// it will find them.
constexpr std::array<int32_t, kFloats> kRunOrder = [] {
  std::array<int32_t, kFloats> order{};
  for (int32_t run = 0; run < kFloats; ++run) order[run] = run % 4 * (kFloats / 4) + run / 4;
  return order;
}();

template <auto kExpand, bool kPacked = false>
struct CodeReader {
  const std::byte* row;
  const ValueTable& table;

  HWY_INLINE Block block(int64_t i) const {
    const auto order = hn::SetTableIndices(kI32, kRunOrder.data());
    const auto [low, high] =
        kExpand(table, hn::BitCast(kU8, hn::TableLookupLanes(hn::BitCast(kI32, codes(i)), order)));
    const U16 first = hn::BitCast(kU16, hn::InterleaveLower(kU8, low, high));
    const U16 second = hn::BitCast(kU16, hn::InterleaveUpper(kU8, low, high));
    return interleave_with_zeros(first, second);
  }

  template <DType kTo>
  HWY_INLINE Block unscaled(int64_t i) const {
    return block(i);
  }

  HWY_INLINE U8 codes(int64_t i) const {
    const std::byte* from = row + (kPacked ? i >> 1 : i);
    prefetch_in_order<1>(from);
    if constexpr (!kPacked) return load(kU8, from);
    const U16 pairs = hn::PromoteTo(kU16, load(hn::Half<hn::ScalableTag<uint8_t>>(), from));
    return hn::BitCast(kU8, hn::Or(pairs, hn::ShiftLeft<4>(pairs)));
  }
};

void decode_long_row(const FormatRow& format, const std::byte* codes, int64_t n,
                     const Rescaling& rescaling, Stores stores, Sink out) {
  const ValueTable& table = kValueTables[static_cast<size_t>(format.format)];
  const auto read = [&](const auto& reader) { convert_row(reader, n, rescaling, stores, out); };
  if (format.packed()) return read(CodeReader<expand_nibbles, true>{codes, table});
  if (format.family == Family::PowerOfTwo)
    return read(CodeReader<expand_powers_of_two>{codes, table});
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

  // Interleaving takes eight codes from each 16 bytes.
  static constexpr std::array<int64_t, 8> kEights{0, 4, 1, 5, 2, 6, 3, 7};
  const hn::ScalableTag<int64_t> d;
  const auto order = hn::SetTableIndices(d, kEights.data());
  const Stores stores = stores_for(stream, out.data, 2 * n);
  for (const int64_t i : Blocks(n)) {
    prefetch_in_order<1>(codes + i);
    const U8 index = hn::BitCast(kU8, hn::TableLookupLanes(load(d, codes + i), order));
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
