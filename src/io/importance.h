// llama.cpp's importance matrices: the mean square of each input of each product.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "packdot/checkpoint.h"

namespace packdot {

class Importance {
 public:
  Importance() = default;
  /// Reads either form that `llama-imatrix` writes, and refuses one that was made for another
  /// model.
  Importance(const std::filesystem::path& path, const Checkpoint& model);

  /// `squares` has a run of `cols` for each expert, in any unit.
  void set(const std::string& tensor, std::vector<float> squares, int64_t cols);
  /// As quantize_weighted takes it. Empty if nothing is known.
  std::span<const float> of(const std::string& tensor) const;

 private:
  std::map<std::string, std::vector<float>> columns_;
};

}  // namespace packdot
