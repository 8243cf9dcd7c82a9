// How fast the CPU's threads can read memory when they do nothing else.
#include <algorithm>
#include <cstring>

#include "bench.h"
#include "options.h"
#include "packdot/host.h"

namespace packdot::cli {
namespace {

constexpr int64_t kLine = 64;

/// Walks equal parts of a range side by side. One byte of a line brings in all of it, so the rate
/// does not depend on the width of the processor's vectors.
void read_lines(const volatile std::byte* from, int64_t lines, int streams) {
  const int64_t part = lines / streams * kLine;
  for (int64_t at = 0; at < part; at += kLine) {
    for (int stream = 0; stream < streams; ++stream) {
      [[maybe_unused]] const std::byte value = from[stream * part + at];
    }
  }
}

}  // namespace

void bench_memory_command(Arguments& arguments) {
  int megabytes = 1024;
  int threads = 0;
  int repetitions = 5;
  arguments.add("--megabytes", &megabytes, "How much to read; keep it far above the cache's size")
      .range(1, 1 << 20);
  arguments.add("-r,--repetitions", &repetitions, "Passes to take the median of").range(1, 1e6);
  add_threads(arguments, threads);
  Results results(arguments);
  arguments.parse();

  threads = thread_count(threads);
  const int64_t share = (int64_t{megabytes} << 20) / kLine / threads;
  const std::shared_ptr<std::byte> memory = allocate_host(threads * share * kLine);
  const auto on_each_share = [&](const auto& work) {
    parallel_for(threads, 1, threads, [&](int64_t index, int64_t /*end*/) {
      work(memory.get() + index * share * kLine);
    });
  };
  on_each_share([&](std::byte* start) { std::memset(start, 1, share * kLine); });

  // Processors differ in how many streams keep their prefetchers busiest.
  double fastest = 0;
  int best_streams = 0;
  for (const int streams : {1, 2, 4, 8}) {
    const auto pass = [&] {
      on_each_share([&](const std::byte* start) { read_lines(start, share, streams); });
    };
    const double seconds = median_of(repetitions, [&] { return seconds_of(pass); });
    const double rate = static_cast<double>(threads * share * kLine) / seconds;
    if (rate > fastest) {
      fastest = rate;
      best_streams = streams;
    }
  }
  results.print({{"threads", "threads", threads},
                 {"streams", "streams each", best_streams},
                 {"gigabytes_per_second", "GB/s", 1e-9 * fastest}});
}

}  // namespace packdot::cli
