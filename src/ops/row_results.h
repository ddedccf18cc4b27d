// Where the rows of a prologue go: to floats, or through one of three quantizers.
#pragma once

#include "lowcast/fused.h"
#include "ops/cumulative.h"
#include "ops/float_parameters.h"
#include "task/fused.h"

namespace lowcast {

/// Checks the shape of what becomes ColumnValues.
void check_columns(const Check& check, std::string_view name, const std::optional<TensorView>& view,
                   int64_t columns, const std::optional<TensorView>& group_index);
/// `dense` holds the elements of a checked view.
ColumnValues column_values(const std::optional<TensorView>& view, Source dense);

/// A checked view as ColumnValues of float32.
class DenseColumns {
 public:
  DenseColumns(const Call& call, const std::optional<TensorView>& view)
      : floats_(call, view, view ? view->size() : 0),
        values_(column_values(view, floats_.source())) {}

  const ColumnValues& values() const { return values_; }

 private:
  FloatParameters floats_;
  ColumnValues values_;
};

/// `values` are what the prologue alone would give.
QuantizedSpec row_quant_spec(const Check& check, const TensorSpec& values,
                             const RowQuantOptions& options);

/// An operator's checked outputs, with the options of its quantizer if it has one.
struct RowOutputs {
  static RowOutputs floats(const Check& check, const TensorSpec& values,
                           const MutableTensorView& out);
  static RowOutputs quantized(const Check& check, const TensorSpec& values,
                              const RowQuantOptions& quant, const MutableQuantizedView& out);

  Argument first() const { return {is_quantized ? "out.codes" : "out", rows}; }

  TensorSpec values;
  MutableTensorView rows;  ///< The floats or the codes.
  bool is_quantized = false;
  RowQuantOptions quant{};
  std::optional<MutableTensorView> scale{};
};

/// The dense form of the outputs, and of the quantizer's parameters.
class RowResults {
 public:
  RowResults(const Check& check, const Call& call, const RowOutputs& outputs);

  /// Runs the task, and commits the outputs.
  template <class Task, class Prologue>
  void fill(const Prologue& prologue) const {
    if (outputs_.values.shape.product() == 0) {
      if (outputs_.scale) fill_zero(call_, *outputs_.scale);
      return;
    }
    call_.run(Task{prologue, rows()});
    rows_.commit();
    scales_.commit();
  }

 private:
  FusedRows rows() const;
  RowQuantizer quantizer() const;

  const Call& call_;
  const RowOutputs& outputs_;
  GroupEnds experts_;
  DenseColumns smooth_;
  DenseColumns scale_;
  DenseColumns offset_;
  DenseOutput rows_;
  DenseOutput scales_;
};

}  // namespace lowcast
