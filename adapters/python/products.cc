#include "products.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <vector>

#include "arguments.h"
#include "lowcast/linear.h"
#include "lowcast/packed_weight.h"

namespace lowcast::python {
namespace {

using nb::handle;

/// A result's memory is rounded up to whole huge pages. A model keeps hundreds of weights, and many
/// are just over a page, so the last part of a weight lies on small pages.
nb::object weight_memory(size_t size) {
  constexpr size_t kHugePage = size_t{2} << 20;
  constexpr size_t kCacheLine = 64;
  void* data = nullptr;
  if (posix_memalign(&data, size < kHugePage ? kCacheLine : kHugePage, size) != 0) {
    throw std::bad_alloc();
  }
  const nb::capsule owner(data, [](void* held) noexcept { std::free(held); });
#ifdef MADV_HUGEPAGE
  // Only a hint: it may fail.
  if (size >= kHugePage) madvise(data, size - size % kHugePage, MADV_HUGEPAGE);
#endif
  return nb::ndarray<nb::numpy, uint8_t>(data, {size}, owner).cast();
}

nb::object py_pack(handle codes, handle described) {
  Arguments arguments("pack");
  const QuantizedView q = arguments.quantized(codes, described);
  nb::object bytes = weight_memory(static_cast<size_t>(pack_spec(q).shape.product()));
  const MutableTensorView out = arguments.target("the result", bytes);
  arguments.run([&](const Context& context) { pack(context, q, out); });
  return bytes;
}

/// Returns (shape, format).
nb::tuple py_describe_packed(handle bytes) {
  const PackedView weight(Arguments("PackedWeight").input("data", bytes));
  return nb::make_tuple(to_tuple(weight.shape()), name(weight.format()));
}

nb::tuple py_unpack(handle bytes) {
  Arguments arguments("unpack");
  const PackedView weight(arguments.input("weight", bytes));
  return arguments.run_scaled(
      unpack_spec(weight), nb::none(),
      [&](const Context& context, const auto& out) { unpack(context, weight, out); });
}

nb::object py_weight_rows(handle bytes, handle indices, handle dtype, handle out) {
  Arguments arguments("weight_rows");
  const PackedView weight(arguments.input("weight", bytes));
  const TensorView rows = arguments.input("indices", indices);
  const Output values =
      arguments.output("out", out, weight_rows_spec(weight, rows.spec(), arguments.dtype(dtype)));
  arguments.run([&](const Context& context) { weight_rows(context, weight, rows, values.view); });
  return values.array;
}

LinearOptions linear_options(Arguments& arguments, handle bias, handle activations) {
  LinearOptions options{arguments.optional_input("bias", bias)};
  if (!activations.is_none()) {
    options.activations = arguments.choice("activations", activations, parse_activations);
  }
  return options;
}

nb::object py_linear(handle x, handle bytes, handle bias, handle activations, handle token_scale,
                     handle dtype, handle out) {
  Arguments arguments("linear");
  const TensorView input = arguments.input("x", x);
  const PackedView weight(arguments.input("weight", bytes));
  LinearOptions options = linear_options(arguments, bias, activations);
  options.token_scale = arguments.optional_input("token_scale", token_scale);
  if (options.token_scale && activations.is_none()) options.activations = Activations::Int8;
  TensorSpec spec = linear_spec(input.spec(), weight);
  if (!dtype.is_none()) {
    if (!options.token_scale) arguments.fail("dtype is only for an x of codes, with a token_scale");
    spec.dtype = arguments.dtype(dtype);
  }
  const Output y = arguments.output("out", out, spec);
  arguments.run([&](const Context& context) { linear(context, input, weight, options, y.view); });
  return y.array;
}

/// `each_bytes` is a list that is not empty.
nb::object py_grouped_linear(handle x, handle each_bytes, handle group_index, handle bias,
                             handle activations, handle out) {
  Arguments arguments("grouped_linear");
  const TensorView input = arguments.input("x", x);
  std::vector<PackedView> weights;
  for (const handle bytes : each_bytes) weights.emplace_back(arguments.input("weights", bytes));
  const TensorView ends = arguments.input("group_index", group_index);
  const LinearOptions options = linear_options(arguments, bias, activations);
  const Output y = arguments.output("out", out, grouped_linear_spec(input.spec(), weights));
  arguments.run([&](const Context& context) {
    grouped_linear(context, input, weights, ends, options, y.view);
  });
  return y.array;
}

nb::object py_int_mm(handle a, handle b, handle out) {
  Arguments arguments("int_mm");
  const TensorView left = arguments.input("a", a);
  const TensorView right = arguments.input("b", b);
  const Output product = arguments.output("out", out, int_mm_spec(left.spec(), right.spec()));
  arguments.run([&](const Context& context) { int_mm(context, left, right, product.view); });
  return product.array;
}

}  // namespace

void bind_products(nb::module_& module) {
  bind(module, "pack", py_pack);
  bind(module, "describe_packed", py_describe_packed);
  bind(module, "unpack", py_unpack);
  bind(module, "weight_rows", py_weight_rows);
  bind(module, "linear", py_linear);
  bind(module, "grouped_linear", py_grouped_linear);
  bind(module, "int_mm", py_int_mm);
}

}  // namespace lowcast::python
