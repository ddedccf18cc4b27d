// The greatest magnitude of many short blocks, and their scales.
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
template <DType kType, int64_t kRows>
class BlockReducer {
 public:
  HWY_INLINE BlockReducer(const Stack& x, int64_t blocks, int64_t length)
      : x_(x.first.data), stride_(x.stride), last_start_((blocks - 1) * length), length_(length) {}

  /// The float32 bits of the maxima of kFloats blocks. Those past the last repeat it.
  HWY_INLINE I32 maxima(int64_t first_block) const {
    const I32 words = hn::BitCast(kI32, reduce<kFloats>(first_block * length_));
    if constexpr (size_of(kType) != 2) return words;
    const I32 key = hn::Max(hn::ShiftRight<16>(words), hn::And(words, hn::Set(kI32, 0xFFFF)));
    return kType == DType::BFloat16 ? hn::ShiftLeft<16>(key) : as_bits(widen_float16(kF32, key));
  }

 private:
  using Keys = hn::Vec<KeyTag<kType>>;

  HWY_INLINE Keys column_maxima(int64_t column) const {
    Keys greatest = load_keys<kType, true>(x_, column);
#pragma GCC unroll 4
    for (int64_t row = 1; row < kRows; ++row) {
      greatest = hn::Max(greatest, load_keys<kType, true>(x_, row * stride_ + column));
    }
    return greatest;
  }

  /// kCount blocks side by side in one vector. Each merge halves the 32-bit words that a block has.
  template <int64_t kCount>
  HWY_INLINE Keys reduce(int64_t start) const {
    const KeyTag<kType> d;
    if constexpr (kCount == 1) {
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
};

template <DType kType, int64_t kRows>
HWY_INLINE void widen_maxima(const BlockReducer<kType, kRows>& reducer, int64_t blocks,
                             int32_t* amax_bits) {
  for (int64_t i = 0; i < blocks; i += kFloats) {
    const auto is_block = hn::FirstN(kI32, std::min(kFloats, blocks - i));
    store(hn::Max(load(kI32, amax_bits + i), hn::IfThenElseZero(is_block, reducer.maxima(i))),
          amax_bits + i);
  }
}

template <DType kType>
HWY_NOINLINE void widen_block_amax_of(const Stack x, int64_t blocks, int64_t length,
                                      int32_t* amax_bits) {
  if (x.rows == kStackRows) {
    return widen_maxima<kType, kStackRows>({x, blocks, length}, blocks, amax_bits);
  }
  for (int64_t row = 0; row < x.rows; ++row) {
    // With MX's length as a constant, no loop is left inside the tree.
    if (length == kLeastRun) {
      widen_maxima<kType, 1>({{x.row(row)}, blocks, kLeastRun}, blocks, amax_bits);
    } else {
      widen_maxima<kType, 1>({{x.row(row)}, blocks, length}, blocks, amax_bits);
    }
  }
}

}  // namespace

void widen_block_amax(const Stack& x, int64_t blocks, int64_t length, int32_t* amax_bits) {
  with_float_dtype(x.first.dtype, [&]<DType kType>() {
    widen_block_amax_of<kType>(x, blocks, length, amax_bits);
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
