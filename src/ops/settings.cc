#include "ops/settings.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <charconv>
#include <cstdlib>

#include "cpu/thread_pool.h"
#include "cpu/tuning.h"
#include "cuda/backend.h"
#include "lowcast/error.h"
#include "ops/message.h"

namespace lowcast {
namespace {

constexpr std::string_view kReference = "reference";

// The environment is read at first use, not at load, where a bad value could not be reported.
constexpr int kUnset = -1;
std::atomic<int> thread_count{kUnset};
/// An index into cpu::usable_kernels(). The one past its end stands for the reference.
std::atomic<int> target_index{kUnset};
std::atomic<int> is_tuned{kUnset};

std::string_view environment(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): we never set one
  return value != nullptr ? value : "";
}

int get_or_initialise(std::atomic<int>& setting, int (*initial)()) {
  int value = setting.load();
  if (value == kUnset) setting.compare_exchange_strong(value, initial());
  return setting.load();
}

int initial_thread_count() {
  const std::string_view text = environment("LOWCAST_NUM_THREADS");
  if (text.empty()) return std::min(cpu::available_cpus(), kMaxThreads);
  int count = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), count);
  if (parsed.ptr != text.data() + text.size() || count < 1 || count > kMaxThreads) {
    throw Error(
        message("LOWCAST_NUM_THREADS must be from 1 to ", kMaxThreads, ", not '", text, "'"));
  }
  return count;
}

bool same_letters(std::string_view a, std::string_view b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](unsigned char x, unsigned char y) {
    return std::tolower(x) == std::tolower(y);
  });
}

int find_target(std::string_view what, std::string_view target) {
  int index = 0;
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) {
    if (same_letters(kernels->name, target)) return index;
    ++index;
  }
  if (same_letters(kReference, target)) return index;
  std::vector<std::string_view> names = targets();
  names.push_back(kReference);
  throw Error(message(what, " must be ", alternatives(names), " on this CPU, not '", target, "'"));
}

int initial_target_index() {
  const std::string_view target = environment("LOWCAST_TARGET");
  return target.empty() ? 0 : find_target("LOWCAST_TARGET", target);
}

int apply_tuning() {
  const std::string_view text = environment("LOWCAST_TUNING");
  if (!text.empty() && !same_letters(text, "intel") && !same_letters(text, "generic")) {
    throw Error(message("LOWCAST_TUNING must be intel or generic, not '", text, "'"));
  }
  cpu::tuned_for_intel = text.empty() ? cpu::is_intel() : same_letters(text, "intel");
  return 1;
}

class DefaultExecutor final : public Executor {
 public:
  int concurrency() const override { return get_num_threads(); }
  void run(int64_t parts, const Job& job) override {
    cpu::ThreadPool::of_this_process().run(concurrency(), parts, job);
  }
};

Executor& the_executor() {
  // Never destroyed, so that other threads may still call operators while the process exits.
  static auto* const executor = new DefaultExecutor;
  return *executor;
}

/// The child of a fork() would wait for ever on a static that another thread had begun to make.
void finish_statics() {
  the_executor();
  host_memory();
  cpu::usable_kernels();
}

[[maybe_unused]] const int kForkHandler = pthread_atfork(finish_statics, nullptr, nullptr);

}  // namespace

Executor& default_executor() {
  get_num_threads();  // Reports a bad LOWCAST_NUM_THREADS before any work starts.
  return the_executor();
}

const cpu::Kernels* kernels_for(std::string_view target) {
  get_or_initialise(is_tuned, apply_tuning);
  const int index = target.empty() ? get_or_initialise(target_index, initial_target_index)
                                   : find_target("Context::target", target);
  const auto usable = cpu::usable_kernels();
  return index < std::ssize(usable) ? usable[index] : nullptr;
}

void set_num_threads(int count) {
  if (count < 1 || count > kMaxThreads) {
    throw Error(
        message("set_num_threads: the count must be from 1 to ", kMaxThreads, ", not ", count));
  }
  thread_count = count;
}

int get_num_threads() { return get_or_initialise(thread_count, initial_thread_count); }

std::vector<std::string_view> targets() {
  std::vector<std::string_view> names;
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) names.push_back(kernels->name);
  return names;
}

void set_target(std::string_view target) {
  target_index = find_target("set_target: the target", target);
}

std::string_view active_target() {
  const cpu::Kernels* kernels = kernels_for({});
  return kernels != nullptr ? kernels->name : kReference;
}

std::vector<std::string_view> backends() {
  std::vector<std::string_view> names;
  if (LOWCAST_HAS_HIGHWAY) names.emplace_back("cpu");
  if (cuda::is_built()) names.emplace_back("cuda");
  names.push_back(kReference);
  return names;
}

std::string_view version() { return LOWCAST_VERSION; }

}  // namespace lowcast
