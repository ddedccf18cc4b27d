// dynamic_quant measures some elements, finds their scales, and then encodes them. A unit is a set
// of elements that is closed under that: a row, or a strip of a matrix's columns.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "cpu/backend.h"
#include "cpu/off_stack.h"
#include "cpu/scratch.h"
#include "cpu/smoothed_input.h"
#include "cpu/traffic.h"
#include "format/reciprocal.h"

namespace lowcast::cpu {
namespace {

struct ColumnScales {
  alignas(64) std::array<float, kTile> divisors;
  alignas(64) std::array<float, kTile> inverses;
  alignas(64) std::array<float, kTile> offsets;
  bool are_ordinary;  ///< Whether `encode_runs` takes them.
};

/// The two passes over runs of elements. One for each thread.
class Passes {
 public:
  Passes(const Kernels& kernels, const DynamicQuantTask& task, std::span<float> room = {})
      : kernels_(kernels),
        task_(task),
        input_(kernels, task, room),
        traffic_(task.x, task.matrices * task.rows * task.columns, *task.encoding.format) {}

  Range measure(Span span) {
    Range range;
    input_.for_each_run(span, [&](Span run, Source values) {
      range.merge(kernels_.range(values, run.size(), task_.rule.symmetric));
    });
    return range;
  }

  /// Widens one range for each column of `lines` lines, which are `stride` apart and at most a tile
  /// long. The same lines, `prefetch_distance` further on, are fetched.
  void measure_each(Span first, int64_t lines, int64_t stride, int64_t prefetch_distance,
                    int32_t* min_keys, int32_t* max_keys) {
    const auto widen = [&](const Stack& values, Span reach) {
      kernels_.widen_ranges(values, first.size(), task_.rule.symmetric,
                            traffic_.skipping(reach, prefetch_distance).ahead, min_keys, max_keys);
    };
    if (!task_.smooth) {
      return widen({task_.x + first.begin, lines, stride},
                   {first.begin, first.end + (lines - 1) * stride});
    }
    for (int64_t offset = 0; offset < lines * stride; offset += stride) {
      input_.for_each_run({first.begin + offset, first.end + offset},
                          [&](Span line, Source values) { widen({values}, line); });
    }
  }

  void encode(Span span, const Affine& affine, int64_t prefetch_distance) {
    const Scaling scaling = scaling_of({affine.divisor()}, {affine.offset});
    input_.for_each_run(span, [&](Span run, Source values) {
      kernels_.encode(values, run.size(), scaling, task_.encoding,
                      traffic_.during(run, prefetch_distance), codes_of(run));
    });
  }

  /// `line` is at most a tile long.
  void encode_each(Span line, const ColumnScales& scales, int64_t prefetch_distance) {
    const Scaling scaling = scaling_of(Operand<float>::per_element(scales.divisors.data()),
                                       Operand<float>::per_element(scales.offsets.data()));
    input_.for_each_run(line, [&](Span run, Source values) {
      const Traffic traffic = traffic_.skipping(run, prefetch_distance);
      if (scales.are_ordinary) {
        kernels_.encode_runs(values, run.size(), scaling, scales.inverses.data(), task_.encoding,
                             traffic, codes_of(run));
      } else {
        kernels_.encode(values, run.size(), scaling, task_.encoding, traffic, codes_of(run));
      }
    });
  }

 private:
  Scaling scaling_of(Operand<float> divisor, Operand<float> offset) const {
    Scaling scaling{.scale = divisor, .divide = true};
    if (!task_.rule.symmetric) scaling.offset = offset;
    return scaling;
  }

  std::byte* codes_of(Span run) const {
    return task_.codes + task_.encoding.format->bytes(run.begin);
  }

  const Kernels& kernels_;
  const DynamicQuantTask& task_;
  SmoothedInput input_;
  TrafficPlan traffic_;
};

/// A unit is a row, or the whole tensor, with one scale.
class Rows {
 public:
  using Ranges = Range;
  using Scales = Affine;

  explicit Rows(const DynamicQuantTask& task)
      : task_(task),
        count_(task.mode == QuantMode::PerTensor ? 1 : task.rows),
        length_(task.rows * task.columns / count_) {}

  int64_t count() const { return count_; }
  Span piece(int64_t row, int64_t piece, int64_t pieces) const {
    const Span whole{row * length_, (row + 1) * length_};
    return pieces == 1 ? whole : whole.piece(piece, pieces, kSplitUnit);
  }

  static void measure(Passes& passes, int64_t /*row*/, Span span, Range& range) {
    range = passes.measure(span);
  }

  void settle(int64_t row, const Range& range, Affine& affine) const {
    affine = task_.rule(range);
    task_.store(row, affine);
  }

