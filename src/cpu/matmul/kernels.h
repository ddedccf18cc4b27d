// The kernels of the products, compiled once for each instruction set. They bring no threads and no
// memory. Each multiplies a tile, which is a few tokens, by part of a panel.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cpu/matmul/panels.h"
#include "cpu/simd/kernels.h"
#include "task/linear.h"

namespace lowcast::cpu::matmul {

/// The totals of a token are gathered for this many rows of the weight at a time.
inline constexpr int64_t kStripRows = 8 * kPanelRows;
/// The most tokens that pass over a strip of the weight together. Every size of tile divides it.
inline constexpr int64_t kBandTokens = 96;

/// Columns that share their scales. A step that a run ends within is in the next run too, and x is
/// 0 in the part of it that belongs to the other.
struct Run {
  int32_t first_step;
  int32_t steps;
  int32_t group;
  int32_t steps_before;  ///< Those of all the earlier runs.
  int32_t begin;
  int32_t end;
};

/// For integer sums a tile holds, for each run, one of these for each token. Then come the run's
/// steps, with 8 codes for each token. For float sums there are only steps, of 8 floats a token.
struct RunHeader {
  /// What a sum starts from, to make up for the weight's codes being unsigned. With zero points it
  /// is the sum of x's codes instead.
  int32_t start;
  float scale;
};

/// Codes that were taken out of a token, because the sum of two products would saturate.
struct Leftover {
  int32_t run;   ///< A token's list ends with one whose run is kNoRun.
  int32_t quad;  ///< Which four columns of the run's steps.
  int32_t codes;
};

inline constexpr int32_t kNoRun = INT32_MAX;

/// How an integer kernel wants x.
struct Arrangement {
  int32_t offset;      ///< What it finds added to each of the weight's codes.
  bool splits_parity;  ///< A step has its even columns first, as the low nibbles do.
  /// `start` is two int16: one for the first half of each four codes, and one for the second.
  bool starts_in_halves = false;
  bool needs_leftovers = false;
  /// The steps of a token that lie side by side. A run's headers take the room of as many, and only
  /// the last run may need zeros to make up a whole number of them.
  int32_t steps_together = 1;
};

struct Tile {
  const std::byte* codes;  ///< The panel's, from the first run's first step on.
  int64_t panel_bytes;
  int64_t panels;
  int64_t tokens;
  const Run* runs;  ///< All of the row's.
  int64_t first_run;
  int64_t end_run;
  /// Float32 [groups, 16], from the first run's group on.
  const std::byte* scales;
  int64_t scales_pitch;      ///< The bytes from one panel's to the next one's.
  const float* zero_points;  ///< Alike, and kScalesOfPanel apart.
  bool has_float_zero_points;
  const std::byte* x;  ///< From the first run on.
  const Leftover* leftovers;
  int64_t leftovers_pitch;
  /// The tiles of a band take turns to ask memory for the next panels, so that it is never idle.
  /// This one starts `share_at` bytes into their codes, and goes on by `share_of_step` in each
  /// step.
  int64_t share_at;
  int64_t share_of_step;
  std::byte* totals;  ///< Added to. Each token has kStripRows, of float32 or of int32.
};

inline constexpr int64_t kMostGroups = 128;
inline constexpr int64_t kMostPanels = 4;
inline constexpr int64_t kScalesOfPanel = kMostGroups * kPanelRows;

using TileKernel = void(const Tile& tile);

/// Kernels take tiles of `most` tokens, and of each smaller power of two. Those that take a whole
/// band take any number.
constexpr int64_t tile_size(int64_t tokens, int64_t most) {
  if (tokens >= most) return most;
  return most == kBandTokens ? tokens : static_cast<int64_t>(std::bit_floor<uint64_t>(tokens));
}

struct TileKernels {
  static constexpr int kMostTokens = 12;

