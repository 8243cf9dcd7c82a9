// Runs the same ops on a device and on the reference, and compares every element.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/device.h"

namespace packdot {

using Random = std::mt19937_64;

inline constexpr DType kFloatTypes[] = {DType::F32, DType::F16, DType::BF16};

/// A tolerance is this many standard deviations of the rounding noise.
inline constexpr double kSigmas = 6;

/// The deviation of the relative error of rounding to a type, where its spacing is widest.
double rounding_noise(DType type);

/// The rounding that a back end allows itself. Everything else is done in f32 or better.
struct Precision {
  /// For packed weights, activations are rounded to int8 in groups of at most a row.
  bool int8_activations = false;
  /// Activations, group scales, offsets and decoded weights are each rounded to bf16, or to f16 for
  /// F16 and F32 weights. Attention rounds q and the probabilities to f16, or to bf16 for a cache
  /// of that type.
  bool half_operands = false;
  /// W8A8_FP8 weights may meet activations that are rounded to E4M3.
  bool fp8_activations = false;
  /// Attention on affine pages of up to 4 bits rounds q or the probabilities, times the page's
  /// scales, to 16-bit integers.
  bool int16_page_factors = false;

  static Precision of(const Device& device);
};

double uniform(Random& random, double low, double high);

/// An operand's values, on the host.
struct Array {
  DType type = DType::F32;
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values;

  /// Rounds `value(row, col)` to the type.
  static Array of(DType type, int64_t rows, int64_t cols,
                  const std::function<double(int64_t, int64_t)>& value);
  static Array random(Random& random, DType type, int64_t rows, int64_t cols, double low = -1,
                      double high = 1);
  /// NaN everywhere, or -1 for indices.
  static Array poison(DType type, int64_t rows, int64_t cols);
  static Array indices(const std::vector<int32_t>& values);

  double at(int64_t row, int64_t col) const { return values[row * cols + col]; }
  double& at(int64_t row, int64_t col) { return values[row * cols + col]; }
};

/// U8 [count, page_bytes(shape)]: pages encoded from values within ±1, with NaN in their padding.
Array random_pages(Random& random, const PageShape& shape, int64_t count);

enum class Placing : uint8_t {
  Packed,
  Strided,     ///< rows are 16-byte aligned, with gaps between them
  Misaligned,  ///< one element past an aligned address, with an odd stride
};

inline constexpr Placing kPlacings[] = {Placing::Packed, Placing::Strided, Placing::Misaligned};

/// The error allowed at (row, col) before the result is rounded to its type. If there is no
/// function, the result must equal the reference's.
using Tolerance = std::function<double(int64_t, int64_t)>;

/// The operands of some ops on one device. Gaps between rows, and margins, hold NaN.
class Stage {
 public:
  explicit Stage(Device device) : device_(std::move(device)) {}

  const Device& device() const { return device_; }

  /// An empty array gives an absent tensor.
  Tensor in(const Array& array, Placing placing = Placing::Packed);
  Tensor out(const Array& initial, Placing placing = Placing::Packed, Tolerance tolerance = {});

  /// Puts every operand's first contents back.
  void reset() const;
  /// Changes the values of a tensor that `in` returned.
  void write(const Tensor& tensor, const Array& array);
  /// The present values of a tensor that `in` or `out` returned.
  Array read(const Tensor& tensor) const;

  /// Every buffer's bytes, gaps included.
  std::vector<std::string> snapshot() const;
  /// Expects outputs near those of `expected`, and every other byte as it was at first.
  void expect_like(const Stage& expected) const;

 private:
  struct Slot {
    Buffer buffer;
    Tensor view;
    std::vector<std::byte> initial;
    bool output;
    Tolerance tolerance;
  };

  Tensor place(const Array& array, Placing placing, bool output, Tolerance tolerance);
  size_t index_of(const Tensor& tensor) const;
  std::vector<std::byte> bytes_of(const Slot& slot) const;

  Device device_;
  std::vector<Slot> slots_;
};

const Device& reference_device();

using Build = std::function<std::vector<Op>(Stage&)>;

/// For each back end that lacks something, words of the Error that it must throw.
struct Refusals {
  std::string_view cuda;
  std::string_view webgpu;

  /// Empty if the device must run it.
  std::string_view of(const Device& device) const;
};

inline constexpr Refusals kNotOnWebGpu = {.webgpu = "WebGPU has no kernel"};

/// Runs what `build` returns on both devices. On `device` it runs again with a caller's workspace
/// and then as a recorded program, and must give the same bits each time.
void expect_matches_reference(const Device& device, const Build& build,
                              const Refusals& refusals = {});

}  // namespace packdot
