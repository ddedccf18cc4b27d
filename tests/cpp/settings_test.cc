// The process-wide defaults, and the names of things.
#include <cctype>
#include <cstdlib>

#include "harness/harness.h"

namespace lowcast::test {
namespace {

/// The environment is read once, so each setting needs a process that has run nothing yet.
void expect_in_a_new_process(const char* variable, const char* value,
                             const std::function<bool()>& condition) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto child = [&] {
    setenv(variable, value, 1);  // NOLINT(concurrency-mt-unsafe): the process has one thread
    std::_Exit(condition() ? 0 : 1);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "") << variable << "=" << value;
}

void call_an_operator() { run(cast_of(floats({1}), {})); }

TEST(Settings, ThereIsAnInstructionSetToTest) {
#if defined(__x86_64__) || defined(__aarch64__)
  EXPECT_FALSE(targets().empty());
#else
  GTEST_SKIP() << "there are kernels for x86-64 and AArch64 alone";
#endif
}

TEST(Settings, TargetsAreChosenByNameInEitherCase) {
  const std::string_view before = active_target();
  for (const std::string_view target : targets()) {
    std::string lower(target);
    for (char& letter : lower) letter = static_cast<char>(std::tolower(letter));
    set_target(lower);
    EXPECT_EQ(active_target(), target);
  }
  set_target("reference");
  EXPECT_TRUE(throws([] { set_target("MMX"); }, "reference on this CPU, not 'MMX'"));
  EXPECT_EQ(active_target(), "reference");
  set_target(before);
}

TEST(Settings, AContextWithAnUnknownTargetIsRefused) {
  for (const Operation& operation : one_of_each(bell(DType::Float32, {2, 3, 5, 70}))) {
    EXPECT_TRUE(
        throws([&] { run(writing_nothing_on_error(operation), {.target = "MMX"}); }, "not 'MMX'"));
  }
}

TEST(Settings, ABadThreadCountChangesNothing) {
  const PoolSizeScope pool(5);
  EXPECT_TRUE(throws([] { set_num_threads(0); }, "from 1 to 1024, not 0"));
  EXPECT_TRUE(throws([] { set_num_threads(kMaxThreads + 1); }, "not 1025"));
  EXPECT_EQ(get_num_threads(), 5);
}

TEST(Settings, TheEnvironmentGivesTheDefaults) {
  expect_in_a_new_process("LOWCAST_NUM_THREADS", "7", [] { return get_num_threads() == 7; });
  expect_in_a_new_process("LOWCAST_TARGET", "reference",
                          [] { return active_target() == "reference"; });
  expect_in_a_new_process("LOWCAST_TARGET", "",
                          [] { return targets().empty() || active_target() == targets().front(); });
}

TEST(Settings, ABadEnvironmentIsReportedByOperators) {
  for (const char* count : {"0", "2x", "99999999999"}) {
    expect_in_a_new_process("LOWCAST_NUM_THREADS", count,
                            [] { return bool{throws(call_an_operator, "LOWCAST_NUM_THREADS")}; });
  }
  for (const char* variable : {"LOWCAST_TARGET", "LOWCAST_TUNING"}) {
    expect_in_a_new_process(variable, "MMX",
                            [&] { return bool{throws(call_an_operator, variable)}; });
  }
}

TEST(Names, ParseBackToTheirValues) {
  for (const Format format : formats()) EXPECT_EQ(parse_format(name(format)), format);
  for (const Rounding rounding :
       {Rounding::Rint, Rounding::Round, Rounding::Floor, Rounding::Hybrid}) {
    EXPECT_EQ(parse_rounding(name(rounding)), rounding);
  }
  for (const QuantMode mode : {QuantMode::PerToken, QuantMode::PerChannel, QuantMode::PerTensor}) {
    EXPECT_EQ(parse_quant_mode(name(mode)), mode);
  }
  EXPECT_TRUE(throws([] { parse_format("fp8"); }, "float8_e4m3fn, float8_e5m2"));
  EXPECT_TRUE(throws([] { parse_rounding("up"); }, "rint, round, floor or hybrid, not 'up'"));
}

TEST(Names, AFormatsLimitsAreWhereItSaturates) {
  for (const Format format : encodable_formats()) {
    const FormatInfo info = format_info(format);
    const Array codes = run(cast_of(floats({-kInf, kInf}), {format}))[0];
    EXPECT_TRUE(yields(decode_of(codes, format), {{info.min, info.max}}));
  }
}

}  // namespace
}  // namespace lowcast::test
