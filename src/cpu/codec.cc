#include <array>

#include "cpu/backend.h"
#include "cpu/block_walker.h"
#include "cpu/off_stack.h"
#include "cpu/traffic.h"

namespace lowcast::cpu {
namespace {

/// Writes the values of `span` to `out`, which stands for the span's first element.
void decode_span(const Kernels& kernels, const Codes& codes, BlockWalker<float>& walker, Span span,
                 bool stream, Sink out) {
  walker.for_each_run(span, [&](Span run, Operand<float> scale, Operand<float> zero_point) {
    const Rescaling rescaling{static_cast<bool>(codes.scales.scale), scale, zero_point};
    kernels.decode(codes.data + codes.format->bytes(run.begin), run.size(), *codes.format,
                   rescaling, stream, out + (run.begin - span.begin));
  });
}

/// Only whole cache lines stream well, so runs that end anywhere are put together first.
void decode_through_cache(const Kernels& kernels, const Codes& codes, BlockWalker<float>& walker,
                          Span span, Sink out) {
  const OffStackArray<float, kTile> words;
  const Sink values{Sink::of(words->data()).data, out.dtype};
  const int64_t length = kTile * size_of(DType::Float32) / size_of(out.dtype);
  span.for_each_tile(length, [&](Span tile) {
    const Sink to = out + (tile.begin - span.begin);
    if (tile.size() < length) {
      return decode_span(kernels, codes, walker, tile, /*stream=*/false, to);
    }
    decode_span(kernels, codes, walker, tile, /*stream=*/false, values);
    kernels.convert(Source::of(words->data()), kTile, {}, /*stream=*/true,
                    {to.data, DType::Float32});
  });
}

}  // namespace

void run(const Runtime& runtime, const EncodeTask& task) {
  const Kernels& kernels = *runtime.kernels;
  const FormatRow& format = *task.encoding.format;
  const int64_t size = task.scales.grid.size();
  const TrafficPlan traffic(task.x, size, format);

  runtime.split(size, kSplitUnit, size, [&](Span span) {
    if (task.rounds_from_double()) {
      return kernels.cast_doubles((task.x + span.begin).data, span.size(), task.encoding,
                                  task.codes + format.bytes(span.begin));
    }
    BlockWalker<int32_t> walker(kernels, task.scales, format);
    walker.for_each_run(span, [&](Span run, Operand<float> scale, Operand<int32_t> zero_point) {
      const Scaling scaling{
          .scale = scale, .divide = static_cast<bool>(task.scales.scale), .zero_point = zero_point};
      kernels.encode(task.x + run.begin, run.size(), scaling, task.encoding, traffic.during(run),
                     task.codes + format.bytes(run.begin));
    });
  });
}

void run(const Runtime& runtime, const DecodeTask& task) {
  const Codes& codes = task.codes;
  const int64_t size = codes.scales.grid.size();
  const bool stream = is_worth_streaming(size * size_of(task.out.dtype));
  runtime.split(size, kSplitUnit, size, [&](Span span) {
    BlockWalker<float> walker(*runtime.kernels, codes.scales, *codes.format);
    if (stream && !walker.keeps_alignment(64 / size_of(task.out.dtype))) {
      return decode_through_cache(*runtime.kernels, codes, walker, span, task.out + span.begin);
    }
    decode_span(*runtime.kernels, codes, walker, span, stream, task.out + span.begin);
  });
}

SquaredError run(const Runtime& runtime, const SquaredErrorTask& task) {
  const Kernels& kernels = *runtime.kernels;
  const Codes& codes = task.codes;
  std::array<SquaredError, Runtime::kMaxSlices> slices{};

  runtime.for_each_slice(codes.scales.grid.size(), [&](int64_t slice, Span span) {
    BlockWalker<float> walker(kernels, codes.scales, *codes.format);
    const OffStackArray<float, kTile> widened;
    const OffStackArray<float, kTile> values;
    SquaredError sums;
    span.for_each_tile(kTile, [&](Span tile) {
      decode_span(kernels, codes, walker, tile, /*stream=*/false, Sink::of(values->data()));
      const Source x = as_float32(kernels, task.x + tile.begin, tile.size(), widened->data());
      kernels.add_squared_error(x.data, values->data(), tile.size(), sums);
    });
    slices[slice] = sums;
  });

  SquaredError total;
  for (const SquaredError& sums : slices) {
    total.signal += sums.signal;
    total.noise += sums.noise;
  }
  return total;
}

}  // namespace lowcast::cpu
