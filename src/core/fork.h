// A child of fork has its parent's memory, but only the thread that forked.
#pragma once

#include <mutex>

namespace packdot {

/// Grows in each child, so that what relies on other threads can tell that it was inherited. It is
/// above 0 also where the fork came before this library was loaded.
int fork_count();

/// Guards the process's registries, briefly. A fork waits for it, so no child finds it locked.
std::mutex& registry_mutex();

}  // namespace packdot
