// Reads codes as floats. Every value of a format of 8 bits or fewer is a bfloat16, so tables that
// are made from the scalar codec expand the codes exactly.
#if defined(LOWCAST_CODE_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_CODE_READER_INL_H
#undef LOWCAST_CODE_READER_INL_H
#else
#define LOWCAST_CODE_READER_INL_H
#endif

#include <array>

#include "cpu/simd/blocks-inl.h"
#include "cpu/simd/lookup-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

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

inline constexpr auto kValueTables = [] {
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
inline constexpr std::array<int32_t, kFloats> kRunOrder = [] {
  std::array<int32_t, kFloats> order{};
  for (int32_t run = 0; run < kFloats; ++run) order[run] = run % 4 * (kFloats / 4) + run / 4;
  return order;
}();

/// The same for 16-bit values, which take one interleaving, of eight codes from each 16 bytes.
inline constexpr std::array<int32_t, kFloats> kHalvesOrder = [] {
  std::array<int32_t, kFloats> order{};
  for (int32_t run = 0; run < kFloats; ++run) {
    order[run] = run / 2 % 2 * (kFloats / 2) + run / 4 * 2 + run % 2;
  }
  return order;
}();

HWY_INLINE U8 deal(U8 codes, const std::array<int32_t, kFloats>& runs) {
  const auto order = hn::SetTableIndices(kI32, runs.data());
  return hn::BitCast(kU8, hn::TableLookupLanes(hn::BitCast(kI32, codes), order));
}

template <auto kExpand, bool kPacked = false>
struct CodeReader {
  const std::byte* row;
  const ValueTable& table;

  HWY_INLINE Block block(int64_t i) const {
    const auto [low, high] = kExpand(table, deal(codes(i), kRunOrder));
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

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
