#include "models/adapter_set.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "core/math.h"
#include "families/tensor_table.h"
#include "io/lora_file.h"
#include "packdot/ops.h"

namespace packdot {

AdapterChoices::AdapterChoices(const Checkpoint& checkpoint, const std::vector<Adapter>& optional)
    : has_own_(!checkpoint.adapters.empty()) {
  for (const Adapter& adapter : optional) {
    check(!adapter.name.empty(), "an adapter that can be chosen needs a name");
    check(std::ranges::count(names_, adapter.name) == 0, "two adapters have the name {}",
          adapter.name);
    names_.push_back(adapter.name);
  }
}

int AdapterChoices::choice_named(std::string_view name) const {
  if (name.empty()) return 0;
  const auto found = std::ranges::find(names_, name);
  check(found != names_.end(), "there is no adapter {:.100}{}{}", name,
        names_.empty() ? "" : ", only ", fmt::join(names_, ", "));
  return 1 + static_cast<int>(found - names_.begin());
}

AdapterSet::AdapterSet(const Checkpoint& checkpoint, const std::vector<Adapter>& optional) {
  using enum TensorRole;
  std::map<std::string, int64_t> sides;  // the rows and the columns together
  const auto checked = [&](const Adapter& adapter) {
    for (const auto& [name, update] : adapter.updates) {
      const RoleInfo* role = role_named(name);
      const CheckpointTensor* tensor = checkpoint.find(name);
      if (tensor == nullptr && name == weight_name(Head))
        tensor = checkpoint.find(weight_name(Embedding));
      if (role == nullptr || tensor == nullptr)
        fail("the model has no tensor {} for the adapter {}", name, adapter.name);
      check(role->is_projection() || role->role == IndexQuery || role->role == IndexKey,
            "the adapter {} changes {}, and LoRA on routers and shared experts does not run apart "
            "from the weights: merge it, as with `packdot quantize --lora`",
            adapter.name, name);
      check_update(name, tensor->shape, update);
      sides[name] = tensor->shape[0] + tensor->shape[1];
    }
    return &adapter;
  };
  std::vector<const Adapter*> own;
  std::ranges::transform(checkpoint.adapters, std::back_inserter(own), checked);
  if (!own.empty()) by_index_.push_back(own);
  for (const Adapter& adapter : optional) by_index_.emplace_back(own).push_back(checked(adapter));
  for (const auto& [name, both] : sides)
    nbytes_ += size() * both * round_up(rank_of(name), AddLora::kRankStep) * size_of(DType::BF16);
}

std::vector<const LowRankUpdate*> AdapterSet::updates_of(int index,
                                                         const std::string& tensor) const {
  std::vector<const LowRankUpdate*> updates;
  for (const Adapter* adapter : by_index_[index]) {
    for (auto [each, end] = adapter->updates.equal_range(tensor); each != end; ++each)
      updates.push_back(&each->second);
  }
  return updates;
}

int64_t AdapterSet::rank_of(const std::string& tensor) const {
  int64_t most = 0;
  for (int index = 0; index < size(); ++index) {
    int64_t rank = 0;
    for (const LowRankUpdate* update : updates_of(index, tensor)) rank += update->rank();
    most = std::max(most, rank);
  }
  return most;
}

}  // namespace packdot
