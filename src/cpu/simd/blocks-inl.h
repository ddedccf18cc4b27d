// Kernels work in blocks of four float vectors, which make one vector of 8-bit codes. Here too is
// the handling of row ends: the last block of a row overlaps the one before it, and a row shorter
// than a block is copied into a padded one.
#if defined(LOWCAST_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_BLOCKS_INL_H
#undef LOWCAST_BLOCKS_INL_H
#else
#define LOWCAST_BLOCKS_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

inline constexpr int64_t kBlock = 4 * kFloats;

struct Block {
  F32 a, b, c, d;
};

HWY_INLINE Block splat_block(float value) {
  const F32 v = hn::Set(kF32, value);
  return {v, v, v, v};
}

HWY_INLINE Block add(const Block& x, const Block& y) {
  return {hn::Add(x.a, y.a), hn::Add(x.b, y.b), hn::Add(x.c, y.c), hn::Add(x.d, y.d)};
}
HWY_INLINE Block subtract(const Block& x, const Block& y) {
  return {hn::Sub(x.a, y.a), hn::Sub(x.b, y.b), hn::Sub(x.c, y.c), hn::Sub(x.d, y.d)};
}
HWY_INLINE Block multiply(const Block& x, const Block& y) {
  return {hn::Mul(x.a, y.a), hn::Mul(x.b, y.b), hn::Mul(x.c, y.c), hn::Mul(x.d, y.d)};
}
HWY_INLINE Block divide(const Block& x, const Block& y) {
  return {hn::Div(x.a, y.a), hn::Div(x.b, y.b), hn::Div(x.c, y.c), hn::Div(x.d, y.d)};
}

/// True if any lane is NaN, and now and then otherwise. One test is cheaper than four selects.
HWY_INLINE bool may_hold_nan(const Block& x) {
  const F32 sum = hn::Add(hn::Add(x.a, x.b), hn::Add(x.c, x.d));
  return !hn::AllFalse(kF32, hn::IsNaN(sum));
}

HWY_INLINE F32 replace_nan(F32 x, F32 with) { return hn::IfThenElse(hn::IsNaN(x), with, x); }

HWY_INLINE Block replace_nan(const Block& x, float value) {
  const F32 with = hn::Set(kF32, value);
  return {replace_nan(x.a, with), replace_nan(x.b, with), replace_nan(x.c, with),
          replace_nan(x.d, with)};
}

template <DType kType>
HWY_INLINE Block load_block(const std::byte* row, int64_t i) {
  constexpr int64_t kStep = kFloats * size_of(kType);
  const std::byte* from = row + i * size_of(kType);
  return {load_floats<kType>(kF32, from), load_floats<kType>(kF32, from + kStep),
          load_floats<kType>(kF32, from + 2 * kStep), load_floats<kType>(kF32, from + 3 * kStep)};
}

HWY_INLINE void store_floats(const Block& x, void* floats, Stores stores = Stores::Cached) {
  auto* to = static_cast<std::byte*>(floats);
  store(x.a, to, stores);
  store(x.b, to + kBytes, stores);
  store(x.c, to + 2 * kBytes, stores);
  store(x.d, to + 3 * kBytes, stores);
}

/// Widens two vectors of bfloat16. Each 16 bytes give their first four values to one vector, and
/// their last four to the next.
HWY_INLINE Block interleave_with_zeros(U16 first, U16 second) {
  const U16 zero = hn::Zero(kU16);
  return {hn::BitCast(kF32, hn::InterleaveLower(kU16, zero, first)),
          hn::BitCast(kF32, hn::InterleaveUpper(kU16, zero, first)),
          hn::BitCast(kF32, hn::InterleaveLower(kU16, zero, second)),
          hn::BitCast(kF32, hn::InterleaveUpper(kU16, zero, second))};
}

/// Where each step of kStep elements begins in a row of at least kStep.
template <int64_t kStep>
class Steps {
 public:
  explicit Steps(int64_t n) : n_(n) {}

