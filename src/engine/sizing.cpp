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

/// `taken` is what is yet to be allocated besides the cache and a pass.
uint64_t cache_room(const Device& device, const ModelSpec& spec, const ModelOptions& options,
                    uint64_t taken) {
  // WebGPU takes all at once, in a buffer for each layer.
  const uint64_t most = device.uses_handles()
                            ? std::min<uint64_t>(1 << 30, uint64_t{128 << 20} * spec.layers)
                            : UINT64_MAX;
  const std::optional<uint64_t> free = device.free_memory();
  if (!free) return std::min<uint64_t>(most, 1 << 30);
  const uint64_t left = *free - std::min(*free, taken);
  if (device.kind() == DeviceKind::Host) return left / 2;
  return std::min(most, (left - std::min(pass_bytes(spec, options), left / 2)) / 10 * 9);
}

/// As much as lets every member of the device hold its share.
uint64_t default_cache_bytes(const Device& device, const LayerSplit& split, const ModelSpec& spec,
                             const ModelOptions& options, uint64_t taken) {
  const std::vector<Device> members = device.members();
  uint64_t least = UINT64_MAX;
  for (size_t i = 0; i < members.size(); ++i) {
    const auto room = static_cast<double>(cache_room(members[i], spec, options, taken));
    if (split.cache_share(i) > 0)
      least = std::min(least, static_cast<uint64_t>(room / split.cache_share(i)));
  }
  return least;
}

/// With it, one request has the context that was asked for, or else a usual one.
uint64_t least_cache_bytes(const EngineOptions& options, const CachePlan& plan,
                           const std::optional<DraftModelPlan>& draft) {
  if (options.cache_bytes > 0) return options.cache_bytes;
  const double with_draft =
      draft ? 1 + static_cast<double>(draft->cache().bytes()) / static_cast<double>(plan.bytes())
            : 1;
  const auto own =
      static_cast<double>(plan.budget_for(options.context > 0 ? options.context : kDefaultContext));
  return static_cast<uint64_t>(own * with_draft / 0.9);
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
  model.adapters = options.adapters;
  for (Adapter& adapter : options.adapters) adapter = {adapter.name};
  if (model.sequences == 0) model.sequences = is_accelerator(device) ? 256 : 16;
  model = completed_options(model, spec, device);
  if (options.batch_tokens == 0 && is_accelerator(device))
    model.batch_tokens = std::max(model.batch_tokens, 1024);
  CachePlan plan(spec, model, device);
  std::optional<DraftModelPlan> draft;
  if (model.draft.model) draft.emplace(model, device);
  const uint64_t of_draft = draft ? draft->bytes_besides_cache() : 0;

  const auto fitted_plan = [&](const LayerSplit& split) {
    const uint64_t budget = options.cache_bytes > 0
                                ? options.cache_bytes
                                : default_cache_bytes(device, split, spec, model, of_draft);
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
  return {{checkpoint, spec, device, model, least_cache_bytes(options, plan, draft) + of_draft,
           fitted_plan},
          draft ? draft->load() : nullptr};
}

}  // namespace packdot
