// What the CPU back end works with, and how it shares work among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory_resource>
#include <new>

#include "cpu/float_mode.h"
#include "cpu/simd/kernels.h"
#include "lowcast/context.h"
#include "task/block_grid.h"

namespace lowcast::cpu {

/// A half-open range of indices.
struct Span {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  friend bool operator==(const Span&, const Span&) = default;

  /// One of `parts` nearly equal pieces, cut at multiples of `unit` from the beginning.
  Span piece(int64_t part, int64_t parts, int64_t unit = 1) const {
    const int64_t units = ceil_div(size(), unit);
    const auto cut = [&](int64_t i) {
      return std::min(end, begin + (units / parts * i + std::min(i, units % parts)) * unit);
    };
    return {cut(part), cut(part + 1)};
  }

  /// Calls `visit` with consecutive spans of at most `length`.
  template <class Visit>
  void for_each_tile(int64_t length, Visit visit) const {
    for (int64_t at = begin; at < end; at += length) visit(Span{at, std::min(at + length, end)});
  }
};

/// The floats in a temporary row, small enough to stay in the first-level cache.
inline constexpr int64_t kTile = 2048;

/// Threads split flat arrays at multiples of this: whole bytes of packed codes, whole cache lines.
inline constexpr int64_t kSplitUnit = 128;

struct Runtime {
  Executor* executor;
  std::pmr::memory_resource* scratch;
  const Kernels* kernels;

  /// Into how many parts to cut a pass over this many elements.
  int64_t parts_for(int64_t elements) const {
    // A part takes some ten microseconds at least, or handing it over would cost more.
    constexpr int64_t kLeastElements = int64_t{1} << 16;
    // Several parts a thread, so that one that starts late or is interrupted delays no other.
    constexpr int64_t kPartsPerThread = 8;
    if (elements < 2 * kLeastElements) return 1;
    const int threads = executor->concurrency();
    return threads <= 1 ? 1 : std::min(elements / kLeastElements, threads * kPartsPerThread);
  }

  /// Calls `body(part)` for each part in [0, parts).
  template <class Body>
  void for_each_part(int64_t parts, const Body& body) const {
    class Job final : public Executor::Job {
     public:
      explicit Job(const Body& body) : body_(body) {}
      void run(int64_t part) const override {
        const DefaultFloatMode float_mode;
        try {
          body_(part);
        } catch (const std::bad_alloc&) {
          lacked_room_ = true;
        }
        finish_streaming();
      }

      /// Whether some thread could not get the memory of off_stack.h.
      bool lacked_room() const { return lacked_room_; }

     private:
      const Body& body_;
      mutable std::atomic<bool> lacked_room_{false};
    };
    const Job job(body);
    parts == 1 ? job.run(0) : executor->run(parts, job);
    if (job.lacked_room()) throw std::bad_alloc();
  }

  /// Calls `body(span)` on pieces of [0, count), which stands for `elements` of work in all.
  template <class Body>
  void split(int64_t count, int64_t unit, int64_t elements, const Body& body) const {
    const int64_t parts = std::min(parts_for(elements), ceil_div(count, unit));
    for_each_part(parts, [&](int64_t part) { body(Span{0, count}.piece(part, parts, unit)); });
  }

  /// Calls `body(slice, span)` on `slice_count(size)` pieces of [0, size). They depend on the size
  /// alone, so sums that are added slice by slice do not depend on the number of threads.
  template <class Body>
  void for_each_slice(int64_t size, const Body& body) const {
    const int64_t slices = slice_count(size);
    split(slices, 1, size, [&](Span some) {
      for (int64_t slice = some.begin; slice < some.end; ++slice) {
        body(slice, Span{0, size}.piece(slice, slices, kTile));
      }
    });
  }

  static constexpr int64_t kMaxSlices = 128;
  static int64_t slice_count(int64_t size) {
    return std::min(kMaxSlices, ceil_div(size, 16 * kTile));
  }
};

}  // namespace lowcast::cpu
