// AVX2 multiplies unsigned bytes by signed ones, and saturates the sum of each two products at 16
// bits. The three dot products here are three ways to stay exact.
#include "cpu/matmul/instruction_set.h"

#ifdef __x86_64__
#include <immintrin.h>

LOWCAST_BEGIN_INSTRUCTIONS("avx2,fma,f16c")
namespace lowcast::cpu::matmul::avx2 {
namespace {

constexpr int kLanes = 8;
constexpr int kIntegerTile = 4;
constexpr int kFloatTile = 6;

#include "cpu/matmul/vectors-inl.h"

LOWCAST_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
LOWCAST_INLINE Floats widen_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
LOWCAST_INLINE Words extend(Halves halves) { return Words(_mm256_cvtepu16_epi32(__m128i(halves))); }

LOWCAST_INLINE Words look_up(const Table& table, Words indices) {
  const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(table.data()));
  return Words(_mm256_shuffle_epi8(both, __m256i(indices)));
}

LOWCAST_INLINE Shorts byte_products(Words unsigned_bytes, Words signed_bytes) {
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

LOWCAST_INLINE Words short_products(Shorts a, Shorts b) {
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

LOWCAST_INLINE Words add_halves(Shorts halves) { return short_products(halves, Shorts{} + 1); }

/// Keeps the compiler from adding up products among themselves first, which spills registers.
LOWCAST_INLINE Words in_order(Words sums) {
  asm("" : "+x"(sums));
  return sums;
}

LOWCAST_INLINE Words add_signed_products(Words sums, Words weights, Words x) {
  return sums + short_products(even_bytes(weights), even_bytes(x)) +
         short_products(odd_bytes(weights), odd_bytes(x));
}

/// For 4-bit weights, a whole block adds up in 16 bits: each half of a lane gets 16 products of at
/// most 12 * 128. What the offset adds on the way may wrap around, since the start takes it out.
struct NarrowDot : PlainDot {
  static constexpr bool kStartsInHalves = true;

  LOWCAST_INLINE static Words add(Words sums, Words weights, Words x) {
    return in_order(Words(UnsignedShorts(sums) + UnsignedShorts(byte_products(weights, x))));
  }
  LOWCAST_INLINE static Words finish(Words sums) { return add_halves(Shorts(sums)); }
};

/// Two unsigned int8 weights saturate only where their two codes of x add up to more than 128 in
/// magnitude. With a scale for each token that is rare, so one of the two is left for afterwards.
template <bool kIsPacked>
struct WideDot : PlainDot {
  static constexpr bool kNeedsLeftovers = !kIsPacked;

  LOWCAST_INLINE static Words add(Words sums, Words weights, Words x) {
    return in_order(sums + add_halves(byte_products(weights, x)));
  }
};

/// With a scale for each block it is common, so the weight's sign moves to x, which is never -128.
struct SignedDot : PlainDot {
  static constexpr bool kIsSigned = true;

  LOWCAST_INLINE static Words add(Words sums, Words weights, Words x) {
    const auto magnitudes = Words(_mm256_abs_epi8(__m256i(weights)));
    const auto flipped = Words(_mm256_sign_epi8(__m256i(x), __m256i(weights)));
    return in_order(sums + add_halves(byte_products(magnitudes, flipped)));
  }
};

template <bool kIsPacked, bool kInBlocks>
using DotFor = std::conditional_t<!kInBlocks, WideDot<kIsPacked>,
                                  std::conditional_t<kIsPacked, NarrowDot, SignedDot>>;

#include "cpu/matmul/table-inl.h"

}  // namespace
}  // namespace lowcast::cpu::matmul::avx2
LOWCAST_END_INSTRUCTIONS
#endif

namespace lowcast::cpu::matmul {

const MatmulKernels* avx2_kernels() {
#ifdef __x86_64__
  // Row kernels of 8 lanes or more, which these go with, need FMA and F16C too.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2")) return &avx2::kKernels;
#endif
  return nullptr;
}

}  // namespace lowcast::cpu::matmul
