#include "core/fork.h"

#include <pthread.h>

#include <cstdio>
#include <fstream>
#include <string>

namespace packdot {
namespace {

/// Linux marks a process that has forked and not called exec since.
bool began_as_fork() {
  constexpr unsigned kForkNoExec = 0x40;
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat);
  const char* after_name = stat.c_str() + (stat.rfind(')') + 1);
  unsigned flags = 0;
  return std::sscanf(after_name, " %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkNoExec) != 0;
}

constinit std::mutex registries;

// Only a child writes it, before it has a second thread.
int forks = [] {
  pthread_atfork([] { registries.lock(); }, [] { registries.unlock(); },
                 [] {
                   ++forks;
                   registries.unlock();
                 });
  return began_as_fork() ? 1 : 0;
}();

}  // namespace

int fork_count() { return forks; }

std::mutex& registry_mutex() { return registries; }

}  // namespace packdot
