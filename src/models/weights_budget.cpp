#include "models/weights_budget.h"

#include <string>

namespace packdot {
namespace {

/// Formats below these lose most of what a model that was not trained for them knows.
constexpr Format kSmallerFormats[] = {Format::Q8_0, Format::Q6_K, Format::Q5_K,
                                      Format::Q4_K, Format::Q3_K, Format::Q2_K};

std::string what_fits(int64_t count, uint64_t free) {
  for (const Format format : kSmallerFormats) {
    const FormatInfo& info = format_info(format);
    const uint64_t bytes = count / info.block_elements * info.block_bytes;
    // A fifth is left for activations and a short cache.
    if (bytes <= free - free / 5) {
      return fmt::format("as type {} they would fit, in about {}", info.name, readable_size(bytes));
    }
  }
  return "only a smaller model would fit";
}

}  // namespace

void WeightsBudget::check_room(std::string_view holder, std::optional<uint64_t> free) const {
  if (!free || bytes <= *free) return;
  throw OutOfMemory(fmt::format("out of memory: the weights take {}, but {} has {} free; {}",
                                readable_size(bytes), holder, readable_size(*free),
                                what_fits(count, *free)));
}

}  // namespace packdot
