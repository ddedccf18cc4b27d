// Results must not depend on the caller's flush-to-zero setting or rounding direction.
#pragma once

#include <cstdint>

namespace lowcast::cpu {

/// Puts this thread in IEEE's default mode, and restores its mode and flags afterwards.
class DefaultFloatMode {
 public:
  // Defined out of line, so that the compiler moves no load across them.
  DefaultFloatMode();
  ~DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  uint64_t saved_;
};

/// Whether this thread has computed on a denormal lately, where that is slow. Only x86 tells.
bool has_met_denormals();
/// The same, and the answer is then no until it meets another.
bool forget_denormals();
/// Makes the answer yes.
void expect_denormals();

}  // namespace lowcast::cpu
