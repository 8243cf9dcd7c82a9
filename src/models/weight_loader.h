#pragma once

#include <initializer_list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "families/row_runs.h"
#include "models/lora_factors.h"
#include "models/placement.h"
#include "models/tensor_index.h"
#include "packdot/device.h"
#include "packdot/model_spec.h"
#include "runtime/program_builder.h"

namespace packdot {

/// Where a block's result goes.
struct Destination {
  Tensor y;
  bool adds = true;  ///< otherwise it replaces what is there
};

/// The constant operands of a Linear. The norm and the bias may be absent.
struct Projection {
  Buffer norm;
  float eps = 0;
  Matrix weights;
  Buffer bias;
  int rotation = 0;
  Buffer signs;
  Buffer columns;  ///< present if the weights' columns are sorted, and the norm's with them
  std::vector<Projection> rest;  ///< none, or the later rows, whose columns are in another order
  Activations activations = Activations::Int8Allowed;
  LoraFactors lora;         ///< for all rows, and for the plain order of columns
  Buffer plain_norm;        ///< present if those need it, and the columns are sorted
  int64_t most_tokens = 0;  ///< if it takes fewer than a pass has, as the output head does

  enum class Ending : uint8_t { Plain, SwiGlu, Added };

  /// Adds a Linear, any gathering of its input, and the builder's adapters. SwiGLU needs `uniform`
  /// weights.
  void add(ProgramBuilder& builder, const Tensor& x, const Tensor& y, Ending ending = Ending::Plain,
           Activation activation = {}) const;
  void add(ProgramBuilder& builder, const Tensor& x, const Destination& to) const {
    add(builder, x, to.y, to.adds ? Ending::Added : Ending::Plain);
  }
  int64_t rows() const { return weights.rows() + (rest.empty() ? 0 : rest.front().rows()); }
  bool uniform() const { return weights.uniform() && rest.empty(); }
  /// An input that is rotated is rounded only after that.
  DType input_type() const { return rotation > 0 ? DType::F32 : weights.preferred_input(); }

 private:
  void add_base(ProgramBuilder& builder, const Tensor& x, const Tensor& y, Ending ending,
                Activation activation) const;
};

/// As in SortedMatrix; null for the plain order.
using ColumnOrder = std::shared_ptr<const std::vector<int32_t>>;

inline bool same_order(const ColumnOrder& a, const ColumnOrder& b) {
  return a == b || (a && b && *a == *b);
}

/// The same on the host, where a block can still change them.
struct StoredProjection {
  std::vector<float> norm;
  std::vector<PackedMatrix> parts;
  std::vector<ColumnOrder> columns;  ///< of each part
  std::vector<float> bias;           ///< of all the parts; empty if none has one
  std::vector<std::string> names;
  bool rotated = false;
  std::vector<RowOrigin> origins;  ///< of each row, among the `names`; empty without adapters

  int64_t rows() const;
  /// Stacks another of the same input below.
  void append(const StoredProjection& more);
  /// Replaces the first outputs, as many as the runs have, by those runs. Each gives a part or
  /// more.
  void reorder(const RowRuns& runs);
  /// Keeps the first `count` parts, and returns the others.
  StoredProjection split(int64_t count);
  /// In the order of that part's columns.
  std::vector<float> norm_of(size_t part) const;
  int64_t first_row_of(size_t part) const;
  std::span<float> bias_of(size_t part);
  /// How large some of a part's outputs are, for cache_scale.
  std::vector<float> sampled_sizes(size_t part);
  /// Multiplies one part's outputs.
  void scale(size_t part, float factor);
  /// The same, but not its bias.
  void scale_weights(size_t part, float factor);
  void scale_all(float factor) {
    for (size_t part = 0; part < parts.size(); ++part) scale(part, factor);
  }
};

/// Brings tensors that model_spec has checked to a device, by their roles.
class WeightLoader {
 public:
  /// `placements` has one for each of Device::members, or none if all goes to the device.
  /// Without `adapters`, the checkpoint may have none.
  WeightLoader(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
               std::span<Placement> placements = {}, const AdapterSet* adapters = nullptr);

  const ModelSpec& spec() const { return spec_; }
  /// The member that it loads to.
  const Device& device() const { return member_ == 0 ? device_ : placements_[member_].device(); }
  void move_to(size_t member) { member_ = member; }
  /// So far.
  size_t nbytes() const { return nbytes_; }

  /// A whole tensor, whose values must be finite.
  std::vector<float> floats(TensorRole role, int layer = -1) const;
  /// The norm that a block applies to its input. Empty if the residual has streams, whose mean it
  /// takes as it is.
  std::vector<float> input_norm(TensorRole role, int layer = -1) const {
    return spec_.streams.count > 1 ? std::vector<float>() : floats(role, layer);
  }
  /// Empty if it has none.
  std::vector<float> bias(TensorRole role, int layer = -1) const;
  StoredProjection read(int layer, std::initializer_list<TensorRole> parts,
                        std::vector<float> norm = {}) const;
  /// The same, with all columns in the plain order.
  StoredProjection read_plain(int layer, std::initializer_list<TensorRole> parts,
                              std::vector<float> norm = {}) const;

  /// Absent for no values.
  Buffer upload(const std::vector<float>& values, int64_t rows = 1);
  /// The same, shared by all who ask for those values.
  Buffer upload_once(const std::vector<float>& values);
  Buffer upload_norm(TensorRole role, int layer = -1, int64_t rows = 1) {
    return upload(floats(role, layer), rows);
  }
  /// The parts are released as soon as they are repacked, and mapped pages with them.
  Projection upload(StoredProjection&& given, int experts = 0);
  /// Gives a copy of the embedding's matrix the adapters of the output head.
  void adapt_tied_head(Projection& head);
  Buffer upload_columns(const std::vector<int32_t>& columns, int64_t rows);
  /// The StoredProjection::names of a matrix that it has uploaded.
  const std::vector<std::string>& names_of(const Matrix& matrix) const {
    return names_.at(&matrix.data());
  }

 private:
  StoredProjection read_one(int layer, TensorRole role, bool sorted) const;
  std::vector<RowOrigin> origins_of(int64_t rows) const;
  Projection upload_base(StoredProjection stored, int experts);
  LoraFactors upload_lora(std::span<const std::string> names, std::span<const RowOrigin> origins,
                          int64_t cols);

  TensorIndex index_;
  const ModelSpec& spec_;
  const Device& device_;
  std::span<Placement> placements_;
  const AdapterSet* adapters_;
  size_t member_ = 0;
  size_t nbytes_ = 0;
  std::map<std::pair<size_t, std::vector<float>>, Buffer> shared_;
  std::map<const MatrixData*, std::vector<std::string>> names_;
};

}  // namespace packdot
