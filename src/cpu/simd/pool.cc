// Sums of small windows, with the vectors along whatever is long and contiguous.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/pool.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// How many bytes ahead to fetch data that is read in order.
constexpr int64_t kAhead = 4096;

constexpr int64_t kShortRow = 64;

template <class Body>
HWY_INLINE void with_pool_dtype(DType dtype, Body body) {
  using enum DType;
  with_dtype<Float32, BFloat16, Float16, UInt8, Int8, Float64>(dtype, body);
}

template <DType kType>
HWY_NOINLINE F32 load_last(const std::byte* from, const std::byte* end) {
  Padding padding;
  return load_floats<kType>(kF32, padding.hold(from, end - from));
}

/// Lanes past the window hold whatever follows it in the tensor.
template <DType kType>
HWY_INLINE F32 load_before(const std::byte* from, const std::byte* end) {
  if (HWY_UNLIKELY(end - from < kFloats * size_of(kType))) return load_last<kType>(from, end);
  return load_floats<kType>(kF32, from);
}

/// Some of a patch's pixels, which are added in one pass along the channels.
struct Sweep {
  std::span<const std::byte* const> pixels;
  int64_t ahead;   ///< How many bytes on the next sweep lies.
  bool continues;  ///< Whether earlier sweeps left sums in the output.
  float divisor;
};

template <DType kType>
HWY_INLINE void add_sweep(const Sweep sweep, int64_t n, const std::byte* end, float* out) {
  constexpr int64_t kSize = size_of(kType);
  // Dividing by a power of two, as for 2x2 windows, is multiplying by its inverse.
  const bool multiplies = (bits_of(sweep.divisor) & kFractionMask) == 0;
  const Block factor = splat_block(multiplies ? 1 / sweep.divisor : sweep.divisor);

  int64_t i = 0;
  for (; i + kBlock <= n; i += kBlock) {
    Block sum =
        sweep.continues ? load_block<DType::Float32>(Source::of(out).data, i) : splat_block(0);
    for (const std::byte* pixel : sweep.pixels) {
      prefetch<kBlock * kSize>(pixel + i * kSize, sweep.ahead);
      sum = add(sum, load_block<kType>(pixel, i));
    }
    store_floats(multiplies ? multiply(sum, factor) : divide(sum, factor), out + i);
  }
  for (; i < n; i += kFloats) {
    F32 sum = sweep.continues ? load(kF32, out + i) : hn::Zero(kF32);
    for (const std::byte* pixel : sweep.pixels) {
      prefetch<1>(pixel + i * kSize, sweep.ahead);
      sum = hn::Add(sum, load_before<kType>(pixel + i * kSize, end));
    }
    store(multiplies ? hn::Mul(sum, factor.a) : hn::Div(sum, factor.a), out + i);
  }
}

/// With many channels each pixel is a stream of its own, often in the same cache set, and memory
/// serves only a few such well. The order of the additions is the same with any sweeps.
template <DType kType>
HWY_NOINLINE void sum_patches_of(const std::byte* x, const Patch patch, int64_t n, float divisor,
                                 int64_t ahead, const std::byte* end, float* out) {
  constexpr int64_t kSize = size_of(kType);
  std::array<const std::byte*, kLargestPatch> pixels;
  int64_t count = 0;
  for (int64_t row = 0; row < patch.rows; ++row) {
    for (int64_t column = 0; column < patch.columns; ++column) {
      pixels[count++] = x + (row * patch.row_stride + column * patch.column_stride) * kSize;
    }
  }
  const int64_t per_sweep = n * kSize < 256 ? count : 4;
  for (int64_t first = 0; first < count; first += per_sweep) {
    const bool is_last = first + per_sweep >= count;
    const std::byte* following = is_last ? x + ahead * kSize : pixels[first + per_sweep];
    const int64_t next = std::max<int64_t>(following - pixels[first], kAhead / 2);
    add_sweep<kType>({{&pixels[first], static_cast<size_t>(std::min(per_sweep, count - first))},
                      next,
                      first > 0,
                      is_last ? divisor : 1},
                     n, end, out);
  }
}

/// Adds neighbouring lanes. The sums of `a` fill the lower half.
HWY_INLINE F32 add_pairs(F32 a, F32 b) {
  return hn::Add(hn::ConcatEven(kF32, b, a), hn::ConcatOdd(kF32, b, a));
}

