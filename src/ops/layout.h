// How a layout orders the axes in memory.
#pragma once

#include "lowcast/tensor.h"

namespace lowcast {

constexpr bool has_channel_axis(int rank) { return rank >= 3 && rank <= 5; }
constexpr int channel_axis(int rank) { return rank <= 3 ? 0 : 1; }

/// Inside the core a matrix can be channels-last too. Its rows are the channels.
inline constexpr Layout kColumnMajor = Layout::ChannelsLast;

/// `dense_strides` for a checked shape.
Dims strides_in(const Dims& shape, Layout layout);

/// Per-axis values, reordered from the outermost axis in memory to the innermost.
Dims in_memory_order(const Dims& values, Layout layout);

/// Whether the tensor has no gaps in this layout. An empty one is dense in any.
bool is_dense(const Dims& shape, const Dims& strides, Layout layout);

}  // namespace lowcast
