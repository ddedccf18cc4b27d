#include "ops/call.h"

#include "cpu/copy.h"
#include "ops/layout.h"
#include "ops/settings.h"

namespace lowcast {
namespace {

cpu::Runtime runtime_of(const Context& context) {
  return {context.executor != nullptr ? context.executor : &default_executor(),
          context.scratch != nullptr ? context.scratch : host_memory(),
          kernels_for(context.target)};
}

int64_t bytes_of(const TensorView& view) { return view.size() * size_of(view.dtype); }

/// Whether a back end can take the view as it lies. A GPU loads only aligned elements.
bool is_ready(const TensorView& view, Layout layout) {
  return is_dense(view.shape, view.strides, layout) &&
         (view.memory == Memory::Host ||
          reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) == 0);
}

/// A dense tensor in scratch memory, which `storage` comes to own.
MutableTensorView staged(const Call& call, const TensorView& like, Layout layout, Memory memory,
                         cpu::Scratch<std::byte>& storage) {
  if (like.size() > 0) storage = {call.scratch(memory), bytes_of(like)};
  return {storage.data(), like.dtype, like.shape, strides_in(like.shape, layout), memory};
}

}  // namespace

Call::Call(const Context& context) : runtime_(runtime_of(context)) {
  if (context.cuda) throw Error("lowcast: this runs on the host alone, but the context is a GPU's");
}

Call::Call(const Check& check, const Context& context, Arguments data, Arguments parameters,
           Arguments outputs)
    : runtime_(runtime_of(context)) {
  check.memory(data, parameters, outputs);
  const Memory memory = context.cuda ? Memory::Cuda : Memory::Host;
  check.lies_in(memory, data);
  check.lies_in(memory, outputs);
  if (context.cuda) {
    stream_.emplace(*context.cuda);
  } else {
    check.lies_in(memory, parameters);
  }
}

void Call::copy(const TensorView& from, const MutableTensorView& to) const {
  if (from.size() == 0) return;
  if (from.memory == Memory::Host && to.memory == Memory::Host) {
    return cpu::copy(runtime_, from, to);
  }
  if (!stream_) throw Error("lowcast: a tensor is in a GPU's memory, but this runs on the host");
  if (from.memory == to.memory) return cuda::copy(*stream_, from, to);

  // Only dense bytes cross between the host and the GPU.
  const Layout layout = to.spec().layout;
  cpu::Scratch<std::byte> sent;
  cpu::Scratch<std::byte> received;
  const void* source = from.data;
  if (!is_dense(from.shape, from.strides, layout)) {
    const MutableTensorView dense = staged(*this, from, layout, from.memory, sent);
    copy(from, dense);
    source = dense.data;
  }
  const bool direct = is_dense(to.shape, to.strides, layout);
  const MutableTensorView target = direct ? to : staged(*this, to, layout, to.memory, received);
  const auto transfer = to.memory == Memory::Cuda ? cuda::upload : cuda::download;
  transfer(*stream_, source, target.data, bytes_of(to));
  if (!direct) copy(target, to);
}

DenseInput::DenseInput(const Call& call, const std::optional<TensorView>& view, Layout layout)
    : DenseInput(call, view, layout, call.memory()) {}

DenseInput::DenseInput(const Call& call, const std::optional<TensorView>& view, Layout layout,
                       Memory memory) {
  if (!view) return;
  source_ = {static_cast<const std::byte*>(view->data), view->dtype};
  if (view->memory == memory && is_ready(*view, layout)) return;
  call.copy(*view, staged(call, *view, layout, memory, copy_));
  source_.data = copy_.data();
}

DenseInput DenseInput::on_host(const Call& call, const std::optional<TensorView>& view) {
  return {call, view, Layout::RowMajor, Memory::Host};
}

DenseInput DenseInput::if_on_host(const Call& call, const std::optional<TensorView>& view) {
  return on_host(call, view && view->memory == Memory::Host ? view : std::nullopt);
}

DenseOutput::DenseOutput(const Call& call, const std::optional<MutableTensorView>& view,
                         Layout layout)
    : call_(call), view_(view.value_or(MutableTensorView{})), dense_(view_) {
  if (view && !is_ready(view_, layout))
    dense_ = staged(call, view_, layout, view_.memory, staging_);
}

void DenseOutput::commit() const {
  if (dense_.data != view_.data) call_.copy(dense_, view_);
}

Layout walking_layout(const TensorView& values, const TensorView& codes, const FormatRow& format) {
  const Layout layout = values.spec().layout;
  return !format.packed() && layout == codes.spec().layout ? layout : Layout::RowMajor;
}

bool encodes_by_columns(const TensorView& x, const FormatRow& format) {
  constexpr int64_t kShortestSide = 16;
  return x.memory == Memory::Host && x.rank() == 2 && !format.packed() &&
         std::min(x.shape[0], x.shape[1]) >= kShortestSide &&
         is_dense(x.shape, x.strides, kColumnMajor);
}

Layout encoding_layout(const TensorView& x, const TensorView& codes, const FormatRow& format) {
  return encodes_by_columns(x, format) ? kColumnMajor : walking_layout(x, codes, format);
}

void fill_zero(const Call& call, const MutableTensorView& view) {
  if (view.size() == 0) return;
  if (const cuda::Stream* stream = call.stream()) {
    const DenseOutput output(call, view, view.spec().layout);
    cuda::zero(*stream, output.sink().data, bytes_of(view));
    return output.commit();
  }
  const int64_t zero = 0;
  call.copy({&zero, view.dtype, view.shape, Dims::filled(view.rank(), 0)}, view);
}

}  // namespace lowcast
