// Each operator as an Operation. A new operator gets a function here and a line in
// `one_of_each`, which puts it under the tests of threads, scratch, float modes and arguments.
#pragma once

#include <optional>
#include <vector>

#include "harness/operation.h"
#include "lowcast/lowcast.h"

namespace lowcast::test {

/// A Quantization that owns its scales.
struct Scales {
  Format format;
  Array scale;
  std::optional<Array> zero_point{};
  Granularity granularity{};
  std::optional<Array> global_scale{};

  Quantization view() const;
};

/// Random scales for a tensor of `shape`, and random zero points if the format is an integer.
Scales scales_for(Format format, const Dims& shape, const Granularity& granularity = {});

Operation cast_of(const Array& x, const CastOptions& options);
Operation decode_of(const Array& codes, Format format, DType dtype = DType::Float32);

Operation quantize_of(const Array& x, const Scales& scales);
Operation dequantize_of(const Array& codes, const Scales& scales, DType dtype = DType::Float32);
/// Its one output holds the signal and the noise.
Operation squared_error_of(const Array& x, const Array& codes, const Scales& scales);

/// Its outputs are the codes, the scale, and the zero point if there is one.
Operation dynamic_quant_of(const Array& x, const DynamicQuantOptions& options,
                           const std::optional<Array>& smooth_scales = {},
                           const std::optional<Array>& group_index = {});

Operation quant_max_of(const Array& x, const Array& scale, const QuantMaxOptions& options = {});
Operation grouped_quant_max_of(const Array& x, const Array& scale, const Array& group_list,
                               const QuantMaxOptions& options = {});

/// `cumsum` completes `options.histogram`.
Operation ifmr_of(const Array& data, const IfmrOptions& options = {},
                  const std::optional<Array>& cumsum = {});

Operation pool_of(const Array& x, PoolSize size);
Operation pool_of(const Array& codes, const Scales& scales, PoolSize size);
Operation pool_backward_of(const Array& grad_output, PoolSize input_size);

/// Their outputs are the codes, the scale, and the zero point or global scale if there is one.
Operation block_quant_of(const Array& x, const BlockQuantOptions& options = {});
Operation mx_quant_of(const Array& x, const MxQuantOptions& options = {});
Operation nvfp4_quant_of(const Array& x, const Nvfp4QuantOptions& options = {});

/// A ScaleShift that owns its tensors.
struct Shift {
  Array scale;
  std::optional<Array> offset{};
};

Operation scale_cast_of(const Array& x, const Shift& shift, const ScaleCastOptions& options = {});
Operation grouped_scale_cast_of(const Array& x, const Shift& shift, const Array& group_index,
                                Format format = Format::Int8);
Operation scale_decode_of(const Array& codes, Format format, const Shift& shift,
                          DType dtype = DType::Float32);

/// A MatmulEpilogue that owns its tensors.
struct Epilogue {
  Array scale;
  std::optional<Array> pertoken_scale{};
  std::optional<Array> bias{};
  std::optional<Array> offset{};
};

Operation epilogue_of(const Array& product, const Epilogue& epilogue, DType dtype = DType::Float32);

/// A GptqPanel that owns its tensors.
struct Panel {
  Array weight;
  Array carried;
  Array factor;
  Format format = Format::Int4;
};

/// With random sums and a random factor.
Panel panel_for(const Array& weight, Format format);

Operation gptq_search_of(const Panel& panel, const Array& candidates,
                         const std::optional<Array>& zero_points = {});
Operation gptq_sweep_of(const Panel& panel, const Array& scale,
                        const std::optional<Array>& zero_points = {});

/// Every operator, in each of its modes, on a tensor of rank 4 whose last axis is even.
std::vector<Operation> one_of_each(const Array& x);
/// Those of them that have a CUDA kernel.
std::vector<Operation> one_of_each_for_a_gpu(const Array& x);

}  // namespace lowcast::test
