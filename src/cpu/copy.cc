#include "cpu/copy.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cpu/off_stack.h"
#include "cpu/traffic.h"

namespace lowcast::cpu {
namespace {

/// Steps are in bytes.
struct Axis {
  int64_t extent = 1;
  int64_t from_step = 0;
  int64_t to_step = 0;
};

/// The copy as a stack of planes. `columns` is the destination's fastest axis and `rows` is the
/// source's fastest other one, so that a small tile of a plane is compact on both sides.
struct Planes {
  Axis columns;
  Axis rows;
  std::array<Axis, kMaxRank> outer;
};

struct Tile {
  int64_t rows;
  int64_t columns;
};

Planes planes_of(const TensorView& from, const MutableTensorView& to) {
  const int64_t element = size_of(from.dtype);
  std::array<Axis, kMaxRank> axes;
  auto* end = axes.begin();
  for (int axis = from.rank() - 1; axis >= 0; --axis) {
    if (from.shape[axis] == 1) continue;
    const Axis next{from.shape[axis], from.strides[axis] * element, to.strides[axis] * element};
    Axis* inner = end == axes.begin() ? nullptr : end - 1;
    if (inner != nullptr && next.from_step == inner->extent * inner->from_step &&
        next.to_step == inner->extent * inner->to_step) {
      inner->extent *= next.extent;
    } else {
      *end++ = next;
    }
  }
  const auto take_fastest = [&](int64_t Axis::* step) {
    auto* fastest = std::min_element(axes.begin(), end, [&](const Axis& a, const Axis& b) {
      return std::abs(a.*step) < std::abs(b.*step);
    });
    if (fastest == end) return Axis{};
    std::rotate(fastest, fastest + 1, end);
    return std::exchange(*--end, Axis{});
  };
  const Axis columns = take_fastest(&Axis::to_step);
  const Axis rows = take_fastest(&Axis::from_step);
  return {columns, rows, axes};
}

template <size_t kBytes>
void copy_tile(const std::byte* from, std::byte* to, Axis rows, Axis columns) {
  const bool contiguous = columns.from_step == kBytes && columns.to_step == kBytes;
  for (int64_t row = 0; row < rows.extent; ++row) {
    const std::byte* source = from + row * rows.from_step;
    std::byte* target = to + row * rows.to_step;
    if (contiguous) {
      std::memcpy(target, source, columns.extent * kBytes);
      continue;
    }
    for (int64_t column = 0; column < columns.extent; ++column) {
      std::memcpy(target + column * columns.to_step, source + column * columns.from_step, kBytes);
    }
  }
}

auto tile_copier(int64_t element) {
  if (element == 1) return &copy_tile<1>;
  if (element == 2) return &copy_tile<2>;
  return element == 4 ? &copy_tile<4> : &copy_tile<8>;
}

}  // namespace

void copy(const Runtime& runtime, const TensorView& from, const MutableTensorView& to) {
  if (from.size() == 0) return;
  const Planes planes = planes_of(from, to);
  const Axis& rows = planes.rows;
  const Axis& columns = planes.columns;

  const int64_t element = size_of(from.dtype);
  const bool transposes = rows.extent > 1 && std::abs(rows.from_step) < std::abs(columns.from_step);
  const auto suits_kernel = [&](int64_t height, int64_t width) {
    return transposes && runtime.kernels != nullptr && rows.from_step == element &&
           columns.to_step == element && std::min(height, width) * element >= kMaxLanes * 4;
  };
  // In a transposition each column of a tile is another cache line, often in the same set.
  const auto [tile_rows, tile_columns] = suits_kernel(rows.extent, columns.extent)
                                             ? Tile{1024, kMostTransposedBytes / element}
                                         : transposes ? Tile{256, 16}
                                                      : Tile{16, 4096};
  const bool stream = is_worth_streaming(from.size() * element);
  const int64_t across = ceil_div(columns.extent, tile_columns);
  const int64_t down = ceil_div(rows.extent, tile_rows);
  const int64_t tiles = from.size() / (rows.extent * columns.extent) * down * across;
  const auto copier = tile_copier(element);

  runtime.split(tiles, 1, from.size(), [&](Span some) {
    const OffStackArray<std::byte, kBandBytes> band;
    for (int64_t tile = some.begin; tile < some.end; ++tile) {
      const int64_t column = tile % across * tile_columns;
      const int64_t row = tile / across % down * tile_rows;
      int64_t from_offset = row * rows.from_step + column * columns.from_step;
      int64_t to_offset = row * rows.to_step + column * columns.to_step;
      int64_t plane = tile / (across * down);
      for (const auto* axis = planes.outer.begin(); plane > 0; plane /= axis++->extent) {
        from_offset += plane % axis->extent * axis->from_step;
        to_offset += plane % axis->extent * axis->to_step;
      }
      const Transposition part{static_cast<const std::byte*>(from.data) + from_offset,
                               columns.from_step,
                               static_cast<std::byte*>(to.data) + to_offset,
                               rows.to_step,
                               std::min(tile_rows, rows.extent - row),
                               std::min(tile_columns, columns.extent - column),
                               band->data()};
      if (suits_kernel(part.rows, part.columns)) {
        runtime.kernels->transpose(part, element, stream);
      } else {
        copier(part.from, part.to, {part.rows, rows.from_step, rows.to_step},
               {part.columns, columns.from_step, columns.to_step});
      }
    }
  });
}

void widen(const Runtime& runtime, Source from, int64_t count, float* to) {
  if (runtime.kernels != nullptr && from.dtype != DType::Int64) {
    return runtime.kernels->convert(from, count, {}, /*stream=*/false, Sink::of(to));
  }
  for (int64_t i = 0; i < count; ++i) to[i] = from[i];
}

}  // namespace lowcast::cpu
