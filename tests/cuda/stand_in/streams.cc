// CUDA's runtime: two devices, and their streams, events and graphs.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "cuda/driver.h"
#include "stand_in.h"

namespace lowcast::stand_in {
namespace {

/// The first converts to FP8 in hardware, and the second does not.
constexpr std::array kDevices{cudaDeviceProp{"a stand-in for sm_90", 9},
                              cudaDeviceProp{"a stand-in for sm_80", 8}};
constexpr uintptr_t kLegacyStream = 1;

using Work = std::function<void()>;

struct Queue {
  std::deque<Work> pending;
  int64_t queued = 0;
  int64_t waited_for = 0;  ///< Only this much is known to the host to have run.
  cudaGraph_t graph = nullptr;

  void run_until(int64_t count) {
    while (queued - std::ssize(pending) < count) {
      const Work work = std::move(pending.front());
      pending.pop_front();
      work();
    }
  }

  void finish() { run_until(waited_for = queued); }
};

std::mutex mutex;
std::map<std::pair<int, uintptr_t>, Queue> queues;
std::map<cudaStream_t, int> devices_of_created_streams;
/// Python's tests name streams as they like, and their work runs even while it is captured.
std::set<cudaStream_t> capturing;
std::string history;
thread_local int current_device = 0;
thread_local bool has_context = false;
thread_local std::array<bool, kDevices.size()> needed_contexts{};
thread_local uint64_t release_threshold = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

void use_context() { has_context = needed_contexts.at(current_device) = true; }

Queue& queue_of(cudaStream_t stream) {
  use_context();
  const auto created = devices_of_created_streams.find(stream);
  if (created != devices_of_created_streams.end() && created->second != current_device) {
    fault("a stream is used while another device is current");
  }
  return queues[{current_device, std::max(std::bit_cast<uintptr_t>(stream), kLegacyStream)}];
}

void log(const char* what, cudaStream_t stream) {
  if (owns_memory) return;
  history += std::string(what) + " " + std::to_string(current_device) + " " +
             std::to_string(std::bit_cast<uintptr_t>(stream)) + "\n";
}

/// CUDA refuses such a call during anyone's capture, and spoils the capture.
void require_no_capture(const char* call) {
  if (!capturing.empty() && capture_mode != cudaStreamCaptureModeRelaxed) {
    fault(std::string(call) + " is called while a graph is being captured");
  }
}

}  // namespace

bool has_needed_context(int device) { return needed_contexts.at(device); }
uint64_t last_release_threshold() { return release_threshold; }

}  // namespace lowcast::stand_in

using namespace lowcast::stand_in;

// A context is its device's number plus one.

void* lowcast::cuda::current_context() {
  return std::bit_cast<void*>(has_context ? intptr_t{current_device} + 1 : 0);
}

void lowcast::cuda::set_current_context(void* context) noexcept {
  has_context = context != nullptr;
  current_device = has_context ? static_cast<int>(std::bit_cast<intptr_t>(context) - 1) : 0;
}

// NOLINTBEGIN(readability-identifier-naming)

struct CUevent_st {
  Queue* queue = nullptr;
  int64_t count = 0;
};

struct CUmemPoolHandle_st {
  int device = 0;
  uint64_t release_threshold = 0;
};

struct CUgraph_st {
  std::vector<Work> work;
  std::map<void*, std::shared_ptr<void>> memory;
};

namespace {

cudaError_t enqueue(const char* what, cudaStream_t stream, Work work) {
  Queue& queue = queue_of(stream);
  log(what, stream);
  if (queue.graph != nullptr) {
    queue.graph->work.push_back(std::move(work));
    return cudaSuccess;
  }
  queue.pending.push_back(std::move(work));
  ++queue.queued;
  if (!owns_memory) queue.run_until(queue.queued);
  return cudaSuccess;
}

}  // namespace

