// llama.cpp's mixes, which give more bits to the matrices whose errors matter most.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "packdot/checkpoint.h"

namespace packdot {

/// The values are llama.cpp's for general.file_type.
// clang-format off
enum class MixId : uint8_t {
  Q2_K = 10, Q3_K_S, Q3_K_M, Q3_K_L, Q4_K_S, Q4_K_M, Q5_K_S, Q5_K_M, Q2_K_S = 21, IQ4_XS = 30,
};
// clang-format on

struct Mix {
  MixId id;
  std::string_view name;
  Format format;  ///< of most matrices
};

std::span<const Mix> all_mixes();

class MixRules {
 public:
  /// `weighted` says that rounding will know which inputs matter.
  MixRules(const Checkpoint& model, bool weighted);

  bool is_head(std::string_view tensor) const {
    return tensor == (tied_ ? "token_embd.weight" : "output.weight");
  }
  Format format_of(const Mix& mix, std::string_view tensor) const;

  /// What a model that was trained with MXFP4 experts has instead of `format`, if anything. Those
  /// would only lose in another packed format, and its other matrices were not trained for MXFP4.
  std::optional<Format> published_format(Format format, const CheckpointTensor& tensor) const;

 private:
  bool favours(int64_t layer) const;
  Format for_values(const Mix& mix, int64_t layer) const;
  Format for_output(const Mix& mix) const;
  Format for_down(const Mix& mix, int64_t layer) const;

  bool tied_;
  bool weighted_;
  int64_t layers_ = 0;
  bool few_values_ = false;  ///< four or more heads share a KV head, so wide values cost little
  bool is_70b_ = false;
  bool eight_experts_ = false;
  bool has_mxfp4_experts_;
};

/// llama.cpp's label that comes nearest to a file that is mostly of one format.
std::optional<uint32_t> file_type_of(Format format);

}  // namespace packdot
