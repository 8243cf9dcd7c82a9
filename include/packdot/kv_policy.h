// A policy: the formats of a model's KV cache by layer and by KV head, kept in a JSON file.
// docs/kv-cache.md has the file's form, and the method of the search.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "packdot/checkpoint.h"
#include "packdot/export.h"
#include "packdot/kv_options.h"

namespace packdot {

/// A policy's file if the name ends in ".json", and otherwise kv_preset.
PACKDOT_API KvOptions open_kv_options(std::string_view name);
/// Writes the formats, the window and the sink, whole or not at all.
PACKDOT_API void write_kv_policy(const std::filesystem::path& path, const KvOptions& options);

struct KvSearchOptions {
  /// The most for a value in a compressed page, on average and with the scales. `compact` has 4.5.
  float bits = 4.5F;
  /// Lets the KV heads of a layer differ. That loses less, but a layer then runs an attention for
  /// each run of heads with equal formats.
  bool by_head = false;
  int window = 128;  ///< these two are as in KvOptions
  int sink = 64;
  int64_t tokens = 1024;  ///< the most of the text that is used, in chunks of up to 1,024
  std::string device = "auto";
  int threads = 0;
  Progress progress;  ///< in bytes of the model
};

/// The policy of that size under which the model's predictions on `text` should change least. The
/// device holds half a layer at a time. It is in packdot_calibration.
PACKDOT_API KvOptions search_kv_policy(const Checkpoint& model, std::string_view text,
                                       const KvSearchOptions& options = {});

}  // namespace packdot
