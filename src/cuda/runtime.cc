// Devices, streams and memory: every call of the CUDA runtime but a kernel's launch.
#include "cuda/runtime.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "cuda/driver.h"
#include "lowcast/cuda_stream.h"

namespace lowcast {
namespace cuda {
namespace {

/// More than this would take so many launches that a copy and a wait cost less.
constexpr int64_t kMostBytesAsArguments = 256 << 10;

/// Why there is no device to use; empty if there is one.
std::string count_devices(int& count) {
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return {};
  count = 0;
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "there is no NVIDIA driver";
  if (status == cudaSuccess || status == cudaErrorNoDevice) return "no GPU is visible";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return "the NVIDIA driver is for CUDA " + std::to_string(driver / 1000) +
         ", and this build needs CUDA " + std::to_string(CUDART_VERSION / 1000);
}

bool is_capturing(const Stream& stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing(handle_of(stream), &status);
  // The legacy stream's answer while a stream that it would wait for is being captured.
  if (error == cudaErrorStreamCaptureImplicit) {
    cudaGetLastError();
    return true;
  }
  check(error, "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

/// By default an allocation, a free or a query spoils the capture of any other stream, even one on
/// another thread. While this lives, they do not.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// The device's default pool gives its memory back at every synchronization, and other libraries
/// share its settings. So lowcast has its own, which lasts as long as the process.
cudaMemPool_t pool_of(int device) {
  static std::mutex mutex;
  static auto* const pools = new std::map<int, cudaMemPool_t>;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = (*pools)[device];
  if (pool != nullptr) return pool;

  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t created = nullptr;
  check(cudaMemPoolCreate(&created, &properties), "create a memory pool");
  // Memory in use counts toward the threshold, so a lower one would fail once results filled it.
  uint64_t threshold = UINT64_MAX;
  check(cudaMemPoolSetAttribute(created, cudaMemPoolAttrReleaseThreshold, &threshold),
        "set up the memory pool");
  return pool = created;
}

using Event = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

Event record(void* stream) {
  cudaEvent_t handle = nullptr;
  check(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming), "create an event");
  Event event(handle, cudaEventDestroy);
  check(cudaEventRecord(handle, static_cast<cudaStream_t>(stream)), "record an event");
  return event;
}

/// Refusing here leaves the capture valid, which CUDA's own refusal would not.
void require_no_capture(const Stream& stream) {
  if (is_capturing(stream)) {
    throw CudaError("this call waits for the GPU, so a CUDA graph cannot capture it");
  }
}

void copy_and_wait(const Stream& stream, const void* from, void* to, int64_t bytes,
                   cudaMemcpyKind kind) {
  check(cudaMemcpyAsync(to, from, bytes, kind, handle_of(stream)), "copy");
  check(cudaStreamSynchronize(handle_of(stream)), "wait for the stream");
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw CudaError("CUDA could not " + std::string(action) + ": " + cudaGetErrorString(status));
}

bool is_built() { return true; }

Stream::Stream(const CudaContext& context) : context_(context) {
  int count = 0;
  if (const std::string reason = count_devices(count); count == 0) {
    throw CudaError("CUDA is off: " + reason);
  }
  if (context.device < 0 || context.device >= count) {
    throw CudaError("there is no GPU number " + std::to_string(context.device) + ", of " +
                    std::to_string(count));
  }
  previous_context_ = current_context();
  int device = -1;
  if (previous_context_ != nullptr) check(cudaGetDevice(&device), "name the current device");
  has_switched_ = device != context.device;
  if (has_switched_) check(cudaSetDevice(context.device), "use the device");
}

Stream::~Stream() {
  if (has_switched_) set_current_context(previous_context_);
}

void zero(const Stream& stream, void* to, int64_t bytes) {
  check(cudaMemsetAsync(to, 0, bytes, handle_of(stream)), "clear memory");
}

void upload(const Stream& stream, const void* from, void* to, int64_t bytes) {
  if (bytes <= kMostBytesAsArguments || is_capturing(stream)) {
    return upload_as_arguments(stream, from, to, bytes);
  }
  copy_and_wait(stream, from, to, bytes, cudaMemcpyHostToDevice);
}

void download(const Stream& stream, const void* from, void* to, int64_t bytes) {
  require_no_capture(stream);
  copy_and_wait(stream, from, to, bytes, cudaMemcpyDeviceToHost);
}

}  // namespace cuda

using cuda::check;

CudaStatus cuda_status() {
  int count = 0;
  CudaStatus status{.built = true, .reason = cuda::count_devices(count)};
  int newest = 0;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "describe a device");
    status.devices.emplace_back(properties.name);
    newest = std::max(newest, properties.major);
  }
  if (count > 0 && newest < 8) {
    return {.built = true,
            .reason = "the " + status.devices[0] + " is older than compute capability 8.0"};
  }
  return status;
}

void* cuda_allocate(const CudaContext& context, size_t bytes) {
  const cuda::Stream stream(context);
  void* data = nullptr;
  if (bytes == 0) return data;
  const cuda::BesideCaptures beside_captures;
  cudaMemPool_t pool = cuda::pool_of(context.device);
  if (const cudaError_t status = cudaMallocFromPoolAsync(&data, bytes, pool, handle_of(stream))) {
    check(status, "allocate " + std::to_string(bytes) + " bytes");
  }
  return data;
}

void cuda_free(const CudaContext& context, void* data) noexcept {
  if (data == nullptr) return;
  try {
    const cuda::Stream stream(context);
    const cuda::BesideCaptures beside_captures;
    check(cudaFreeAsync(data, handle_of(stream)), "free memory");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // CUDA has shut down, or the device is lost. Either way its memory is gone.
  }
}

void cuda_wait(const CudaContext& context, void* other_stream) {
  const cuda::Stream stream(context);
  if (other_stream == context.stream) return;
  const cuda::Event event = cuda::record(other_stream);
  check(cudaStreamWaitEvent(handle_of(stream), event.get(), 0), "wait for an event");
}

void cuda_synchronize(const CudaContext& context) {
  const cuda::Stream stream(context);
  cuda::require_no_capture(stream);
  check(cudaStreamSynchronize(handle_of(stream)), "wait for the stream");
}

void cuda_synchronize_device(int device) {
  const cuda::Stream stream({.device = device});
  check(cudaDeviceSynchronize(), "wait for the device");
}

bool cuda_is_capturing(const CudaContext& context) {
  return cuda::is_capturing(cuda::Stream(context));
}

CudaEvent::CudaEvent(const CudaContext& context) : device_(context.device) {
  const cuda::Stream stream(context);
  handle_ = cuda::record(context.stream).release();
}

// On a thread with no context, even these would create one on device 0, so they name their device.

CudaEvent::~CudaEvent() {
  try {
    const cuda::Stream stream({.device = device_});
    cudaEventDestroy(static_cast<cudaEvent_t>(handle_));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // CUDA has shut down, or the device is lost.
  }
}

bool CudaEvent::done() const {
  const cuda::Stream stream({.device = device_});
  const cuda::BesideCaptures beside_captures;
  const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(handle_));
  if (status != cudaErrorNotReady) check(status, "query an event");
  return status == cudaSuccess;
}

}  // namespace lowcast
