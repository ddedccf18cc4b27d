// One pass counts the data into bins. They give the starting range and bound every candidate's
// loss, so that only the few that might win are evaluated on the data itself.
#include "cpu/ifmr.h"

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "cpu/backend.h"
#include "cpu/loss_bounds.h"

namespace lowcast::cpu {
namespace {

using Candidates = std::pmr::vector<Candidate>;
using Losses = std::pmr::vector<double>;

/// With more bits, levels lie closer together than bins do, and the bounds tell nothing apart.
constexpr int kMostBitsToBound = 10;

ClipRange order_statistics(const Runtime& runtime, const IfmrTask& task,
                           std::span<const Bin> bins) {
  const auto [lo, hi] =
      select(runtime, task.data, task.size, bins, {task.low_rank - 1, task.size - task.high_rank});
  return {lo, hi};
}

Candidates possible_winners(const Runtime& runtime, std::span<const Bin> bins,
                            const IfmrSearch& search, const ClipRange& range) {
  Candidates candidates(runtime.scratch);
  for (int i = 0; i < search.count; ++i) candidates.push_back(search.candidate(range, i));
  if (search.bits > kMostBitsToBound) return candidates;

  const LossBounds bounds(bins, runtime.scratch);
  std::pmr::vector<Interval> losses(runtime.scratch);
  double least_loss_at_most = kInf;
  for (const Candidate& candidate : candidates) {
    losses.push_back(bounds.of(candidate));
    least_loss_at_most = std::min(least_loss_at_most, losses.back().most);
  }
  size_t kept = 0;
  for (size_t i = 0; i < losses.size(); ++i) {
    if (losses[i].least <= least_loss_at_most) candidates[kept++] = candidates[i];
  }
  candidates.resize(kept);
  return candidates;
}

/// For data in which each bin is one value.
Losses losses_on_bins(const Runtime& runtime, std::span<const Bin> bins,
                      const Candidates& candidates) {
  constexpr int64_t kScalarCost = 32;
  const int64_t count = std::ssize(candidates);
  Losses losses(count, runtime.scratch);
  runtime.split(count, 1, count * std::ssize(bins) * kScalarCost, [&](Span some) {
    for (int64_t i = some.begin; i < some.end; ++i) {
      double loss = 0;
      for (const Bin& bin : bins) {
        loss += static_cast<double>(bin.count) * candidates[i].squared_error(bin.edge);
      }
      losses[i] = loss;
    }
  });
  return losses;
}

/// The kernel squares errors in float32. A power of two keeps them in range and changes no bit.
float factor_for_squares(float amax) {
  if (amax > 0x1p50F) return power_of_two(50 - std::ilogb(amax));
  return amax < 0x1p-20F ? power_of_two(std::min(-std::ilogb(amax), kExponentBias)) : 1;
}

/// Proportional to the losses.
Losses losses_on_data(const Runtime& runtime, const IfmrTask& task, float amax,
                      const Candidates& candidates) {
  using Limits = std::numeric_limits<float>;
  const float factor = factor_for_squares(amax);
  const int64_t count = std::ssize(candidates);
  Losses losses(Runtime::slice_count(task.size) * count, runtime.scratch);

  runtime.for_each_slice(task.size, [&](int64_t slice, Span span) {
    alignas(64) std::array<float, kTile> floats;
    span.for_each_tile(kTile, [&](Span tile) {
      runtime.kernels->convert(task.data + tile.begin, tile.size(), {true, {factor}},
                               /*stream=*/false, Sink::of(floats.data()));
      for (int64_t i = 0; i < count; ++i) {
        Candidate scaled = candidates[i];
        scaled.scale = std::clamp(scaled.scale * factor, Limits::denorm_min(), Limits::max());
        losses[slice * count + i] +=
            runtime.kernels->quantization_loss(floats.data(), tile.size(), scaled);
      }
    });
  });

  for (int64_t i = count; i < std::ssize(losses); ++i) losses[i % count] += losses[i];
  losses.resize(count);
  return losses;
}

}  // namespace

Candidate search_exact_bins(const Runtime& runtime, std::span<const Bin> bins,
                            const IfmrSearch& search, const ClipRange& range) {
  const Candidates candidates = possible_winners(runtime, bins, search, range);
  if (candidates.size() == 1) return candidates.front();
  const Losses losses = losses_on_bins(runtime, bins, candidates);
  return candidates[std::ranges::min_element(losses) - losses.begin()];
}

IfmrResult run(const Runtime& runtime, const IfmrTask& task) {
  const std::pmr::vector<Bin> bins = count_bins(runtime, task.data, task.size);
  const float least = bins.front().least();
  const float greatest = bins.back().greatest();
  if (!is_finite(least) || !is_finite(greatest)) return std::nullopt;

  const ClipRange range = task.range ? *task.range : order_statistics(runtime, task, bins);
  if (std::ranges::all_of(bins, &Bin::exact)) {
    return search_exact_bins(runtime, bins, task.search, range);
  }

  const Candidates candidates = possible_winners(runtime, bins, task.search, range);
  if (candidates.size() == 1) return candidates.front();
  const Losses losses = losses_on_data(runtime, task, std::max(-least, greatest), candidates);
  return candidates[std::ranges::min_element(losses) - losses.begin()];
}

}  // namespace lowcast::cpu
