#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"
#include "packdot/format.h"
#include "packdot/metadata.h"
#include "packdot/progress.h"

namespace packdot {

/// Column c of `matrix` is column columns[c] of the true one. Experts each have a run of `columns`.
struct SortedMatrix {
  PackedMatrix matrix;
  std::vector<int32_t> columns;
};

struct CheckpointTensor {
  std::string name;
  std::vector<int64_t> shape;  ///< slowest-varying first: a matrix is {rows, cols}
  std::string type;            ///< a format's name, or that of a type packdot cannot read
  uint64_t nbytes = 0;
  /// Gives the data as [product of the leading extents, last extent], mapped where possible.
  /// Throws, naming the tensor and its type, if that type is unsupported. A tensor `X.scale` is
  /// already applied to `X.weight`, as its multiplier.
  std::function<PackedMatrix()> read;
  /// Present if the columns that share a scale are not neighbours, as with GPTQ's `desc_act`. Then
  /// only this gives the packed form, and `read` gives the same weights in F32.
  std::function<SortedMatrix()> read_sorted;
  /// Present if runs of its rows lie in several tensors, which `read` has to copy into one.
  std::function<std::vector<PackedMatrix>()> read_parts;
};

/// Adds scale · b · a to the rows of a matrix from `first_row` on.
struct LowRankUpdate {
  CheckpointTensor a;  ///< [rank, the matrix's columns]
  CheckpointTensor b;  ///< [rows, rank]
  float scale = 1;
  int64_t first_row = 0;

  int64_t rank() const { return a.shape.front(); }
};

/// A language model's LoRA adapter, in the form of one checkpoint's tensors. See adapter.h.
struct Adapter {
  std::string name;                                   ///< by which a sequence or a request picks it
  std::multimap<std::string, LowRankUpdate> updates;  ///< by the names of the tensors
  std::shared_ptr<const void> inputs;                 ///< as a Checkpoint's
};

/// A model's metadata and tensors, under their GGUF names and in GGUF's row order whatever they
/// were read from.
struct PACKDOT_API Checkpoint {
  Metadata metadata;
  std::vector<CheckpointTensor> tensors;
  /// While it lives, packdot overwrites none of the files that the checkpoint came from.
  std::shared_ptr<const void> inputs;
  /// These all belong to the model, but `tensors` are without them. A model runs them beside its
  /// packed weights; quantising and saving merge them.
  std::vector<Adapter> adapters;

  /// Opens a GGUF file (any part of a split one) or a Hugging Face folder, with any PEFT adapter
  /// that lies in that.
  ///
  /// `tokenizer` replaces the model's own: a tokenizer.json, a folder that has one, or a GGUF file.
  /// A GGUF file without any takes the tokenizer.json beside it.
  static Checkpoint open(const std::filesystem::path& path,
                         const std::filesystem::path& tokenizer = {});
  /// Only its metadata, for which a folder needs no weights.
  static Metadata open_metadata(const std::filesystem::path& path,
                                const std::filesystem::path& tokenizer = {});

  /// Writes a GGUF file, whole or not at all, holding one tensor in memory at a time. It refuses to
  /// replace a file of any checkpoint that is open.
  void save(const std::filesystem::path& path, const Progress& progress = {}) const;

  const CheckpointTensor* find(std::string_view name) const;
};

}  // namespace packdot
