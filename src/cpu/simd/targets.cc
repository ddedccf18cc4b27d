// Gathers each instruction set's kernels into a table, and lists those that this CPU can run.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/targets.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd/entry_points-inl.h"

namespace lowcast::cpu::HWY_NAMESPACE {

#if LOWCAST_IS_SIMD_TARGET
constexpr Kernels kKernels{
    .name = {},
    .lanes = HWY_LANES(float),
    .encode = encode,
    .encode_and_measure = encode_and_measure,
    .encode_runs = encode_runs,
    .cast_doubles = cast_doubles,
    .decode = decode,
    .convert = convert,
    .transpose = transpose,
    .range = range,
    .widen_ranges = widen_ranges,
    .widen_block_ranges = widen_block_ranges,
    .power_scales = power_scales,
    .nvfp4_scales = nvfp4_scales,
    .add_block_errors = add_block_errors,
    .epilogue = epilogue,
    .add_squared_error = add_squared_error,
    .quantization_loss = quantization_loss,
    .sweep = sweep,
    .sum_patches = sum_patches,
    .sum_runs = sum_runs,
    .mean_windows = mean_windows,
    .sum_squares = sum_squares,
    .normalize = normalize,
    .gate = gate,
};
#endif

}  // namespace lowcast::cpu::HWY_NAMESPACE

#if HWY_ONCE

#include <hwy/cache_control.h>
#include <hwy/targets.h>

#include <vector>

namespace lowcast::cpu {
namespace {

std::vector<const Kernels*> find_usable_kernels() {
  struct Target {
    int64_t bit;
    const Kernels* kernels;
  };
  const std::initializer_list<Target> compiled = {
      {HWY_AVX3_DL, HWY_CHOOSE_AVX3_DL(kKernels)},
      {HWY_AVX3, HWY_CHOOSE_AVX3(kKernels)},
      {HWY_AVX2, HWY_CHOOSE_AVX2(kKernels)},
      {HWY_SSE4, HWY_CHOOSE_SSE4(kKernels)},
      {HWY_SSSE3, HWY_CHOOSE_SSSE3(kKernels)},
      {HWY_NEON, HWY_CHOOSE_NEON(kKernels)},
#ifdef HWY_NEON_WITHOUT_AES  // These two came after version 1.0.3.
      {HWY_NEON_WITHOUT_AES, HWY_CHOOSE_NEON_WITHOUT_AES(kKernels)},
      {HWY_SSE2, HWY_CHOOSE_SSE2(kKernels)},
#endif
  };
  std::vector<const Kernels*> usable;
  for (const auto& [bit, kernels] : compiled) {
    if (kernels == nullptr || (hwy::SupportedTargets() & bit) == 0) continue;
    auto* named = new Kernels(*kernels);
    named->name = hwy::TargetName(bit);
    usable.push_back(named);
  }
  return usable;
}

}  // namespace

std::span<const Kernels* const> usable_kernels() {
  // Never destroyed, so that other threads may still call operators while the process exits.
  static const auto* const usable = new std::vector(find_usable_kernels());
  return *usable;
}

void finish_streaming() { hwy::FlushStream(); }

}  // namespace lowcast::cpu

#endif
