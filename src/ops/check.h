// Checks on types, shapes and memory that operators share.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "format/table.h"
#include "lowcast/context.h"
#include "lowcast/error.h"
#include "lowcast/quantized_tensor.h"
#include "lowcast/tensor.h"
#include "ops/message.h"

namespace lowcast {

/// A tensor argument under its name, if it was given.
struct Argument {
  std::string_view name;
  std::optional<TensorView> view;
};

using Arguments = std::initializer_list<Argument>;

/// Throws errors that begin with an operator's name.
class Check {
 public:
  explicit constexpr Check(std::string_view op) : op_(op) {}

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(message(op_, ": ", parts...));
  }

  void dtype(std::string_view name, DType actual, std::initializer_list<DType> allowed) const;
  /// A type that counts as float32 or narrower.
  void float_input(std::string_view name, DType actual) const;
  void float_output(std::string_view name, DType actual) const;

  /// No extent is negative, and there are at most kMaxElements.
  void shape(std::string_view name, const Dims& shape) const;
  void rank(std::string_view name, const Dims& shape, int least, int most) const;

  /// One that the operator takes, by the table in operator_formats.cc.
  const FormatRow& format(Format format) const;
  /// The given rounding, if the format takes it; the format's default if none is given.
  Rounding rounding(const FormatRow& format, std::optional<Rounding> rounding) const;

  /// Q, the magnitude that the largest value maps to: for HiFloat8 `dst_type_max`, unless that is
  /// 0.
  float limit(const FormatRow& format, float dst_type_max) const;

  /// The codes that hold values of this shape and layout.
  TensorSpec codes_for(const FormatRow& format, const Dims& shape, Layout layout) const;
  /// The shape of the values that these codes hold.
  Dims values_of(const FormatRow& format, DType dtype, const Dims& codes) const;

  void output(std::string_view name, const MutableTensorView& view, const TensorSpec& spec) const;
  void outputs(const MutableQuantizedView& out, const QuantizedSpec& spec) const;
  /// Every view has data, and no output's address range meets that of another view.
  void memory(Arguments inputs, Arguments outputs) const { memory(inputs, {}, outputs); }
  void memory(Arguments data, Arguments parameters, Arguments outputs) const;
  /// Every view is in the memory where the call runs.
  void lies_in(Memory memory, Arguments arguments) const;

 private:
  std::string_view op_;
};

inline void check_on_host(const Check& check, const Context& context) {
  if (context.cuda) check.fail("it runs on the host alone, but the context is a GPU's");
}

/// The rows of x, even if they are empty.
inline int64_t token_count(Dims x) {
  x.back() = 1;
  return x.product();
}

/// The type that results take for an input of this type.
constexpr DType result_dtype(DType input) {
  return input == DType::Float64 ? DType::Float32 : input;
}

}  // namespace lowcast
