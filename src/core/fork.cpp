#include "core/fork.h"

#include <pthread.h>

#include "core/os.h"

namespace packdot {
namespace {

constinit std::mutex registries;

// Only a child writes it, before it has a second thread.
int forks = [] {
  pthread_atfork([] { registries.lock(); }, [] { registries.unlock(); },
                 [] {
                   ++forks;
                   registries.unlock();
                 });
  return os::began_as_fork() ? 1 : 0;
}();

}  // namespace

int fork_count() { return forks; }

std::mutex& registry_mutex() { return registries; }

}  // namespace packdot
