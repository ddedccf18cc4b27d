// Working arrays too large for a stack, which may have only 64 KiB.
#pragma once

#include <array>
#include <cstddef>
#include <new>
#include <type_traits>

namespace lowcast::cpu {

/// Each thread gets this much from the heap at its first use, and keeps it until it ends. So the
/// memory stays in that thread's cache, as its stack does.
inline constexpr size_t kThreadRoomBytes = 160 << 10;

/// Aligned to a cache line. It throws std::bad_alloc only on a thread's first call.
void* take_thread_room(size_t bytes);
/// Gives back what was taken last.
void return_thread_room(void* block) noexcept;

/// An uninitialised T in the thread's room. Use it only as a local variable or a member of one.
template <class T>
class OffStack {
 public:
  OffStack() : value_(new (take_thread_room(sizeof(T))) T) {}
  ~OffStack() { return_thread_room(value_); }
  OffStack(const OffStack&) = delete;
  OffStack& operator=(const OffStack&) = delete;

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  static_assert(std::is_trivially_destructible_v<T> && sizeof(T) < kThreadRoomBytes);

  T* value_;
};

template <class T, size_t kCount>
using OffStackArray = OffStack<std::array<T, kCount>>;

}  // namespace lowcast::cpu
