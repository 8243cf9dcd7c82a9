// Writes a language model as a GGUF file that loses as little as it can, by running the model.
// docs/quantizing.md has the method.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "packdot/checkpoint.h"
#include "packdot/export.h"

namespace packdot {

struct CalibrateOptions {
  /// One of these two is needed: a type as `quantize` takes it, or the most bytes that the file may
  /// have, within which each matrix gets the format that suits it.
  std::string type;
  uint64_t size = 0;
  QuantizeOptions quantize;
  /// If given, the model is run on it, and each matrix is rounded so that its outputs change least.
  std::optional<std::string> text;
  int64_t tokens = 32768;  ///< the most of the text that is used, in chunks from all over it
  std::string device = "auto";
  Progress measuring;  ///< for `size`, in bytes of the source
  Progress writing;    ///< which a text's calibration keeps pace with
};

/// The device holds half a layer at a time. The file is written as by Checkpoint::save.
PACKDOT_API void write_calibrated(const Checkpoint& source, const std::filesystem::path& path,
                                  const CalibrateOptions& options);

/// Reads "4500000000", "4.5GB" or "700 MiB", in any letter case. A GB is 10^9 bytes.
PACKDOT_API uint64_t parse_size(std::string_view text);

}  // namespace packdot
