// The several tensors in which a folder stores one quantised matrix, and what all methods make of
// them.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>

#include "formats/unpack.h"
#include "io/quantized/settings.h"
#include "io/safetensors.h"

namespace packdot::quantized {

using Shape = std::vector<int64_t>;

/// Takes tensors out of a folder's by the ends of their names.
class Module {
 public:
  /// `weight` is the name that the matrix would have in floats.
  Module(std::string weight, StoredTensors& stored);

  const std::string& stem() const { return stem_; }
  /// An ending that starts with a dot follows the stem, and any other the weight's whole name.
  bool has(std::string_view ending) const { return stored_.contains(name_of(ending)); }
  /// Refuses another type, or another shape if one is given.
  StoredTensor take(std::string_view ending, std::initializer_list<std::string_view> types,
                    const std::optional<Shape>& shape = {});
  const Shape& shape_of(std::string_view ending) const { return stored_.at(name_of(ending)).shape; }
  /// With a `most_rank` of 3, it may stack experts.
  StoredTensor take_matrix(std::string_view ending, std::string_view type, size_t most_rank = 2);
  StoredTensor take_floats(std::string_view ending, const std::optional<Shape>& shape = {}) {
    return take(ending, {"f16", "bf16", "f32"}, shape);
  }

  /// The matrix, with the size of all that was taken. `like` is checked now.
  CheckpointTensor tensor(Shape shape, const PackedMatrix& like,
                          std::function<PackedMatrix()> read);
  /// Whether that matrix keeps only f16's precision of scales that are stored in f32.
  bool rounds_scales() const { return rounds_scales_; }

 private:
  std::string name_of(std::string_view ending) const;

  std::string weight_;
  std::string stem_;
  StoredTensors& stored_;
  uint64_t taken_bytes_ = 0;
  bool rounds_scales_ = false;
};

/// The elements of a tensor of floats, or of E8M0.
std::vector<float> floats_in(const StoredTensor& tensor);
std::vector<int32_t> integers_in(const StoredTensor& tensor);
bool is_all_zero(const StoredTensor& tensor);
DType float_type_of(const StoredTensor& tensor);

/// How a tensor of scales, or of zero points, lies over a matrix.
struct Tiling {
  /// The first tile that gives its rows and columns this shape, where experts are a leading axis.
  Tiling(const Shape& weights, const StoredTensor& scales, std::vector<Tile> declared);
  Tiling(const Shape& weights, Tile tile);

  int64_t index(int64_t row, int64_t col) const {
    return (row / rows * down + row % rows / tile.rows) * across + col / tile.cols;
  }
  bool spans_rows() const { return across == 1; }
  /// A group that packdot's formats can have, and that no tile's edge cuts.
  int group() const;

  int64_t rows;  ///< of one expert
  int64_t cols;
  Tile tile;
  int64_t down;
  int64_t across;
};

/// A function that fills in the codes of a row. Each thread has its own.
using CodeReader = std::function<void(int64_t row, std::span<uint8_t> codes)>;

/// Codes of `bits` that lie in the order of the rows, from the lowest bits of each byte, and have
/// the bits of `flip` inverted.
CodeReader codes_in_rows(const StoredTensor& tensor, int bits, uint8_t flip = 0);

/// Builds a matrix with groups. `zeros` may be empty, and otherwise lies as the scales do.
PackedMatrix grouped_matrix(const PackedMatrix& like, const CodeReader& codes, const Tiling& tiling,
                            const std::vector<float>& scales,
                            const std::vector<uint8_t>& zeros = {});

}  // namespace packdot::quantized
