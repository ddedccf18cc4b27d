// Integer keys that sort as floats do. 16-bit floats are compared as they lie, twice as many at
// once.
#if defined(LOWCAST_KEYS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_KEYS_INL_H
#undef LOWCAST_KEYS_INL_H
#else
#define LOWCAST_KEYS_INL_H
#endif

#include "cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

template <DType kType>
using KeyTag = hn::ScalableTag<std::conditional_t<size_of(kType) == 2, int16_t, int32_t>>;

template <bool kMagnitudes, class V>
HWY_INLINE V keys_of(V bits) {
  const V magnitude_mask = hn::Set(hn::DFromV<V>(), hwy::LimitsMax<hn::TFromV<V>>());
  if constexpr (kMagnitudes) return hn::And(bits, magnitude_mask);
  return hn::Xor(bits, hn::And(hn::BroadcastSignBit(bits), magnitude_mask));
}

template <DType kType>
HWY_INLINE auto load_bits(const std::byte* row, int64_t i) {
  const std::byte* from = row + i * size_of(kType);
  if constexpr (kType == DType::Float64) {
    return as_bits(load_floats<kType>(kF32, from));
  } else {
    return load(KeyTag<kType>(), from);
  }
}

template <DType kType, bool kMagnitudes>
HWY_INLINE auto load_keys(const std::byte* row, int64_t i) {
  return keys_of<kMagnitudes>(load_bits<kType>(row, i));
}

/// The order key of the same value as a float32.
template <DType kType, class Key>
int32_t float32_key(Key key) {
  if constexpr (sizeof(Key) == 4) return key;
  const Key bits = order_key(key);
  return Range::of(Source{reinterpret_cast<const std::byte*>(&bits), kType}[0]).min_key;
}

/// The greatest magnitude in some blocks.
template <DType kType>
class MagnitudeMeter {
 public:
  HWY_INLINE MagnitudeMeter() : greatest_(hn::Zero(KeyTag<kType>())) {}

  HWY_INLINE void add_block(const std::byte* row, int64_t i) {
    constexpr int64_t kLanes = hn::MaxLanes(KeyTag<kType>());
#pragma GCC unroll 2
    for (int64_t at = 0; at < kBlock; at += 2 * kLanes) {
      greatest_ = hn::Max(greatest_, hn::Max(load_keys<kType, true>(row, i + at),
                                             load_keys<kType, true>(row, i + at + kLanes)));
    }
  }

  HWY_INLINE Range range() const {
    return {0, float32_key<kType>(hn::GetLane(hn::MaxOfLanes(KeyTag<kType>(), greatest_)))};
  }

 private:
  hn::Vec<KeyTag<kType>> greatest_;
};

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
