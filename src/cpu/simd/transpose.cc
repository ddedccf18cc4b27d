// Transposition, in squares whose side is 16 bytes, since shuffles within those are the cheapest.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/transpose.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// Transposes each 16 bytes of the vectors as a square. Interleaving the first half of them with
/// the second, again and again, sorts the lanes by row.
template <int64_t kCount, class D>
HWY_INLINE void transpose_pieces(D d, hn::Vec<D> (&vectors)[kCount]) {
#pragma GCC unroll 4
  for (int64_t sorted = 1; sorted < kCount; sorted *= 2) {
    hn::Vec<D> mixed[kCount];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, vectors[i], vectors[i + kCount / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, vectors[i], vectors[i + kCount / 2]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kCount; ++i) vectors[i] = mixed[i];
  }
}

/// Stores each 16 bytes `step` after the last.
template <class V>
HWY_INLINE void scatter_pieces(V bytes, std::byte* to, int64_t step) {
  const hn::DFromV<V> d;
  if constexpr (hn::MaxLanes(d) == kPiece) {
    store(bytes, to);
  } else {
    const hn::Half<hn::DFromV<V>> half;
    scatter_pieces(hn::LowerHalf(half, bytes), to, step);
    scatter_pieces(hn::UpperHalf(half, bytes), to + hn::MaxLanes(half) / kPiece * step, step);
  }
}

/// Memory gives and takes a few lines in a row much faster than single ones. So a band of rows is
/// put together in the cache, from a few columns at a time.
template <class T>
HWY_NOINLINE void transpose_of(const Transposition tile, bool stream) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  constexpr int64_t kSide = kPiece / sizeof(T);
  constexpr int64_t kHeight = sizeof(T) == 1 ? kMostBandRows : kMostBandRows / 2;
  constexpr int64_t kColumnsAhead = std::max<int64_t>(kSide, 8);
  const int64_t row_bytes = tile.columns * sizeof(T);
  const Stores stores = stores_for(stream, tile.to, row_bytes | tile.row_step);

  for (int64_t next = 0; next < tile.rows; next += kHeight) {
    const int64_t first_row = std::min(next, tile.rows - kLanes);
    const int64_t height = std::min(kHeight, tile.rows - first_row);
    for (const int64_t column : Steps<kSide>(tile.columns)) {
      const int64_t ahead =
          column + kColumnsAhead < tile.columns
              ? kColumnsAhead * tile.column_step
              : (kColumnsAhead - tile.columns) * tile.column_step + kHeight * int64_t{sizeof(T)};
      for (const int64_t row : Steps<kLanes>(height)) {
        const std::byte* from =
            tile.from + column * tile.column_step + (first_row + row) * sizeof(T);
        hn::Vec<decltype(d)> vectors[kSide];
#pragma GCC unroll 16
        for (int64_t i = 0; i < kSide; ++i) {
          prefetch<1>(from + i * tile.column_step, ahead);
          vectors[i] = load(d, from + i * tile.column_step);
        }
        transpose_pieces(d, vectors);
#pragma GCC unroll 16
        for (int64_t i = 0; i < kSide; ++i) {
          scatter_pieces(hn::BitCast(kU8, vectors[i]),
                         tile.band + (row + i) * kBandPitch + column * sizeof(T),
                         kSide * kBandPitch);
        }
      }
    }
    for (int64_t row = 0; row < height; ++row) {
      std::byte* to = tile.to + (first_row + row) * tile.row_step;
      for (const int64_t at : Steps<kBytes>(row_bytes)) {
        store(load(kU8, tile.band + row * kBandPitch + at), to + at, stores);
      }
    }
  }
}

}  // namespace

void transpose(const Transposition& tile, int64_t element_bytes, bool stream) {
  if (element_bytes == 1) return transpose_of<uint8_t>(tile, stream);
  if (element_bytes == 2) return transpose_of<uint16_t>(tile, stream);
  if (element_bytes == 4) return transpose_of<uint32_t>(tile, stream);
  transpose_of<uint64_t>(tile, stream);
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
