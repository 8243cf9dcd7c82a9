// Checks the formats against files written by ggml. tests/vectors/weights/README.md says how their
// tensors are named.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <limits>
#include <numeric>
#include <string>

#include "core/check.h"
#include "formats/catalog.h"
#include "formats/rotated.h"
#include "formats/weights.h"
#include "io/gguf_reader.h"
#include "packdot/device.h"

namespace packdot {
namespace {

struct Case {
  std::string name;
  PackedMatrix packed;
  std::vector<float> values;  ///< what it decodes to
  std::vector<float> source;  ///< what it was quantised from, if the file says
};

/// Reads the bytes themselves, since the decoder is what is being tested.
std::vector<float> floats_of(const StoredTensor& tensor) {
  check(tensor.format == Format::F32, "{} is not F32", tensor.name);
  std::vector<float> values(tensor.data.size() / sizeof(float));
  std::ranges::copy(tensor.data.read().bytes, std::as_writable_bytes(std::span(values)).begin());
  return values;
}

std::string without_last_part(const std::string& name) {
  return name.substr(0, name.find('.') == std::string::npos ? 0 : name.rfind('.'));
}

PackedMatrix from_bytes(const StoredTensor& tensor, const PackedMatrix& like) {
  const std::string stem = without_last_part(tensor.name);
  const std::string layout = stem.substr(stem.rfind('.') + 1);
  Format format = Format::TERNARY_SOA;
  if (layout != "soa") {
    format = parse_format(layout);
  } else if (tensor.data.size() == packed_bytes(Format::Q1_0_SOA, like.rows, like.cols)) {
    format = Format::Q1_0_SOA;
  }
  const auto [bytes, owner] = tensor.data.read();
  return {.format = format, .rows = like.rows, .cols = like.cols, .data = bytes, .owner = owner};
}

void add_cases(const std::filesystem::path& path, std::vector<Case>& cases) {
  const GgufFile file = read_gguf(path);
  const auto find = [&](const std::string& name) {
    const auto found = std::ranges::find(file.tensors, name, &StoredTensor::name);
    return found == file.tensors.end() ? nullptr : &*found;
  };
  const StoredTensor* source = find("source");
  for (const StoredTensor& tensor : file.tensors) {
    const StoredTensor* values = find(tensor.name + ".f32");
    if (values == nullptr && tensor.format == Format::F32) continue;
    for (std::string stem = tensor.name; values == nullptr; values = find(stem + ".f32")) {
      stem = without_last_part(stem);
      check(!stem.empty(), "{}: nothing says what {} decodes to", path.string(), tensor.name);
    }
    const bool raw_bytes = tensor.name.ends_with(".bytes");
    const bool from_source = source != nullptr && tensor.name == tensor.type;
    cases.push_back({path.filename().string() + ": " + tensor.name,
                     raw_bytes ? from_bytes(tensor, values->matrix()) : tensor.matrix(),
                     floats_of(*values), from_source ? floats_of(*source) : std::vector<float>{}});
  }
}

std::vector<Case> all_cases() {
  const char* chosen = std::getenv("PACKDOT_VECTORS");
  const std::filesystem::path root = chosen != nullptr ? chosen : PACKDOT_DEFAULT_VECTORS;
  std::vector<Case> cases;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root / "weights")) {
    if (entry.is_regular_file() && as_text(MappedFile(entry).bytes()).starts_with("GGUF")) {
      add_cases(entry, cases);
    }
  }
  check(!cases.empty(), "there are no vectors in {}", (root / "weights").string());
  return cases;
}

bool searches(Format format) {
  using enum Format;
  return std::ranges::count(std::array{Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS}, format) > 0;
}

TEST(weights_vectors, DecodeBitForBit) {
  for (const Case& test : all_cases()) {
    EXPECT_TRUE(same_bits(dequantize(test.packed), test.values)) << test.name;
  }
}

