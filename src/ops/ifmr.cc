#include "lowcast/ifmr.h"

#include <algorithm>
#include <cmath>

#include "ops/cumulative.h"

namespace lowcast {
namespace {

constexpr Check kCheck("ifmr");
constexpr int kMaxCandidates = 4096;

void check_percentile(std::string_view name, double percentile) {
  if (!(percentile > 0.5 && percentile <= 1)) {
    kCheck.fail(name, " must be above 0.5 and at most 1, not ", percentile);
  }
}

IfmrSearch search_of(const IfmrOptions& options) {
  const float start = options.search_start;
  const float end = options.search_end;
  const float step = options.search_step;
  if (options.bits < 2 || options.bits > 16) {
    kCheck.fail("bits must be from 2 to 16, not ", options.bits);
  }
  if (!(start > 0 && start < end && is_finite(end))) {
    kCheck.fail("search_start must be above 0 and below a finite search_end, but they are ", start,
                " and ", end);
  }
  if (!(step > 0 && is_finite(step))) {
    kCheck.fail("search_step must be finite and positive, not ", step);
  }
  const float count = std::round((end - start) / step) + 1;
  if (count > kMaxCandidates) {
    kCheck.fail("search_step ", step, " gives ", count, " candidates from ", start, " to ", end,
                ", and the limit is ", kMaxCandidates);
  }
  return {start,
          step,
          static_cast<int>(count),
          options.bits,
          options.with_offset,
          options.ascend_epsilon};
}

int64_t rank_of(double percentile, int64_t size) {
  const auto within = static_cast<int64_t>(std::floor(percentile * static_cast<double>(size)));
  return std::max<int64_t>(1, size - within);
}

ClipRange range_of(const Call& call, const IfmrHistogram& histogram, const IfmrOptions& options,
                   int64_t size) {
  const double min = histogram.data_min;
  const double max = histogram.data_max;
  if (!(std::isfinite(min) && std::isfinite(max) && min <= max)) {
    kCheck.fail("data_min and data_max must be finite and in order, but they are ",
                histogram.data_min, " and ", histogram.data_max);
  }
  const auto cumsum = read_cumulative(kCheck, call, "cumsum", histogram.cumsum);

  const auto value_at = [&](double percentile) {
    const auto bins_below = std::count_if(cumsum.begin(), cumsum.end(), [&](int64_t total) {
      return static_cast<float>(total) / static_cast<float>(size) < static_cast<float>(percentile);
    });
    const float share = static_cast<float>(bins_below) / static_cast<float>(cumsum.size());
    return float32_step(float32_step(share * float32_step(max - min)) + min);
  };
  return {value_at(1 - options.min_percentile), value_at(options.max_percentile)};
}

}  // namespace

TensorSpec ifmr_spec() { return {DType::Float32, {1}}; }

void ifmr(const Context& context, const TensorView& data, const IfmrOptions& options,
          const MutableTensorView& scale, const MutableTensorView& offset) {
  const cpu::DefaultFloatMode float_mode;
  kCheck.float_input("data", data.dtype);
  kCheck.shape("data", data.shape);
  if (data.size() == 0) kCheck.fail("data is empty: its shape is ", data.shape);
  check_percentile("min_percentile", options.min_percentile);
  check_percentile("max_percentile", options.max_percentile);
  const IfmrSearch search = search_of(options);

  std::optional<TensorView> cumsum;
  if (options.histogram) {
    cumsum = options.histogram->cumsum;
    check_cumulative(kCheck, "cumsum", cumsum->spec());
  }
  kCheck.output("out scale", scale, ifmr_spec());
  kCheck.output("out offset", offset, ifmr_spec());
  const Call call(kCheck, context, {{"data", data}}, {{"cumsum", cumsum}},
                  {{"out scale", scale}, {"out offset", offset}});

  std::optional<ClipRange> range;
  if (options.histogram) range = range_of(call, *options.histogram, options, data.size());

  // The order of the elements does not matter, so either dense layout is read as it lies.
  const DenseInput input(call, data, data.spec().layout);
  const IfmrResult best = call.run(IfmrTask{input.source(), data.size(), range,
                                            rank_of(options.min_percentile, data.size()),
                                            rank_of(options.max_percentile, data.size()), search});
  if (!best) kCheck.fail("data must be finite, but it holds a NaN or an Inf");
  call.copy({&best->scale, DType::Float32, {1}}, scale);
  call.copy({&best->offset, DType::Float32, {1}}, offset);
}

}  // namespace lowcast
