// What a caller that manages device memory needs to know of a stream. None of it waits.
#pragma once

#include "lowcast/cuda.h"
#include "lowcast/export.h"

namespace lowcast {

/// Whether work queued on the stream would now join a CUDA graph's capture, or spoil one.
LOWCAST_API bool cuda_is_capturing(const CudaContext& context);

/// Marks the work now queued on a stream, which is not being captured.
class LOWCAST_API CudaEvent {
 public:
  explicit CudaEvent(const CudaContext& context);
  ~CudaEvent();
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  /// Whether that work has finished.
  bool done() const;

 private:
  int device_ = 0;
  void* handle_ = nullptr;
};

}  // namespace lowcast
