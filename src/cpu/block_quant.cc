// A unit is a strip of one row of blocks. It is measured, given its scales, and encoded while it is
// in the cache. The next unit is fetched and measured meanwhile, a few rows at a time.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "cpu/backend.h"
#include "cpu/block_scales.h"
#include "cpu/block_walker.h"
#include "cpu/off_stack.h"
#include "cpu/traffic.h"
#include "format/reciprocal.h"

namespace lowcast::cpu {
namespace {

/// A strip's row stays in the first-level cache.
constexpr int64_t kStripBytes = 16 << 10;
constexpr int64_t kLongestPaddedRow = 1024;

struct Unit {
  int64_t first_element;
  int64_t rows;
  int64_t columns;
  int64_t first_block;
};

class Units {
 public:
  Units(const BlockedMatrices& shape, DType dtype)
      : shape_(joined(shape)),
        // An even number of blocks, so that a strip of packed codes is whole bytes.
        blocks_per_strip_(std::clamp<int64_t>(kStripBytes / size_of(dtype) / shape_.block_columns,
                                              2, kMaxBlocks) /
                          2 * 2),
        strips_(ceil_div(shape_.blocks_across(), blocks_per_strip_)) {}

  int64_t count() const { return shape_.matrices * shape_.blocks_down() * strips_; }

  Unit operator[](int64_t index) const {
    const int64_t band = index / strips_;
    const int64_t block = index % strips_ * blocks_per_strip_;
    const int64_t column = block * shape_.block_columns;
    const int64_t row = band % shape_.blocks_down() * shape_.block_rows;
    return {(band / shape_.blocks_down() * shape_.rows + row) * shape_.columns + column,
            std::min(shape_.block_rows, shape_.rows - row),
            std::min(blocks_per_strip_ * shape_.block_columns, shape_.columns - column),
            band * shape_.blocks_across() + block};
  }

 private:
  /// Rows that hold whole blocks, one row high, might as well be one long row.
  static BlockedMatrices joined(const BlockedMatrices& shape) {
    if (shape.block_rows > 1 || shape.columns % shape.block_columns != 0) return shape;
    return {1, 1, shape.size(), 1, shape.block_columns};
  }

  BlockedMatrices shape_;
  int64_t blocks_per_strip_;
  int64_t strips_;
};

/// Whether no element can become NaN, so that the lean kernel will do for a float format.
bool are_ordinary(const Kernels& kernels, const StripBlocks& blocks, bool divides, float amax) {
  const Range range =
      kernels.range(Source::of(blocks.factors.data()), blocks.count, /*magnitudes=*/false);
  if (!divides) return is_finite(range.amax());
  return Reciprocal::serves(range.min(), amax) && Reciprocal::serves(range.max(), amax);
}

template <class Rule>
Sink zero_points_from(const BlockScaledTask<Rule>& task, int64_t block) {
  return task.zero_point ? task.zero_point + block : Sink{};
}

/// Takes a thread's units in order.
template <class Rule>
class UnitEncoder {
 public:
  UnitEncoder(const Kernels& kernels, const BlockScaledTask<Rule>& task, const TrafficPlan& traffic)
      : kernels_(kernels), task_(task), traffic_(traffic), walker_(kernels, format()) {}

  void run(const Units& units, Span some) {
    Unit next = units[some.begin];
    begin_measuring(next);
    for (int64_t row = 0; row < next.rows; row += kStackRows) measure_from(next, row);

    for (int64_t index = some.begin; index < some.end; ++index) {
      const Unit unit = next;
      // The last unit is followed by one of no rows, at its own place.
      next = index + 1 < some.end ? units[index + 1] : Unit{unit.first_element, 0, 0, 0};
      settle_scales(unit);
      begin_measuring(next);
      for (int64_t first = 0; first < std::max(unit.rows, next.rows); first += kStackRows) {
        for (int64_t row = first; row < std::min(first + kStackRows, unit.rows); ++row) {
          encode_row(unit, row, next.first_element - unit.first_element);
        }
        if (first < next.rows) measure_from(next, first);
      }
    }
  }

 private:
  static constexpr bool kDivides = !std::is_same_v<Rule, PowerRule>;
  static constexpr bool kHasRanges = std::is_same_v<Rule, RangeRule>;

  const FormatRow& format() const { return *task_.encoding.format; }
  int64_t stride() const { return task_.shape.columns; }
  int64_t length() const { return task_.shape.block_columns; }

  void begin_measuring(const Unit& unit) {
    blocks_.count = ceil_div(unit.columns, length());
    std::fill_n(blocks_.max_keys.begin(), blocks_.count + kBlockSlack, 0);
    if constexpr (kHasRanges) {
      std::fill_n(blocks_.min_keys.begin(), blocks_.count + kBlockSlack, RangeRule::kZeros.min_key);
    }
  }

  void measure_from(const Unit& unit, int64_t row) {
    const Stack x{task_.x + (unit.first_element + row * stride()),
                  std::min(kStackRows, unit.rows - row), stride()};
    measure_blocks(kernels_, x, unit.columns, length(),
                   kHasRanges ? blocks_.min_keys.data() : nullptr, blocks_.max_keys.data());
  }

