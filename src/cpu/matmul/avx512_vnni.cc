// VNNI adds four products of unsigned and signed bytes to each lane, exactly. AMX comes only
// with it, and leaves the scaling to the same code.
#include "cpu/matmul/instruction_set.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/matmul/amx_permission.h"

LOWCAST_BEGIN_INSTRUCTIONS("avx2,fma,f16c,avx512f,avx512vl,avx512dq,avx512bw,avx512vnni")
namespace lowcast::cpu::matmul::avx512_vnni {
namespace {

constexpr int kLanes = 16;
constexpr int kIntegerTile = 8;
constexpr int kFloatTile = 12;

#include "cpu/matmul/vectors-inl.h"

// The forms with no mask set off GCC 12's warning about uninitialised values.
constexpr __mmask16 kAll = 0xFFFF;

LOWCAST_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

LOWCAST_INLINE Floats widen_halves(Halves halves) {
  return _mm512_maskz_cvtph_ps(kAll, __m256i(halves));
}

LOWCAST_INLINE Words extend(Halves halves) {
  return Words(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(halves)));
}

LOWCAST_INLINE Words look_up(const Table& table, Words indices) {
  const __m512i all = _mm512_maskz_broadcast_i32x4(kAll, load<__m128i>(table.data()));
  return Words(_mm512_shuffle_epi8(all, __m512i(indices)));
}

struct Dot : PlainDot {
  LOWCAST_INLINE static Words add(Words sums, Words weights, Words x) {
    // Around the intrinsic, GCC 12 copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};

template <bool kIsPacked, bool kInBlocks>
using DotFor = Dot;

LOWCAST_INLINE Words add_signed_products(Words sums, Words weights, Words x) {
  return Dot::add(sums, weights ^ kTopBits, x) - Dot::add(Words{}, splat(kTopBits), x);
}

#include "cpu/matmul/table-inl.h"
// What only these vectors are wide enough for.
#include "cpu/matmul/avx512_squares-inl.h"
#include "cpu/matmul/vnni_rows-inl.h"
// These need the squares.
#include "cpu/matmul/avx512_columns-inl.h"
// AMX.
#include "cpu/matmul/amx_registers-inl.h"
#include "cpu/matmul/amx_rows-inl.h"
#include "cpu/matmul/amx_tiles-inl.h"

constexpr PlainRowsKernel kRowsKernel{.takes_signed_codes = false, .multiply = multiply_rows};
constexpr MatmulKernels kVnniKernels = [] {
  MatmulKernels kernels = kKernels;
  kernels.dot_codes = dot_few_tokens;
  kernels.most_dot_tokens = 24;
  kernels.fill_from_columns = weave_panels;
  kernels.plain_rows = &kRowsKernel;
  return kernels;
}();

constexpr AmxKernels kAmxKernels{
    .integers = integers_on_amx,
    .exact = kOnAmx<AmxTiles<Format::Int8, Totals::Exact, kAmxDepth / kStepColumns>>,
    .plain_rows = {.takes_signed_codes = true, .multiply = multiply_rows_on_amx},
};

}  // namespace
}  // namespace lowcast::cpu::matmul::avx512_vnni
LOWCAST_END_INSTRUCTIONS
#endif

namespace lowcast::cpu::matmul {

const MatmulKernels* avx512_vnni_kernels() {
#ifdef __x86_64__
  // Row kernels of 16 lanes, which these go with, need the rest of AVX-512.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vnni")) return &avx512_vnni::kVnniKernels;
#endif
  return nullptr;
}

const AmxKernels* amx_kernels() {
#ifdef __x86_64__
  if (may_use_amx()) return &avx512_vnni::kAmxKernels;
#endif
  return nullptr;
}

}  // namespace lowcast::cpu::matmul