  struct Iterator {
    int64_t at;
    int64_t n;

    HWY_INLINE int64_t operator*() const { return at < n - kStep ? at : n - kStep; }
    HWY_INLINE void operator++() { at += kStep; }
    HWY_INLINE bool operator!=(const Iterator& /*end*/) const { return at < n; }
  };

  HWY_INLINE Iterator begin() const { return {0, n_}; }
  HWY_INLINE Iterator end() const { return {n_, n_}; }

 private:
  int64_t n_;
};

using Blocks = Steps<kBlock>;

/// How much of a row a kernel does before it chooses its loop anew.
inline constexpr int64_t kStretch = 8192;

/// Calls `visit(first, count)` on pieces of `length`. The last also takes a rest under a block.
template <class Visit>
HWY_INLINE void for_each_stretch(int64_t n, int64_t length, Visit visit) {
  for (int64_t first = 0; first < n;) {
    const int64_t count = n - first < length + kBlock ? n - first : length;
    visit(first, count);
    first += count;
  }
}

/// Room for one block of any type.
class Padding {
 public:
  std::byte* data() { return bytes_.data(); }

  /// A copy of a short row, followed by zeros.
  const std::byte* hold(const std::byte* row, int64_t size_in_bytes) {
    bytes_.fill({});
    std::memcpy(bytes_.data(), row, size_in_bytes);
    return bytes_.data();
  }

  Source hold(Source row, int64_t n) { return {hold(row.data, n * size_of(row.dtype)), row.dtype}; }

  template <class T>
  Operand<T> hold(Operand<T> operand, int64_t n) {
    const int64_t values = ((n - 1) >> operand.run_bits) + 1;
    if (operand.each != nullptr) operand.each = hold(operand.each, values * sizeof(T));
    return operand;
  }

 private:
  alignas(64) std::array<std::byte, kBlock * sizeof(double)> bytes_;
};

/// The values for the block at element `i`, from an array with one for each run.
HWY_INLINE Block run_values(const std::byte* values, int run_bits, int64_t i) {
  static_assert(kBlock / 2 <= kLeastRun);
  const F32 first = hn::Set(kF32, load_unaligned<float>(values, i >> run_bits));
  if constexpr (kBlock <= kLeastRun) return {first, first, first, first};
  const F32 second = hn::Set(kF32, load_unaligned<float>(values, (i + kBlock / 2) >> run_bits));
  return {first, first, second, second};
}

/// The same for runs of kShortRun, and a block in the plain order.
HWY_INLINE Block short_run_values(const std::byte* values, int64_t i) {
  const auto of_vector = [&](int64_t vector) LOWCAST_INLINE_LAMBDA {
    const int64_t run = (i >> kShortRunBits) + vector * kFloats / kShortRun;
    return hn::Set(kF32, load_unaligned<float>(values, run));
  };
  return {of_vector(0), of_vector(1), of_vector(2), of_vector(3)};
}

/// Reads an Operand of 32-bit values. A single value is spread over one block, which is then read
/// again and again, so that it takes the same instructions as an array and no register.
template <class T>
class OperandReader {
 public:
  HWY_INLINE OperandReader(const Operand<T>& operand, Padding& spread)
      : data_(operand.each), index_mask_(-1), run_bits_(operand.run_bits) {
    if (operand.each != nullptr) return;
    const auto value = hn::Set(hn::ScalableTag<T>(), operand.value);
    for (size_t at = 0; at < kBlock * sizeof(T); at += kBytes) store(value, spread.data() + at);
    data_ = spread.data();
    index_mask_ = 0;
  }

  /// The values for the block that begins at element `i`.
  HWY_INLINE Block block(int64_t i) const {
    if (run_bits_ == 0) return load_block<DType::Float32>(data_, i & index_mask_);
    return run_bits_ == kShortRunBits ? short_run_values(data_, i)
                                      : run_values(data_, run_bits_, i);
  }

 private:
  const std::byte* data_;
  int64_t index_mask_;
  int run_bits_;
};

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