cudaError_t lowcast::stand_in::launch(Work body, int blocks, int threads, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (blocks < 1 || threads < 1 || threads > 1024) return cudaErrorInvalidConfiguration;
  return enqueue("launch", stream,
                 [=, body = std::move(body), capability = kDevices[current_device].major] {
                   run_grid(body, capability, blocks, threads);
                 });
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices.size();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = kDevices.at(device);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  use_context();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const std::scoped_lock lock(mutex);
  require_no_capture("cudaDeviceSynchronize");
  log("synchronize_device", nullptr);
  for (auto& [key, queue] : queues) {
    if (key.first == current_device) queue.finish();
  }
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  const std::scoped_lock lock(mutex);
  require_no_capture("cudaMalloc");
  *data = allocate(bytes);
  return *data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* data) {
  cudaDeviceSynchronize();
  const std::scoped_lock lock(mutex);
  if (data != nullptr) release(data);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  const std::scoped_lock lock(mutex);
  require_no_capture("cudaMemPoolCreate");
  *pool = new CUmemPoolHandle_st{properties->location.id};
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr /*attribute*/,
                                    void* value) {
  pool->release_threshold = *static_cast<const uint64_t*>(value);
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (!capturing.contains(stream)) require_no_capture("cudaMallocFromPoolAsync");
  if (pool->device != current_device) fault("memory is taken from another device's pool");
  release_threshold = pool->release_threshold;
  void* block = *data = allocate(bytes);
  if (block == nullptr) return cudaErrorMemoryAllocation;
  if (cudaGraph_t graph = queue_of(stream).graph) graph->memory[block] = {block, release};
  return enqueue("allocate", stream, [block] { forget(block); });
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (!capturing.contains(stream)) require_no_capture("cudaFreeAsync");
  if (cudaGraph_t graph = queue_of(stream).graph) {
    if (!graph->memory.contains(data)) fault("a graph frees memory that it did not allocate");
    return enqueue("free", stream, [data] { forget(data); });
  }
  return enqueue("free", stream, [data] { release(data); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  return enqueue("memset", stream, [=] {
    note_transfer(to, bytes, Access::Write);
    std::memset(to, value, bytes);
  });
}

/// Host memory counts as pinned, so it too is touched only when the copy runs.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  return enqueue("copy", stream, [=] {
    if (kind == cudaMemcpyHostToDevice) note_transfer(to, bytes, Access::Write);
    if (kind == cudaMemcpyDeviceToHost) note_transfer(from, bytes, Access::Read);
    std::memcpy(to, from, bytes);
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::scoped_lock lock(mutex);
  static uintptr_t last = 0x100;
  *stream = std::bit_cast<cudaStream_t>(++last);
  devices_of_created_streams[*stream] = current_device;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  queues[{devices_of_created_streams.at(stream), std::bit_cast<uintptr_t>(stream)}].finish();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  if (capturing.contains(stream)) fault("a stream is waited for while it is being captured");
  log("synchronize", stream);
  queue_of(stream).finish();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::scoped_lock lock(mutex);
  return enqueue("wait", stream,
                 [recorded = *event] { recorded.queue->run_until(recorded.count); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  use_context();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  enqueue("record", stream, [] {});
  *event = {&queue_of(stream), queue_of(stream).queued};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::scoped_lock lock(mutex);
  require_no_capture("cudaEventQuery");
  use_context();
  return event->queue->waited_for >= event->count ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const std::scoped_lock lock(mutex);
  *status =
      capturing.contains(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const std::scoped_lock lock(mutex);
  capturing.insert(stream);
  queue_of(stream).graph = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::scoped_lock lock(mutex);
  capturing.erase(stream);
  *graph = std::exchange(queue_of(stream).graph, nullptr);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *runnable = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  return enqueue("graph", stream, [graph = *runnable] {
    for (const Work& work : graph.work) work();
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return cudaGraphDestroy(runnable); }

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const std::scoped_lock lock(mutex);
  delete graph;
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)

// For tests/python/gpu/emulated_cuda.py.
extern "C" {

/// A line for each call since this was last asked: what it did, its device and its stream.
[[gnu::visibility("default")]] const char* lowcast_stand_in_log() {
  const std::scoped_lock lock(mutex);
  static std::string taken;
  taken = std::exchange(history, {});
  return taken.c_str();
}

[[gnu::visibility("default")]] void lowcast_stand_in_capture(cudaStream_t stream, int begins) {
  const std::scoped_lock lock(mutex);
  if (begins != 0) {
    capturing.insert(stream);
  } else {
    capturing.erase(stream);
  }
}
}
