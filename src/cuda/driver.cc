#include "cuda/driver.h"

#include <dlfcn.h>

#include "lowcast/cuda.h"

namespace lowcast::cuda {
namespace {

/// Linking to the driver would keep the core from loading where there is none.
template <class Function>
Function* from_driver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver != nullptr ? reinterpret_cast<Function*>(dlsym(driver, name)) : nullptr;
}

}  // namespace

void* current_context() {
  static auto* const get = from_driver<int(void**)>("cuCtxGetCurrent");
  void* context = nullptr;
  if (get == nullptr || get(&context) != 0) {
    throw CudaError("CUDA could not name the current context");
  }
  return context;
}

void set_current_context(void* context) noexcept {
  static auto* const set = from_driver<int(void*)>("cuCtxSetCurrent");
  if (set != nullptr) set(context);
}

}  // namespace lowcast::cuda
