// A GPU made of the host's memory and one of its threads. It is stricter than a real one: what CUDA
// leaves undefined ends the process, whether or not it would have changed a result.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lowcast::stand_in {

/// Set this first if all device memory comes from the stand-in. Each byte is then watched, and work
/// runs only once it is waited for. Under Python, torch's own tensors pass for device memory.
inline bool owns_memory = false;

[[noreturn]] void fault(const std::string& what);

// streams.cc

/// Queues `body` for each thread.
cudaError_t launch(std::function<void()> body, int blocks, int threads, cudaStream_t stream);

/// Whether this thread has done anything that creates a context on the device, if it has none.
bool has_needed_context(int device);
/// How much memory the pool behind this thread's last allocation keeps at a synchronization.
uint64_t last_release_threshold();

// threads.cc

struct Position {
  int compute_capability = 0;
  int64_t blocks = 0;
  int threads = 0;
  int64_t block = 0;
  int thread = 0;
  /// These count up over the whole process: each launch, and each block's start and barrier.
  uint32_t launch = 0;
  int64_t phase = 0;
  int64_t first_phase = 0;  ///< Of this block.
};

/// Of the thread that is running.
extern Position position;

/// Where in the source a call is made.
struct Site {
  const char* file;
  int line;
};

/// A launch of so many blocks is a test of 64-bit indices, and only its last ones run.
inline constexpr int64_t kHugeGrid = 1 << 18;
inline constexpr int64_t kBlocksRunOfHugeGrid = 256;

void run_grid(const std::function<void()>& body, int compute_capability, int blocks, int threads);
void wait_for_block(Site site);
/// Waits for the warp, and returns each lane's value.
const uint32_t* exchange_in_warp(uint32_t value, Site site);
uint32_t greatest_in_warp(uint32_t value, Site site);

// memory.cc

enum class Access : uint8_t { Read = 1, Write, Atomic };

/// Null if there is no room.
void* allocate(size_t bytes);
void release(void* data);
/// Makes an allocation uninitialised again.
void forget(void* data);
void check_alignment(const void* address, size_t bytes);
/// By the running thread, or else by a copy or a memset.
void note_access(const void* address, size_t bytes, Access access);
void note_transfer(const void* address, size_t bytes, Access access);

class SharedArray {
 public:
  explicit SharedArray(size_t bytes) : bytes_(bytes), uses_(bytes) {}

  /// The running thread's access to element `index`, of that many bytes.
  std::byte* at(int index, size_t bytes, Access access);

 private:
  static constexpr int kSeveral = -1;

  struct Use {
    int64_t phase = -1;
    int thread = 0;
  };
  struct Uses {
    Use read;
    Use write;
    Use atomic;
  };

  std::vector<std::byte> bytes_;
  std::vector<Uses> uses_;
};

}  // namespace lowcast::stand_in
