// The limit: loops that read an operator's input and write as many bytes as its output, with no
// arithmetic. Which is fastest depends on the machine, so the benchmark tries every variant.
#define HWY_TARGET_INCLUDE "limits.cc"
#include <hwy/foreach_target.h>
// foreach_target.h comes first.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <atomic>
#include <cstdint>

#ifndef LOWCAST_LIMITS_MOVE
#define LOWCAST_LIMITS_MOVE
/// Each step reads `reads` cache lines and writes `writes`. Both buffers are aligned to a line.
struct Move {
  const uint8_t* from;
  uint8_t* to;
  int64_t steps;
  int64_t reads;
  int64_t writes;
  int64_t stream;    ///< Whether stores bypass the cache.
  int64_t prefetch;  ///< How many bytes ahead, or 0.
  int64_t lanes;     ///< How many distant places a thread works at, in turns.
  int64_t backward;  ///< Whether the last part is taken first.
  int64_t parts;     ///< `steps` is a multiple of `parts * lanes`.
  int64_t next_part;
};
#endif

HWY_BEFORE_NAMESPACE();
namespace HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kLine = 64;
constexpr int64_t kPage = 4096;
constexpr int64_t kWindow = 8 * kPage;

template <int64_t kReads, int64_t kWrites>
HWY_INLINE void move_step(const Move& move, int64_t step) {
  const hn::CappedTag<uint8_t, kLine> d;
  const uint8_t* from = move.from + step * kReads * kLine;
  uint8_t* to = move.to + step * kWrites * kLine;
  alignas(kLine) uint8_t unseen[kLine];
  if (move.prefetch == kWindow) {
    // Each window is fetched a line from each of its pages in turn.
    const uintptr_t at = reinterpret_cast<uintptr_t>(from) % kWindow;
    const uintptr_t page = at / kLine & (8 - kReads);
    const uint8_t* first = from - at + kWindow + page * kPage + at / kLine / 8 * kLine;
    for (int64_t line = 0; line < kReads; ++line) __builtin_prefetch(first + line * kPage, 0, 2);
  }
  for (int64_t line = 0; line < kReads && move.prefetch % kWindow != 0; ++line) {
    __builtin_prefetch(from + line * kLine + move.prefetch, 0, 2);
  }
  const auto read = [&](size_t at) HWY_ATTR {
    // Or keeps every load alive.
    auto bytes = hn::Load(d, from + at);
    for (int64_t line = 1; line < kReads; ++line) {
      bytes = hn::Or(bytes, hn::Load(d, from + line * kLine + at));
    }
    return bytes;
  };
  for (size_t at = 0; at < kLine && kWrites == 0; at += hn::Lanes(d)) {
    hn::Store(read(at), d, unseen);
    asm volatile("" : : "r"(unseen) : "memory");
  }
  // In order, since a streamed line that is left half written goes to memory twice.
  for (size_t at = 0; at != kWrites * kLine; at += hn::Lanes(d)) {
    if (move.stream != 0) {
      hn::Stream(read(at % kLine), d, to + at);
    } else {
      hn::Store(read(at % kLine), d, to + at);
    }
  }
}

template <int64_t kReads, int64_t kWrites>
void move_steps(const Move move, int64_t first, int64_t count) {
  const int64_t per_lane = count / move.lanes;
  for (int64_t step = first; step < first + per_lane; ++step) {
    for (int64_t lane = 0; lane < move.lanes; ++lane) {
      move_step<kReads, kWrites>(move, step + lane * per_lane);
    }
  }
  hwy::FlushStream();
}

/// Returns false for a ratio of reads to writes that has no loop.
bool move_part(const Move& move, int64_t first, int64_t count) {
  const auto run_if = [&]<int64_t kReads, int64_t kWrites>() {
    if (move.reads != kReads || move.writes != kWrites) return false;
    move_steps<kReads, kWrites>(move, first, count);
    return true;
  };
  return run_if.operator()<8, 1>() || run_if.operator()<4, 1>() || run_if.operator()<2, 1>() ||
         run_if.operator()<1, 2>() || run_if.operator()<1, 4>() || run_if.operator()<1, 8>() ||
         run_if.operator()<8, 5>() || run_if.operator()<4, 3>() || run_if.operator()<8, 0>();
}

}  // namespace HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

HWY_EXPORT(move_part);

/// Each thread calls this with the same `move`, and takes parts of it until none is left.
extern "C" bool lowcast_move(Move* move) {
  const int64_t count = move->steps / move->parts;
  std::atomic_ref next_part(move->next_part);
  for (int64_t part = next_part++; part < move->parts; part = next_part++) {
    const int64_t place = move->backward != 0 ? move->parts - 1 - part : part;
    if (!HWY_DYNAMIC_DISPATCH(move_part)(*move, place * count, count)) return false;
  }
  return true;
}

#endif
