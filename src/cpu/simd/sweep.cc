// GPTQ's sweep over a panel's columns, with a row of the weight in each lane.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/sweep.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/grid-inl.h"
#include "cpu/sweep_tile.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kVectors = SweepTile::kRows / kFloats;

HWY_INLINE F32 get(const SweepTile::Column& column, int64_t vector) {
  return hn::Load(kF32, column.data() + vector * kFloats);
}

HWY_INLINE void put(F32 value, SweepTile::Column& column, int64_t vector) {
  hn::Store(value, kF32, column.data() + vector * kFloats);
}

}  // namespace

// No product is fused with its sum, since not every instruction set could do the same.
void sweep(const SweepTask& task, SweepTile& tile) {
  const Grid grid(*task.format);
  tile.loss.fill(0);
  for (int64_t j = 0; j < task.columns; ++j) {
    const std::byte* factor = (task.factor + j * task.columns).data;
    F32 sums[kVectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops its attributes.
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVectors; ++v) sums[v] = get(tile.carried[j], v);
    for (int64_t i = 0; i < j; ++i) {
      const F32 share = hn::Set(kF32, load_unaligned<float>(factor, i));
#pragma GCC unroll 8
      for (int64_t v = 0; v < kVectors; ++v) {
        sums[v] = hn::Add(sums[v], hn::Mul(share, get(tile.errors[i], v)));
      }
    }
    const auto pivot = load_unaligned<float>(factor, j);
    const F32 inverse = hn::Set(kF32, 1 / pivot);
#pragma GCC unroll 8
    for (int64_t v = 0; v < kVectors; ++v) {
      const F32 weight = get(tile.weight[j], v);
      const F32 scale = get(tile.scale[task.is_search ? 0 : j], v);
      const F32 zero_point =
          task.zero_point ? get(tile.zero_point[task.is_search ? 0 : j], v) : hn::Zero(kF32);
      const F32 target = hn::Add(weight, hn::Mul(sums[v], inverse));
      const F32 code = hn::IfThenElseZero(hn::Gt(scale, hn::Zero(kF32)),
                                          grid.nearest(hn::Div(target, scale), zero_point));
      const F32 value = hn::Mul(code, scale);
      const F32 miss = hn::Mul(hn::Sub(target, value), hn::Set(kF32, pivot));
      put(hn::Sub(weight, value), tile.errors[j], v);
      put(code, tile.codes[j], v);
      put(hn::Add(get(tile.loss, v), hn::Mul(miss, miss)), tile.loss, v);
    }
  }
  for (float& loss : tile.loss) loss = canonical(loss);
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