/// A vector whose lanes add up to a patch with contiguous rows.
template <DType kType>
HWY_INLINE F32 lane_sums(const std::byte* x, const Patch& patch, const std::byte* end) {
  constexpr int64_t kSize = size_of(kType);
  const auto in_tail = hn::FirstN(kF32, patch.columns % kFloats);
  const bool has_blocks = patch.columns >= kShortRow;
  F32 sum = hn::Zero(kF32);
  for (int64_t row = 0; row < patch.rows; ++row) {
    const std::byte* from = x + row * patch.row_stride * kSize;
    int64_t i = 0;
    for (; has_blocks && i + kBlock <= patch.columns; i += kBlock) {
      patch.rows == 1 ? prefetch_in_order<kBlock * kSize>(from + i * kSize)
                      : prefetch<kBlock * kSize>(from + i * kSize, kAhead);
      const Block block = load_block<kType>(from, i);
      sum = hn::Add(sum, hn::Add(hn::Add(block.a, block.b), hn::Add(block.c, block.d)));
    }
    for (; i + kFloats <= patch.columns; i += kFloats) {
      prefetch<1>(from + i * kSize, kAhead);
      sum = hn::Add(sum, load_floats<kType>(kF32, from + i * kSize));
    }
    if (i < patch.columns) {
      sum = hn::Add(sum, hn::IfThenElseZero(in_tail, load_before<kType>(from + i * kSize, end)));
    }
  }
  return sum;
}

/// `lane_sums` of a vector's worth of runs shorter than kShortRow, with no loop for each.
template <DType kType>
HWY_INLINE void short_lane_sums(const std::byte* x, int64_t length, int64_t stride, F32* sums) {
  constexpr int64_t kSize = size_of(kType);
  for (int64_t at = 0; at < kFloats * stride * kSize; at += 64) prefetch<1>(x, at + kAhead);
  F32 own[kFloats];
#pragma GCC unroll 16
  for (int64_t run = 0; run < kFloats; ++run) own[run] = hn::Zero(kF32);
  int64_t i = 0;
  for (; i + kFloats < length; i += kFloats) {
#pragma GCC unroll 16
    for (int64_t run = 0; run < kFloats; ++run) {
      own[run] = hn::Add(own[run], load_floats<kType>(kF32, x + (run * stride + i) * kSize));
    }
  }
  const auto inside = hn::FirstN(kF32, length - i);
#pragma GCC unroll 16
  for (int64_t run = 0; run < kFloats; ++run) {
    const F32 last = load_floats<kType>(kF32, x + (run * stride + i) * kSize);
    sums[run] = hn::Add(own[run], hn::IfThenElseZero(inside, last));
  }
}

/// A vector's worth of patches share their last steps. Those of a single one add in the same order,
/// so it does not matter how threads share the patches.
template <DType kType>
HWY_NOINLINE void sum_runs_of(const std::byte* x, const Patch patch, int64_t n, int64_t stride,
                              float divisor, const std::byte* end, float* out) {
  for (int64_t first = 0; first < n;) {
    const int64_t count = n - first >= kFloats ? kFloats : 1;
    F32 sums[kFloats];
    const std::byte* from = x + first * stride * size_of(kType);
    const bool are_short = patch.rows == 1 && patch.columns < kShortRow;
    if (count > 1 && are_short && (count * stride + kBlock) * size_of(kType) <= end - from) {
      short_lane_sums<kType>(from, patch.columns, stride, sums);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        sums[i] = lane_sums<kType>(from + i * stride * size_of(kType), patch, end);
      }
    }
#pragma GCC unroll 4
    for (int64_t pairs = kFloats / 2; pairs > 0; pairs /= 2) {
      if (count == 1) {
        sums[0] = add_pairs(sums[0], sums[0]);
        continue;
      }
#pragma GCC unroll 8
      for (int64_t i = 0; i < pairs; ++i) sums[i] = add_pairs(sums[2 * i], sums[2 * i + 1]);
    }
    store(hn::Div(sums[0], hn::Set(kF32, divisor)), out + first);
    first += count;
  }
}

HWY_INLINE F32 pick(F32 from, I32 lanes) {
  return hn::TableLookupLanes(from, hn::IndicesFromVec(kF32, lanes));
}

