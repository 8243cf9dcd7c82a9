#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "models/flux/weights.h"

namespace packdot::flux {

/// A text's rows of the residual stream, which are the same at every step. Nothing writes to them.
struct TextProjection {
  Buffer rows;
  TextSource source;
};

/// Whether a folder has files of version 1, whose keys take a second hash of the weights.
bool has_v1_entries(const std::filesystem::path& folder);

/// Finds projections in device memory, in a folder or in a file, and otherwise computes them.
class TextCache {
 public:
  TextCache(Device device, const TransformerWeights& weights, const DenoiserOptions& options);

  TextProjection get(const Text& text);

 private:
  struct Entry {
    std::string key;
    Buffer rows;
  };

  /// Empty if nothing is kept on disk.
  std::filesystem::path path_of(const Text& text, int version) const;
  /// Turns an Error into a warning.
  template <class Work>
  void attempt(std::string_view consequence, const Work& work) const;
  /// Empty without a usable Text::projection.
  std::vector<float> read_given(const Text& text) const;
  /// From the folder, or computed.
  TextProjection fetch(const Text& text) const;
  Buffer compute(const Text& text) const;

  Device device_;
  const TransformerWeights& weights_;
  std::filesystem::path folder_;
  Warn warn_;
  std::vector<Entry> entries_;  ///< the latest first
};

}  // namespace packdot::flux
