// Kernels add up to about a hundred terms in a row in float32, which keeps the error under 1e-5 and
// the sums of 8-bit codes exact. A larger window is cut into pieces, which are added in float64.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "cpu/backend.h"
#include "cpu/off_stack.h"
#include "cpu/pool_means.h"
#include "cpu/pool_windows.h"

namespace lowcast::cpu {
namespace {

constexpr int64_t kBatch = Means::kBatch;

/// The most of a patch that one kernel call adds up.
struct PieceLimit {
  int64_t rows;
  int64_t elements;

  bool admits(const Patch& patch) const {
    return patch.rows <= rows && patch.rows * patch.columns <= elements;
  }

  /// Calls `visit(offset, piece)`.
  template <class Visit>
  void for_each_piece(const Patch& patch, Visit visit) const {
    const int64_t width = std::min(patch.columns, elements);
    Span{0, patch.rows}.for_each_tile(std::min(rows, elements / width), [&](Span some_rows) {
      Span{0, patch.columns}.for_each_tile(width, [&](Span columns) {
        visit(some_rows.begin * patch.row_stride + columns.begin * patch.column_stride,
              Patch{some_rows.size(), patch.row_stride, columns.size(), patch.column_stride});
      });
    });
  }
};

constexpr PieceLimit kPatchLimit{kLargestPatch, kLargestPatch};
/// Four vectors are added at a time, so this is 64 terms in a row. Finishing a piece is costly,
/// so pieces are as long as that allows.
constexpr int64_t kVectorsInARun = 256;
constexpr int64_t kTallestGroup = 128;
/// For windows whose rows are added first, and then their columns.
constexpr int64_t kLongestSide = 64;

/// The elements read and written, as a measure of the work.
int64_t work_of(const PoolTask& task) { return task.input_size() + 2 * task.output_size(); }

/// What one thread needs to turn windows into outputs.
class Pooler {
 public:
  Pooler(const Kernels& kernels, const PoolTask& task)
      : kernels_(kernels),
        task_(task),
        x_(task.x),
        end_((task.x + task.input_size()).data),
        means_(kernels, task) {}

  /// `count` outputs, whose patches are one element apart.
  void across(int64_t output, int64_t input, const Patch& patch, int64_t count) {
    float* means = means_.reserve(output, count);
    if (kPatchLimit.admits(patch)) {
      return kernels_.sum_patches(x_ + input, patch, count, divisor_of(patch),
                                  patch.columns * patch.column_stride, end_, means);
    }
    add_pieces(kPatchLimit, patch, count, means, [&](int64_t offset, const Patch& piece) {
      const int64_t next_piece = piece.columns == patch.columns
                                     ? piece.rows * patch.row_stride
                                     : piece.columns * patch.column_stride;
      kernels_.sum_patches(x_ + (input + offset), piece, count, 1, next_piece, end_, means);
    });
  }

  /// `count` outputs, whose patches have contiguous rows and are `stride` apart.
  void along(int64_t output, int64_t input, const Patch& patch, int64_t count, int64_t stride) {
    float* means = means_.reserve(output, count);
    const PieceLimit limit{16, kVectorsInARun * kernels_.lanes};
    if (limit.admits(patch)) {
      return kernels_.sum_runs(x_ + input, patch, count, stride, divisor_of(patch), end_, means);
    }
    // One patch after another, so that memory is read in order.
    for (int64_t i = 0; i < count; ++i) {
      add_pieces(limit, patch, 1, means + i, [&](int64_t offset, const Patch& piece) {
        kernels_.sum_runs(x_ + (input + i * stride + offset), piece, 1, 0, 1, end_, means + i);
      });
    }
  }

  /// A whole row of outputs. The input's rows are at most a tile long.
  void by_columns(int64_t output, int64_t input, int64_t height, std::span<const Window> windows) {
    const int64_t width = task_.width.input;
    alignas(64) std::array<float, kTile + kMaxLanes> columns;
    kernels_.sum_patches(x_ + input, {height, width, 1, 0}, width, 1, height * width, end_,
                         columns.data());
    float* means = means_.reserve(output, std::ssize(windows));
    for (const Window& window : windows) {
      *means++ = std::accumulate(&columns[window.begin], &columns[window.end], 0.0F) /
                 divisor_of({height, width, window.size(), 1});
    }
  }

