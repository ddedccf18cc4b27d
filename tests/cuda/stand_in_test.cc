// What only the stand-in's program tests: that it catches each kind of fault, and the scalar steps
// that kernels take in place of a division.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <optional>

#include "cuda/divisor.h"
#include "cuda/driver.h"
#include "format/reciprocal.h"
#include "gpu.h"

// The kernels' threads switch stacks behind AddressSanitizer's back, and the stand-in finds leaks
// of device memory itself.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __asan_default_options() {
  return "detect_stack_use_after_return=0:detect_leaks=0";
}

namespace lowcast::test {
namespace {

namespace device = cuda::device;
using Words = device::Shared<struct Owner, 64 * sizeof(int)>;

[[maybe_unused]] const bool kOwnsMemory = stand_in::owns_memory = true;

/// In a child process, two blocks of 64 threads run `kernel` on 128 words, of which the last is not
/// initialised. The child must fail, and say `cause`.
Verdict faults(void (*kernel)(uint32_t* words, int thread), std::string_view cause) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return testing::AssertionFailure() << "there is no pipe";
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDERR_FILENO);
    const DeviceBytes words = device_bytes(128 * sizeof(uint32_t));
    cudaMemsetAsync(words.get(), 0, 127 * sizeof(uint32_t), nullptr);
    const auto body = [&] {
      kernel(reinterpret_cast<uint32_t*>(words.get()), device::thread_index());
    };
    stand_in::launch(body, 2, 64, nullptr);
    cudaStreamSynchronize(nullptr);
    std::_Exit(0);
  }
  close(ends[1]);
  std::string said;
  for (char letter = 0; read(ends[0], &letter, 1) == 1;) said += letter;
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return Verdict(status != 0 && said.find(cause) != std::string::npos) << "it said: " << said;
}

TEST(StandIn, CatchesMissingBarriers) {
  EXPECT_TRUE(faults(
      [](uint32_t*, int thread) {
        Words::store(thread, thread);
        Words::load<int>(thread ^ 32);
      },
      "is a barrier missing"));
  EXPECT_TRUE(faults(
      [](uint32_t*, int thread) {
        Words::store(thread, thread);
        device::barrier();
        Words::store(thread, Words::load<int>(thread ^ 1));
      },
      "a race in shared memory"));
}

TEST(StandIn, CatchesDivergence) {
  EXPECT_TRUE(faults(
      [](uint32_t*, int thread) {
        if (thread < 32) device::barrier();
      },
      "threads diverge"));
  const auto shuffles_apart = [](uint32_t*, int thread) {
    if (thread % 2 == 0) device::shuffle_xor(1, 2);
    if (thread % 2 == 1) device::shuffle_xor(1, 2);
  };
  EXPECT_TRUE(faults(shuffles_apart, "threads diverge"));
}

TEST(StandIn, CatchesBadAccesses) {
  EXPECT_TRUE(faults([](uint32_t* words, int) { Words::store(0, device::load<int>(words, 128)); },
                     "AddressSanitizer: heap-buffer-overflow"));
  EXPECT_TRUE(
      faults([](uint32_t*, int thread) { device::load<int>(&thread); }, "outside device memory"));
  EXPECT_TRUE(
      faults([](uint32_t*, int thread) { Words::store(thread + 1, 0); }, "outside shared memory"));
  EXPECT_TRUE(faults([](uint32_t* words, int) { device::load<uint64_t>(words + 1); },
                     "a misaligned access of 8 bytes"));
  EXPECT_TRUE(faults([](uint32_t* words, int) { device::load<int>(words, 127); },
                     "device memory is read before it is written"));
  EXPECT_TRUE(faults([](uint32_t* words, int thread) { device::store(words, thread, 1); },
                     "a race in device memory"));
}

TEST(Contexts, AreNotCreatedOnAnotherGpu) {
  const CudaContext second{.device = 1};
  std::optional<CudaEvent> event;
  const auto on_a_new_thread = [](const std::function<void()>& work) {
    on_threads(1, [&](int) {
      work();
      EXPECT_TRUE(stand_in::has_needed_context(1) && !stand_in::has_needed_context(0));
      EXPECT_TRUE(cuda::current_context() == nullptr);
    });
  };
  on_a_new_thread([&] {
    cuda_free(second, cuda_allocate(second, 100));
    event.emplace(second);
    cuda_synchronize(second);
  });
  on_a_new_thread([&] { EXPECT_TRUE(event->done()); });
  on_a_new_thread([&] { event.reset(); });
}

TEST(Pools, KeepTheirMemoryAtASynchronization) {
  for (const int device : {0, 1}) {
    const CudaContext context{.device = device};
    cuda_free(context, cuda_allocate(context, 100));
    cuda_synchronize(context);
    EXPECT_TRUE(stand_in::last_release_threshold() == UINT64_MAX);
  }
}

TEST(Divisor, DividesAnyIndex) {
  const Array numbers = random_bits(DType::Int32, {4000});
  const auto number = [&](int64_t i, int bits) {
    const auto half = [&](int64_t at) { return static_cast<uint64_t>(numbers[at] + 0x1p31); };
    return static_cast<int64_t>((half(i) << 32 | half(i + 1)) >> (64 - bits));
  };
  for (int64_t i = 0; i < numbers.size(); i += 4) {
    const int64_t value = 1 + number(i, 1 + static_cast<int>(i / 4 % 48));
    const int64_t large = number(i + 2, 63);
    for (const int64_t dividend : {value - 1, value, large, large - large % value - 1}) {
      const auto [quotient, remainder] = cuda::Divisor(value).divide(dividend);
      EXPECT_TRUE(quotient == dividend / value && remainder == dividend % value)
          << dividend << " / " << value;
    }
  }
}

/// For 24-bit significands, x / d lies within r / 2d of a last place from the tie m / 2^k just
/// where m * d - x * 2^k = r. The corrected product is nearer than that to x / d unless |r| <= 4.
TEST(Reciprocal, RoundsEveryQuotientNearATieCorrectly) {
  int64_t tried = 0;
  for (uint32_t d = 1 << 23; d < 1 << 24; ++d) {
    const int twos = std::countr_zero(d);
    if (twos > 2) continue;
    const uint32_t odd = d >> twos;
    uint32_t inverse = odd;  // Modulo 2^32, by Newton's method.
    for (int step = 0; step < 4; ++step) inverse *= 2 - odd * inverse;
    const auto reciprocal = Reciprocal::of(static_cast<float>(d));
    for (int k = 24; k <= 25; ++k) {
      const uint32_t period = 1U << (k - twos);
      for (int r = -4; r <= 4; r += 1 << twos) {
        const uint32_t least = static_cast<uint32_t>(r >> twos) * inverse & (period - 1);
        for (int64_t m = least; m % 2 == 1 && m < 1 << 25; m += period) {
          const int64_t significand = (m * d - r) >> k;
          if (significand >> 23 != 1) continue;
          const auto x = static_cast<float>(significand);
          if (reciprocal.divide(x) != x / reciprocal.divisor) {
            EXPECT_TRUE(false) << significand << " / " << d;
          }
          ++tried;
        }
      }
    }
  }
  EXPECT_TRUE(tried > 1 << 23);
}

}  // namespace
}  // namespace lowcast::test
