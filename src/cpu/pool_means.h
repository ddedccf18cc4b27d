// Collects the float32 means of consecutive outputs, and stores them a batch at a time.
#pragma once

#include <array>

#include "cpu/runtime.h"
#include "task/pool.h"

namespace lowcast::cpu {

/// One for each thread. Whatever is pending is stored when it is destroyed.
class Means {
 public:
  static constexpr int64_t kBatch = 1024;

  Means(const Kernels& kernels, const PoolTask& task);
  ~Means() { flush(); }
  Means(const Means&) = delete;
  Means& operator=(const Means&) = delete;

  /// Where to put the means of at most kBatch outputs. There is room for kMaxLanes more.
  float* reserve(int64_t first_output, int64_t count) {
    if (first_output != pending_.end || pending_.size() + count > kBatch) {
      flush();
      pending_ = {first_output, first_output};
    }
    pending_.end += count;
    return &means_[pending_.size() - count];
  }

  /// The means of windows too large for a float32 sum, each of `count` elements.
  void from_totals(std::span<const double> sums, double count, float* means) const;

 private:
  void flush();
  void store_floats();
  void store_codes();

  const Kernels& kernels_;
  const PoolTask& task_;
  bool stream_;
  Span pending_{0, 0};
  alignas(64) std::array<float, kBatch + kMaxLanes> means_;
};

}  // namespace lowcast::cpu
