#include "lowcast/calibrator.h"

#include <algorithm>
#include <array>
#include <limits>
#include <mutex>

#include "cpu/ifmr.h"
#include "ops/calibrator_bytes.h"
#include "ops/call.h"
#include "ops/check.h"
#include "ops/fork_safe_mutex.h"

namespace lowcast {
namespace {

constexpr Check kCreate("Calibrator");
constexpr Check kUpdate("Calibrator.update");
constexpr Check kMerge("Calibrator.merge");
constexpr Check kResult("Calibrator.result");

constexpr auto kMethodNames = std::to_array<std::string_view>({"ifmr", "minmax", "percentile"});
constexpr std::array kDefaultPercentiles{0.999999, 1.0, 0.99999};

/// A smaller batch is counted straight into the tally: `count_bins` has a table to clear and scan.
constexpr int64_t kLeastForTable = int64_t{1} << 14;

CalibratorOptions completed(const Check& check, CalibratorOptions options) {
  const auto method = static_cast<size_t>(options.method);
  if (method >= kMethodNames.size()) {
    check.fail("method must be ", alternatives(kMethodNames), ", not number ", method);
  }
  if (options.bits < 2 || options.bits > 16) {
    check.fail("bits must be from 2 to 16, not ", options.bits);
  }
  const double percentile = options.percentile.value_or(kDefaultPercentiles[method]);
  if (!(percentile > 0.5 && percentile <= 1)) {
    check.fail("percentile must be above 0.5 and at most 1, not ", percentile);
  }
  if (options.method == CalibrationMethod::MinMax && percentile != 1) {
    check.fail("minmax takes the whole range, so it cannot have the percentile ", percentile);
  }
  options.percentile = percentile;
  return options;
}

std::string describe(const CalibratorOptions& options) {
  return message("(", options.method, ", ", options.bits, " bits, ",
                 options.with_offset ? "an" : "no", " offset, percentile ",
                 options.percentile.value_or(0), ")");
}

void check_room(const Check& check, const cpu::Tally& tally, int64_t more) {
  if (more > std::numeric_limits<int64_t>::max() - tally.count) {
    check.fail(tally.count, " values and ", more, " more are too many for a 64-bit count");
  }
}

const Range& range_of(const Check& check, const cpu::Tally& tally) {
  if (tally.count == 0) check.fail("there is no data yet: call update first");
  return tally.range;
}

/// The value of the bin that has this many values before it, and itself the next.
template <class Iterator>
float value_after(Iterator bin, int64_t skipped) {
  for (; skipped >= bin->count; ++bin) skipped -= bin->count;
  return bin->edge;
}

/// From the k-th smallest value to the k-th largest, with `ifmr`'s k.
ClipRange starting_range(std::span<const cpu::Bin> bins, const Range& range, int64_t count,
                         double percentile) {
  // Unsigned, since a count can round up to 2^63.
  const auto within = static_cast<uint64_t>(percentile * static_cast<double>(count));
  if (percentile == 1 || within + 1 >= static_cast<uint64_t>(count)) {
    return {range.min(), range.max()};
  }
  const int64_t skipped = count - static_cast<int64_t>(within) - 1;
  return {value_after(bins.begin(), skipped), value_after(bins.rbegin(), skipped)};
}

IfmrSearch search_of(const CalibratorOptions& options) {
  if (options.method == CalibrationMethod::Ifmr) {
    return {0.7F, 0.01F, 61, options.bits, options.with_offset};
  }
  return {1, 0, 1, options.bits, options.with_offset};
}

}  // namespace

std::string_view name(CalibrationMethod method) {
  const auto index = static_cast<size_t>(method);
  return index < kMethodNames.size() ? kMethodNames[index] : "an unknown value";
}

CalibrationMethod parse_calibration_method(std::string_view text) {
  const auto index = std::ranges::find(kMethodNames, text) - kMethodNames.begin();
  if (index < std::ssize(kMethodNames)) return static_cast<CalibrationMethod>(index);
  throw Error(message("method must be ", alternatives(kMethodNames), ", not '", text, "'"));
}

struct Calibrator::State {
  explicit State(CalibratorContents contents) : contents_(std::move(contents)) {}

  template <class Function>
  auto locked(const Function& function) {
    const std::scoped_lock lock(mutex_);
    return function(contents_);
  }

  CalibratorContents copy() {
    return locked([](const CalibratorContents& contents) { return contents; });
  }

