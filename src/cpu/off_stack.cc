#include "cpu/off_stack.h"

#include <pthread.h>

#include <cstdlib>
#include <memory>

#include "cpu/scratch.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace lowcast::cpu {
namespace {

struct Room {
  size_t used = 0;
  alignas(kCacheLine) std::array<std::byte, kThreadRoomBytes> bytes;
};

// A thread_local would be destroyed before the static destructors that may still call operators.
pthread_key_t room_key;
const bool kHasKey =
    pthread_key_create(&room_key, [](void* room) { delete static_cast<Room*>(room); }) == 0;

Room& room_of_this_thread() {
  if (!kHasKey) throw std::bad_alloc();
  if (void* room = pthread_getspecific(room_key)) return *static_cast<Room*>(room);
  auto room = std::make_unique_for_overwrite<Room>();
  if (pthread_setspecific(room_key, room.get()) != 0) throw std::bad_alloc();
  ASAN_POISON_MEMORY_REGION(room->bytes.data(), kThreadRoomBytes);
  return *room.release();
}

}  // namespace

void* take_thread_room(size_t bytes) {
  Room& room = room_of_this_thread();
  std::byte* block = room.bytes.data() + room.used;
  // This leaves a gap, in which AddressSanitizer sees an overrun.
  room.used += (bytes / kCacheLine + 1) * kCacheLine;
  // No input changes what an operator takes, so any test of it finds this.
  if (room.used > kThreadRoomBytes) std::abort();
  ASAN_UNPOISON_MEMORY_REGION(block, bytes);
  return block;
}

void return_thread_room(void* block) noexcept {
  Room& room = *static_cast<Room*>(pthread_getspecific(room_key));
  const auto start = static_cast<size_t>(static_cast<std::byte*>(block) - room.bytes.data());
  ASAN_POISON_MEMORY_REGION(block, room.used - start);
  room.used = start;
}

}  // namespace lowcast::cpu
