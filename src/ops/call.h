// One call of an operator: its back end, and the dense form of its tensors.
#pragma once

#include <memory_resource>
#include <optional>

#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/scratch.h"
#include "cuda/backend.h"
#include "format/elements.h"
#include "lowcast/context.h"
#include "lowcast/tensor.h"
#include "ops/check.h"
#include "reference/reference.h"

namespace lowcast {

/// While it lives, the calling thread computes in IEEE's default mode.
class Call {
 public:
  /// For work that only the host does. It refuses a GPU's context.
  explicit Call(const Context& context);
  /// Checks the arguments' memory. The data and the outputs lie where the call runs, and the
  /// parameters there or on the host.
  Call(const Check& check, const Context& context, Arguments data, Arguments parameters,
       Arguments outputs);

  template <class Task>
  auto run(const Task& task) const {
    if constexpr (requires(const cuda::Stream& stream) { cuda::run(stream, task); }) {
      if (stream_) return cuda::run(*stream_, task);
    } else if (stream_) {
      throw Error("lowcast: this operator has no CUDA kernel");
    }
    return runtime_.kernels != nullptr ? cpu::run(runtime_, task) : reference::run(task);
  }

  const cpu::Runtime& runtime() const { return runtime_; }
  /// Null on the host.
  const cuda::Stream* stream() const { return stream_ ? &*stream_ : nullptr; }
  Memory memory() const { return stream_ ? Memory::Cuda : Memory::Host; }

  std::pmr::memory_resource* scratch(Memory memory = Memory::Host) const {
    return memory == Memory::Cuda && stream_ ? stream_->scratch() : runtime_.scratch;
  }

  /// The views have the same shape and type, any strides, and lie in either memory.
  void copy(const TensorView& from, const MutableTensorView& to) const;

 private:
  cpu::DefaultFloatMode float_mode_;
  cpu::Runtime runtime_;
  std::optional<cuda::Stream> stream_;
};

/// A tensor's elements with no gaps, in the given layout and in the memory where the call runs.
/// They are copied only if they must be.
class DenseInput {
 public:
  DenseInput(const Call& call, const std::optional<TensorView>& view,
             Layout layout = Layout::RowMajor);

  /// For the host to read. If the view is a GPU's, this waits for the stream.
  static DenseInput on_host(const Call& call, const std::optional<TensorView>& view);
  /// For checks of values, which a GPU's go without.
  static DenseInput if_on_host(const Call& call, const std::optional<TensorView>& view);

  /// Absent if the view was.
  Source source() const { return source_; }

 private:
  DenseInput(const Call& call, const std::optional<TensorView>& view, Layout layout, Memory memory);

  cpu::Scratch<std::byte> copy_;
  Source source_;
};

/// Somewhere dense to write a tensor's elements: its own memory, if that will do.
class DenseOutput {
 public:
  DenseOutput(const Call& call, const std::optional<MutableTensorView>& view,
              Layout layout = Layout::RowMajor);

  /// Absent if the view was.
  Sink sink() const { return {static_cast<std::byte*>(dense_.data), dense_.dtype}; }
  /// Call this once the sink is filled.
  void commit() const;

 private:
  const Call& call_;
  MutableTensorView view_;
  MutableTensorView dense_;
  cpu::Scratch<std::byte> staging_;
};

/// The order in which an elementwise operator walks: channels-last if both sides lie that way.
/// Packed codes pair up along the last axis, so they are always walked row by row.
Layout walking_layout(const TensorView& values, const TensorView& codes, const FormatRow& format);

/// Whether `x` is a transposed matrix that is best encoded as it lies. Its codes are then
/// transposed, which are smaller.
bool encodes_by_columns(const TensorView& x, const FormatRow& format);
/// `walking_layout`, or kColumnMajor for such a matrix.
Layout encoding_layout(const TensorView& x, const TensorView& codes, const FormatRow& format);

/// Sets every element to +0.
void fill_zero(const Call& call, const MutableTensorView& view);

}  // namespace lowcast