  void replace(CalibratorContents contents) {
    locked([&](CalibratorContents& own) { own = std::move(contents); });
  }

 private:
  std::mutex& mutex_ = fork_safe_mutex();
  CalibratorContents contents_;
};

Calibrator::Calibrator(const CalibratorOptions& options)
    : state_(std::make_unique<State>(CalibratorContents{completed(kCreate, options), {}})) {}

Calibrator::Calibrator(const Calibrator& other)
    : state_(std::make_unique<State>(other.state_->copy())) {}

Calibrator& Calibrator::operator=(const Calibrator& other) {
  if (this != &other) state_->replace(other.state_->copy());
  return *this;
}

Calibrator::~Calibrator() = default;

void Calibrator::update(const Context& context, const TensorView& batch) {
  kUpdate.float_input("x", batch.dtype);
  kUpdate.shape("x", batch.shape);
  kUpdate.memory({{"x", batch}}, {});
  kUpdate.lies_in(Memory::Host, {{"x", batch}});
  const Call call(context);
  const int64_t size = batch.size();
  if (size == 0) return;

  // The order of the elements does not matter, so either dense layout is read as it lies.
  const DenseInput input(call, batch, batch.spec().layout);
  const Source values = input.source();
  const bool by_table = call.runtime().kernels != nullptr && size >= kLeastForTable;
  Range range;
  std::pmr::vector<cpu::Bin> bins(call.scratch());
  if (by_table) {
    bins = cpu::count_bins(call.runtime(), values, size, &range);
  } else {
    for (int64_t i = 0; i < size; ++i) range.merge(Range::of(values[i]));
  }
  if (!is_finite(range.amax())) {
    kUpdate.fail("x must be finite, but it holds ", is_nan(range.amax()) ? "a NaN" : "an Inf",
                 "; none of it was counted");
  }

  state_->locked([&](CalibratorContents& own) {
    check_room(kUpdate, own.tally, size);
    by_table ? own.tally.add(bins, range) : own.tally.add(values, size);
  });
}

void Calibrator::merge(const Calibrator& other) {
  // With a copy, no thread holds two locks, and a calibrator may merge itself.
  const CalibratorContents added = other.state_->copy();
  state_->locked([&](CalibratorContents& own) {
    if (own.options != added.options) {
      kMerge.fail("the options must be the same, but they are ", describe(own.options), " and ",
                  describe(added.options));
    }
    check_room(kMerge, own.tally, added.tally.count);
    own.tally.add(added.tally);
  });
}

CalibratorOptions Calibrator::options() const {
  return state_->locked([](const auto& own) { return own.options; });
}

int64_t Calibrator::count() const {
  return state_->locked([](const auto& own) { return own.tally.count; });
}

int64_t Calibrator::size_in_bytes() const {
  return state_->locked([](const auto& own) { return own.tally.size_in_bytes(); });
}

std::vector<CalibratorBin> Calibrator::bins() const {
  std::vector<CalibratorBin> bins;
  for (const cpu::Bin& bin : state_->copy().tally.bins(host_memory())) {
    bins.push_back({bin.edge, bin.count});
  }
  return bins;
}

float Calibrator::min() const {
  return state_->locked(
      [](const auto& own) { return range_of(Check("Calibrator.min"), own.tally).min(); });
}

float Calibrator::max() const {
  return state_->locked(
      [](const auto& own) { return range_of(Check("Calibrator.max"), own.tally).max(); });
}

Calibration Calibrator::result(const Context& context) const { return result(context, options()); }

Calibration Calibrator::result(const Context& context, const CalibratorOptions& options) const {
  const Call call(context);
  const double percentile = completed(kResult, options).percentile.value_or(1);
  const cpu::Tally tally = state_->copy().tally;
  const Range& range = range_of(kResult, tally);
  const std::pmr::vector<cpu::Bin> bins = tally.bins(call.scratch());
  const Candidate best =
      cpu::search_exact_bins(call.runtime(), bins, search_of(options),
                             starting_range(bins, range, tally.count, percentile));
  return {best.scale, best.offset};
}

std::vector<std::byte> Calibrator::save() const { return state_->locked(to_bytes); }

Calibrator Calibrator::load(std::span<const std::byte> bytes) {
  CalibratorContents contents = calibrator_from(bytes);
  completed(Check("Calibrator.load"), contents.options);
  Calibrator calibrator;
  calibrator.state_->replace(std::move(contents));
  return calibrator;
}

}  // namespace lowcast