  void grouped(Span outputs, std::span<const RowWindow> rows, int64_t row_stride,
               std::span<const WindowGroup> groups) {
    kernels_.mean_windows(x_, rows, row_stride, groups, task_.averages, end_,
                          means_.reserve(outputs.begin, outputs.size()));
  }

 private:
  float divisor_of(const Patch& patch) const {
    return static_cast<float>(task_.divisor(patch.rows * patch.columns));
  }

  /// `sum_piece` leaves its sums in `means`.
  template <class SumPiece>
  void add_pieces(const PieceLimit& limit, const Patch& patch, int64_t count, float* means,
                  SumPiece sum_piece) {
    std::fill_n(totals_->begin(), count, 0);
    limit.for_each_piece(patch, [&](int64_t offset, const Patch& piece) {
      sum_piece(offset, piece);
      for (int64_t i = 0; i < count; ++i) (*totals_)[i] += means[i];
    });
    const double size = task_.divisor(patch.rows * patch.columns);
    means_.from_totals(std::span(*totals_).first(count), size, means);
  }

  const Kernels& kernels_;
  const PoolTask& task_;
  Source x_;
  const std::byte* end_;
  Means means_;
  OffStackArray<double, kBatch> totals_;
};

/// Vectors run along the channels. `view` is `task`, or the same data with its width as the depth.
void pool_across_channels(const Runtime& runtime, const PoolTask& task, const PoolTask& view) {
  const int64_t pixels = view.output_size() / view.depth;
  // Where pixels are few, as in global pooling, threads share the channels too.
  const int64_t parts = runtime.parts_for(work_of(task));
  const int64_t bands = std::min(ceil_div(parts, pixels), ceil_div(view.depth, kSplitUnit));
  const int64_t pixel_parts = std::min(parts, pixels);

  runtime.for_each_part(pixel_parts * bands, [&](int64_t part) {
    Pooler pooler(*runtime.kernels, task);
    const Span band = Span{0, view.depth}.piece(part % bands, bands, kSplitUnit);
    const Span some = Span{0, pixels}.piece(part / bands, pixel_parts);
    for_each_output_pixel(view, some,
                          [&](int64_t pixel, int64_t input, int64_t height, int64_t width) {
                            Patch patch{height, view.width.input * view.depth, width, view.depth};
                            if (width == view.width.input)
                              patch = {1, 0, height * width, view.depth};
                            band.for_each_tile(kBatch, [&](Span lanes) {
                              pooler.across(pixel * view.depth + lanes.begin,
                                            input * view.depth + lanes.begin, patch, lanes.size());
                            });
                          });
  });
}

/// (1,1): each plane is one run of elements.
void pool_planes(const Runtime& runtime, const PoolTask& task) {
  const int64_t plane = task.height.input * task.width.input;
  runtime.split(task.images, 1, work_of(task), [&](Span images) {
    Pooler pooler(*runtime.kernels, task);
    images.for_each_tile(kBatch, [&](Span some) {
      pooler.along(some.begin, some.begin * plane, {1, 0, plane, 1}, some.size(), plane);
    });
  });
}

/// Windows a little wider than a vector: vectors run along whole rows.
void pool_by_columns(const Runtime& runtime, const PoolTask& task) {
  const int64_t per_row = task.width.output;
  std::pmr::vector<Window> windows(per_row, runtime.scratch);
  for (int64_t i = 0; i < per_row; ++i) windows[i] = task.width.window(i);
  runtime.split(task.images * task.height.output, 1, work_of(task), [&](Span rows) {
    Pooler pooler(*runtime.kernels, task);
    for_each_output_row(task, rows, [&](int64_t row, int64_t input_row, int64_t height) {
      pooler.by_columns(row * per_row, input_row * task.width.input, height, windows);
    });
  });
}

/// Wide windows: vectors run along each of a window's rows.
void pool_along_rows(const Runtime& runtime, const PoolTask& task) {
  runtime.split(task.output_size(), 1, work_of(task), [&](Span some) {
    Pooler pooler(*runtime.kernels, task);
    for_each_output_pixel(task, some,
                          [&](int64_t pixel, int64_t input, int64_t height, int64_t width) {
                            pooler.along(pixel, input, {height, task.width.input, width, 1}, 1, 0);
                          });
  });
}

/// Takes as many of the next `left` windows as one vector covers.
WindowGroup next_group(WindowCursor& cursor, int64_t left, int64_t lanes) {
  WindowGroup group{WindowCursor(cursor).take().begin, 0, static_cast<int32_t>(lanes), {}, {}, {}};
  group.widths.fill(1);
  while (group.count < std::min(left, lanes) &&
         WindowCursor(cursor).take().end - group.first_column <= lanes) {
    const Window window = cursor.take();
    group.first_lanes[group.count] = static_cast<int32_t>(window.begin - group.first_column);
    group.widths[group.count] = static_cast<float>(window.size());
    group.last_lanes[group.count++] = static_cast<int32_t>(window.end - 1 - group.first_column);
    group.least_width = std::min(group.least_width, static_cast<int32_t>(window.size()));
  }
  return group;
}

/// Narrow windows: each vector serves a group of them.
void pool_in_groups(const Runtime& runtime, const PoolTask& task) {
  constexpr int64_t kMaxGroups = kBatch / kMaxLanes;
  constexpr int64_t kMaxRows = 256;
  const int64_t per_row = task.width.output;

  runtime.split(task.images * task.height.output, 1, work_of(task), [&](Span all_rows) {
    Pooler pooler(*runtime.kernels, task);
    const OffStackArray<WindowGroup, kMaxGroups> room;
    auto& groups = *room;
    std::array<RowWindow, kMaxRows> windows;
    WindowCursor cursor(task.width, 0);

    for (Span columns{0, 0}; columns.end < per_row; columns.begin = columns.end) {
      size_t count = 0;
      for (; count < groups.size() && columns.end < per_row; columns.end += groups[count++].count) {
        groups[count] = next_group(cursor, per_row - columns.end, runtime.kernels->lanes);
      }
      // Rows go together only if their outputs follow one another.
      const int64_t together = columns.size() == per_row ? std::min(kMaxRows, kBatch / per_row) : 1;
      all_rows.for_each_tile(together, [&](Span rows) {
        for_each_output_row(task, rows, [&](int64_t row, int64_t input_row, int64_t height) {
          windows[row - rows.begin] = {input_row * task.width.input, height};
        });
        pooler.grouped(
            {rows.begin * per_row + columns.begin, (rows.end - 1) * per_row + columns.end},
            std::span(windows).first(rows.size()), task.width.input,
            std::span(groups).first(count));
      });
    }
  });
}

int64_t largest_window(const PoolAxis& axis) {
  return axis.input / axis.output + (axis.input % axis.output == 0 ? 0 : 2);
}

}  // namespace

void run(const Runtime& runtime, const PoolTask& task) {
  if (task.depth > 1) return pool_across_channels(runtime, task, task);
  if (task.height.output == 1 && task.width.output == 1) return pool_planes(runtime, task);
  if (largest_window(task.width) <= runtime.kernels->lanes &&
      largest_window(task.height) <= kTallestGroup) {
    return pool_in_groups(runtime, task);
  }
  if (std::max(largest_window(task.width), largest_window(task.height)) <= kLongestSide &&
      task.width.input <= kTile && task.width.output <= kBatch) {
    return pool_by_columns(runtime, task);
  }
  if (task.width.input != task.width.output) return pool_along_rows(runtime, task);

  // Tall windows of one column each: the columns are pooled as channels would be.
  PoolTask view = task;
  view.depth = task.width.input;
  view.width = {1, 1};
  pool_across_channels(runtime, task, view);
}

}  // namespace lowcast::cpu
