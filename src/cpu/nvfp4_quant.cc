// A strip of blocks is measured, given its scales, and encoded while it is in the cache.
//
// Finding the global scale takes no pass of its own. It is a power of two, and another power gives
// the same codes, with scales that differ only in their exponent. So each strip is encoded under
// its own global scale, and its scales are then moved to the common one.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/backend.h"
#include "cpu/block_scales.h"
#include "cpu/off_stack.h"
#include "cpu/scratch.h"
#include "cpu/traffic.h"
#include "format/reciprocal.h"

namespace lowcast::cpu {
namespace {

constexpr int64_t kStripBlocks = 256;
constexpr int64_t kStrip = kStripBlocks * kNvfp4BlockSize;
constexpr Encoding kEncoding = Encoding::sat(Nvfp4Rule::kCodes, Rounding::Rint);
constexpr const Minifloat& kScales = Nvfp4Rule::kScales.minifloat;

Span blocks_of(const Nvfp4Task& task, int64_t strip) {
  return {strip * kStripBlocks, std::min((strip + 1) * kStripBlocks, task.blocks)};
}

class StripEncoder {
 public:
  StripEncoder(const Kernels& kernels, const Nvfp4Task& task)
      : kernels_(kernels),
        task_(task),
        traffic_(task.x, task.blocks * kNvfp4BlockSize, Nvfp4Rule::kCodes) {}

  /// Makes this the strip that the other members work on.
  void measure(int64_t strip) {
    blocks_ = blocks_of(task_, strip);
    elements_ = {blocks_.begin * kNvfp4BlockSize, blocks_.end * kNvfp4BlockSize};
    x_ = task_.x + elements_.begin;
    std::fill_n(room_->amax_bits.begin(), blocks_.size() + kBlockSlack, 0);
    measure_blocks(kernels_, {x_}, elements_.size(), kNvfp4BlockSize, nullptr,
                   room_->amax_bits.data());
    amax_ = greatest_amax(kernels_, room_->amax_bits.data(), blocks_.size());
  }

  float finite_amax() const {
    if (is_finite(amax_)) return amax_;
    float amax = 0;
    for (int64_t i = 0; i < elements_.size(); ++i) {
      if (is_finite(x_[i])) amax = std::max(amax, std::abs(x_[i]));
    }
    return amax;
  }

  void encode(float global_scale) {
    Room& room = *room_;
    const Source searched =
        task_.search ? as_float32(kernels_, x_, elements_.size(), room.values.data()) : Source{};
    kernels_.nvfp4_scales(room.amax_bits.data(), blocks_.size(), Nvfp4Rule::under(global_scale),
                          searched.data, room.divisors.data(), room.inverses.data(),
                          task_.scale + blocks_.begin);

    Scaling scaling{.scale = Operand<float>::per_element(room.divisors.data()), .divide = true};
    scaling.scale.run_bits = kShortRunBits;
    const Traffic ahead = traffic_.during(elements_, kStrip);
    std::byte* codes = task_.codes + elements_.begin / 2;
    const auto greatest_scale = static_cast<float>(Nvfp4Rule::kScales.max);
    if (Reciprocal::serves(global_scale * Nvfp4Rule::kLeastScale, amax_) &&
        Reciprocal::serves(global_scale * greatest_scale, amax_)) {
      kernels_.encode_runs(x_, elements_.size(), scaling, room.inverses.data(), kEncoding, ahead,
                           codes);
    } else {
      kernels_.encode(x_, elements_.size(), scaling, kEncoding, ahead, codes);
    }
  }

 private:
  static_assert(kNvfp4BlockSize == kShortRun);

  struct Room {
    alignas(64) std::array<int32_t, kStripBlocks + kBlockSlack> amax_bits;
    alignas(64) std::array<float, kStripBlocks + kBlockSlack> divisors;
    alignas(64) std::array<float, kStripBlocks + kBlockSlack> inverses;
    alignas(64) std::array<float, kStrip> values;
  };

  const Kernels& kernels_;
  const Nvfp4Task& task_;
  TrafficPlan traffic_;
  OffStack<Room> room_;
  Span blocks_{};
  Span elements_{};
  Source x_;
  float amax_ = 0;
};

/// Moves a strip's scales from one global scale to a greater one. Returns false, and leaves them,
/// if one is NaN or would not stay normal, since it is then no longer the same number.
bool move_scales(const Nvfp4Task& task, int64_t strip, float from, float to) {
  const Span blocks = blocks_of(task, strip);
  const std::span codes(reinterpret_cast<uint8_t*>(task.scale) + blocks.begin, blocks.size());
  uint8_t least = UINT8_MAX;
  uint8_t greatest = 0;
  for (const uint8_t code : codes) {
    least = std::min(least, code);
    greatest = std::max(greatest, code);
  }
  const int binade = 1 << kScales.mantissa_bits;
  const int drop = (std::ilogb(to) - std::ilogb(from)) * binade;
  if (greatest > kScales.max_code || least - drop < binade) return false;
  for (uint8_t& code : codes) code = static_cast<uint8_t>(code - drop);
  return true;
}

}  // namespace

float run(const Runtime& runtime, const Nvfp4Task& task) {
  const int64_t strips = ceil_div(task.blocks, kStripBlocks);
  const auto for_each_strip = [&](const auto& visit) {
    runtime.split(strips, 1, task.blocks * kNvfp4BlockSize, [&](Span some) {
      StripEncoder encoder(*runtime.kernels, task);
      for (int64_t strip = some.begin; strip < some.end; ++strip) visit(encoder, strip);
    });
  };
  const auto encode_under = [](StripEncoder& encoder, int64_t strip, float global_scale) {
    encoder.measure(strip);
    encoder.encode(global_scale);
  };
  if (task.global_scale != 0) {
    for_each_strip([&](StripEncoder& encoder, int64_t strip) {
      encode_under(encoder, strip, task.global_scale);
    });
    return task.global_scale;
  }

  const Scratch<float> amax(runtime.scratch, strips);
  for_each_strip([&](StripEncoder& encoder, int64_t strip) {
    encoder.measure(strip);
    amax[strip] = encoder.finite_amax();
    // A search costs far more than reading twice, so it waits for the common scale.
    if (!task.search) encoder.encode(Nvfp4Rule::global_scale_for(amax[strip]));
  });
  const float common =
      Nvfp4Rule::global_scale_for(*std::max_element(amax.data(), amax.data() + strips));
  for_each_strip([&](StripEncoder& encoder, int64_t strip) {
    const float own = Nvfp4Rule::global_scale_for(amax[strip]);
    // Zeros have the least scale under any global scale.
    const bool is_done = !task.search && (own == common || amax[strip] == 0 ||
                                          move_scales(task, strip, own, common));
    if (!is_done) encode_under(encoder, strip, common);
  });
  return common;
}

}  // namespace lowcast::cpu
