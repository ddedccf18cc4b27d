// Operators on a thread with little stack. An overflow ends the program.
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <functional>

#include "harness/harness.h"

namespace lowcast::test {
namespace {

void on_a_small_stack(std::function<void()> body) {
  // Some systems have no stack as small as 64 KiB.
  const auto size = static_cast<size_t>(std::max(64L << 10, sysconf(_SC_THREAD_STACK_MIN)));
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size);
  pthread_attr_setguardsize(&attributes, size_t{1} << 20);  // No frame steps over it.
  const auto call = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, call, &body), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

/// Only the call itself moves to the small stack.
Operation moved_to_a_small_stack(Operation operation) {
  operation.call = [call = operation.call](const Context& context, Inputs in, Outputs out) {
    on_a_small_stack([&] { call(context, in, out); });
  };
  return operation;
}

TEST(SmallStack, HoldsEveryOperator) {
  const Placement transposed{.name = "transposed", .strides = Placement::Strides::Transposed};
  // Square rows transpose in vectors, short ragged ones are padded, and denormals go their own way.
  for (const Array& x :
       {bell(DType::BFloat16, {1, 1, 64, 128}), bell(DType::Float32, {1, 2, 9, 46}),
        bell(DType::Float32, {1, 1, 3, 4200}, 1e-39)}) {
    for (const Operation& operation : one_of_each(x)) {
      EXPECT_TRUE(agrees(moved_to_a_small_stack(operation), {Placement{}, transposed}));
    }
  }
}

TEST(SmallStack, HoldsACalibrator) {
  const Array x = bell(DType::Float32, {20'000});
  Calibrator calibrator;
  Calibration result;
  on_a_small_stack([&] {
    calibrator.update({}, x.view());
    calibrator.merge(Calibrator::load(calibrator.save()));
    result = calibrator.result({});
  });
  EXPECT_EQ(result, calibrator.result({}));
}

}  // namespace
}  // namespace lowcast::test
