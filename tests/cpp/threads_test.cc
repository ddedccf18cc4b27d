// Real threads: lowcast's own pool, and a host program's.
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>

#include "harness/harness.h"

namespace lowcast::test {
namespace {

/// Operations that are large enough to be shared, and what one thread makes of them.
class Workload {
 public:
  Workload() : operations_(one_of_each(bell(DType::Float32, {2, 5, 53, 1002}))) {
    ScrambledExecutor one_thread(1);
    for (const Operation& operation : operations_) {
      expected_.push_back(run(operation, {.executor = &one_thread}));
    }
  }

  size_t size() const { return operations_.size(); }

  /// Runs one of them, counting round and round.
  Verdict check(size_t index, const Context& context = {}) const {
    index %= operations_.size();
    return same_bytes(run(operations_[index], context), expected_[index])
           << " in " << describe(operations_[index]);
  }

  Verdict check_all(const Context& context = {}, size_t first = 0) const {
    for (size_t i = 0; i < operations_.size(); ++i) {
      if (Verdict verdict = check(first + i, context); !verdict) return verdict;
    }
    return testing::AssertionSuccess();
  }

 private:
  std::vector<Operation> operations_;
  std::vector<Results> expected_;
};

const Workload& workload() {
  static const Workload shared;
  return shared;
}

/// A child that hangs is ended by an alarm.
bool holds_in_a_child(const std::function<bool()>& condition) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(condition() ? 0 : 1);
  }
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

TEST(Threads, ThePoolAtAnySize) {
  for (const int threads : {2, 16, 1, 3, kMaxThreads}) {
    const PoolSizeScope pool(threads);
    EXPECT_TRUE(workload().check_all()) << threads << " threads";
  }
}

TEST(Threads, AHostsExecutorDoesTheWork) {
  std::atomic<int> parts{0};
  ThreadedExecutor executor(3, [&](const auto& part) {
    ++parts;
    part();
  });
  for (size_t i = 0; i < workload().size(); ++i) {
    parts = 0;
    EXPECT_TRUE(workload().check(i, {.executor = &executor}));
    EXPECT_GT(parts, 1) << "operation " << i;
  }
}

TEST(Threads, ManyCallersShareThePool) {
  const PoolSizeScope pool(4);
  on_threads(6, [](int caller) { EXPECT_TRUE(workload().check_all({}, caller)); });
}

TEST(Threads, ManyCallersShareAContext) {
  ThreadedExecutor executor(2);
  const Context context{.executor = &executor, .target = targets().back()};
  const Operation operation = dynamic_quant_of(bell(DType::BFloat16, {300, 1000}), {});
  const Results expected = run(operation, kReference);
  on_threads(4, [&](int) { EXPECT_TRUE(same_bytes(run(operation, context), expected)); });
}

TEST(Threads, ThePoolIsResizedDuringCalls) {
  const PoolSizeScope pool(4);
  std::atomic<int> callers{2};
  on_threads(3, [&](int thread) {
    if (thread > 0) {
      EXPECT_TRUE(workload().check_all({}, thread));
      --callers;
      return;
    }
    for (unsigned turn = 0; callers > 0; ++turn) set_num_threads(static_cast<int>(turn % 7) + 1);
  });
}

TEST(Threads, OperatorsAreCalledBetweenThePartsOfOthers) {
  const PoolSizeScope pool(3);
  std::atomic<size_t> turn{0};
  ThreadedExecutor executor(2, [&](const auto& part) {
    if (const size_t mine = turn++; mine % 4 == 0) {
      EXPECT_TRUE(workload().check(mine));
    }
    part();
  });
  EXPECT_TRUE(workload().check_all({.executor = &executor}));
}

TEST(Threads, ThePoolWorksAfterAFork) {
  const PoolSizeScope pool(3);
  ASSERT_TRUE(workload().check_all());
  EXPECT_TRUE(holds_in_a_child([] {
    return workload().check_all() && holds_in_a_child([] { return bool{workload().check(0)}; });
  }));
  EXPECT_TRUE(workload().check_all());
}

TEST(Threads, ThePoolWorksAfterAForkInTheMiddleOfACall) {
  const PoolSizeScope pool(3);
  // Memory is set up beforehand, since a sanitizer's allocator may not survive being forked in use.
  const Array x = bell(DType::Float32, {1 << 18}, 30);
  const Results expected = run(cast_of(x, {}));
  Results busy = expected;
  Results forked{Array(expected[0].spec())};
  std::atomic<bool> done{false};
  std::atomic<bool> started{false};

  on_threads(2, [&](int thread) {
    if (thread == 0) {
      for (; !done; started = true) cast({}, x.view(), {}, busy[0].mutable_view());
      return;
    }
    while (!started) sched_yield();
    for (int child = 0; child < 10; ++child) {
      EXPECT_TRUE(holds_in_a_child([&] {
        cast({}, x.view(), {}, forked[0].mutable_view());
        return bool{same_bytes(forked, expected)};
      }));
    }
    done = true;
  });
  EXPECT_TRUE(same_bytes(busy, expected));
}

TEST(Threads, ACalibratorWorksAfterAForkInTheMiddleOfAnUpdate) {
  // So small a batch is counted under the lock. After the first, counting it allocates little.
  const Array batch(DType::Float32, {16'000}, {1, 2, 3});
  Calibrator calibrator;
  calibrator.update({}, batch.view());
  std::atomic<bool> done{false};

  on_threads(2, [&](int thread) {
    if (thread == 0) {
      for (; !done; sched_yield()) calibrator.update({}, batch.view());
      return;
    }
    for (int child = 0; child < 10; ++child) {
      EXPECT_TRUE(holds_in_a_child([&] {
        calibrator.update({}, batch.view());
        // Loading checks that the counts add up to the total.
        return Calibrator::load(calibrator.save()).count() % batch.size() == 0;
      }));
    }
    done = true;
  });
}

}  // namespace
}  // namespace lowcast::test
