// Least and greatest values.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/range.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/keys-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// A row this long comes from memory, and nobody has fetched it.
constexpr int64_t kLongRow = 1 << 18;

/// For a row of at least one vector.
template <DType kType, bool kMagnitudes>
HWY_NOINLINE Range find_range(const std::byte* x, int64_t n) {
  const KeyTag<kType> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  // Starting from the last vector covers the row's tail.
  auto least = load_keys<kType, kMagnitudes>(x, n - kLanes);
  auto greatest = least;
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    if (n >= kLongRow) prefetch_in_order<4 * kLanes * size_of(kType)>(x + i * size_of(kType));
    const auto a = load_keys<kType, kMagnitudes>(x, i);
    const auto b = load_keys<kType, kMagnitudes>(x, i + kLanes);
    const auto c = load_keys<kType, kMagnitudes>(x, i + 2 * kLanes);
    const auto e = load_keys<kType, kMagnitudes>(x, i + 3 * kLanes);
    least = hn::Min(least, hn::Min(hn::Min(a, b), hn::Min(c, e)));
    greatest = hn::Max(greatest, hn::Max(hn::Max(a, b), hn::Max(c, e)));
  }
  for (; i + kLanes < n; i += kLanes) {
    const auto a = load_keys<kType, kMagnitudes>(x, i);
    least = hn::Min(least, a);
    greatest = hn::Max(greatest, a);
  }
  return {kMagnitudes ? 0 : float32_key<kType>(hn::GetLane(hn::MinOfLanes(d, least))),
          float32_key<kType>(hn::GetLane(hn::MaxOfLanes(d, greatest)))};
}

Range range_of_one(float value, bool magnitudes) {
  return magnitudes ? Range{0, Range::of(std::abs(value)).max_key} : Range::of(value);
}

/// For a row of at least one vector. Merging an element twice does no harm.
template <DType kType, bool kMagnitudes>
HWY_NOINLINE void widen_each(const std::byte* x, int64_t n, Source ahead, int32_t* min_keys,
                             int32_t* max_keys) {
  const int64_t ahead_step = size_of(ahead.dtype);
  const auto widen = [&](int64_t i) LOWCAST_INLINE_LAMBDA {
    const I32 keys =
        keys_of<kMagnitudes>(as_bits(load_floats<kType>(kF32, x + i * size_of(kType))));
    if constexpr (!kMagnitudes) store(hn::Min(load(kI32, min_keys + i), keys), min_keys + i);
    store(hn::Max(load(kI32, max_keys + i), keys), max_keys + i);
  };
  int64_t i = 0;
  for (; i + kBlock <= n; i += kBlock) {
    prefetch<kBlock * size_of(kType)>(ahead.data, i * ahead_step);
#pragma GCC unroll 4
    for (int64_t at = 0; at < kBlock; at += kFloats) widen(i + at);
  }
  for (; i < n; i += kFloats) widen(std::min(i, n - kFloats));
}

}  // namespace

Range range(Source x, int64_t n, bool magnitudes) {
  Range result;
  if (n * std::min<int64_t>(size_of(x.dtype), 4) < kBytes) {
    for (int64_t i = 0; i < n; ++i) result.merge(range_of_one(x[i], magnitudes));
    return result;
  }
  with_float_dtype(x.dtype, [&]<DType kType>() {
    result = magnitudes ? find_range<kType, true>(x.data, n) : find_range<kType, false>(x.data, n);
  });
  return result;
}

void widen_ranges(Source x, int64_t n, bool magnitudes, Source ahead, int32_t* min_keys,
                  int32_t* max_keys) {
  if (n < kFloats) {
    for (int64_t i = 0; i < n; ++i) {
      const Range one = range_of_one(x[i], magnitudes);
      if (!magnitudes) min_keys[i] = std::min(min_keys[i], one.min_key);
      max_keys[i] = std::max(max_keys[i], one.max_key);
    }
    return;
  }
  with_float_dtype(x.dtype, [&]<DType kType>() {
    (magnitudes ? widen_each<kType, true> : widen_each<kType, false>)(x.data, n, ahead, min_keys,
                                                                      max_keys);
  });
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
