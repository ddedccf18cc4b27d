// The calling thread's context, which only the driver can name and clear. The runtime's way to go
// back to a device, cudaSetDevice, creates a context on it, which takes hundreds of MiB there.
#pragma once

namespace lowcast::cuda {

// Call these only once the runtime has found a device.

/// Null if the thread has none.
void* current_context();
void set_current_context(void* context) noexcept;

}  // namespace lowcast::cuda
