// Keeps memory busy while kernels compute.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/runtime.h"
#include "cpu/tuning.h"

namespace lowcast::cpu {

/// An output this large would leave the cache before anyone read it, so it is written past the
/// cache. That saves reading each line just to overwrite it.
constexpr bool is_worth_streaming(int64_t output_bytes) { return output_bytes >= (8 << 20); }

/// An input this large lies beyond the core's own caches, and pays for fetching far ahead.
constexpr bool is_far_away(int64_t input_bytes) { return input_bytes >= (4 << 20); }

/// For an operator that reads `size` elements of `x` and writes as many codes.
class TrafficPlan {
 public:
  TrafficPlan(Source x, int64_t size, const FormatRow& format)
      : x_(x), size_(size), stream_(is_worth_streaming(format.bytes(size))) {}

  /// While `span` is encoded, fetch just what lies `distance` elements further on.
  Traffic skipping(Span span, int64_t distance) const {
    return {x_ + std::min(span.begin + distance, size_ - span.size()), stream_};
  }

  /// For a thread that reads on from the end of `span`. It has already read `lead` elements more.
  Traffic during(Span span, int64_t lead = 0) const {
    if (!fetches_across_pages() || !is_far_away(size_ * size_of(x_.dtype))) {
      return skipping(span, lead + kTile);
    }
    Traffic traffic = skipping(span, lead);
    traffic.across_pages = true;
    return traffic;
  }

 private:
  Source x_;
  int64_t size_;
  bool stream_;
};

}  // namespace lowcast::cpu
