// Mutexes that are free in the child of a fork(), with what they guard in one piece.
#pragma once

#include <mutex>

namespace lowcast {

/// One of a few that the whole process shares, so a thread must never hold two. A fork() waits
/// until it can hold them all.
std::mutex& fork_safe_mutex();

}  // namespace lowcast
