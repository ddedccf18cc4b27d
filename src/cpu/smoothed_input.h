// dynamic_quant's v = x * smooth, a tile at a time.
#pragma once

#include <span>

#include "cpu/off_stack.h"
#include "cpu/runtime.h"
#include "task/dynamic_quant.h"

namespace lowcast::cpu {

/// One for each thread.
class SmoothedInput {
 public:
  /// The floats that let a long row be multiplied once, though it is read twice, or 0 if none help.
  static int64_t room_for(const DynamicQuantTask& task) {
    const bool helps = task.smooth && task.mode == QuantMode::PerToken && task.columns > kLength &&
                       task.columns <= kLongestKept;
    return helps ? 2 * ceil_div(task.columns, kMaxLanes) * kMaxLanes : 0;
  }

  /// With no `room`, long rows go in tiles.
  SmoothedInput(const Kernels& kernels, const DynamicQuantTask& task, std::span<float> room)
      : kernels_(kernels), task_(task) {
    if (room.empty()) room = *own_room_;
    products_ = room.first(room.size() / 2);
    factors_ = room.last(room.size() / 2);
  }
  SmoothedInput(const SmoothedInput&) = delete;
  SmoothedInput& operator=(const SmoothedInput&) = delete;

  /// Calls `visit(run, values)` for consecutive runs that make up `span`.
  template <class Visit>
  void for_each_run(Span span, Visit visit) {
    if (!task_.smooth) return visit(span, task_.x + span.begin);
    span.for_each_tile(std::ssize(products_), [&](Span tile) { visit(tile, read(tile)); });
  }

 private:
  static constexpr int64_t kLength = 2 * kTile;
  static constexpr int64_t kLongestKept = 8 * kTile;

  Source read(Span tile);
  Operand<float> factors(int64_t row, Span columns);

  const Kernels& kernels_;
  const DynamicQuantTask& task_;
  // What the two arrays hold now.
  Span products_span_{0, 0};
  Span factors_span_{0, 0};
  Source float_factors_;
  std::span<float> products_;
  std::span<float> factors_;
  OffStackArray<float, 2 * kLength> own_room_;
};

}  // namespace lowcast::cpu
