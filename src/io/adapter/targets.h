#pragma once

#include <map>
#include <string>
#include <vector>

#include "families/row_runs.h"
#include "packdot/checkpoint.h"

namespace packdot {

/// Where the update of a module goes in a checkpoint, whose converter may have reordered, split or
/// stacked the matrices.
class AdapterTargets {
 public:
  enum class Names : uint8_t { Gguf, Transformers };

  struct Piece {
    TensorSpec entry;
    std::string tensor;
    int64_t first_row = 0;  ///< in that
    RowRuns rows;           ///< of the module; empty for all
  };
  struct Module {
    int64_t rows = 0;
    int64_t cols = 0;
    std::vector<Piece> pieces;
  };

  AdapterTargets(const Checkpoint& base, Names names);

  /// Refuses a name that is no matrix of the model, or that of a kind which takes no adapter.
  const Module& find(const std::string& name) const;
  /// Adds a module's update, in the order of the checkpoint's rows and columns.
  void place(const Module& module, const LowRankUpdate& update, Adapter& to) const;

 private:
  void add_parts_of_modules(const Piece& piece);

  ModelSpec spec_;
  Names names_;
  std::map<std::string, Module> modules_;
};

}  // namespace packdot
