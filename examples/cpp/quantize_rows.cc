// Quantizes each row of a matrix to int8, turns it back into floats, multiplies by it, and handles
// an error.
#include <lowcast/lowcast.h>

#include <array>
#include <cstdint>
#include <exception>
#include <iostream>
#include <string_view>

namespace {

template <class T>
void print(std::string_view label, const T* values, int64_t count) {
  std::cout << label << ':';
  for (int64_t i = 0; i < count; ++i) std::cout << ' ' << +values[i];
  std::cout << '\n';
}

void quantize_rows() {
  const std::array<float, 8> data{127, -64, 0.4F, 2.5F, 10, -254, 31, 0};
  const lowcast::TensorView x(data.data(), lowcast::DType::Float32, {2, 4});

  const lowcast::DynamicQuantOptions options{.format = lowcast::Format::Int8};
  lowcast::QuantizedTensor q(lowcast::dynamic_quant_spec(x.spec(), options));
  lowcast::dynamic_quant(lowcast::Context{}, x, options, q.mutable_view());

  std::array<float, 8> values{};
  lowcast::dequantize({}, q.view(), {values.data(), lowcast::DType::Float32, q.shape()});

  print("codes", q.codes().data<int8_t>(), q.codes().size());
  print("scales", q.scale().data<float>(), q.scale().size());
  print("values", values.data(), x.size());

  const lowcast::PackedWeight weight = lowcast::pack({}, q.view());
  const std::array<float, 4> token{127, 1, 0, -1};
  std::array<float, 2> product{};
  lowcast::linear({}, {token.data(), lowcast::DType::Float32, {1, 4}}, weight.view(),
                  {.activations = lowcast::Activations::Int8},
                  {product.data(), lowcast::DType::Float32, {1, 2}});
  print("product", product.data(), 2);

  try {
    lowcast::dequantize({}, q.view(), {values.data(), lowcast::DType::Float32, {4, 2}});
  } catch (const lowcast::Error& error) {
    std::cout << error.what() << '\n';
  }
}

}  // namespace

int main() {
  try {
    quantize_rows();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
