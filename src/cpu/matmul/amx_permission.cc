#include "cpu/matmul/amx_permission.h"

#include <atomic>
#include <cstdint>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace lowcast::cpu::matmul {
namespace {

/// AMX makes the frames of signals larger, so Linux refuses if some thread's stack for them is
/// small.
bool ask_for_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kTilesAndInt8 = 3U << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

enum class Answer : uint8_t { Unknown, Yes, No };

// No guarded static, on which the child of a fork() could wait for ever. Asking twice does no harm.
std::atomic<Answer> answer = Answer::Unknown;

}  // namespace

bool may_use_amx() {
  if (answer == Answer::Unknown) answer = ask_for_amx() ? Answer::Yes : Answer::No;
  return answer == Answer::Yes;
}

}  // namespace lowcast::cpu::matmul