  int64_t most_tokens;
  std::array<TileKernel*, kMostTokens + 1> by_tokens;
  /// The same by two panels, which share each load of x. Null unless there are registers enough.
  std::array<TileKernel*, kMostTokens + 1> paired;
  /// One token by several panels. Memory serves several streams faster than one, and their sums do
  /// not wait for each other. Kernels that take a band have only this one, for any panels.
  TileKernel* wide;
  int64_t wide_panels;

  bool take_bands() const { return most_tokens == kBandTokens; }
  int64_t panels_of_tile() const { return paired[1] != nullptr ? 2 : 1; }
  TileKernel* kernel_for(const Tile& tile) const {
    if (take_bands() || tile.panels > 2) return wide;
    if (tile.panels == 1) return by_tokens[tile.tokens];
    return panels_of_tile() == 2 ? paired[tile.tokens] : wide;
  }
};

struct IntegerKernels {
  Arrangement arrangement;
  TileKernels tiles;
};

struct FloatKernels {
  /// They decode the weight as they go, which pays for a token or two.
  TileKernels decoding;

  /// Writes the weight's values for the tile's runs: 16 for each column of each step.
  void (*expand)(const Tile& tile, float* values);
};

/// Rows of a matrix that is not packed.
struct PlainRows {
  const std::byte* first;
  int64_t pitch;  ///< In bytes.
  int64_t count;  ///< At least 1.
  int64_t columns;

  PlainRows part(int64_t row, int64_t most) const {
    return {first + row * pitch, pitch, std::min(count - row, most), columns};
  }
};

inline constexpr int64_t kPlainRows = 4;

/// A panel of 16 tokens has room for whole cache lines of each.
constexpr int64_t token_panel_bytes(int64_t columns) {
  return ceil_div(columns, 64) * 64 * kPanelRows;
}

/// Multiplies up to kStripRows of int8 as they lie by a band. Each token's sums are kStripRows
/// apart, and it may write those of whole panels of rows and of tokens.
using RowsKernel = void(const PlainRows& rows, const std::byte* x, int64_t tokens, int32_t* sums);

/// Its x is packed as a weight would be.
struct PlainRowsKernel {
  bool takes_signed_codes;
  RowsKernel* multiply;
};

struct MatmulKernels {
  /// With `in_blocks`, no run is longer than kActivationBlock, and no code of x is -128.
  IntegerKernels (*integers)(Format format, bool has_zero_points, bool in_blocks);
  /// For int8 codes with no scales, whose totals are int32.
  IntegerKernels exact;
  FloatKernels (*floats)(Format format, bool has_zero_points);
  /// Their `codes` are what `expand` wrote.
  TileKernels expanded;

  /// Its x is not packed either. Up to `most_dot_tokens`, packing would take longer than it saves.
  RowsKernel* dot_codes;
  int64_t most_dot_tokens;
  /// For up to kPlainRows and one token or two. It writes kPlainRows sums, kStripRows apart.
  void (*dot_halves)(const PlainRows& rows, DType dtype, const float* x, int64_t tokens,
                     float* sums);
  decltype(&fill_panels_from_columns) fill_from_columns = fill_panels_from_columns;
  const PlainRowsKernel* plain_rows = nullptr;  ///< Not every instruction set has one.
};

/// The columns that AMX multiplies at once, or kActivationBlock where x has a scale for each block.
inline constexpr int64_t kAmxDepth = 64;

/// What AMX does better, given several tokens. Runs must begin at multiples of its depth.
struct AmxKernels {
  IntegerKernels (*integers)(Format format, bool has_zero_points, bool in_blocks);
  IntegerKernels exact;
  PlainRowsKernel plain_rows;
};

// Each is null unless both the build and the processor have its instructions.
const AmxKernels* amx_kernels();
const MatmulKernels* avx512_vnni_kernels();
const MatmulKernels* avx2_kernels();
const MatmulKernels* neon_dot_kernels();
const MatmulKernels& portable_kernels();

/// The best that go with these row kernels.
const MatmulKernels& kernels_beside(const Kernels& rows);
/// Null if AMX does not go with them.
const AmxKernels* amx_beside(const Kernels& rows);

}  // namespace lowcast::cpu::matmul
