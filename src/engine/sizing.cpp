#include "engine/sizing.h"

#include <algorithm>

#include "core/check.h"
#include "core/sizes.h"
#include "families/family.h"
#include "models/draft/sources.h"

namespace packdot {
namespace {

/// A GPU that works while the host prepares. Only there do large batches pay.
bool is_accelerator(const Device& device) { return device.queues_downloads(); }

uint64_t default_cache_bytes(const Device& device, const ModelSpec& spec,
                             const ModelOptions& options) {
  std::optional<uint64_t> free = device.free_memory();
  // WebGPU does not tell, and takes all at once in a buffer for each layer.
  if (!free) return std::min<uint64_t>(1 << 30, uint64_t{128 << 20} * spec.layers);
  if (const auto& draft = options.draft.model) {
    // Its weights are loaded later.
    for (const CheckpointTensor& tensor : draft->tensors) *free -= std::min(*free, tensor.nbytes);
  }
  if (!is_accelerator(device)) return *free / 2;
  // A pass holds about this many rows of the model's width for each token.
  constexpr uint64_t kActivations = 24;
  const uint64_t pass =
      sizeof(float) * (kActivations * options.batch_tokens * spec.width +
                       static_cast<uint64_t>(options.sequences) * spec.vocabulary);
  return (*free - std::min(pass, *free / 2)) / 10 * 9;
}

/// Gives a draft model's cache as much of its wishes as the model's gets. Returns its bytes.
uint64_t fit_share(CachePlan& draft, const CachePlan& model, uint64_t budget) {
  const auto wish = static_cast<double>(draft.bytes());
  const double share = wish / (wish + static_cast<double>(model.bytes()));
  draft.fit(static_cast<size_t>(share * static_cast<double>(budget)));
  return draft.bytes();
}

}  // namespace

Decoders sized_decoders(const Checkpoint& checkpoint, const Device& device,
                        EngineOptions& options) {
  check(options.queue.value_or(0) >= 0, "the queue must hold at least 0 requests");
  const ModelSpec spec = spec_for_drafts(checkpoint, options.draft);
  ModelOptions model = {options.context == 0 ? spec.trained_context : options.context,
                        options.sequences, options.batch_tokens, options.kv};
  model.draft = options.draft;
  options.draft.model.reset();
  if (model.sequences == 0) model.sequences = is_accelerator(device) ? 256 : 16;
  model = completed_options(model, spec, device);
  if (options.batch_tokens == 0 && is_accelerator(device))
    model.batch_tokens = std::max(model.batch_tokens, 1024);
  CachePlan plan(spec, model, device);
  std::optional<DraftModelPlan> draft;
  if (model.draft.model) draft.emplace(model, device);

  const auto fitted_plan = [&] {
    const uint64_t budget =
        options.cache_bytes > 0 ? options.cache_bytes : default_cache_bytes(device, spec, model);
    const uint64_t for_draft = draft ? fit_share(draft->cache(), plan, budget) : 0;
    plan.fit(budget - for_draft);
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
    options.cache_bytes = plan.bytes() + for_draft;
    return plan;
  };
  return {{checkpoint, spec, device, model, fitted_plan}, draft ? draft->load() : nullptr};
}

}  // namespace packdot
