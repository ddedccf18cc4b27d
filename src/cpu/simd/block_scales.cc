// The ranges of many short blocks, and their scales.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/block_scales.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/keys-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// Finds a vector's worth of block maxima at once. Reducing each block across its own lanes would
/// cost more than encoding it.
template <DType kType, int64_t kRows, bool kMagnitudes, bool kShort = false>
class BlockReducer {
 public:
  /// Without kMagnitudes, it finds the maxima of x, or of -x if that is `negated`, but at least 0.
  HWY_INLINE BlockReducer(const Stack& x, int64_t blocks, int64_t length, bool negated = false)
      : x_(x.first.data),
        stride_(x.stride),
        last_start_((blocks - kTogether) * length),
        length_(length),
        flip_(hn::Set(KeyTag<kType>(), negated ? hwy::LimitsMin<hn::TFromV<Keys>>() : 0)) {}

  /// The float32 bits of the maxima of kFloats blocks. Those past the last are of no use.
  HWY_INLINE I32 maxima(int64_t first_block) const {
    Keys keys = reduce<kFloats>(first_block * length_);
    if constexpr (!kMagnitudes) keys = hn::Max(keys, hn::Zero(KeyTag<kType>()));
    const I32 words = hn::BitCast(kI32, keys);
    if constexpr (size_of(kType) != 2) return words;
    const I32 key = hn::Max(hn::ShiftRight<16>(words), hn::And(words, hn::Set(kI32, 0xFFFF)));
    return kType == DType::BFloat16 ? hn::ShiftLeft<16>(key) : as_bits(widen_float16(kF32, key));
  }

 private:
  using Keys = hn::Vec<KeyTag<kType>>;

  /// How many blocks one load holds.
  static constexpr int64_t kTogether = kShort && hn::MaxLanes(KeyTag<kType>()) > kShortRun ? 2 : 1;

  HWY_INLINE Keys keys_at(int64_t i) const {
    if constexpr (kMagnitudes) return load_keys<kType, true>(x_, i);
    // As integers, floats that are not negative sort as they should, and above all others.
    return hn::Xor(load_bits<kType>(x_, i), flip_);
  }

  HWY_INLINE Keys column_maxima(int64_t column) const {
    Keys greatest = keys_at(column);
#pragma GCC unroll 4
    for (int64_t row = 1; row < kRows; ++row) {
      greatest = hn::Max(greatest, keys_at(row * stride_ + column));
    }
    return greatest;
  }

  /// kCount blocks side by side in one vector. Each merge halves the 32-bit words that a block has.
  template <int64_t kCount>
  HWY_INLINE Keys reduce(int64_t start) const {
    const KeyTag<kType> d;
    if constexpr (kCount == kTogether) {
      start = start < last_start_ ? start : last_start_;
      Keys greatest = column_maxima(start);
      for (int64_t i = hn::MaxLanes(d); i < length_; i += hn::MaxLanes(d)) {
        greatest = hn::Max(greatest, column_maxima(start + i));
      }
      return greatest;
    } else {
      const I32 low = hn::BitCast(kI32, reduce<kCount / 2>(start));
      const I32 high = hn::BitCast(kI32, reduce<kCount / 2>(start + kCount / 2 * length_));
      return hn::Max(hn::BitCast(d, hn::ConcatEven(kI32, high, low)),
                     hn::BitCast(d, hn::ConcatOdd(kI32, high, low)));
    }
  }

  const std::byte* x_;
  int64_t stride_;
  int64_t last_start_;
  int64_t length_;
  Keys flip_;
};

template <class Reducer>
HWY_INLINE void widen_maxima(const Reducer& reducer, int64_t blocks, int32_t* amax_bits) {
  for (int64_t i = 0; i < blocks; i += kFloats) {
    const auto is_block = hn::FirstN(kI32, std::min(kFloats, blocks - i));
    store(hn::Max(load(kI32, amax_bits + i), hn::IfThenElseZero(is_block, reducer.maxima(i))),
          amax_bits + i);
  }
}

template <DType kType>
HWY_NOINLINE void widen_block_amax(const Stack x, int64_t blocks, int64_t length,
                                   int32_t* amax_bits) {
  if (x.rows == kStackRows && length != kShortRun) {
    return widen_maxima(BlockReducer<kType, kStackRows, true>(x, blocks, length), blocks,
                        amax_bits);
  }
  using Reducer = BlockReducer<kType, 1, true>;
  for (int64_t row = 0; row < x.rows; ++row) {
    const Stack one{x.row(row)};
    // With NVFP4's or MX's length as a constant, no loop is left inside the tree.
    if (length == kShortRun) {
      widen_maxima(BlockReducer<kType, 1, true, true>(one, blocks, kShortRun), blocks, amax_bits);
    } else if (length == kLeastRun) {
      widen_maxima(Reducer(one, blocks, kLeastRun), blocks, amax_bits);
    } else {
      widen_maxima(Reducer(one, blocks, length), blocks, amax_bits);
    }
  }
}

/// Lowers each of `keys` to its block's least value if `negated`, and else raises it.
template <DType kType, bool kShort>
HWY_NOINLINE void widen_one_end(Source x, int64_t blocks, int64_t length, bool negated,
                                int32_t* keys) {
  const BlockReducer<kType, 1, false, kShort> reducer({x}, blocks, kShort ? kShortRun : length,
                                                      negated);
  // A negative float's key is the complement of its magnitude's bits.
  const I32 flip = hn::Set(kI32, negated ? -1 : 0);
  for (int64_t i = 0; i < blocks; i += kFloats) {
    const auto is_block = hn::FirstN(kI32, std::min(kFloats, blocks - i));
    const I32 found = hn::IfThenElseZero(is_block, reducer.maxima(i));
    store(hn::Xor(hn::Max(hn::Xor(load(kI32, keys + i), flip), found), flip), keys + i);
  }
}

}  // namespace

void widen_block_ranges(const Stack& x, int64_t blocks, int64_t length, int32_t* min_keys,
                        int32_t* max_keys) {
  with_float_dtype(x.first.dtype, [&]<DType kType>() {
    if (min_keys == nullptr) return widen_block_amax<kType>(x, blocks, length, max_keys);
    const auto widen =
        length == kShortRun ? widen_one_end<kType, true> : widen_one_end<kType, false>;
    for (int64_t row = 0; row < x.rows; ++row) {
      widen(x.row(row), blocks, length, /*negated=*/true, min_keys);
      widen(x.row(row), blocks, length, /*negated=*/false, max_keys);
    }
  });
}

void power_scales(const int32_t* amax_bits, int64_t n, const PowerRule& shared_rule,
                  float* multipliers, std::byte* codes) {
  // The compiler vectorises the scalar rule, given a fixed count and arrays that cannot overlap.
  const PowerRule rule = shared_rule;
  for (int64_t first = 0; first < n; first += kBlockSlack) {
    std::array<uint32_t, kBlockSlack> words;
    std::array<uint8_t, kBlockSlack> bytes;
    for (int64_t i = 0; i < kBlockSlack; ++i) words[i] = rule.code(amax_bits[first + i]);
    for (int64_t i = 0; i < kBlockSlack; ++i) {
      multipliers[first + i] = PowerRule::multiplier(words[i]);
      bytes[i] = static_cast<uint8_t>(words[i]);
    }
    std::memcpy(codes + first, bytes.data(), std::min(kBlockSlack, n - first));
  }
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