TEST(weights_vectors, QuantiseToTheSameBytesOrNoMoreError) {
  for (const auto& [name, packed, values, source] : all_cases()) {
    if (source.empty()) continue;
    // ggml has no tensor scale.
    const PackedMatrix floats = {Format::F32, packed.rows, packed.cols,
                                 std::as_bytes(std::span(source))};
    const PackedMatrix ours = quantize_scaled(floats, 1, 0, packed.format);
    if (searches(packed.format)) {
      const double ratio = rms_error(dequantize(ours), source) / rms_error(values, source);
      fmt::print("{}: {:.3f} times ggml's error\n", name, ratio);
      EXPECT_LE(ratio, 1.02) << name;
    } else {
      EXPECT_TRUE(same_bytes(ours.data, packed.data)) << name;
    }
  }
}

template <class T>
Buffer upload(const Device& device, DType type, int64_t rows, const std::vector<T>& values) {
  Buffer buffer = device.allocate(type, rows, std::ssize(values) / rows);
  device.upload(buffer, std::as_bytes(std::span(values)));
  return buffer;
}

/// Runs the op that `make` builds around an output full of NaN.
std::vector<float> output_of(const Device& device, int64_t rows, int64_t cols, auto make) {
  std::vector<float> values(rows * cols, std::numeric_limits<float>::quiet_NaN());
  const Buffer y = upload(device, DType::F32, rows, values);
  device.run(make(y.tensor()));
  device.download(y, std::as_writable_bytes(std::span(values)));
  return values;
}

/// Devices may flush subnormals, and sums beyond the upper limit may overflow on the way.
constexpr double kSmallest = 1e-34;
constexpr double kLargest = 1e34;

void check_embed(const Device& device, const Matrix& table, const Case& test) {
  const int64_t cols = table.cols();
  std::vector<int32_t> ids(table.rows());
  std::iota(ids.begin(), ids.end(), 0);
  const Buffer indices = upload(device, DType::I32, 1, ids);
  const auto y = output_of(device, table.rows(), cols, [&](Tensor out) {
    return Embed{table, indices, out};
  });
  for (size_t i = 0; i < y.size(); ++i) {
    if (!(std::abs(test.values[i]) < kLargest)) continue;
    ASSERT_NEAR(y[i], test.values[i], kSmallest) << "row " << i / cols << ", column " << i % cols;
  }
}

void check_linear(const Device& device, const Matrix& weights, const Case& test, int64_t tokens) {
  const int64_t rows = weights.rows();
  const int64_t cols = weights.cols();
  // Every way of quantising activations keeps -1, 0 and 1, which leaves one source of error: a
  // kernel may round weights to 16 bits.
  constexpr double kRounding = 0x1p-8;
  std::vector<float> x = normal_values(tokens * cols, 0.5F);
  for (float& value : x) value = std::clamp(std::round(value), -1.0F, 1.0F);
  const Buffer input = upload(device, DType::F32, tokens, x);
  const auto y = output_of(device, tokens, rows, [&](Tensor out) {
    return Linear{.x = input, .weights = weights, .y = out};
  });
  for (int64_t n = 0; n < rows; ++n) {
    const auto row = std::span(test.values).subspan(n * cols, cols);
    if (!std::ranges::all_of(row, [](float w) { return std::abs(w) < kLargest; })) continue;
    for (int64_t m = 0; m < tokens; ++m) {
      double sum = 0.0;
      double size = 0.0;
      for (int64_t k = 0; k < cols; ++k) {
        sum += double{x[m * cols + k]} * row[k];
        size += std::abs(x[m * cols + k] * row[k]);
      }
      ASSERT_NEAR(y[m * rows + n], sum, kRounding * size + kSmallest)
          << "token " << m << " of " << tokens << ", row " << n;
    }
  }
}

TEST(weights_vectors, EmbedAndMultiplyOnEveryDevice) {
  const std::vector<Case> cases = all_cases();
  for (const DeviceInfo& info : list_devices()) {
    if (!info.available) continue;
    const Device device = Device::open(info.name, {.threads = 1});
    for (const Case& test : cases) {
      SCOPED_TRACE(test.name + " on " + info.name);
      const Matrix weights = device.load(test.packed);
      check_embed(device, weights, test);
      for (const int64_t tokens : {1, 5, 70}) check_linear(device, weights, test, tokens);
    }
  }
}

}  // namespace
}  // namespace packdot
