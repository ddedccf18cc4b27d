#include "lowcast/nvfp4_quant.h"

#include "ops/blocks.h"

namespace lowcast {
namespace {

constexpr Check kCheck("nvfp4_quant");

/// Rows whose last block is partial, with room for a whole one.
class PaddedRows {
 public:
  /// `columns` is the padded length of the last axis.
  PaddedRows(const Call& call, const TensorView& like, int64_t columns) : shape_(like.shape) {
    Dims padded = like.shape;
    padded.back() = columns;
    bytes_ = {call.scratch(), padded.product() * size_of(like.dtype)};
    whole_ = {bytes_.data(), like.dtype, padded};
  }

  const MutableTensorView& whole() const { return whole_; }
  MutableTensorView unpadded() const { return {whole_.data, whole_.dtype, shape_, whole_.strides}; }

 private:
  Dims shape_;
  cpu::Scratch<std::byte> bytes_;
  MutableTensorView whole_;
};

/// Returns the global scale.
float run(const Call& call, const TensorView& x, const Nvfp4QuantOptions& options,
          const MutableTensorView& codes, const MutableTensorView& scale) {
  const DenseInput input(call, x);
  const DenseOutput dense_codes(call, codes);
  const DenseOutput dense_scale(call, scale);
  const float global_scale =
      call.run(Nvfp4Task{input.source(), scale.size(), options.global_scale.value_or(0),
                         options.search, dense_codes.sink().data, dense_scale.sink().data});
  dense_codes.commit();
  dense_scale.commit();
  return global_scale;
}

/// Zeros change neither a block's greatest magnitude nor its error.
float run_padded(const Call& call, const TensorView& x, const Nvfp4QuantOptions& options,
                 const MutableQuantizedView& out) {
  const int64_t columns = out.scale.shape.back() * kNvfp4BlockSize;
  const PaddedRows values(call, x, columns);
  const PaddedRows codes(call, out.codes, columns / 2);
  fill_zero(call, values.whole());
  call.copy(x, values.unpadded());
  const float global_scale = run(call, values.whole(), options, codes.whole(), out.scale);
  call.copy(codes.unpadded(), out.codes);
  return global_scale;
}

}  // namespace

float nvfp4_global_scale(float amax) {
  const cpu::DefaultFloatMode float_mode;
  if (!(amax >= 0 && is_finite(amax))) {
    Check("nvfp4_global_scale").fail("amax must be finite and not negative, not ", amax);
  }
  return Nvfp4Rule::global_scale_for(amax);
}

QuantizedSpec nvfp4_quant_spec(const TensorSpec& x, const Nvfp4QuantOptions& options) {
  kCheck.rank("x", x.shape, 1, kMaxRank);
  kCheck.float_input("x", x.dtype);
  if (const float given = options.global_scale.value_or(1);
      !(given >= Nvfp4Rule::kLeastGlobalScale && given <= Nvfp4Rule::kGreatestGlobalScale)) {
    kCheck.fail("global_scale must be from 2^-117 to 2^118, not ", given);
  }
  Dims block = Dims::filled(x.shape.rank(), 1);
  block.back() = kNvfp4BlockSize;
  return {.format = Nvfp4Rule::kCodes.format,
          .granularity = Granularity::per_block(block),
          .codes = kCheck.codes_for(Nvfp4Rule::kCodes, x.shape, Layout::RowMajor),
          .scale = {DType::Float8E4M3, block_counts(x.shape, block)},
          .global_scale = TensorSpec{DType::Float32, {}}};
}

void nvfp4_quant(const Context& context, const TensorView& x, const Nvfp4QuantOptions& options,
                 const MutableQuantizedView& out) {
  kCheck.outputs(out, nvfp4_quant_spec(x.spec(), options));
  check_on_host(kCheck, context);
  const Call call(
      kCheck, context, {{"x", x}}, {},
      {{"out.codes", out.codes}, {"out.scale", out.scale}, {"out.global_scale", out.global_scale}});

  float global_scale = options.global_scale.value_or(1);
  if (x.size() > 0) {
    global_scale = x.shape.back() % kNvfp4BlockSize == 0
                       ? run(call, x, options, out.codes, out.scale)
                       : run_padded(call, x, options, out);
  }
  if (out.global_scale) call.copy({&global_scale, DType::Float32, {}}, *out.global_scale);
}

}  // namespace lowcast
