#include "ops/layout.h"

#include <algorithm>

#include "ops/check.h"

namespace lowcast {
namespace {

/// The axis that lies at this place in memory order.
int axis_at(int place, int rank, Layout layout) {
  if (layout == Layout::RowMajor || place < channel_axis(rank)) return place;
  return place == rank - 1 ? channel_axis(rank) : place + 1;
}

}  // namespace

Dims in_memory_order(const Dims& values, Layout layout) {
  Dims ordered;
  for (int place = 0; place < values.rank(); ++place) {
    ordered.push_back(values[axis_at(place, values.rank(), layout)]);
  }
  return ordered;
}

bool is_dense(const Dims& shape, const Dims& strides, Layout layout) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return true;
  // Unsigned, since an unchecked shape may overflow; its operator refuses it later.
  uint64_t expected = 1;
  for (int place = shape.rank() - 1; place >= 0; --place) {
    const int axis = axis_at(place, shape.rank(), layout);
    if (shape[axis] != 1 && static_cast<uint64_t>(strides[axis]) != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

Dims dense_strides(const Dims& shape, Layout layout) {
  constexpr Check kCheck("dense_strides");
  kCheck.shape("the tensor", shape);
  if (layout == Layout::ChannelsLast) kCheck.rank("a channels-last tensor", shape, 3, 5);
  return strides_in(shape, layout);
}

Dims strides_in(const Dims& shape, Layout layout) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int place = shape.rank() - 1; place >= 0; --place) {
    const int axis = axis_at(place, shape.rank(), layout);
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Layout layout_of(const Dims& shape, const Dims& strides) {
  const bool channels_last = has_channel_axis(shape.rank()) &&
                             !is_dense(shape, strides, Layout::RowMajor) &&
                             is_dense(shape, strides, Layout::ChannelsLast);
  return channels_last ? Layout::ChannelsLast : Layout::RowMajor;
}

}  // namespace lowcast
