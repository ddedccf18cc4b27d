// The row primitives, compiled once for each instruction set. They bring no threads and no memory,
// take any length and any byte address, and touch nothing outside their rows.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "format/elements.h"
#include "lowcast/quantize.h"
#include "task/block_quant.h"
#include "task/epilogue.h"
#include "task/ifmr.h"
#include "task/range.h"
#include "task/sweep.h"

namespace lowcast {
struct Nvfp4Rule;
struct RangeRule;
struct SquareSums;
}  // namespace lowcast

namespace lowcast::cpu {

/// The fewest elements that one value of an Operand serves, if it serves several. Such runs have
/// loops of their own, since a vector of bytes or of 16-bit floats may span several.
inline constexpr int kShortRunBits = 4;
inline constexpr int64_t kShortRun = 1 << kShortRunBits;
/// The fewest elements in any other run.
inline constexpr int64_t kLeastRun = 32;
inline constexpr int64_t kLongestRun = 512;

/// One value for a whole row, or an array of them.
template <class T>
struct Operand {
  T value{};
  const std::byte* each = nullptr;
  /// Each value of the array serves 2^run_bits elements: one, or kShortRun to kLongestRun. The
  /// row's length is a multiple of a run, or of kLeastRun.
  int run_bits = 0;

  static Operand per_element(const T* values) {
    return {.each = reinterpret_cast<const std::byte*>(values)};
  }

  /// `count` is a whole number of runs.
  Operand operator+(int64_t count) const {
    return {value, each != nullptr ? each + (count >> run_bits) * sizeof(T) : nullptr, run_bits};
  }
};

/// code = encode(x * scale + offset, zero_point), or the same with x / scale.
struct Scaling {
  Operand<float> scale{1};
  bool divide = false;
  Operand<float> offset{-0.0F};  ///< Adding -0 changes nothing, not even the sign of a zero.
  Operand<int32_t> zero_point{0};

  bool has_offset() const { return offset.each != nullptr || bits_of(offset.value) != kSignBit; }
  Scaling operator+(int64_t count) const {
    return {scale + count, divide, offset + count, zero_point + count};
  }
};

/// value = (x - zero_point) * scale, or the same over the scale, with every NaN made canonical.
struct Rescaling {
  bool enabled = false;
  Operand<float> scale{1};
  Operand<float> zero_point{0};
  bool divide = false;

  bool has_zero_point() const {
    return zero_point.each != nullptr || bits_of(zero_point.value) != 0;
  }
  Rescaling operator+(int64_t count) const {
    return {enabled, scale + count, zero_point + count, divide};
  }
};

/// What the epilogue applies to one row. The defaults change nothing.
struct EpilogueRow {
  Operand<int32_t> integer_bias{0};
  Operand<float> scale{1};
  float row_scale = 1;
  Operand<float> addend{-0.0F};
};

/// The kernels for blocks' scales may touch this many values past the last block's.
inline constexpr int64_t kBlockSlack = 64;

struct Traffic {
  Source ahead{};  ///< Optional: a row of the same length to prefetch.
  bool stream = false;
  /// Whether what follows `ahead` is read next, so that it may be fetched in another order.
  bool across_pages = false;

  Traffic operator+(int64_t count) const {
    return {ahead ? ahead + count : ahead, stream, across_pages};
  }
};

/// Rows that are measured in one pass, so that their running ranges stay in registers.
struct Stack {
  Source first;
  int64_t rows = 1;
  int64_t stride = 0;  ///< In elements.

