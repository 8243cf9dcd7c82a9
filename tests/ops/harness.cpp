#include "ops/harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"
#include "core/math.h"
#include "formats/kv/encode.h"
#include "support/refusal.h"
#include "support/sample.h"

namespace packdot {
namespace {

constexpr std::byte kPoison{0xFF};  // NaN in every float type
constexpr int64_t kMargin = 256;

/// The largest relative error of rounding to a type.
double unit_roundoff(DType type) {
  return type == DType::F32 ? 0x1p-24 : type == DType::F16 ? 0x1p-11 : 0x1p-8;
}

double load(const std::byte* row, DType type, int64_t col) {
  if (type == DType::I32) return load_unaligned<int32_t>(row + 4 * col);
  if (type == DType::U8) return std::to_integer<int>(row[col]);
  return load_float(row, type, col);
}

void store(std::byte* row, DType type, int64_t col, double value) {
  if (type == DType::I32) return store_unaligned(row + 4 * col, static_cast<int32_t>(value));
  if (type == DType::U8)
    return store_unaligned(row + col, static_cast<uint8_t>(static_cast<int>(value)));
  store_float(row, type, col, static_cast<float>(value));
}

/// These are compared by memcmp, and bytes one at a time.
std::string_view chars_of(const std::vector<std::byte>& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// The same view of a host copy of its buffer.
Tensor over(Tensor view, std::vector<std::byte>& bytes) {
  view.memory = bytes.data();
  return view;
}

void fill(const Tensor& host, const Array& array) {
  for (int64_t row = 0; row < array.rows; ++row) {
    std::byte* const to = host.row(row);
    for (int64_t col = 0; col < array.cols; ++col) store(to, host.type, col, array.at(row, col));
  }
}

void expect_near(const Array& actual, const Array& expected, const Tolerance& tolerance) {
  // Two values that nearly agree can still round to neighbours.
  const double spacing = std::max(2 * unit_roundoff(actual.type), 0x1p-21);
  const double floor = actual.type == DType::F16 ? 0x1p-24 : 0x1p-126;
  int64_t wrong = 0;
  std::string examples;
  for (int64_t row = 0; row < actual.rows; ++row) {
    for (int64_t col = 0; col < actual.cols; ++col) {
      const double got = actual.at(row, col);
      const double want = expected.at(row, col);
      if (got == want || (std::isnan(got) && std::isnan(want))) continue;
      const double allowed = tolerance && std::isfinite(want)
                                 ? tolerance(row, col) + spacing * std::abs(want) + floor
                                 : 0;
      if (std::abs(got - want) <= allowed) continue;
      if (++wrong > 5) continue;
      examples +=
          fmt::format("\n  [{}, {}] is {:.8g}, not {:.8g} ± {:.3g}", row, col, got, want, allowed);
    }
  }
  EXPECT_EQ(wrong, 0) << "wrong elements in " << actual.rows << " x " << actual.cols << examples;
}

}  // namespace

double rounding_noise(DType type) { return unit_roundoff(type) / std::sqrt(3.0); }

Precision Precision::of(const Device& device) {
  const std::string name = device.info().name;
  if (name.starts_with("cpu"))
    return {.int8_activations = true, .int16_page_factors = name.starts_with("cpu:avx")};
  if (name.starts_with("cuda")) return {.half_operands = true, .fp8_activations = true};
  if (name.starts_with("webgpu")) return {.int8_activations = true};
  check(name == "reference", "the precision of {} is not stated", name);
  return {};
}

double uniform(Random& random, double low, double high) {
  return low + (high - low) * static_cast<double>(random() >> 11) * 0x1p-53;
}

Array Array::of(DType type, int64_t rows, int64_t cols,
                const std::function<double(int64_t, int64_t)>& value) {
  Array array{type, rows, cols, std::vector<double>(rows * cols)};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      std::byte element[4];
      store(element, type, 0, value(row, col));
      array.at(row, col) = load(element, type, 0);
    }
  }
  return array;
}

Array Array::random(Random& random, DType type, int64_t rows, int64_t cols, double low,
                    double high) {
  return of(type, rows, cols, [&](int64_t, int64_t) { return uniform(random, low, high); });
}

Array Array::poison(DType type, int64_t rows, int64_t cols) {
  return {type, rows, cols, std::vector<double>(rows * cols, is_float(type) ? NAN : -1)};
}

Array Array::indices(const std::vector<int32_t>& values) {
  return {DType::I32, 1, std::ssize(values), {values.begin(), values.end()}};
}

Array random_pages(Random& random, const PageShape& shape, int64_t count) {
  const kv::PageLayout layout(shape);
  Array pages = Array::poison(DType::U8, count, layout.bytes);
  std::vector<float> values(int64_t{shape.tokens} * shape.head_size);
  std::vector<std::byte> bytes(layout.bytes);
  for (int64_t page = 0; page < count; ++page) {
    for (float& value : values) value = static_cast<float>(uniform(random, -1, 1));
    kv::encode_page(layout, values, bytes.data());
    for (int array = 0; array < kv::kArrays; ++array) {
      for (int64_t i = 0; i < layout.sizes[array]; ++i) {
        const int64_t at = layout.offsets[array] + i;
        pages.at(page, at) = std::to_integer<int>(bytes[at]);
      }
    }
  }
  return pages;
}

Tensor Stage::in(const Array& array, Placing placing) { return place(array, placing, false, {}); }

Tensor Stage::out(const Array& initial, Placing placing, Tolerance tolerance) {
  return place(initial, placing, true, std::move(tolerance));
}

