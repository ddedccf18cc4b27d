// The detours that pay on some processors and cost time on others. None changes a result.
#pragma once

#include <atomic>

namespace lowcast::cpu {

/// Intel's cores read a single stream from memory slowly, and multiply denormals very slowly.
/// Others lose more on the detours around both than they gain.
inline std::atomic<bool> tuned_for_intel{false};

inline bool fetches_across_pages() { return tuned_for_intel.load(std::memory_order_relaxed); }
inline bool avoids_denormals() { return tuned_for_intel.load(std::memory_order_relaxed); }

inline bool is_intel() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace lowcast::cpu