  void encode(Passes& passes, int64_t /*row*/, Span span, const Affine& affine) const {
    // This row is in the cache already, so fetch the next one meanwhile, if the cache holds both.
    const int64_t distance = length_ <= kLongestCachedRow ? length_ : 0;
    passes.encode(span, affine, distance);
  }

 private:
  static constexpr int64_t kLongestCachedRow = int64_t{1} << 16;

  const DynamicQuantTask& task_;
  int64_t count_;
  int64_t length_;
};

/// A unit is a strip of a matrix, up to a tile wide, with a scale for each column. The rows of a
/// narrow matrix are folded: several of them, end to end, count as one line of the strip.
class Strips {
 public:
  struct Ranges {
    alignas(64) std::array<int32_t, kTile> min_keys;
    alignas(64) std::array<int32_t, kTile> max_keys;
    int64_t size;

    /// Widens the first `count` ranges by those of `other` from `first` on.
    void merge(const Ranges& other, int64_t first, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        min_keys[i] = std::min(min_keys[i], other.min_keys[first + i]);
        max_keys[i] = std::max(max_keys[i], other.max_keys[first + i]);
      }
    }
    void merge(const Ranges& other) { merge(other, 0, size); }
  };

  using Scales = ColumnScales;

  explicit Strips(const DynamicQuantTask& task)
      : task_(task),
        per_matrix_(ceil_div(task.columns, kTile)),
        fold_(std::clamp<int64_t>(kFoldedWidth / task.columns, 1, task.rows)) {}

  int64_t count() const { return task_.matrices * per_matrix_; }
  /// A span of rows.
  Span piece(int64_t /*strip*/, int64_t piece, int64_t pieces) const {
    return Span{0, task_.rows}.piece(piece, pieces, fold_);
  }

  void measure(Passes& passes, int64_t strip, Span rows, Ranges& ranges) const {
    ranges.size = columns_of(strip).size() * fold_;
    std::fill_n(ranges.min_keys.begin(), ranges.size, task_.rule.symmetric ? 0 : Range{}.min_key);
    std::fill_n(ranges.max_keys.begin(), ranges.size, Range{}.max_key);
    const int64_t stride = fold_ * task_.columns;
    for (int64_t row = rows.begin; row < rows.end;) {
      // A last line of fewer rows is shorter, so it goes alone.
      const int64_t lines = std::clamp<int64_t>((rows.end - row) / fold_, 1, kStackRows);
      passes.measure_each(line_of(strip, {row, std::min(row + fold_, rows.end)}), lines, stride,
                          std::max(kStackRows * stride, kTile), ranges.min_keys.data(),
                          ranges.max_keys.data());
      row += lines * fold_;
    }
  }

  void settle(int64_t strip, Ranges& ranges, ColumnScales& scales) const {
    const Span columns = columns_of(strip);
    const int64_t width = columns.size();
    for (int64_t first = width; first < ranges.size; first += width) {
      ranges.merge(ranges, first, width);
    }
    const ScaleRule rule = task_.rule;
    // Any divisor gives a column of zeros its codes, but for the sign of a float's zero.
    const bool may_be_blank = rule.symmetric && task_.encoding.format->family == Family::Integer;
    const int64_t first_scale = strip / per_matrix_ * task_.columns + columns.begin;
    bool are_ordinary = rule.symmetric;
    for (int64_t i = 0; i < width; ++i) {
      const Range range{ranges.min_keys[i], ranges.max_keys[i]};
      const Affine affine = rule(range);
      task_.store(first_scale + i, affine);
      scales.divisors[i] = may_be_blank && range.amax() == 0 ? 1 : affine.divisor();
      scales.offsets[i] = affine.offset;
      are_ordinary = are_ordinary && Reciprocal::serves(scales.divisors[i], range.amax());
    }
    scales.are_ordinary = are_ordinary;
    for (int64_t i = width; i < ranges.size; ++i) {
      scales.divisors[i] = scales.divisors[i - width];
      scales.offsets[i] = scales.offsets[i - width];
    }
    for (int64_t i = 0; i < ranges.size; ++i) scales.inverses[i] = 1 / scales.divisors[i];
  }

  void encode(Passes& passes, int64_t strip, Span rows, const ColumnScales& scales) const {
    rows.for_each_tile(fold_, [&](Span folded) {
      passes.encode_each(line_of(strip, folded), scales, std::max(task_.columns, kTile));
    });
  }

 private:
  static constexpr int64_t kFoldedWidth = 1024;

  Span columns_of(int64_t strip) const {
    return Span{0, task_.columns}.piece(strip % per_matrix_, per_matrix_, kSplitUnit);
  }

  /// The elements of up to `fold_` rows.
  Span line_of(int64_t strip, Span folded) const {
    const Span columns = columns_of(strip);
    const int64_t row = strip / per_matrix_ * task_.rows + folded.begin;
    const int64_t begin = row * task_.columns + columns.begin;
    return {begin, begin + folded.size() * columns.size()};
  }

