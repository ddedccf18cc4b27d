#include "ops/fork_safe_mutex.h"

#include <pthread.h>

#include <array>
#include <atomic>

namespace lowcast {
namespace {

std::array<std::mutex, 32> mutexes;
std::atomic<size_t> handed_out{0};

void lock_all() {
  for (std::mutex& mutex : mutexes) mutex.lock();
}

void unlock_all() {
  for (std::mutex& mutex : mutexes) mutex.unlock();
}

[[maybe_unused]] const int kForkHandler = pthread_atfork(lock_all, unlock_all, unlock_all);

}  // namespace

std::mutex& fork_safe_mutex() { return mutexes[handed_out++ % mutexes.size()]; }

}  // namespace lowcast
