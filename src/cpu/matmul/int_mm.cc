// The weight is not packed, so each band packs the panels that it is about to use. Where a
// kernel takes its rows as they lie, x is packed instead.
#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/matmul/panels.h"
#include "cpu/matmul/tokens.h"
#include "cpu/off_stack.h"

namespace lowcast::cpu {
namespace {

using namespace matmul;

constexpr int64_t kPackedBytes = 64 << 10;
/// AMX takes as long for one token as for 16.
constexpr int64_t kLeastAmxTokens = 5;

struct Room {
  alignas(kCacheLine) std::array<int32_t, kBandTokens * kStripRows> totals;
  /// The extra lines keep a strip's panels out of each other's cache sets.
  alignas(
      kCacheLine) std::array<std::byte, kPackedBytes + kStripRows / kPanelRows * kCacheLine> panels;
};

Span rows_of(const IntMmTask& task, Span panels) {
  return {panels.begin * kPanelRows, std::min(panels.end * kPanelRows, task.rows)};
}

void copy_totals(const IntMmTask& task, Span tokens, Span rows, const int32_t* totals) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token, totals += kStripRows) {
    std::memcpy(task.out + (token * task.rows + rows.begin) * sizeof(int32_t), totals,
                rows.size() * sizeof(int32_t));
  }
}

/// `token_bytes` is what each token takes in `x`.
void multiply_plain_rows(const Runtime& runtime, RowsKernel* kernel, const IntMmTask& task,
                         const std::byte* x, int64_t token_bytes) {
  std::pmr::vector<Band> bands(runtime.scratch);
  add_bands({0, task.tokens}, kBandTokens, 0, bands);
  for_each_strip(runtime, bands, task.rows, task.columns, [&](const Band& band, Span panels) {
    const OffStackArray<int32_t, kBandTokens * kStripRows> totals;
    const Span rows = rows_of(task, panels);
    kernel({task.weight + rows.begin * task.row_stride, task.row_stride, rows.size(), task.columns},
           x + band.tokens.begin * token_bytes, band.tokens.size(), totals->data());
    copy_totals(task, band.tokens, rows, totals->data());
  });
}

void multiply_by_packed_x(const Runtime& runtime, const PlainRowsKernel& kernel,
                          const IntMmTask& task) {
  const int64_t panel_bytes = token_panel_bytes(task.columns);
  const Scratch<std::byte> x(runtime.scratch, ceil_div(task.tokens, kPanelRows) * panel_bytes);
  runtime.split(task.tokens, kPanelRows, task.tokens * task.columns, [&](Span some) {
    some.for_each_tile(kPanelRows, [&](Span tokens) {
      std::byte* panel = &x[tokens.begin / kPanelRows * panel_bytes];
      const CodeMatrix codes{task.x + tokens.begin * task.columns, tokens.size(), task.columns,
                             task.columns};
      kernel.takes_signed_codes ? fill_signed_panel(codes, panel)
                                : fill_panel(row_of(Format::Int8), codes, panel);
    });
  });
  multiply_plain_rows(runtime, kernel.multiply, task, x.data(), panel_bytes / kPanelRows);
}

/// Rows are packed a panel at a time, and columns a strip at a time, so that either way the weight
/// is read in long pieces.
int64_t rows_at_once(const IntMmTask& task) {
  return task.column_stride == 1 ? kPanelRows : kStripRows;
}

void multiply_strip(const MatmulKernels& kernels, const TileKernels& tiles, const IntMmTask& task,
                    std::span<const Run> runs, const ArrangedTokens& x, const Band& band,
                    Span rows) {
  const OffStack<Room> room;
  std::fill_n(room->totals.begin(), band.tokens.size() * kStripRows, 0);
  const int64_t panel_bytes = kPackedBytes / rows_at_once(task) * kPanelRows + kCacheLine;
  Tile tile{};
  tile.panel_bytes = panel_bytes;
  tile.runs = runs.data();
  const int64_t rows_in_tile =
      tiles.take_bands() ? kStripRows : kPanelRows * tiles.panels_of_tile();
  for (const Run& run : runs) {
    tile.first_run = &run - runs.data();
    tile.end_run = tile.first_run + 1;
    rows.for_each_tile(rows_at_once(task), [&](Span some) {
      const std::byte* first =
          task.weight + some.begin * task.row_stride + run.begin * task.column_stride;
      CodeMatrix codes{first, some.size(), run.end - run.begin, task.row_stride};
      if (task.column_stride == 1) {
        fill_panel(row_of(Format::Int8), codes, room->panels.data());
      } else {
        codes.pitch = task.column_stride;
        kernels.fill_from_columns(codes, panel_bytes, room->panels.data());
      }
      for (int64_t row = some.begin; row < some.end; row += rows_in_tile) {
        tile.codes = &room->panels[(row - some.begin) / kPanelRows * panel_bytes];
        tile.panels = ceil_div(std::min(rows_in_tile, some.end - row), kPanelRows);
        band.for_each_tile([&](Span tokens) {
          x.select(tokens, tile);
          tile.totals = reinterpret_cast<std::byte*>(
              &room->totals[(tokens.begin - band.tokens.begin) * kStripRows + row - rows.begin]);
          tiles.kernel_for(tile)(tile);
        });
      }
    });
  }
  copy_totals(task, band.tokens, rows, room->totals.data());
}

}  // namespace

void run(const Runtime& runtime, const IntMmTask& task) {
  const MatmulKernels& kernels = kernels_beside(*runtime.kernels);
  const AmxKernels* amx = task.tokens >= kLeastAmxTokens ? amx_beside(*runtime.kernels) : nullptr;
  if (task.column_stride == 1) {
    if (amx) return multiply_by_packed_x(runtime, amx->plain_rows, task);
    if (task.tokens <= kernels.most_dot_tokens) {
      return multiply_plain_rows(runtime, kernels.dot_codes, task, task.x, task.columns);
    }
    if (kernels.plain_rows) return multiply_by_packed_x(runtime, *kernels.plain_rows, task);
  }
  const IntegerKernels& exact = amx ? amx->exact : kernels.exact;
  std::pmr::vector<Band> bands(runtime.scratch);
  add_bands({0, task.tokens}, exact.tiles.most_tokens, 0, bands);
  const PackedShape shape{task.rows,    task.columns,   task.columns,
                          Format::Int8, DType::Float32, ZeroPoints::None};
  const auto runs = runs_of(shape, kPackedBytes / rows_at_once(task), runtime.scratch);
  const ArrangedTokens x(runtime, {{task.x, DType::Int8}, task.tokens, task.columns}, runs, bands,
                         exact.arrangement);
  for_each_strip(runtime, bands, task.rows, task.columns, [&](const Band& band, Span panels) {
    multiply_strip(kernels, exact.tiles, task, runs, x, band, rows_of(task, panels));
  });
}

}  // namespace lowcast::cpu
