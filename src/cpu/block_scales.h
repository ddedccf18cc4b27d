// The steps from a strip of blocks to their scales: measuring, and each rule's own.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/runtime.h"
#include "task/range_quant.h"

namespace lowcast::cpu {

inline constexpr int64_t kMaxBlocks = kTile;

/// A value for each block of a strip. Kernels may run over by less than kBlockSlack.
template <class T>
struct alignas(64) PerBlock : std::array<T, kMaxBlocks + kBlockSlack> {};

struct StripBlocks {
  int64_t count;
  PerBlock<int32_t> max_keys;  ///< Of the magnitudes, unless the rule is a RangeRule.
  PerBlock<float> factors;     ///< What the elements are divided or multiplied by.
  PerBlock<float> inverses;    ///< Of divisors.
  // These two are for a RangeRule.
  PerBlock<int32_t> min_keys;
  PerBlock<float> zero_points;
};

/// A strip's elements, and where its results go.
struct Strip {
  Stack x;  ///< Of any height.
  int64_t columns;
  int64_t length;  ///< Of a block.
  Sink scale;
  Sink zero_point;
};

/// Widens each block's range by these rows. Without `min_keys`, it measures magnitudes.
void measure_blocks(const Kernels& kernels, const Stack& x, int64_t columns, int64_t length,
                    int32_t* min_keys, int32_t* max_keys);

float greatest_amax(const Kernels& kernels, const int32_t* amax_bits, int64_t count);

// Each stores a measured strip's scales, and leaves in `blocks` what encoding needs.
void find_scales(const Kernels& kernels, const QuotientRule& rule, const Strip& strip,
                 StripBlocks& blocks);
void find_scales(const Kernels& kernels, const PowerRule& rule, const Strip& strip,
                 StripBlocks& blocks);
void find_scales(const Kernels& kernels, const RangeRule& rule, const Strip& strip,
                 StripBlocks& blocks);

}  // namespace lowcast::cpu
