#include "cpu/float_mode.h"

#include "cpu/tuning.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace lowcast::cpu {
namespace {

#ifdef __SSE2__
constexpr uint64_t kDefault = 0x1F80;  // Exceptions masked, to nearest, denormals kept.
constexpr uint64_t kFlags = 0x3F;
constexpr uint64_t kDenormalFlag = 0x02;
uint64_t read_mode() { return _mm_getcsr(); }
void write_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kDefault = 0;
constexpr uint64_t kFlags = 0;
constexpr uint64_t kDenormalFlag = 0;
uint64_t read_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kDefault = FE_TONEAREST;
constexpr uint64_t kFlags = 0;
constexpr uint64_t kDenormalFlag = 0;
uint64_t read_mode() { return std::fegetround(); }
void write_mode(uint64_t mode) { std::fesetround(static_cast<int>(mode)); }
#endif

}  // namespace

DefaultFloatMode::DefaultFloatMode() : saved_(read_mode()) {
  if ((saved_ & ~kFlags) != kDefault || (saved_ & kDenormalFlag) != 0) write_mode(kDefault);
}

DefaultFloatMode::~DefaultFloatMode() { write_mode(saved_); }

bool has_met_denormals() { return avoids_denormals() && (read_mode() & kDenormalFlag) != 0; }

bool forget_denormals() {
  if (!has_met_denormals()) return false;
  write_mode(read_mode() & ~kDenormalFlag);
  return true;
}

void expect_denormals() {
  if (kDenormalFlag != 0 && !has_met_denormals()) write_mode(read_mode() | kDenormalFlag);
}

}  // namespace lowcast::cpu