  const DynamicQuantTask& task_;
  int64_t per_matrix_;
  int64_t fold_;
};

/// With enough units, a thread takes each from start to finish while it is in the cache.
template <class Units>
void run_whole_units(const Runtime& runtime, const DynamicQuantTask& task, const Units& units,
                     int64_t parts) {
  const int64_t room = SmoothedInput::room_for(task);
  const auto rooms = room > 0 ? Scratch<float>(runtime.scratch, parts * room) : Scratch<float>();
  runtime.for_each_part(parts, [&](int64_t part) {
    Passes passes(*runtime.kernels, task, std::span(rooms.data() + part * room, room));
    const OffStack<typename Units::Ranges> ranges;
    const OffStack<typename Units::Scales> scales;
    const Span some = Span{0, units.count()}.piece(part, parts);
    for (int64_t unit = some.begin; unit < some.end; ++unit) {
      const Span span = units.piece(unit, 0, 1);
      units.measure(passes, unit, span, *ranges);
      units.settle(unit, *ranges, *scales);
      units.encode(passes, unit, span, *scales);
    }
  });
}

/// With too few, threads share each unit, and meet between the passes.
template <class Units>
void run_shared_units(const Runtime& runtime, const DynamicQuantTask& task, const Units& units,
                      int64_t pieces) {
  const int64_t parts = units.count() * pieces;
  std::pmr::vector<typename Units::Ranges> ranges(parts, runtime.scratch);
  std::pmr::vector<typename Units::Scales> scales(units.count(), runtime.scratch);

  runtime.for_each_part(parts, [&](int64_t part) {
    Passes passes(*runtime.kernels, task);
    const int64_t unit = part / pieces;
    units.measure(passes, unit, units.piece(unit, part % pieces, pieces), ranges[part]);
  });
  runtime.for_each_part(units.count(), [&](int64_t unit) {
    auto& all = ranges[unit * pieces];
    for (int64_t piece = 1; piece < pieces; ++piece) all.merge(ranges[unit * pieces + piece]);
    units.settle(unit, all, scales[unit]);
  });
  runtime.for_each_part(parts, [&](int64_t from_end) {
    // Backwards, since what was measured last is the likeliest to be in the cache.
    const int64_t part = parts - 1 - from_end;
    const int64_t unit = part / pieces;
    Passes passes(*runtime.kernels, task);
    units.encode(passes, unit, units.piece(unit, part % pieces, pieces), scales[unit]);
  });
}

/// Symmetric rows with no smoothing, the usual case: each is measured as the last one is encoded.
void run_overlapped_rows(const Runtime& runtime, const DynamicQuantTask& task, int64_t parts) {
  const Kernels& kernels = *runtime.kernels;
  const FormatRow& format = *task.encoding.format;
  const int64_t length = task.columns;
  const TrafficPlan plan(task.x, task.rows * length, format);

  runtime.for_each_part(parts, [&](int64_t part) {
    const Span rows = Span{0, task.rows}.piece(part, parts);
    Range range = kernels.range(task.x + rows.begin * length, length, /*magnitudes=*/true);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Affine affine = task.rule(range);
      task.store(row, affine);
      const Source x = task.x + row * length;
      const Source next = row + 1 < rows.end ? x + length : x;
      const Scaling scaling{.scale = {affine.divisor()}, .divide = true};
      const Traffic traffic = plan.during({row * length, (row + 1) * length}, length);
      std::byte* codes = task.codes + format.bytes(row * length);
      // Any other scale gives NaN, or is too coarse to keep the quotients within the format.
      if (std::isnormal(affine.scale)) {
        range = kernels.encode_and_measure(x, length, scaling, task.encoding, traffic, codes,
                                           next.data);
      } else {
        kernels.encode(x, length, scaling, task.encoding, traffic, codes);
        range = kernels.range(next, length, /*magnitudes=*/true);
      }
    }
  });
}

template <class Units>
void run_units(const Runtime& runtime, const DynamicQuantTask& task, const Units& units,
               int64_t parts) {
  if (units.count() >= parts) return run_whole_units(runtime, task, units, parts);
  run_shared_units(runtime, task, units, ceil_div(parts, units.count()));
}

}  // namespace

void run(const Runtime& runtime, const DynamicQuantTask& task) {
  const int64_t parts = runtime.parts_for(task.matrices * task.rows * task.columns);
  if (task.mode == QuantMode::PerChannel) return run_units(runtime, task, Strips(task), parts);
  if (task.mode == QuantMode::PerToken && task.rule.symmetric && !task.smooth &&
      task.rows >= parts) {
    return run_overlapped_rows(runtime, task, parts);
  }
  run_units(runtime, task, Rows(task), parts);
}

}  // namespace lowcast::cpu