Tensor Stage::place(const Array& array, Placing placing, bool output, Tolerance tolerance) {
  if (array.cols == 0) return {};
  const int64_t size = size_of(array.type);
  // A packed input fills its buffer, so that a sanitizer sees any read beyond it.
  const int64_t margin = output || placing != Placing::Packed ? kMargin : 0;
  Tensor view{nullptr, array.type, array.rows, array.cols, array.cols, margin};
  if (placing != Placing::Packed) view.stride = round_up(array.cols, 8) + 8;
  if (placing == Placing::Misaligned) {
    view.stride += 1;
    view.offset += size;
  }
  std::vector<std::byte> bytes(view.offset + array.rows * view.stride * size + margin, kPoison);
  fill(over(view, bytes), array);
  const Buffer buffer = device_.allocate(DType::U8, 1, std::ssize(bytes));
  device_.upload(buffer, bytes);
  view.memory = buffer.tensor().memory;
  slots_.push_back({buffer, view, std::move(bytes), output, std::move(tolerance)});
  return view;
}

size_t Stage::index_of(const Tensor& tensor) const {
  const auto holds = [&](const Slot& slot) { return slot.view.memory == tensor.memory; };
  return std::ranges::find_if(slots_, holds) - slots_.begin();
}

std::vector<std::byte> Stage::bytes_of(const Slot& slot) const {
  std::vector<std::byte> bytes(slot.initial.size());
  device_.download(slot.buffer, bytes);
  return bytes;
}

void Stage::reset() const {
  for (const Slot& slot : slots_) device_.upload(slot.buffer, slot.initial);
}

void Stage::write(const Tensor& tensor, const Array& array) {
  Slot& slot = slots_.at(index_of(tensor));
  fill(over(slot.view, slot.initial), array);
  device_.upload(slot.buffer, slot.initial);
}

Array Stage::read(const Tensor& tensor) const {
  std::vector<std::byte> bytes = bytes_of(slots_.at(index_of(tensor)));
  const Tensor host = over(tensor, bytes);
  Array array = Array::poison(host.type, host.rows, host.cols);
  for (int64_t row = 0; row < host.rows; ++row) {
    const std::byte* const from = host.row(row);
    for (int64_t col = 0; col < host.cols; ++col) array.at(row, col) = load(from, host.type, col);
  }
  return array;
}

std::vector<std::string> Stage::snapshot() const {
  std::vector<std::string> buffers;
  for (const Slot& slot : slots_) buffers.emplace_back(chars_of(bytes_of(slot)));
  return buffers;
}

void Stage::expect_like(const Stage& expected) const {
  for (size_t i = 0; i < slots_.size(); ++i) {
    SCOPED_TRACE(fmt::format("operand {} in the order of staging", i));
    const Slot& slot = slots_[i];
    std::vector<std::byte> now = bytes_of(slot);
    std::vector<std::byte> before = slot.initial;
    if (slot.output) {
      expect_near(read(slot.view), expected.read(expected.slots_[i].view), slot.tolerance);
      for (int64_t row = 0; row < slot.view.rows; ++row) {
        std::memcpy(over(slot.view, before).row(row), over(slot.view, now).row(row),
                    slot.view.cols * size_of(slot.view.type));
      }
    }
    EXPECT_TRUE(chars_of(now) == chars_of(before))
        << (slot.output ? "a guard" : "an input") << " changed at byte "
        << std::ranges::mismatch(now, before).in1 - now.begin();
  }
}

const Device& reference_device() {
  static const Device device = Device::open("reference");
  return device;
}

std::string_view Refusals::of(const Device& device) const {
  const std::string name = device.info().name;
  return name.starts_with("cuda") ? cuda : name.starts_with("webgpu") ? webgpu : "";
}

void expect_matches_reference(const Device& device, const Build& build, const Refusals& refusals) {
  if (const std::string_view cause = refusals.of(device); !cause.empty()) {
    Stage stage(device);
    for (const Op& op : build(stage)) EXPECT_TRUE(refuses([&] { device.run(op); }, cause));
    return;
  }
  if (!next_case_runs(device.info().name)) return;
  Stage expected(reference_device());
  for (const Op& op : build(expected)) reference_device().run(op);

  Stage actual(device);
  const std::vector<Op> ops = build(actual);
  SCOPED_TRACE(device.describe(ops.front()));
  for (const Op& op : ops) device.run(op);
  actual.expect_like(expected);
  const auto first_bits = actual.snapshot();

  int64_t needed = 0;
  for (const Op& op : ops) needed = std::max<int64_t>(needed, device.workspace_bytes(op));
  const Buffer guarded = device.allocate(DType::U8, 1, needed + kMargin);
  const Tensor workspace = guarded.tensor().slice_cols(0, needed);
  std::vector<std::byte> bytes(needed + kMargin, kPoison);
  device.upload(guarded, bytes);

  actual.reset();
  for (const Op& op : ops) device.run(op, {.workspace = workspace});
  EXPECT_TRUE(actual.snapshot() == first_bits) << "a caller's workspace gave other bits";
  actual.reset();
  device.record(ops, workspace).run();
  EXPECT_TRUE(actual.snapshot() == first_bits) << "a recorded program gave other bits";

  device.download(guarded, bytes);
  EXPECT_EQ(std::count(bytes.begin() + needed, bytes.end(), kPoison), kMargin)
      << "the workspace was overrun";
}

}  // namespace packdot
