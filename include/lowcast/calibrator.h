// A scale and an offset for a whole data set, seen a batch at a time and kept in fixed memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "lowcast/context.h"
#include "lowcast/tensor.h"

namespace lowcast {

enum class CalibrationMethod : uint8_t {
  Ifmr,        ///< `ifmr`'s default search, from the range that the percentile gives.
  MinMax,      ///< The whole range.
  Percentile,  ///< The range that leaves this share of the data inside each end.
};

/// "ifmr", "minmax" or "percentile".
LOWCAST_API std::string_view name(CalibrationMethod method);
LOWCAST_API CalibrationMethod parse_calibration_method(std::string_view text);

struct CalibratorOptions {
  CalibrationMethod method = CalibrationMethod::Ifmr;
  int bits = 8;  ///< 2 to 16.
  bool with_offset = true;
  /// In (0.5, 1]. Absent means 0.999999 for Ifmr, 0.99999 for Percentile, and 1 for MinMax, which
  /// takes no other.
  std::optional<double> percentile{};

  friend bool operator==(const CalibratorOptions&, const CalibratorOptions&) = default;
};

/// For `quantize` to a signed integer.
struct Calibration {
  float scale = 1;
  float offset = 0;

  friend bool operator==(const Calibration&, const Calibration&) = default;
};

/// The values that share their top 19 bits as float32.
struct CalibratorBin {
  float value;  ///< What they all count as.
  int64_t count;
};

/// Counts values exactly, in at most 4 MiB. Nothing about it depends on the order of the values, on
/// how they were split into batches or calibrators, or on the number of threads. It works on the
/// host alone, and its functions may be called from many threads at once. The child of a
/// `fork()` gets each batch whole or not at all.
class LOWCAST_API Calibrator {
 public:
  explicit Calibrator(const CalibratorOptions& options = {});
  Calibrator(const Calibrator& other);
  Calibrator& operator=(const Calibrator& other);
  ~Calibrator();

  /// `batch` has a float type and any shape, and may be empty. If it holds a NaN or an Inf, this
  /// throws and counts none of it.
  void update(const Context& context, const TensorView& batch);
  /// Adds the counts of `other`, which has the same options.
  void merge(const Calibrator& other);

  /// With the percentile filled in.
  CalibratorOptions options() const;
  int64_t count() const;
  /// The memory that the counts take.
  int64_t size_in_bytes() const;
  /// The bins that are not empty, in the order of their values.
  std::vector<CalibratorBin> bins() const;

  // These throw while `count()` is 0.

  float min() const;
  float max() const;
  Calibration result(const Context& context) const;
  /// What a calibrator with other options would make of the same data.
  Calibration result(const Context& context, const CalibratorOptions& options) const;

  /// The options and the counts, in a format that has a version.
  std::vector<std::byte> save() const;
  static Calibrator load(std::span<const std::byte> bytes);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lowcast
