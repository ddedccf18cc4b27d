// torch.ops.lowcast: the matrix products.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <vector>

#include "arguments.h"
#include "kernel.h"
#include "lowcast/dynamic_quant.h"
#include "lowcast/linear.h"
#include "lowcast/matmul_epilogue.h"
#include "lowcast/scale_cast.h"

namespace lowcast::pytorch {
namespace {

using at::Tensor;
using c10::DispatchKey;
using OptionalType = std::optional<at::ScalarType>;

/// A graph is traced with no look at the bytes, so its caller repeats one extent of the weight.
PackedView packed_weight(const char* op, const Tensor& packed, int axis, int64_t extent) {
  const Arguments arguments(op, on_cpu(op, "the weight", packed));
  const PackedView weight(arguments.input("packed", packed));
  if (weight.shape()[axis] != extent) {
    arguments.fail(c10::str(axis == 0 ? "out_features" : "in_features", " is ", extent,
                            ", but the weight's shape is ", weight.shape()));
  }
  return weight;
}

LinearOptions linear_options(Arguments& arguments, const OptionalTensor& bias,
                             OptionalText activations) {
  LinearOptions options;
  if (bias) options.bias = arguments.floats("bias", *bias);
  if (activations) options.activations = arguments.choice(*activations, parse_activations);
  return options;
}

Tensor op_linear(const Tensor& x, const Tensor& packed, int64_t out_features,
                 const OptionalTensor& bias, OptionalText activations,
                 const OptionalTensor& token_scale, OptionalType dtype) {
  Arguments arguments("linear", on_cpu("linear", "x", x));
  const TensorView input = arguments.input("x", x);
  const PackedView weight = packed_weight("linear", packed, 0, out_features);
  LinearOptions options = linear_options(arguments, bias, activations);
  TensorSpec spec = linear_spec(input.spec(), weight);
  if (token_scale) {
    options.token_scale = arguments.floats("token_scale", *token_scale);
    if (!activations) options.activations = Activations::Int8;
    spec.dtype = arguments.dtype("dtype", dtype);
  } else if (dtype) {
    arguments.fail("dtype is only for an x of codes, with a token_scale");
  }
  const Output y = arguments.output(spec);
  linear(arguments.context(), input, weight, options, y.view);
  return y.tensor;
}

Tensor op_grouped_linear(const Tensor& x, at::TensorList packed, int64_t out_features,
                         const Tensor& group_index, const OptionalTensor& bias,
                         OptionalText activations) {
  constexpr const char* kOp = "grouped_linear";
  Arguments arguments(kOp, on_cpu(kOp, "x", x));
  const TensorView input = arguments.input("x", x);
  std::vector<PackedView> weights;
  for (const Tensor& each : packed) weights.push_back(packed_weight(kOp, each, 0, out_features));
  const LinearOptions options = linear_options(arguments, bias, activations);
  const Output y = arguments.output(grouped_linear_spec(input.spec(), weights));
  grouped_linear(arguments.context(), input, weights, arguments.counts("group_index", group_index),
                 options, y.view);
  return y.tensor;
}

Tensor op_half_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  const Arguments arguments("half_linear", on_cpu("half_linear", "x", x));
  const TensorView input = arguments.input("x", x);
  const TensorView matrix = arguments.input("weight", weight);
  const Output y = arguments.output(half_linear_spec(input.spec(), matrix.spec()));
  half_linear(arguments.context(), input, matrix, arguments.input("bias", bias), y.view);
  return y.tensor;
}

Tensor op_weight_rows(const Tensor& packed, int64_t in_features, const Tensor& indices,
                      at::ScalarType dtype) {
  const PackedView weight = packed_weight("weight_rows", packed, 1, in_features);
  Arguments arguments("weight_rows", packed);
  const TensorView rows = arguments.counts("indices", indices);
  const Output values =
      arguments.output(weight_rows_spec(weight, rows.spec(), arguments.dtype("dtype", dtype)));
  weight_rows(arguments.context(), weight, rows, values.view);
  return values.tensor;
}

Tensor op_int_mm(const Tensor& a, const Tensor& b) {
  const Arguments arguments("int_mm", a);
  const TensorView left = arguments.input("a", a);
  const TensorView right = arguments.input("b", b);
  const Output product = arguments.output(int_mm_spec(left.spec(), right.spec()));
  int_mm(arguments.context(), left, right, product.view);
  return product.tensor;
}

/// Through torch, whose kernel for a GPU is in Python.
Tensor int_mm_on_any_device(const Tensor& a, const Tensor& b) {
  static const auto kOperator = c10::Dispatcher::singleton()
                                    .findSchemaOrThrow("lowcast::int_mm", "")
                                    .typed<Tensor(const Tensor&, const Tensor&)>();
  return kOperator.call(a, b);
}

struct RoundedRows {
  Tensor codes;
  Tensor scale;
};

RoundedRows round_per_token(const Tensor& x, const OptionalTensor& factors) {
  Arguments arguments("dynamic_quant", x);
  const TensorView input = arguments.input("x", x);
  DynamicQuantOptions options;
  if (factors) options.smooth_scales = arguments.floats("smooth_scales", *factors);
  const QuantizedSpec spec = dynamic_quant_spec(input.spec(), options);
  const Output codes = arguments.output(spec.codes);
  const Output scale = arguments.output(spec.scale);
  dynamic_quant(arguments.context(), input, options, {codes.view, scale.view});
  return {codes.tensor, scale.tensor};
}

RoundedRows round_statically(const Tensor& x, const OptionalTensor& factors, const Tensor& offset) {
  Arguments arguments("scale_cast", x);
  if (!factors) arguments.fail("input_offset needs input_factors");
  const TensorView input = arguments.input("x", x);
  const ScaleShift shift{arguments.floats("scale", *factors), arguments.floats("offset", offset)};
  const Output codes = arguments.output(scale_cast_spec(input.spec(), Format::Int8));
  scale_cast(arguments.context(), input, shift, {Format::Int8}, codes.view);
  // Codes cannot hold a NaN or an Inf. These scales are NaN for such a row, and else 1.
  return {codes.tensor, x.sum(1, /*keepdim=*/false, at::kFloat).mul_(0).add_(1)};
}

/// One call for a whole W8A8 layer. At one token, three from Python would cost more than the work.
Tensor op_w8a8_product(const Tensor& x, const Tensor& weight_codes,
                       const OptionalTensor& input_factors, const OptionalTensor& input_offset,
                       const Tensor& output_scale, const OptionalTensor& output_bias,
                       at::ScalarType dtype) {
  const Tensor rows = x.dim() == 1 ? x.unsqueeze(0) : x.flatten(0, -2);
  const auto [codes, row_scale] = input_offset
                                      ? round_statically(rows, input_factors, *input_offset)
                                      : round_per_token(rows, input_factors);
  const Tensor product = int_mm_on_any_device(codes, weight_codes.t());

  const Arguments arguments("matmul_epilogue", product);
  const TensorView sums = arguments.input("product", product);
  const MatmulEpilogue epilogue{arguments.input("scale", output_scale),
                                arguments.input("pertoken_scale", row_scale),
                                arguments.input("bias", output_bias)};
  const Output y =
      arguments.output(matmul_epilogue_spec(sums.spec(), arguments.dtype("dtype", dtype)));
  matmul_epilogue(arguments.context(), sums, epilogue, y.view);
  at::DimVector shape(x.sizes());
  shape.back() = product.size(1);
  return y.tensor.view(shape);
}

bool is_differentiated(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  const Tensor& tensor = value.toTensor();
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

/// The gradients are in Python, and to enter it only to find that none is wanted would take longer
/// than a small product does.
void skip_idle_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (std::ranges::any_of(arguments, is_differentiated)) {
    op.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lowcast, library) {
  implement<op_linear>(library, "linear");
  implement<op_grouped_linear>(library, "grouped_linear");
  implement<op_half_linear>(library, "half_linear");
  implement<op_weight_rows>(library, "weight_rows");
  implement<op_w8a8_product>(library, "_w8a8_product");
  implement_on<op_int_mm>(DispatchKey::CPU, library, "int_mm");
}

TORCH_LIBRARY_IMPL(lowcast, AutogradCPU, library) {
  for (const char* name : {"linear", "grouped_linear", "half_linear", "_w8a8_product"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<skip_idle_autograd>());
  }
}

}  // namespace lowcast::pytorch