/// Adds a group's rows as they lie, and then each window's columns, picked into its own lane. With
/// kSmall, windows have two or three rows and columns, and no vector reaches `end`.
template <DType kType, bool kSmall>
HWY_INLINE F32 group_sums(const std::byte* from, int64_t height, int64_t row_bytes,
                          const WindowGroup& group, const std::byte* end) {
  const auto load_row = [&](int64_t row) LOWCAST_INLINE_LAMBDA {
    const std::byte* at = from + row * row_bytes;
    prefetch<1>(at, kAhead);
    return kSmall ? load_floats<kType>(kF32, at) : load_before<kType>(at, end);
  };
  F32 columns = load_row(0);
  if constexpr (kSmall) {
    columns = hn::Add(columns, load_row(1));
    if (height == 3) columns = hn::Add(columns, load_row(2));
  } else {
    for (int64_t row = 1; row < height; ++row) columns = hn::Add(columns, load_row(row));
  }

  const I32 last = load(kI32, group.last_lanes.data());
  I32 lanes = load(kI32, group.first_lanes.data());
  // Like every other sum it starts from +0, so that the mean of -0 is +0.
  F32 sum = hn::Add(hn::Zero(kF32), pick(columns, lanes));
  for (int32_t column = 1; column < (kSmall ? 2 : group.least_width); ++column) {
    lanes = hn::Add(lanes, hn::Set(kI32, 1));
    sum = hn::Add(sum, pick(columns, lanes));
  }
  const auto is_wider = hn::RebindMask(kF32, hn::Lt(lanes, last));
  return hn::IfThenElse(is_wider, hn::Add(sum, pick(columns, last)), sum);
}

template <DType kType, bool kSmall>
HWY_NOINLINE void mean_windows_of(const std::byte* x, std::span<const RowWindow> rows,
                                  int64_t row_stride, std::span<const WindowGroup> groups,
                                  bool averages, const std::byte* end, float* out) {
  constexpr int64_t kSize = size_of(kType);
  for (const auto [offset, height] : rows) {
    const F32 heights = hn::Set(kF32, static_cast<float>(height));
    for (const WindowGroup& group : groups) {
      const std::byte* from = x + (offset + group.first_column) * kSize;
      const F32 sums = group_sums<kType, kSmall>(from, height, row_stride * kSize, group, end);
      store(averages ? hn::Div(sums, hn::Mul(load(kF32, group.widths.data()), heights)) : sums,
            out);
      out += group.count;
    }
  }
}

bool are_small(Source x, std::span<const RowWindow> rows, int64_t row_stride,
               std::span<const WindowGroup> groups, const std::byte* end) {
  int64_t odd_heights = 0;
  for (const RowWindow& row : rows) odd_heights |= (row.height - 2) >> 1;
  const int64_t last_row = rows.back().offset + (rows.back().height - 1) * row_stride;
  const int64_t reach = last_row + groups.back().first_column + kFloats;
  return odd_heights == 0 && reach * size_of(x.dtype) <= end - x.data &&
         std::ranges::all_of(groups,
                             [](const WindowGroup& group) { return group.least_width == 2; });
}

}  // namespace

static_assert(kFloats <= kMaxLanes);

void sum_patches(Source x, const Patch& patch, int64_t n, float divisor, int64_t ahead,
                 const std::byte* end, float* out) {
  with_pool_dtype(x.dtype, [&]<DType kType>() {
    sum_patches_of<kType>(x.data, patch, n, divisor, ahead, end, out);
  });
}

void sum_runs(Source x, const Patch& patch, int64_t n, int64_t stride, float divisor,
              const std::byte* end, float* out) {
  with_pool_dtype(x.dtype, [&]<DType kType>() {
    sum_runs_of<kType>(x.data, patch, n, stride, divisor, end, out);
  });
}

void mean_windows(Source x, std::span<const RowWindow> rows, int64_t row_stride,
                  std::span<const WindowGroup> groups, bool averages, const std::byte* end,
                  float* out) {
  const bool small = are_small(x, rows, row_stride, groups, end);
  with_pool_dtype(x.dtype, [&]<DType kType>() {
    (small ? mean_windows_of<kType, true>
           : mean_windows_of<kType, false>)(x.data, rows, row_stride, groups, averages, end, out);
  });
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
