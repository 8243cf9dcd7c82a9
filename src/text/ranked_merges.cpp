#include "text/ranked_merges.h"

#include "core/check.h"

namespace packdot {

RankedMerges::RankedMerges(const Metadata& metadata, const Vocabulary& vocabulary,
                           Unspell unspell) {
  using tokenizer_keys::kMerges;
  const std::vector<std::string>* merges = metadata.texts(kMerges);
  check(merges != nullptr, "{} is missing", kMerges);
  merges_.reserve(merges->size());
  for (size_t rank = 0; rank < merges->size(); ++rank) {
    const std::string_view merge = (*merges)[rank];
    const size_t space = merge.find(' ', 1);
    check(space != std::string_view::npos, "entry {} of {} is not two tokens", rank, kMerges);
    const std::string left_bytes = unspell(merge.substr(0, space));
    const std::string right_bytes = unspell(merge.substr(space + 1));
    const Token left = vocabulary.find(left_bytes);
    const Token right = vocabulary.find(right_bytes);
    const Token joined = vocabulary.find(left_bytes + right_bytes);
    // Added tokens are cut out before merging, so a merge that involves one never applies.
    if (left != kNoToken && right != kNoToken && joined != kNoToken) {
      merges_.emplace(key_of(left, right), Merge{static_cast<float>(rank), joined});
    }
  }
}

}  // namespace packdot
