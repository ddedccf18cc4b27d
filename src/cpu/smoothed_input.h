// dynamic_quant's v = x * smooth, a tile at a time.
#pragma once

#include <array>

#include "cpu/runtime.h"
#include "task/dynamic_quant.h"

namespace lowcast::cpu {

/// One for each thread.
class SmoothedInput {
 public:
  SmoothedInput(const Kernels& kernels, const DynamicQuantTask& task)
      : kernels_(kernels), task_(task) {}

  /// Calls `visit(run, values)` for consecutive runs that make up `span`.
  template <class Visit>
  void for_each_run(Span span, Visit visit) {
    if (!task_.smooth) return visit(span, task_.x + span.begin);
    const int64_t length = span.size() <= kLongestKept ? span.size() : 2 * kTile;
    span.for_each_tile(length, [&](Span tile) { visit(tile, read(tile)); });
  }

 private:
  /// A row of up to this many is multiplied once, though it is read twice. A longer one goes in
  /// tiles that stay in the first-level cache.
  static constexpr int64_t kLongestKept = 8 * kTile;

  Source read(Span tile);
  Operand<float> factors(int64_t row, Span columns);

  const Kernels& kernels_;
  const DynamicQuantTask& task_;
  // What the two arrays hold now.
  Span products_span_{0, 0};
  Span factors_span_{0, 0};
  Source float_factors_;
  alignas(64) std::array<float, kLongestKept> products_;
  alignas(64) std::array<float, kLongestKept> factors_;
};

}  // namespace lowcast::cpu
