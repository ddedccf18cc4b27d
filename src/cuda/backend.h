// The CUDA back end, as the host sees it. Every pointer in a task is to device memory, and is
// aligned for its element type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>

#include "lowcast/cuda.h"
#include "lowcast/quantize.h"
#include "task/block_quant.h"
#include "task/codec.h"
#include "task/dynamic_quant.h"
#include "task/epilogue.h"
#include "task/ifmr.h"
#include "task/pool.h"
#include "task/quant_max.h"
#include "task/scale_cast.h"

namespace lowcast::cuda {

/// Unlike `cuda_status`, this does not load the driver.
bool is_built();

/// A queue of work. While it lives, its device is the calling thread's current one.
class Stream {
 public:
  explicit Stream(const CudaContext& context);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void* handle() const { return context_.stream; }
  std::pmr::memory_resource* scratch() const {
    return context_.scratch != nullptr ? context_.scratch : &pool_;
  }

 private:
  class Pool final : public std::pmr::memory_resource {
   public:
    explicit Pool(const CudaContext& context) : context_(context) {}

   private:
    void* do_allocate(size_t bytes, size_t) override { return cuda_allocate(context_, bytes); }
    void do_deallocate(void* data, size_t, size_t) override { cuda_free(context_, data); }
    bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }

    const CudaContext& context_;
  };

  CudaContext context_;
  mutable Pool pool_{context_};
  void* previous_context_ = nullptr;
  bool has_switched_ = false;
};

void zero(const Stream& stream, void* to, int64_t bytes);
/// `from` has been read when this returns. A graph that captures it keeps the values.
void upload(const Stream& stream, const void* from, void* to, int64_t bytes);
/// Waits for the stream.
void download(const Stream& stream, const void* from, void* to, int64_t bytes);

/// The views have the same shape and type, lie at any byte address, and do not overlap.
void copy(const Stream& stream, const TensorView& from, const MutableTensorView& to);

/// From any real type to a float type, or to Int32 by cutting toward zero.
struct ConvertTask {
  Source from;
  Sink to;
  int64_t count;
  bool repeats = false;  ///< Whether `from` is one element.
  bool negates = false;  ///< For float results.
};

void run(const Stream& stream, const ConvertTask& task);
void run(const Stream& stream, const EncodeTask& task);
void run(const Stream& stream, const DecodeTask& task);
/// Writes the signal and the noise as two doubles.
void run(const Stream& stream, const SquaredErrorTask& task, std::byte* sums);
SquaredError run(const Stream& stream, const SquaredErrorTask& task);
void run(const Stream& stream, const DynamicQuantTask& task);
void run(const Stream& stream, const QuantMaxTask& task);
IfmrResult run(const Stream& stream, const IfmrTask& task);
void run(const Stream& stream, const PoolTask& task);
void run(const Stream& stream, const PoolBackwardTask& task);
void run(const Stream& stream, const BlockQuantTask& task);
void run(const Stream& stream, const MxQuantTask& task);
void run(const Stream& stream, const ScaleCastTask& task);
void run(const Stream& stream, const GroupedScaleCastTask& task);
void run(const Stream& stream, const EpilogueTask& task);

}  // namespace lowcast::cuda
