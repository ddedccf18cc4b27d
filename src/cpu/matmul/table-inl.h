// Gathers an instruction set's kernels. It includes this once, after its primitives.

#include "cpu/matmul/float_tiles-inl.h"
#include "cpu/matmul/integer_tiles-inl.h"
#include "cpu/matmul/plain_rows-inl.h"

template <class Tiles, int kTokens, bool kPairs = false>
constexpr TileKernels tiles_of() {
  TileKernels kernels{};
  if constexpr (kTokens > 1) kernels = tiles_of<Tiles, tile_size(kTokens - 1, kTokens), kPairs>();
  kernels.most_tokens = kTokens;
  kernels.by_tokens[kTokens] = Tiles::template multiply<kTokens>;
  if constexpr (kPairs) kernels.paired[kTokens] = Tiles::template multiply<kTokens, 2>;
  return kernels;
}

template <class Tiles, int kTokens, int kPanels, bool kPairs = false>
constexpr TileKernels with_a_wide_tile() {
  TileKernels kernels = tiles_of<Tiles, kTokens, kPairs>();
  kernels.wide = Tiles::template multiply<1, kPanels>;
  kernels.wide_panels = kPanels;
  return kernels;
}

template <class Tiles>
constexpr IntegerKernels kIntegers{
    Tiles::kArrangement,
    with_a_wide_tile<Tiles, kIntegerTile, std::min<int>(kIntegerTile, kMostPanels),
                     kVectors == 1>()};

template <class Choose>
IntegerKernels with_totals(Format format, bool has_zero_points, Choose choose) {
  using enum Format;
  using enum Totals;
  if (format == Float4E2M1FN) return choose.template operator()<Float4E2M1FN, Scaled>();
  if (has_zero_points) {
    return format == Int4 ? choose.template operator()<Int4, WithZeroPoints>()
                          : choose.template operator()<Int8, WithZeroPoints>();
  }
  return format == Int4 ? choose.template operator()<Int4, Scaled>()
                        : choose.template operator()<Int8, Scaled>();
}

inline IntegerKernels integers(Format format, bool has_zero_points, bool in_blocks) {
  return with_totals(format, has_zero_points, [&]<Format kFormat, Totals kTotals>() {
    constexpr bool kIsPacked = row_of(kFormat).packed();
    return in_blocks ? kIntegers<IntegerTiles<kFormat, DotFor<kIsPacked, true>, kTotals>>
                     : kIntegers<IntegerTiles<kFormat, DotFor<kIsPacked, false>, kTotals>>;
  });
}

template <Format kFormat, bool kHasZeroPoints = false,
          class Tiles = DecodingTiles<kFormat, kHasZeroPoints>>
constexpr FloatKernels kFloats{with_a_wide_tile<Tiles, 2, kMostPanels / kVectors>(), Tiles::expand};

inline FloatKernels floats(Format format, bool has_zero_points) {
  using enum Format;
  if (format == Int4) return has_zero_points ? kFloats<Int4, true> : kFloats<Int4>;
  if (format == Int8) return has_zero_points ? kFloats<Int8, true> : kFloats<Int8>;
  if (format == Float4E2M1FN) return kFloats<Float4E2M1FN>;
  return format == Float8E4M3FN ? kFloats<Float8E4M3FN> : kFloats<Float8E5M2>;
}

constexpr MatmulKernels kKernels{
    .integers = integers,
    .exact = kIntegers<IntegerTiles<Format::Int8, DotFor<false, false>, Totals::Exact>>,
    .floats = floats,
    .expanded = tiles_of<ExpandedTiles, kFloatTile>(),
    .dot_codes = dot_codes,
    .most_dot_tokens = 3,
    .dot_halves = dot_halves,
};