  Source row(int64_t index) const { return first + index * stride; }
};

/// Each row of a Stack is a stream from memory, and often lies in the same cache sets.
inline constexpr int64_t kStackRows = 4;

/// The most floats in a vector. Pooling kernels may write this many past their last result.
inline constexpr int64_t kMaxLanes = 16;

/// The most elements that `sum_patches` adds up.
inline constexpr int64_t kLargestPatch = 128;

/// The places of a window's elements. Strides count elements.
struct Patch {
  int64_t rows;
  int64_t row_stride;
  int64_t columns;
  int64_t column_stride;
};

/// Neighbouring windows whose columns all lie in one vector. Their widths differ by at most 1.
struct WindowGroup {
  int64_t first_column;
  int32_t count;
  int32_t least_width;
  std::array<int32_t, kMaxLanes> first_lanes;
  std::array<int32_t, kMaxLanes> last_lanes;
  std::array<float, kMaxLanes> widths;
};

/// The input rows of one output row: where the first begins, and how many there are.
struct RowWindow {
  int64_t offset;
  int64_t height;
};

/// Each column is contiguous in `from`, and each row in `to`. Steps are in bytes. Both extents are
/// at least a vector long, and a row has at most kMostTransposedBytes.
struct Transposition {
  const std::byte* from;
  int64_t column_step;
  std::byte* to;
  int64_t row_step;
  int64_t rows;
  int64_t columns;
  std::byte* band;  ///< Working memory: kBandBytes, aligned to a cache line.
};

inline constexpr int64_t kMostTransposedBytes = 512;
/// The extra line spreads a column over the cache's sets.
inline constexpr int64_t kBandPitch = kMostTransposedBytes + 64;
inline constexpr int64_t kMostBandRows = 256;
inline constexpr int64_t kBandBytes = kMostBandRows * kBandPitch;

struct GateRow;
struct NormRow;
struct SweepTile;

namespace kernel {

using Encode = void(Source x, int64_t n, const Scaling& scaling, const Encoding& encoding,
                    Traffic traffic, std::byte* codes);
/// The hot case of `Encode`, fused with measuring another row. There is one scale and nothing to
/// add, the rounding is the format's default, and codes have 8 bits or fewer. A NaN, an
/// infinite quotient, or a value that a signed integer format cannot hold, gets an arbitrary code.
///
/// Returns the range from 0 to the greatest magnitude of `measured`, a row like `x`.
using EncodeAndMeasure = Range(Source x, int64_t n, const Scaling& scaling,
                               const Encoding& encoding, Traffic traffic, std::byte* codes,
                               const std::byte* measured);
/// As `EncodeAndMeasure`, but with an array of scales, and no measuring. If they are divisors,
/// Reciprocal must serve each, and `inverses` holds theirs.
using EncodeRuns = void(Source x, int64_t n, const Scaling& scaling, const float* inverses,
                        const Encoding& encoding, Traffic traffic, std::byte* codes);
/// Encodes doubles in one rounding.
using CastDoubles = void(const std::byte* x, int64_t n, const Encoding& encoding, std::byte* codes);
using Decode = void(const std::byte* codes, int64_t n, const FormatRow& format,
                    const Rescaling& rescaling, bool stream, Sink out);
/// From floats, or integers of up to 32 bits, to a float type; from Float16 and Float64 only to
/// Float32. Without rescaling, a NaN that is narrowed must be quiet and have no payload.
using Convert = void(Source x, int64_t n, const Rescaling& rescaling, bool stream, Sink out);

using Transpose = void(const Transposition& tile, int64_t element_bytes, bool stream);

/// With `magnitudes`, the range from 0 to max|x|, which is cheaper to find.
using FindRange = Range(Source x, int64_t n, bool magnitudes);
/// Merges each column into a range of its own. With `magnitudes`, `min_keys` is left alone.
/// `ahead` begins a stack of the same shape to prefetch.
using WidenRanges = void(const Stack& x, int64_t n, bool magnitudes, Source ahead,
                         int32_t* min_keys, int32_t* max_keys);

/// Widens a range that holds 0 by each block. Without `min_keys`, `max_keys` get the greatest
/// magnitudes. `length` is a multiple of kLeastRun, or kShortRun with an even number of blocks.
using WidenBlockRanges = void(const Stack& x, int64_t blocks, int64_t length, int32_t* min_keys,
                              int32_t* max_keys);
using PowerScales = void(const int32_t* amax_bits, int64_t n, const PowerRule& rule,
                         float* multipliers, std::byte* codes);
/// With `searched`, the blocks' values as float32, the scales are searched for.
using Nvfp4Scales = void(const int32_t* amax_bits, int64_t n, const Nvfp4Rule& rule,
                         const std::byte* searched, float* divisors, float* inverses,
                         std::byte* codes);
/// Adds to each block's error the squared steps by which its part of a row misses its codes.
using AddBlockErrors = void(Source x, int64_t n, int64_t length, const RangeRule& rule,
                            const float* scales, const float* zero_points, float* errors);

using Epilogue = void(Source product, int64_t n, const EpilogueRow& row, bool stream, Sink out);

/// The squares of x + residual, which is also stored in `sum` if that is present.
using SumSquares = SquareSums(const NormRow& row, int64_t n, bool stream, Sink sum);
// These two write Float32 or the input's type. For Float32, they return the range from 0 to the
// greatest magnitude.
using Normalize = Range(const NormRow& row, int64_t n, bool stream, Sink out);
using ApplyGate = Range(const GateRow& row, int64_t n, bool stream, Sink out);

/// `x` is float32.
using AddSquaredError = void(const std::byte* x, const float* values, int64_t n,
                             SquaredError& sums);
/// Sums in float32, so `n` is a few thousand at most, and the values are below 2^51.
using QuantizationLoss = double(const float* x, int64_t n, const Candidate& candidate);

/// Fills in the codes and the losses of a tile, which is aligned to a cache line.
using Sweep = void(const SweepTask& task, SweepTile& tile);

// The pooling kernels sum in float32, so their windows are small. They may read any byte before
// `end`.

/// out[i] = the sum of the patch at x + i, over `divisor`. The patch `ahead` elements on is
/// fetched.
using SumPatches = void(Source x, const Patch& patch, int64_t n, float divisor, int64_t ahead,
                        const std::byte* end, float* out);
/// out[i] = the sum of the patch at x + i * stride, over `divisor`. Its rows are contiguous.
using SumRuns = void(Source x, const Patch& patch, int64_t n, int64_t stride, float divisor,
                     const std::byte* end, float* out);
/// The mean, or the sum, of each window of each group, row after row.
using MeanWindows = void(Source x, std::span<const RowWindow> rows, int64_t row_stride,
                         std::span<const WindowGroup> groups, bool averages, const std::byte* end,
                         float* out);

}  // namespace kernel

struct Kernels {
  std::string_view name;
  int64_t lanes;  ///< The floats in a vector.
  kernel::Encode* encode;
  kernel::EncodeAndMeasure* encode_and_measure;
  kernel::EncodeRuns* encode_runs;
  kernel::CastDoubles* cast_doubles;
  kernel::Decode* decode;
  kernel::Convert* convert;
  kernel::Transpose* transpose;
  kernel::FindRange* range;
  kernel::WidenRanges* widen_ranges;
  kernel::WidenBlockRanges* widen_block_ranges;
  kernel::PowerScales* power_scales;
  kernel::Nvfp4Scales* nvfp4_scales;
  kernel::AddBlockErrors* add_block_errors;
  kernel::Epilogue* epilogue;
  kernel::AddSquaredError* add_squared_error;
  kernel::QuantizationLoss* quantization_loss;
  kernel::Sweep* sweep;
  kernel::SumPatches* sum_patches;
  kernel::SumRuns* sum_runs;
  kernel::MeanWindows* mean_windows;
  kernel::SumSquares* sum_squares;
  kernel::Normalize* normalize;
  kernel::ApplyGate* gate;
};

/// The kernels of each instruction set that this CPU has, best first.
std::span<const Kernels* const> usable_kernels();

/// Orders this thread's streamed stores before whatever it does next.
void finish_streaming();

/// `x` itself if it is float32, or else its values in `buffer`.
inline Source as_float32(const Kernels& kernels, Source x, int64_t n, float* buffer) {
  if (x.dtype == DType::Float32) return x;
  if (const FormatRow* format = scale_format(x.dtype)) {
    kernels.decode(x.data, n, *format, {}, /*stream=*/false, Sink::of(buffer));
  } else {
    kernels.convert(x, n, {}, /*stream=*/false, Sink::of(buffer));
  }
  return Source::of(buffer);
}

}  // namespace lowcast::cpu
