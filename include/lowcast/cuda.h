// Operators on NVIDIA GPUs. Nothing here needs CUDA's headers, and every build has these functions.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <stdexcept>
#include <string>
#include <vector>

#include "lowcast/export.h"
#include "lowcast/tensor.h"

namespace lowcast {

/// CUDA is not usable, or one of its calls failed. Outputs may be partly written.
class LOWCAST_API CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Where on a GPU work is queued. The calling thread's current context is left as it was, and none
/// is created on any other device.
struct CudaContext {
  int device = 0;
  /// A cudaStream_t of that device. Null is the legacy default stream.
  void* stream = nullptr;
  /// Temporary device memory. It is returned while the work that uses it is still queued, so it
  /// must be reused in `stream`'s order. Null means `cuda_allocate`.
  std::pmr::memory_resource* scratch = nullptr;
};

struct CudaStatus {
  bool built = false;  ///< Whether this build has the CUDA back end.
  /// The name of each GPU, by device number. Empty if CUDA is not usable.
  std::vector<std::string> devices{};
  std::string reason{};  ///< Why CUDA is not usable; empty if it is.

  bool usable() const { return !devices.empty(); }
};

/// This loads the driver, if there is one. Nothing else does until a GPU is first used.
LOWCAST_API CudaStatus cuda_status();

/// Device memory, aligned to 256 bytes, that is ready in the stream's order. Null for 0 bytes. It
/// comes from lowcast's own pool for the device, which keeps what is freed for later calls.
LOWCAST_API void* cuda_allocate(const CudaContext& context, size_t bytes);

/// Frees it after the work now queued on the stream, which need not be the one that allocated it.
LOWCAST_API void cuda_free(const CudaContext& context, void* data) noexcept;

/// Copies between views of one shape and any strides, of which at least one is in device memory.
/// Host memory has been read or written when it returns. That waits for the stream if it is
/// written, or if over 256 KiB are read outside a graph's capture.
///
/// If `to` is on the device, it may have another type than `from`: Float32, Float16 or BFloat16, by
/// way of float32, or Int32, which is cut toward zero and clamped, with 0 for NaN.
LOWCAST_API void cuda_copy(const CudaContext& context, const TensorView& from,
                           const MutableTensorView& to);

/// Makes later work on the context's stream wait for the work now queued on `other_stream`, which
/// is of the same device. The host does not wait.
LOWCAST_API void cuda_wait(const CudaContext& context, void* other_stream);

/// Waits for the work queued on the stream.
LOWCAST_API void cuda_synchronize(const CudaContext& context);

/// Waits for the work queued on all of a device's streams.
LOWCAST_API void cuda_synchronize_device(int device);

}  // namespace lowcast
