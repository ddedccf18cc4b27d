// What AMX changes in a thread and in a process. The products' own tests check its results.
#include <array>
#include <csignal>
#include <cstdlib>

#include "harness/harness.h"
#include "harness/products.h"

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

namespace lowcast::test {
namespace {

/// A bit for each kind of register that Linux has, or that it lets this process use.
enum class States : int { Supported = 0x1021, Permitted = 0x1022 };

bool amx_is(States states) {
  constexpr int kTileData = 18;
  uint64_t bits = 0;
  syscall(SYS_arch_prctl, states, &bits);
  return (bits >> kTileData & 1) != 0;
}

Operation product() {
  return int_mm_of(random_bits(DType::Int8, {20, 70}), random_bits(DType::Int8, {70, 40}, 5));
}

class Amx : public testing::Test {
  void SetUp() override {
    if (!amx_is(States::Supported)) GTEST_SKIP() << "the processor has no AMX";
  }
};

TEST_F(Amx, AThreadKeepsTheShapesOfItsRegisters) {
  using Shapes = std::array<uint8_t, 64>;
  constexpr int kPalette = 0;
  constexpr int kFirstRowBytes = 16;
  constexpr int kFirstRows = 48;
  ASSERT_TRUE(agrees(product()));
  ASSERT_TRUE(amx_is(States::Permitted));

  Shapes own{};
  own[kPalette] = 1;
  own[kFirstRowBytes] = 12;
  own[kFirstRows] = 5;
  asm volatile("ldtilecfg %0" : : "m"(own));
  EXPECT_TRUE(agrees(product()));
  Shapes found{};
  asm volatile("sttilecfg %0; tilerelease" : "=m"(found));
  EXPECT_EQ(found, own);
}

TEST_F(Amx, ASmallStackForSignalsLeavesTheWorkToVnni) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto child = [] {
    static std::array<char, 8192> room;
    const stack_t stack{.ss_sp = room.data(), .ss_flags = 0, .ss_size = room.size()};
    const bool is_set = sigaltstack(&stack, nullptr) == 0;
    std::_Exit(is_set && agrees(product()) && !amx_is(States::Permitted) ? 0 : 1);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace lowcast::test
#endif
