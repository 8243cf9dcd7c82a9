#include "models/cache_groups.h"

#include <algorithm>
#include <map>

#include "core/check.h"
#include "core/math.h"
#include "core/sizes.h"

namespace packdot {
namespace {

constexpr int64_t kMostSnapshots = 8;  ///< for each sequence
/// Pools whose sequences each keep only their last pages are sized for sequences this long.
constexpr int64_t kTypicalPages = 16;

/// Refuses formats for what has no keys of its own.
void check_places(const KvOptions& options, const ModelSpec& spec) {
  for (const auto& [layer, keys, values, kv_head] : options.layers) {
    const auto* own = std::get_if<AttentionSpec>(&spec.layer_specs[layer].mixer);
    if (own == nullptr)
      fail("the KV cache has formats for layer {}, which is recurrent and has no keys", layer);
    check(own->cache_of < 0, "the KV cache has formats for layer {}, which reads that of layer {}",
          layer, own->cache_of);
    if (!kv_head) continue;
    check(*kv_head >= 0 && *kv_head < own->kv_heads,
          "the KV cache has formats for KV head {} of layer {}, but its heads are 0 to {}",
          *kv_head, layer, own->kv_heads - 1);
    check(own->index.heads == 0,
          "the KV heads of layer {} share an index, and cannot have formats of their own", layer);
  }
}

}  // namespace

CachePlan::Places CachePlan::add(int layer, const AttentionSpec& own, const ModelOptions& options) {
  if (own.cache_of >= 0) return places[own.cache_of];
  Places runs;
  for (int first = 0, end = 1; first < own.kv_heads; first = end++) {
    const LayerFormats formats = formats_of(options.kv, layer, first);
    for (; end < own.kv_heads; ++end) {
      const LayerFormats next = formats_of(options.kv, layer, end);
      if (next.keys != formats.keys || next.values != formats.values) break;
    }
    runs.push_back(add_heads(own, first, end - first, formats, options));
  }
  return runs;
}

CachePlan::Place CachePlan::add_heads(const AttentionSpec& own, int first, int heads,
                                      LayerFormats formats, const ModelOptions& options) {
  const int window = own.window < options.context ? own.window : 0;
  const IndexSpec index = own.index.budget() < options.context ? own.index : IndexSpec();
  check(own.index.heads == 0 || (options.kv.sparse == 0 && options.kv.shortlist.pages == 0),
        "this model chooses its keys by an index of its own, and takes no --sparse or --shortlist");
  auto group = std::ranges::find_if(groups, [&](const Group& each) {
    return each.shape.kv_heads == heads && each.shape.head_size == own.head_size &&
           each.shape.sliding_window == window && each.shape.own_index == index;
  });
  if (group == groups.end()) {
    const PoolShape shape = {0,
                             heads,
                             own.head_size,
                             ceil_div(options.context, kPageTokens),
                             options.sequences,
                             options.batch_tokens,
                             window,
                             0,
                             own.latent.has_value(),
                             index};
    group = groups.insert(groups.end(), {shape, options.kv});
    group->options.layers.clear();
  }
  if (std::ranges::count(options.kv.layers, formats.layer, &LayerFormats::layer) > 0)
    group->options.layers.push_back({group->shape.layers, formats.keys, formats.values});
  return {static_cast<size_t>(group - groups.begin()), group->shape.layers++, first};
}

CachePlan::Places CachePlan::add(int /*layer*/, const DeltaNetSpec& own,
                                 const ModelOptions& /*options*/) {
  states.floats = delta_state_floats(own.heads, own.head_size);
  return {{0, states.layers++}};
}

void CachePlan::plan_slots(const ModelOptions& options) {
  states.sequences = options.sequences;
  if (options.draft.source != DraftSource::None)
    states.intermediates = DraftOptions::kMostRecurrentTokens;
  const bool indexed = std::ranges::any_of(
      groups, [](const Group& group) { return group.shape.own_index.heads > 0; });
  states.step = indexed || options.kv.sparse > 0 ? kBlockTokens : kPageTokens;
  states.snapshots = std::min<int64_t>(
      (int64_t{options.snapshot_memory} << 20) / static_cast<int64_t>(states.slot_bytes()),
      std::min(options.context / states.step, kMostSnapshots) * options.sequences);
}

CachePlan::CachePlan(const ModelSpec& spec, const ModelOptions& options, const Device& device)
    : has_mtp(spec.has_mtp()) {
  check_kv_values(options.kv, spec.layers);
  check(options.snapshot_memory >= 0, "the memory for snapshots must be at least 0, not {}",
        options.snapshot_memory);
  check_places(options.kv, spec);
  for (int layer = 0; layer < std::ssize(spec.layer_specs); ++layer) {
    places.push_back(std::visit([&](const auto& own) { return add(layer, own, options); },
                                spec.layer_specs[layer].mixer));
  }
  if (const NgramSpec& ngrams = spec.ngrams; ngrams.layer >= 0)
    states.convolution_floats =
        int64_t{ngrams.taps - 1} * ngrams.longest * spec.streams.count * spec.width;
  if (states.layers > 0) plan_slots(options);
  if (options.kv.fp4_index && std::ranges::none_of(groups, [](const Group& group) {
        return group.shape.own_index.heads > 0;
      }))
    warn(
        "--fp4-index does nothing: the model has no index of its own, or no context long enough "
        "for it");

  // A window has already chosen its keys.
  const auto is_windowed = [](const Group& group) { return group.shape.sliding_window > 0; };
  if ((options.kv.sparse > 0 || options.kv.shortlist.pages > 0) &&
      std::ranges::all_of(groups, is_windowed)) {
    warn("--sparse and --shortlist do nothing: every layer has a sliding window");
  }
  const auto compresses = [](const Group& group) {
    return has_compressed_layer(group.options, group.shape.layers);
  };
  const bool any_compresses = std::ranges::any_of(groups, compresses);
  for (Group& group : groups) {
    if (is_windowed(group)) group.options.shortlist = {}, group.options.sparse = 0;
    // The window and the sink are meant for the others, and would get a warning here.
    if (any_compresses && !compresses(group) && group.options.shortlist.pages == 0)
      group.options = {.sparse = group.options.sparse, .fp4_index = group.options.fp4_index};
    check_kv_options(group.options, group.shape, device);
  }
}

CachePlan CachePlan::divided(const ModelSpec& spec, const LayerSplit& split) const {
  CachePlan result = *this;
  result.groups.clear();
  std::map<std::pair<size_t, size_t>, size_t> parts;  // by group and member
  for (int layer = 0; layer < std::ssize(places); ++layer) {
    const size_t member = split.member_of(layer);
    const auto* own = std::get_if<AttentionSpec>(&spec.layer_specs[layer].mixer);
    if (own == nullptr) {
      result.state_members.push_back(member);
    } else if (own->cache_of >= 0) {
      result.places[layer] = result.places[own->cache_of];
    } else {
      for (Place& place : result.places[layer]) {
        const Group& whole = groups[place.group];
        const auto [found, added] = parts.try_emplace({place.group, member}, result.groups.size());
        if (added) result.groups.push_back({whole.shape, whole.options, member});
        Group& part = result.groups[found->second];
        if (added) part.shape.layers = 0, part.options.layers.clear();
        for (LayerFormats formats : whole.options.layers) {
          if (std::exchange(formats.layer, part.shape.layers) == place.layer)
            part.options.layers.push_back(formats);
        }
        place = {found->second, part.shape.layers++, place.first_head};
      }
    }
  }
  return result;
}

size_t CachePlan::bytes() const {
  size_t bytes = states.slots() * states.slot_bytes();
  for (const auto& [shape, options, member] : groups) bytes += PoolPlan(shape, options).bytes();
  return bytes;
}

/// Pools grow as they are used, so all but one sequence make do with what is left, unless the
/// device counts them in full. A sequence that it could never hold takes nothing from the weights.
size_t CachePlan::needed_bytes(const Device& device) const {
  if (device.options().gpu_memory > 0) return bytes();
  const size_t one = bytes() / groups.front().shape.sequences;
  return one < device.free_memory().value_or(0) ? one : budget_for(kDefaultContext);
}

size_t CachePlan::budget_for(int64_t tokens) const {
  CachePlan one = *this;
  const int64_t pages = std::min(ceil_div(tokens, kPageTokens), groups.front().shape.pages);
  one.set_pages(pages, pages);
  const size_t pools = one.bytes() - states.slots() * states.slot_bytes();
  // States and snapshots take up to three fifths.
  return states.layers > 0 ? 5 * std::max(pools / 2 + 1, states.slot_bytes()) : pools;
}

void CachePlan::set_pages(int64_t all, int64_t longest) {
  for (Group& group : groups) {
    group.shape.budget = all;
    group.shape.pages = std::min(longest, all);
    group.shape.sequences = ceil_div(all, std::min(group.shape.pages, kTypicalPages));
  }
}

void CachePlan::fit(size_t budget) {
  if (states.layers > 0) {
    const auto fifth = static_cast<int64_t>(budget / 5 / states.slot_bytes());
    states.sequences = std::clamp<int64_t>(2 * fifth, 1, states.sequences);
    states.intermediates =
        std::clamp<int64_t>(2 * fifth - states.sequences, 0, states.intermediates);
    states.snapshots = std::min(fifth, kMostSnapshots * states.sequences);
  }
  // As much again as all sequences can hold is left for the prefixes of those that have ended.
  const int64_t longest = groups.front().shape.pages;
  int64_t too_many = 2 * longest * groups.front().shape.sequences + 1;
  for (const Group& group : groups) too_many = std::min(too_many, group.shape.most_pages());
  int64_t enough = 1;
  while (enough + 1 < too_many) {
    const int64_t middle = (enough + too_many) / 2;
    set_pages(middle, longest);
    (bytes() <= budget ? enough : too_many) = middle;
  }
  set_pages(enough, longest);
  if (bytes() <= budget) return;
  throw OutOfMemory(fmt::format("the cache has {}, but its first {} tokens take {}",
                                readable_size(budget), kPageTokens, readable_size(bytes())));
}

CacheGroups::CacheGroups(const Device& device, const CachePlan& plan, int64_t tokens)
    : places_(plan.places), has_mtp_(plan.has_mtp) {
  const std::vector<Device> members = device.members();
  for (const auto& [shape, options, member] : plan.groups) {
    const auto pool = std::make_shared<PagePool>(members[member], shape, options);
    groups_.push_back({pool, PagedAttention(members[member], pool, options, tokens)});
  }
  if (plan.states.layers > 0)
    states_ = std::make_shared<StatePool>(device, plan.states, plan.state_members);
}

bool CacheGroups::fills(int64_t end, int64_t tokens) const {
  return end % kPageTokens < tokens &&
         std::ranges::any_of(groups_, [](const Group& group) { return group.pool->compresses(); });
}

bool CacheGroups::selects() const {
  return std::ranges::any_of(groups_, [](const Group& group) {
    return group.attention.selects() || group.pool->indexes();
  });
}

bool CacheGroups::forks_anywhere() const {
  return !states_ && std::ranges::none_of(groups_, [](const Group& group) {
    return group.pool->shape().sliding_window > 0;
  });
}

int64_t CacheGroups::fork_step() const {
  int64_t pages = 1;
  for (const Group& group : groups_) pages = std::max<int64_t>(pages, group.pool->block_pages());
  return pages * kPageTokens;
}

size_t CacheGroups::bytes_per_token() const {
  size_t bytes = 0;
  for (const Group& group : groups_) bytes += group.pool->bytes_per_token();
  return bytes;
}

size_t CacheGroups::bytes_in_use() const {
  size_t bytes = states_ ? states_->bytes_in_use() : 0;
  for (const Group& group : groups_) bytes += group.pool->bytes_in_use();
  return bytes;
}

SequenceCache::SequenceCache(const CacheGroups& cache, int adapter) : adapter_(adapter) {
  for (const CacheGroups::Group& group : cache.groups()) lists_.emplace_back(group.pool);
  if (cache.states()) states_.emplace(cache.states());
}

SequenceCache::SequenceCache(const SequenceCache& other, int64_t tokens)
    : adapter_(other.adapter_) {
  for (const PageList& list : other.lists_) lists_.emplace_back(list, tokens);
  if (other.states_) states_.emplace(*other.states_, tokens);
  truncate(tokens);
  history_.assign(
      other.history_.begin(),
      other.history_.begin() + std::min<int64_t>(this->tokens(), std::ssize(other.history_)));
}

std::span<const Token> SequenceCache::remember(std::span<const Token> latest) {
  history_.resize(tokens() - std::ssize(latest));
  history_.insert(history_.end(), latest.begin(), latest.end());
  return history_;
}

void SequenceCache::grow(int64_t count, bool to_fork) {
  for (PageList& list : lists_) list.grow(count);
  if (states_) states_->grow(count, to_fork);
}

void SequenceCache::retire() noexcept {
  for (PageList& list : lists_) list.retire();
  if (states_) states_->retire();
}

bool SequenceCache::add_draft() {
  const int64_t before = tokens();
  try {
    for (PageList& list : lists_) list.grow(1);
    if (states_) states_->add_draft();
    return true;
  } catch (const OutOfMemory&) {
    for (PageList& list : lists_) list.truncate(before);
    return false;
  }
}

void SequenceCache::keep(int64_t tokens) noexcept {
  if (in_draft_model) in_draft_model->keep(tokens);
  if (states_) states_->keep(tokens);
  // The cut is exact, since the pass's pages are neither shared nor retired yet.
  truncate(tokens);
  retire();
}

void SequenceCache::truncate(int64_t tokens) noexcept {
  if (in_draft_model) in_draft_model->truncate(tokens);
  // What one group has to give up, the others must compute again too.
  for (int64_t asked = -1; asked != tokens;) {
    asked = tokens;
    for (const PageList& list : lists_) tokens = list.kept_by(tokens);
    if (states_) tokens = states_->kept_by(tokens);
  }
  for (PageList& list : lists_) list.truncate(tokens);
  if (states_) states_->truncate(tokens);
}

}  // namespace packdot