  /// After this, the maxima are free for the next unit.
  void settle_scales(const Unit& unit) {
    const float amax =
        kDivides ? greatest_amax(kernels_, blocks_.max_keys.data(), blocks_.count) : 0;
    const Strip strip{{task_.x + unit.first_element, unit.rows, stride()},
                      unit.columns,
                      length(),
                      task_.scale + unit.first_block,
                      zero_points_from(task_, unit.first_block)};
    find_scales(kernels_, task_.rule, strip, blocks_);
    is_lean_ = format().family != Family::Integer &&
               task_.encoding.rounding == format().default_rounding() &&
               are_ordinary(kernels_, blocks_, kDivides, amax);
    if (std::exchange(walker_columns_, unit.columns) != unit.columns) {
      walker_.reset({{{unit.columns}, {length()}, {1}},
                     Source::of(blocks_.factors.data()),
                     task_.zero_point ? Source::of(blocks_.zero_points.data()) : Source{}});
    }
  }

  /// What lies `distance` elements further on is fetched.
  void encode_row(const Unit& unit, int64_t row, int64_t distance) {
    const int64_t start = unit.first_element + row * stride();
    walker_.for_each_run(
        {0, unit.columns}, [&](Span run, Operand<float> factor, Operand<float> zero_point) {
          const Span elements{start + run.begin, start + run.end};
          const Source x = task_.x + elements.begin;
          Scaling scaling{.scale = factor, .divide = kDivides};
          if (task_.zero_point) scaling.offset = zero_point;
          const Traffic ahead = unit.rows == 1 ? traffic_.during(elements, distance)
                                               : traffic_.skipping(elements, distance);
          std::byte* codes = task_.codes + format().bytes(elements.begin);
          if (is_lean_ && factor.run_bits > 0) {
            const float* inverses = &blocks_.inverses[run.begin >> factor.run_bits];
            kernels_.encode_runs(x, run.size(), scaling, inverses, task_.encoding, ahead, codes);
          } else {
            kernels_.encode(x, run.size(), scaling, task_.encoding, ahead, codes);
          }
        });
  }

  const Kernels& kernels_;
  const BlockScaledTask<Rule>& task_;
  TrafficPlan traffic_;
  BlockWalker<float> walker_;
  int64_t walker_columns_ = 0;
  bool is_lean_ = false;
  OffStack<StripBlocks> room_;
  StripBlocks& blocks_ = *room_;
};

/// The shape in which short rows with ragged blocks, once padded with zeros, join into one long row
/// of blocks that the kernels take in bulk. Absent if they have no need of it.
std::optional<BlockedMatrices> padded_row(const BlockedMatrices& shape) {
  if (shape.block_rows > 1 || shape.block_columns == 1) return std::nullopt;
  const auto length = std::max<int64_t>(kShortRun, std::bit_ceil<uint64_t>(shape.block_columns));
  const int64_t columns = shape.blocks_across() * length;
  const bool only_the_last_grows = length == shape.block_columns || shape.blocks_across() == 1;
  if (columns == shape.columns || columns > kLongestPaddedRow || !only_the_last_grows)
    return std::nullopt;
  return BlockedMatrices{1, 1, columns, 1, length};
}

template <class Rule>
void run_padded_rows(const Kernels& kernels, const BlockScaledTask<Rule>& task,
                     const BlockedMatrices& padded, Span rows) {
  const OffStackArray<std::byte, kStripBytes> values;
  const OffStackArray<std::byte, kStripBytes / 2> codes;
  values->fill(std::byte{0});
  const FormatRow& format = *task.encoding.format;
  const int64_t element = size_of(task.x.dtype);
  const int64_t columns = task.shape.columns;

  rows.for_each_tile(kStripBytes / element / padded.columns, [&](Span some) {
    for (int64_t i = 0; i < some.size(); ++i) {
      std::memcpy(values->data() + i * padded.columns * element,
                  (task.x + (some.begin + i) * columns).data, columns * element);
    }
    BlockScaledTask<Rule> joined = task;
    joined.x.data = values->data();
    joined.shape = {1, 1, some.size() * padded.columns, 1, padded.block_columns};
    joined.codes = codes->data();
    joined.scale = task.scale + some.begin * padded.blocks_across();
    joined.zero_point = zero_points_from(task, some.begin * padded.blocks_across());
    const Units units(joined.shape, task.x.dtype);
    const bool more_follow = some.end * columns + joined.shape.size() <= task.shape.size();
    const Source next = more_follow ? task.x + some.end * columns : joined.x;
    UnitEncoder(kernels, joined, {next, joined.shape.size(), format})
        .run(units, {0, units.count()});
    for (int64_t i = 0; i < some.size(); ++i) {
      std::memcpy(task.codes + format.bytes((some.begin + i) * columns),
                  codes->data() + format.bytes(i * padded.columns), format.bytes(columns));
    }
  });
}

template <class Rule>
void run_blocks(const Runtime& runtime, const BlockScaledTask<Rule>& task) {
  const Kernels& kernels = *runtime.kernels;
  const BlockedMatrices& shape = task.shape;
  if (const std::optional<BlockedMatrices> padded = padded_row(shape)) {
    return runtime.split(shape.matrices * shape.rows, 1, shape.size(),
                         [&](Span rows) { run_padded_rows(kernels, task, *padded, rows); });
  }
  const Units units(shape, task.x.dtype);
  const TrafficPlan traffic(task.x, shape.size(), *task.encoding.format);
  runtime.split(units.count(), 1, shape.size(),
                [&](Span some) { UnitEncoder(kernels, task, traffic).run(units, some); });
}

}  // namespace

void run(const Runtime& runtime, const BlockQuantTask& task) { run_blocks(runtime, task); }
void run(const Runtime& runtime, const MxQuantTask& task) { run_blocks(runtime, task); }
void run(const Runtime& runtime, const RangeQuantTask& task) { run_blocks(runtime, task); }

}  // namespace lowcast::cpu
