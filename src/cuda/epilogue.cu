// matmul_epilogue. A thread takes a pack of columns if the rows allow it, and else one element.
#include <algorithm>

#include "cuda/divisor.h"
#include "cuda/elements.h"
#include "cuda/launch.h"

namespace lowcast::cuda {
namespace {

LOWCAST_DEVICE float s9(float value) {
  return is_nan(value) ? 0 : fminf(fmaxf(rintf(value), kLeastS9), kGreatestS9);
}

template <int kWidth>
struct Epilogue : Kernel<kThreads, 6> {
  EpilogueTask task;
  Divisor columns;
  Divisor row_scales;

  LOWCAST_DEVICE void operator()() const {
    const int64_t at = global_thread() * kWidth;
    const auto [row, column] = columns.divide(at);
    if (row >= task.rows) return;

    Words<kWidth> sums = words(task.product, at);
    auto values = std::bit_cast<Floats<kWidth>>(sums);
    if (task.integer_bias) {
      const Words<kWidth> bias = words(task.integer_bias, column);
      each([&](int i) {
        const int64_t sum = int64_t{static_cast<int32_t>(sums[i])} + static_cast<int32_t>(bias[i]);
        values[i] = static_cast<float>(sum);
        sums[i] = static_cast<uint32_t>(std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX));
      });
    } else if (task.product.dtype == DType::Int32) {
      each([&](int i) { values[i] = static_cast<float>(static_cast<int32_t>(sums[i])); });
    }
    if (task.out.dtype == DType::Int32) return store_integers(at, sums);

    const Words<kWidth> scales = words(task.scale, column);
    each([&](int i) { values[i] *= float_from(scales[i]); });
    if (task.row_scale) {
      const auto scale = device::load<float>(task.row_scale.data, row_scales.divide(row).remainder);
      each([&](int i) { values[i] *= scale; });
    }

    Words<kWidth> addends;
    each([&](int i) { addends[i] = bits_of(-0.0F); });
    if (task.addend) addends = words(task.addend, column);
    if (task.out.dtype == DType::Int8) {
      Vector<int8_t, kWidth> codes;
      each([&](int i) {
        const float sum = s9(values[i]) + s9(float_from(addends[i]));
        codes[i] = static_cast<int8_t>(static_cast<int>(fminf(fmaxf(sum, INT8_MIN), INT8_MAX)));
      });
      return device::store(task.out.data + at, 0, codes);
    }
    each([&](int i) { values[i] += float_from(addends[i]); });
    store_computed(task.out, at, values);
  }

  template <class Visit>
  static LOWCAST_DEVICE void each(Visit visit) {
    LOWCAST_UNROLL
    for (int i = 0; i < kWidth; ++i) visit(i);
  }

  static LOWCAST_DEVICE Words<kWidth> words(Source source, int64_t at) {
    if constexpr (kWidth == kPack) {
      return load_words<4>(source.data, at);
    } else {
      return device::load<Words<1>>(source.data, at);
    }
  }

  LOWCAST_DEVICE void store_integers(int64_t at, const Words<kWidth>& sums) const {
    if constexpr (kWidth == kPack) {
      store_words(task.out.data, at, sums);
    } else {
      device::store(task.out.data, at, sums);
    }
  }
};

template <int kWidth>
void launch_epilogue(const Stream& stream, const EpilogueTask& task) {
  launch_threads(stream,
                 Epilogue<kWidth>{{}, task, Divisor(task.columns), Divisor(task.row_scales)},
                 task.rows * task.columns / kWidth);
}

}  // namespace

void run(const Stream& stream, const EpilogueTask& task) {
  const bool in_packs = task.columns % kPack == 0 && holds_packs(task.product) &&
                        holds_packs(task.integer_bias) && holds_packs(task.scale) &&
                        holds_packs(task.addend) && holds_packs(task.out.data);
  in_packs ? launch_epilogue<kPack>(stream, task) : launch_epilogue<1>(stream, task);
}

}  // namespace lowcast::cuda
