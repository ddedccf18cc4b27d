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

/// Merges a vector of kType's keys into as many keys of float32, by `pick`.
template <DType kType, bool kMagnitudes, class Keys, class Pick>
HWY_INLINE void merge_keys(Keys keys, int32_t* into, Pick pick) {
  if constexpr (size_of(kType) != 2) {
    store(pick(load(kI32, into), keys), into);
  } else {
    // A key's key is the value's own bits.
    alignas(64) std::array<std::byte, kBytes> values;
    store(kMagnitudes ? keys : keys_of<false>(keys), values.data());
#pragma GCC unroll 2
    for (int64_t i = 0; i < 2 * kFloats; i += kFloats) {
      const I32 bits = as_bits(load_floats<kType>(kF32, &values[2 * i]));
      store(pick(load(kI32, into + i), kMagnitudes ? bits : keys_of<false>(bits)), into + i);
    }
  }
}

/// For rows of at least one vector. Merging an element twice does no harm.
template <DType kType, bool kMagnitudes, int64_t kRows>
HWY_NOINLINE void widen_each(const Stack x, int64_t n, Source ahead, int32_t* min_keys,
                             int32_t* max_keys) {
  constexpr int64_t kLanes = hn::MaxLanes(KeyTag<kType>());
  const int64_t ahead_size = size_of(ahead.dtype);
  for (const int64_t i : Steps<kLanes>(n)) {
    auto least = load_keys<kType, kMagnitudes>(x.first.data, i);
    auto greatest = least;
#pragma GCC unroll 4
    for (int64_t row = 0; row < kRows; ++row) {
      prefetch<kLanes * size_of(kType)>(ahead.data, (row * x.stride + i) * ahead_size);
      const auto keys = load_keys<kType, kMagnitudes>(x.first.data, row * x.stride + i);
      least = hn::Min(least, keys);
      greatest = hn::Max(greatest, keys);
    }
    if constexpr (!kMagnitudes) {
      merge_keys<kType, false>(least, min_keys + i,
                               [](I32 a, I32 b) LOWCAST_INLINE_LAMBDA { return hn::Min(a, b); });
    }
    merge_keys<kType, kMagnitudes>(
        greatest, max_keys + i, [](I32 a, I32 b) LOWCAST_INLINE_LAMBDA { return hn::Max(a, b); });
  }
}

template <int64_t kRows>
void widen_rows(const Stack& x, int64_t n, bool magnitudes, Source ahead, int32_t* min_keys,
                int32_t* max_keys) {
  with_float_dtype(x.first.dtype, [&]<DType kType>() {
    (magnitudes ? widen_each<kType, true, kRows>
                : widen_each<kType, false, kRows>)(x, n, ahead, min_keys, max_keys);
  });
}

bool fills_a_vector(DType dtype, int64_t n) {
  return n * std::min<int64_t>(size_of(dtype), 4) >= kBytes;
}

}  // namespace

Range range(Source x, int64_t n, bool magnitudes) {
  Range result;
  if (!fills_a_vector(x.dtype, n)) {
    for (int64_t i = 0; i < n; ++i) result.merge(range_of_one(x[i], magnitudes));
    return result;
  }
  with_float_dtype(x.dtype, [&]<DType kType>() {
    result = magnitudes ? find_range<kType, true>(x.data, n) : find_range<kType, false>(x.data, n);
  });
  return result;
}

void widen_ranges(const Stack& x, int64_t n, bool magnitudes, Source ahead, int32_t* min_keys,
                  int32_t* max_keys) {
  const bool is_wide = fills_a_vector(x.first.dtype, n);
  if (is_wide && x.rows == kStackRows) {
    return widen_rows<kStackRows>(x, n, magnitudes, ahead, min_keys, max_keys);
  }
  for (int64_t row = 0; row < x.rows; ++row) {
    if (is_wide) {
      widen_rows<1>({x.row(row)}, n, magnitudes, ahead + row * x.stride, min_keys, max_keys);
      continue;
    }
    for (int64_t i = 0; i < n; ++i) {
      const Range one = range_of_one(x.row(row)[i], magnitudes);
      if (!magnitudes) min_keys[i] = std::min(min_keys[i], one.min_key);
      max_keys[i] = std::max(max_keys[i], one.max_key);
    }
  }
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
