// Arm's dot product adds four products of signed bytes to each lane, exactly.
#include "cpu/matmul/instruction_set.h"

#ifdef __aarch64__
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

namespace lowcast::cpu::matmul::neon_dot {
namespace {

constexpr int kLanes = 4;
constexpr int kIntegerTile = 4;
constexpr int kFloatTile = 4;

#include "cpu/matmul/vectors-inl.h"

LOWCAST_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

LOWCAST_INLINE Floats widen_halves(Halves halves) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(halves))));
}

LOWCAST_INLINE Words extend(Halves halves) { return Words(vmovl_u16(uint16x4_t(halves))); }

LOWCAST_INLINE Words look_up(const Table& table, Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table.data()), uint8x16_t(indices)));
}

LOWCAST_INLINE Words add_signed_products(Words sums, Words weights, Words x) {
  // Compilers differ in how one function may use the intrinsic, and agree on this.
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(x));
  return sums;
}

struct Dot : PlainDot {
  static constexpr bool kIsSigned = true;

  LOWCAST_INLINE static Words add(Words sums, Words weights, Words x) {
    return add_signed_products(sums, weights, x);
  }
};

template <bool kIsPacked, bool kInBlocks>
using DotFor = Dot;

#include "cpu/matmul/table-inl.h"

}  // namespace
}  // namespace lowcast::cpu::matmul::neon_dot
#endif

namespace lowcast::cpu::matmul {

const MatmulKernels* neon_dot_kernels() {
#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  return &neon_dot::kKernels;
#elif defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? &neon_dot::kKernels : nullptr;
#else
  return nullptr;
#endif
}

}  // namespace lowcast::cpu::matmul
