#include "engine/sizing.h"

#include <algorithm>

#include "core/check.h"
#include "core/sizes.h"
#include "families/family.h"

namespace packdot {
namespace {

/// A GPU that works while the host prepares. Only there do large batches pay.
bool is_accelerator(const Device& device) { return device.queues_downloads(); }

uint64_t default_cache_bytes(const Device& device, const ModelSpec& spec,
                             const ModelOptions& options) {
  const std::optional<uint64_t> free = device.free_memory();
  // WebGPU does not tell, and takes all at once in a buffer for each layer.
  if (!free) return std::min<uint64_t>(1 << 30, uint64_t{128 << 20} * spec.layers);
  if (!is_accelerator(device)) return *free / 2;
  // A pass holds about this many rows of the model's width for each token.
  constexpr uint64_t kActivations = 24;
  const uint64_t pass =
      sizeof(float) * (kActivations * options.batch_tokens * spec.width +
                       static_cast<uint64_t>(options.sequences) * spec.vocabulary);
  return (*free - std::min(pass, *free / 2)) / 10 * 9;
}

}  // namespace

Decoder sized_decoder(const Checkpoint& checkpoint, const Device& device, EngineOptions& options) {
  check(options.queue.value_or(0) >= 0, "the queue must hold at least 0 requests");
  const ModelSpec spec = model_spec(checkpoint);
  ModelOptions model = {options.context == 0 ? spec.trained_context : options.context,
                        options.sequences, options.batch_tokens, options.kv};
  if (model.sequences == 0) model.sequences = is_accelerator(device) ? 256 : 16;
  model = completed_options(model, spec, device);
  if (options.batch_tokens == 0 && is_accelerator(device))
    model.batch_tokens = std::max(model.batch_tokens, 1024);
  CachePlan plan(spec, model, device);

  const auto fitted_plan = [&] {
    plan.fit(options.cache_bytes > 0 ? options.cache_bytes
                                     : default_cache_bytes(device, spec, model));
    if (options.context > plan.longest()) {
      throw OutOfMemory(
          fmt::format("a context of {} does not fit the cache of {}, but one of {} does",
                      options.context, readable_size(plan.bytes()), plan.longest()));
    }
    options.context = static_cast<int>(std::min<int64_t>(model.context, plan.longest()));
    options.sequences = static_cast<int>(
        std::min<int64_t>({model.sequences, model.batch_tokens,
                           plan.states.layers > 0 ? plan.states.sequences : INT32_MAX}));
    options.batch_tokens = model.batch_tokens;
    options.cache_bytes = plan.bytes();
    return plan;
  };
  return {checkpoint, spec, device, model, fitted_plan};
}

}  // namespace packdot
