// The loop that operators spend their time in. It checks nothing and adds nothing. Measuring
// another row in the same loop keeps the loads going during the arithmetic.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/encode_lean.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/float_mode.h"
#include "cpu/simd/encode_row-inl.h"
#include "cpu/simd/keys-inl.h"
#include "format/reciprocal.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

/// How many elements share a scale.
enum class Sharing : uint8_t { Row, Run, ShortRun, None };

/// Where elements need not line up with operands, bfloat16 widens in half the instructions.
template <DType kType, Sharing kSharing>
inline constexpr Order kCheapestOrder =
    kType == DType::BFloat16 && kSharing != Sharing::None &&
            (kSharing != Sharing::ShortRun || kBlock / 2 <= kShortRun)
        ? Order::Interleaved
        : Order::Plain;

template <DType kType, Order kOrder>
HWY_INLINE Block load_in_order(const std::byte* row, int64_t i) {
  if constexpr (kOrder == Order::Plain) return load_block<kType>(row, i);
  return interleave_with_zeros(load(kU16, row + 2 * i), load(kU16, row + 2 * i + kBytes));
}

/// If the row shares one scale, `other` is the row to measure. If not, it holds the inverses of
/// divisors.
template <DType kType, class Encoder, Sharing kSharing>
HWY_NOINLINE Range lean_row(const Row row, const std::byte* other) {
  constexpr Order kOrder = kCheapestOrder<kType, kSharing>;
  const Operand<float> scales = row.scaling.scale;
  const bool divides = row.scaling.divide;
  const bool shifts = std::is_same_v<Encoder, IntegerEncoder> && row.scaling.has_offset();
  const Block offset = splat_block(row.scaling.offset.value);
  const F32 row_scale = hn::Set(kF32, scales.value);
  const F32 row_inverse = hn::Set(kF32, divides ? 1 / scales.value : 0);
  const auto encoder = encoder_for<Encoder>(row);
  const CodeWriter writer(row);
  Prefetcher<kType> prefetcher(row);
  MagnitudeMeter<kType> meter;

  const auto values_for = [&](int64_t i, const std::byte* each, F32 one) LOWCAST_INLINE_LAMBDA {
    if constexpr (kSharing == Sharing::Run) return run_values(each, scales.run_bits, i);
    if constexpr (kSharing == Sharing::ShortRun) return short_run_values(each, i);
    if constexpr (kSharing == Sharing::None) return load_block<DType::Float32>(each, i);
    return Block{one, one, one, one};
  };
  const auto scaled = [&](int64_t i) LOWCAST_INLINE_LAMBDA {
    const Block scale = values_for(i, scales.each, row_scale);
    Block x = load_in_order<kType, kOrder>(row.x, i);
    x = divides ? divide_by_inverse(x, scale, values_for(i, other, row_inverse))
                : multiply(x, scale);
    return shifts ? add(x, offset) : x;
  };
  // Scaling one block while the last is encoded gives the processor two chains to work on.
  Block next = scaled(0);
  for (const int64_t i : Blocks(row.n)) {
    prefetcher.next_block();
    if constexpr (kSharing == Sharing::Row) meter.add_block(other, i);
    const U8 codes = encoder(next);
    next = scaled(std::min(i + kBlock, row.n - kBlock));
    writer.write(sort_packed<kOrder>(codes), i);
  }
  return kSharing == Sharing::Row ? meter.range() : Range{};
}

template <class ForIntegers, Sharing kSharing>
Range choose_loop(DType dtype, const Row& row, const std::byte* other) {
  Range result;
  with_dtype<DType::Float32, DType::BFloat16, DType::Float16>(dtype, [&]<DType kType>() {
    const Family family = row.encoding.format->family;
    if (family == Family::Integer) {
      result = lean_row<kType, ForIntegers, kSharing>(row, other);
    } else if (family == Family::HiFloat) {
      result = lean_row<kType, HiFloatEncoder<Rounding::Round>, kSharing>(row, other);
    } else {
      result = lean_row<kType, MinifloatEncoder<Rounding::Rint>, kSharing>(row, other);
    }
  });
  return result;
}

bool has_lean_loop(DType dtype, int64_t n) {
  return n >= kBlock && dtype != DType::Float64 && !has_met_denormals();
}

}  // namespace

bool try_lean_loop(DType dtype, const Row& row) {
  const Scaling& scaling = row.scaling;
  const FormatRow& format = *row.encoding.format;
  const float scale = scaling.scale.value;
  const float offset = scaling.offset.value;
  const bool is_uniform = scaling.scale.each == nullptr && scaling.offset.each == nullptr &&
                          scaling.zero_point.each == nullptr;
  const bool takes_format = format.bits <= 8 &&
                            row.encoding.rounding == format.default_rounding() &&
                            (format.family == Family::Integer || !scaling.has_offset());
  // These bounds keep a product finite too, so no NaN can come of it.
  const auto serves = [&](float amax) {
    const float reach = (scaling.divide ? amax / scale : amax * scale) + std::abs(offset);
    return Reciprocal::serves(scale, amax, offset) &&
           (format.family != Family::Integer || reach <= IntegerEncoder::kGreatest);
  };
  return is_uniform && takes_format && serves(0) && has_lean_loop(dtype, row.n) &&
         serves(choose_loop<IntegerEncoder, Sharing::Row>(dtype, row, row.x).amax());
}

Range encode_and_measure(Source x, int64_t n, const Scaling& scaling, const Encoding& encoding,
                         Traffic traffic, std::byte* codes, const std::byte* measured) {
  if (has_lean_loop(x.dtype, n) &&
      (!scaling.divide || Reciprocal::serves(scaling.scale.value, 0))) {
    const Row row{x.data, n, scaling, encoding, traffic, codes};
    return choose_loop<UnclampedEncoder, Sharing::Row>(x.dtype, row, measured);
  }
  encode(x, n, scaling, encoding, traffic, codes);
  return range({measured, x.dtype}, n, /*magnitudes=*/true);
}

void encode_runs(Source x, int64_t n, const Scaling& scaling, const float* inverses,
                 const Encoding& encoding, Traffic traffic, std::byte* codes) {
  if (!has_lean_loop(x.dtype, n)) return encode(x, n, scaling, encoding, traffic, codes);
  const Row row{x.data, n, scaling, encoding, traffic, codes};
  const std::byte* other = Source::of(inverses).data;
  if (scaling.scale.run_bits == 0) {
    choose_loop<UnclampedEncoder, Sharing::None>(x.dtype, row, other);
  } else if (scaling.scale.run_bits == kShortRunBits) {
    choose_loop<UnclampedEncoder, Sharing::ShortRun>(x.dtype, row, other);
  } else {
    choose_loop<UnclampedEncoder, Sharing::Run>(x.dtype, row, other);
  }
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
