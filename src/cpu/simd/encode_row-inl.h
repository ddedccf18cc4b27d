// What the encoding loops share. An encoder turns a block that holds no NaN into codes in packed
// order, one a byte.
#if defined(LOWCAST_ENCODE_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_ENCODE_ROW_INL_H
#undef LOWCAST_ENCODE_ROW_INL_H
#else
#define LOWCAST_ENCODE_ROW_INL_H
#endif

#include "cpu/simd/hifloat8_ranks-inl.h"
#include "cpu/simd/integer-inl.h"
#include "cpu/simd/minifloat-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

/// The rows of one call, each at least a block long.
struct Row {
  const std::byte* x;
  int64_t n;
  const Scaling& scaling;
  const Encoding& encoding;
  Traffic traffic;
  std::byte* codes;

  /// `own` is the scaling from `first` on.
  Row part(DType dtype, int64_t first, int64_t count, const Scaling& own) const {
    return {x + first * size_of(dtype),           count, own, encoding, traffic + first,
            codes + encoding.format->bytes(first)};
  }
};

template <class Encoder>
HWY_INLINE Encoder encoder_for(const Row& row) {
  if constexpr (std::is_same_v<Encoder, IntegerEncoder>) {
    const Operand<int32_t>& zero_point = row.scaling.zero_point;
    return {*row.encoding.format, zero_point.each == nullptr ? zero_point.value : 0};
  } else if constexpr (std::is_same_v<Encoder, UnclampedEncoder>) {
    return {};
  } else {
    return Encoder(row.encoding);
  }
}

/// Fetches one block of another row for each block of this one. Its elements are no wider.
template <DType kType>
class Prefetcher {
 public:
  HWY_INLINE explicit Prefetcher(const Row& row)
      : next_(row.traffic.ahead ? row.traffic.ahead.data : row.x),
        step_(kBlock * size_of(row.traffic.ahead ? row.traffic.ahead.dtype : kType)),
        across_pages_(row.traffic.across_pages) {}

  HWY_INLINE void next_block() {
    constexpr int64_t kSize = kBlock * size_of(kType);
    across_pages_ ? prefetch_across_pages<kSize>(next_) : prefetch<kSize>(next_);
    next_ += step_;
  }

 private:
  const std::byte* next_;
  int64_t step_;
  bool across_pages_;
};

HWY_INLINE F32 quotient(F32 x, F32 divisor, F32 inverse) {
  const F32 estimate = hn::Mul(x, inverse);
  return hn::NegMulAdd(hn::MulSub(estimate, divisor, x), inverse, estimate);
}

/// Reciprocal::divide. An infinite value or estimate gives NaN.
HWY_INLINE Block divide_by_inverse(const Block& x, const Block& divisor, const Block& inverse) {
  if constexpr (!kDividesByInverse) return divide(x, divisor);
  return {quotient(x.a, divisor.a, inverse.a), quotient(x.b, divisor.b, inverse.b),
          quotient(x.c, divisor.c, inverse.c), quotient(x.d, divisor.d, inverse.d)};
}

/// Encodes a row that has one scale, offset and zero point, and the format's default rounding.
/// Returns false, with any codes or none, if the row is not such, or holds a value beyond the loop.
bool try_lean_loop(DType dtype, const Row& row);

class CodeWriter {
 public:
  HWY_INLINE explicit CodeWriter(const Row& row)
      : codes_(row.codes),
        packed_(row.encoding.format->packed()),
        stores_(stores_for(row.traffic.stream, row.codes, row.encoding.format->bytes(row.n))) {}

  HWY_INLINE void write(U8 codes, int64_t i) const {
    if (!packed_) return store(codes, codes_ + i, stores_);
    const U16 pairs = hn::BitCast(kU16, hn::And(codes, byte_splat(0x0F)));
    const U16 packed = hn::Or(pairs, hn::ShiftRight<4>(pairs));
    const auto bytes = hn::LowerHalf(low_bytes(packed, packed));
    if constexpr (kBytes / 2 >= kPiece) {
      store(bytes, codes_ + (i >> 1), stores_);
    } else {
      store(bytes, codes_ + (i >> 1));
    }
  }

 private:
  std::byte* codes_;
  bool packed_;
  Stores stores_;
};

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
