// Encodes HiFloat8 with ties away from zero where a lookup in 128 bytes is one instruction. A
// magnitude's rank is its place among the format's magnitudes, so a carry needs no care.
#if defined(LOWCAST_HIFLOAT8_RANKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_HIFLOAT8_RANKS_INL_H
#undef LOWCAST_HIFLOAT8_RANKS_INL_H
#else
#define LOWCAST_HIFLOAT8_RANKS_INL_H
#endif

#include <array>

#include "cpu/simd/hifloat8-inl.h"
#include "cpu/simd/lookup-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_AVX3_DL

/// Binade 0 is all that rounds to zero, and the last is all that overflows.
struct alignas(64) RankTables {
  static constexpr int kBelowBinades = hifloat8::kZeroExponent - 1;
  static constexpr int kLastBinade = hifloat8::kMaxExponent + 1 - kBelowBinades;
  static constexpr int kInfRank = 127;

  std::array<uint8_t, 64> first_rank;
  /// Where the binade's 16 entries of `steps` begin. The first 16 are zeros.
  std::array<uint8_t, 64> first_step;
  /// How far above the binade's first rank a value lands, by its fraction's first four bits.
  std::array<uint8_t, 128> steps;
  std::array<uint8_t, 128> codes;
  /// From two vectors of floats, in packed order: eight top bytes, and then the eight next ones.
  std::array<uint8_t, 64> tops;
};

inline constexpr RankTables kRankTables = [] {
  RankTables tables{};
  int rank = tables.first_rank[1] = 1;
  for (int binade = 2; binade < RankTables::kLastBinade; ++binade) {
    const int exponent = binade + RankTables::kBelowBinades;
    const int width = hifloat8::mantissa_bits(exponent);
    const int first_step = tables.first_step[binade] = 16 * (width + 1);
    tables.first_rank[binade] = rank;
    for (int i = 0; i < 16; ++i) tables.steps[first_step + i] = (i + (8 >> width)) >> (4 - width);
    for (int i = 0; i < 1 << width; ++i) tables.codes[rank++] = hifloat8::power_code(exponent) + i;
  }
  tables.first_rank[RankTables::kLastBinade] = RankTables::kInfRank;
  for (int i = 0; i < 64; ++i) {
    tables.tops[i] = i / 4 % 2 * 64 + i / 16 * 16 + i % 4 * 4 + 3 - i / 8 % 2;
  }
  return tables;
}();
static_assert(kRankTables.codes[RankTables::kInfRank] == hifloat8::kInfCode);

template <>
class HiFloatEncoder<Rounding::Round> {
 public:
  HWY_INLINE explicit HiFloatEncoder(const Encoding& encoding)
      : last_rank_(byte_splat(RankTables::kInfRank - (encoding.saturate ? 1 : 0))) {}

  static HWY_INLINE U8 nan_codes(const Block& /*x*/) { return byte_splat(hifloat8::kNaNCode); }

  HWY_INLINE U8 operator()(const Block& x) const {
    const hn::ScalableTag<uint64_t> eights;
    const auto tops = [](F32 a, F32 b) LOWCAST_INLINE_LAMBDA {
      return hn::Vec<decltype(eights)>{_mm512_permutex2var_epi8(
          as_bits(a).raw, load(kU8, kRankTables.tops.data()).raw, as_bits(b).raw)};
    };
    const U8 top = hn::BitCast(kU8, hn::InterleaveLower(eights, tops(x.a, x.b), tops(x.c, x.d)));
    const U8 next = hn::BitCast(kU8, hn::InterleaveUpper(eights, tops(x.a, x.b), tops(x.c, x.d)));

    const U8 exponent = hn::OrAnd(hn::Add(top, top), shifted<7>(next), byte_splat(1));
    const U8 binade =
        hn::Min(hn::SaturatedSub(exponent, byte_splat(kExponentBias + RankTables::kBelowBinades)),
                byte_splat(RankTables::kLastBinade));
    const U8 step = hn::OrAnd(lookup<64>(kRankTables.first_step.data(), binade), shifted<3>(next),
                              byte_splat(15));
    const U8 rank = hn::Add(lookup<64>(kRankTables.first_rank.data(), binade),
                            lookup<128>(kRankTables.steps.data(), step));
    return with_hifloat8_signs(lookup<128>(kRankTables.codes.data(), hn::Min(rank, last_rank_)),
                               top);
  }

 private:
  /// A neighbour's bits come in at the top.
  template <int kBits>
  static HWY_INLINE U8 shifted(U8 bytes) {
    return hn::BitCast(kU8, hn::ShiftRight<kBits>(hn::BitCast(kU16, bytes)));
  }

  U8 last_rank_;
};

#endif

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
