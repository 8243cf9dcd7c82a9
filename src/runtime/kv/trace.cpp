#include "runtime/kv/trace.h"

#include <algorithm>

namespace packdot {
namespace {

void merge(KvTrace::Stage& stage, const KvTrace::Stage& other) {
  stage.batches += other.batches;
  stage.pages += other.pages;
  stage.largest_batch = std::max(stage.largest_batch, other.largest_batch);
  stage.milliseconds += other.milliseconds;
}

}  // namespace

KvTrace& KvTrace::operator+=(const KvTrace& other) {
  for (const auto count :
       {&KvTrace::payload_bytes_read, &KvTrace::metadata_bytes_read, &KvTrace::host_to_device_bytes,
        &KvTrace::cache_hits, &KvTrace::cache_misses, &KvTrace::cache_evictions,
        &KvTrace::cache_evicted_bytes}) {
    this->*count += other.*count;
  }
  max_temporary_bytes = std::max(max_temporary_bytes, other.max_temporary_bytes);
  max_resident_bytes = std::max(max_resident_bytes, other.max_resident_bytes);
  for (const auto stage : {&KvTrace::prepare, &KvTrace::score, &KvTrace::softmax, &KvTrace::mix}) {
    merge(this->*stage, other.*stage);
  }
  for (const auto& [name, calls] : other.steps) steps[name] += calls;
  for (const auto& [name, calls] : other.kernels) kernels[name] += calls;
  return *this;
}

namespace kv {

StageScope::StageScope(KvTrace& trace, KvTrace::Stage KvTrace::*stage, int64_t pages)
    : stage_(trace.*stage),
      timed_(trace.timed),
      start_(timed_ ? Clock::now() : Clock::time_point()) {
  merge(stage_, {.batches = 1, .pages = pages, .largest_batch = pages});
}

StageScope::~StageScope() {
  if (!timed_) return;
  stage_.milliseconds += std::chrono::duration<double, std::milli>(Clock::now() - start_).count();
}

}  // namespace kv
}  // namespace packdot
