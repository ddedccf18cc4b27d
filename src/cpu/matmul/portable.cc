// For any other processor: what the compiler makes of vectors of 16 bytes.
#include "cpu/matmul/instruction_set.h"

namespace lowcast::cpu::matmul {
namespace portable {
namespace {

constexpr int kLanes = 4;
constexpr int kIntegerTile = 2;
constexpr int kFloatTile = 2;

#include "cpu/matmul/vectors-inl.h"

LOWCAST_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
LOWCAST_INLINE Words extend(Halves halves) { return __builtin_convertvector(halves, Words); }

LOWCAST_INLINE Floats widen_halves(Halves halves) {
  const Words bits = extend(halves);
  const Words magnitudes = bits & 0x7FFF;
  const Words normal = (magnitudes << 13) + ((kExponentBias - 15) << kFractionBits);
  const auto denormal = Words(to_floats(magnitudes) * 0x1p-24F);
  const auto is_denormal = Words(Ints(magnitudes) < 0x400);
  const Words inf_or_nan = Words(Ints(magnitudes) >= 0x7C00) & kInfBits;
  return Floats((is_denormal & denormal) | (~is_denormal & normal) | inf_or_nan |
                ((bits & 0x8000) << 16));
}

inline Words look_up(const Table& table, Words indices) {
  auto bytes = std::bit_cast<Table>(indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return std::bit_cast<Words>(bytes);
}

LOWCAST_INLINE Words add_halves(Shorts halves) {
  return signed_field(Words(halves), 0, 16) + signed_field(Words(halves), 16, 16);
}

LOWCAST_INLINE Words add_signed_products(Words sums, Words weights, Words x) {
  return sums + add_halves(even_bytes(weights) * even_bytes(x)) +
         add_halves(odd_bytes(weights) * odd_bytes(x));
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
}  // namespace portable

const MatmulKernels& portable_kernels() { return portable::kKernels; }

}  // namespace lowcast::cpu::matmul
