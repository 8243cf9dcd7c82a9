// A page as named arrays, and the checks on pages that come from outside.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/check.h"
#include "formats/kv/page_data.h"

namespace packdot {
namespace {

using kv::Array;
using Shape = std::vector<int64_t>;

/// Where a named array lies in a page's bytes or in its statistics.
struct Place {
  std::string name;
  Shape shape;
  int64_t offset;
  int64_t size;
  DType type = DType::F16;

  template <class Bytes>
  auto in(Bytes& bytes) const {
    return std::span(bytes).subspan(offset, size);
  }
};

std::vector<Place> array_places(const kv::PageLayout& layout) {
  const PageFormat& format = layout.format;
  const int64_t rows = layout.rows;
  const int64_t groups = layout.groups;
  std::vector<Place> places;
  const auto add = [&](Array array, const char* name, Shape shape, DType type = DType::F16) {
    if (!layout.has(array)) return;
    places.push_back({name, std::move(shape), layout.offsets[static_cast<int>(array)],
                      layout.size_of(array), type});
  };
  // A project page has one segment, and its arrays have no extent for it.
  const auto parts = [&](Shape rest) {
    if (format.mode != PageMode::Project) rest.insert(rest.begin(), format.segments);
    rest.insert(rest.begin(), groups);
    return rest;
  };
  const bool escape = format.mode == PageMode::Escape;
  add(Array::Payload, "payload",
      format.order == PayloadOrder::GroupMajor ? Shape{groups, rows, layout.words}
                                               : Shape{rows, groups, layout.words},
      DType::I32);
  add(Array::Escape, "escape", {rows, layout.cols},
      format.escape == EscapeType::F16   ? DType::F16
      : format.escape == EscapeType::F32 ? DType::F32
                                         : DType::U8);
  add(Array::Scales, escape ? "escape_scales" : "scales",
      escape ? Shape{rows} : Shape{rows, groups});
  add(Array::Bias, "bias", {rows, groups});
  add(Array::Codebooks, "codebooks",
      format.mode == PageMode::Lut ? parts({1 << format.bits}) : Shape{1 << format.bits});
  add(Array::Coeffs, "coeffs", {rows, groups, format.rank});
  add(Array::Basis, "basis", parts({format.rank, format.group}));
  add(Array::Mean, "mean", parts({format.group}));
  return places;
}

std::vector<Place> statistics_places(const kv::PageLayout& layout) {
  using kv::Statistics;
  const int64_t cols = layout.head_size;
  const int64_t row = 2 * cols;
  const int64_t sketch = kv::sketch_rows(layout);
  return {{"stat_min", {cols}, Statistics::kMin * row, row},
          {"stat_max", {cols}, Statistics::kMax * row, row},
          {"stat_mean", {cols}, Statistics::kMean * row, row},
          {"stat_sketch", {sketch, cols}, Statistics::kSketch * row, sketch * row}};
}

void check_finite(const Place& place, std::span<const std::byte> bytes) {
  if (!is_float(place.type)) return;
  for (int64_t i = 0; i < place.size / size_of(place.type); ++i) {
    const float value = load_float(bytes.data(), place.type, i);
    check(std::isfinite(value), "the page's {} must be finite, but element {} is {}", place.name, i,
          value);
  }
}

/// Hands out each array once, so that those left over can be refused.
class ArrayReader {
 public:
  explicit ArrayReader(PageArrays arrays) : left_(std::move(arrays)) {}

  bool has(const std::string& name) const { return left_.contains(name); }

  std::span<const std::byte> take(const Place& place) {
    const auto found = left_.extract(place.name);
    check(!found.empty(), "the page's {} array is missing", place.name);
    const auto& [shape, bytes] = found.mapped();
    check(shape == place.shape, "the page's {} must be [{}], not [{}]", place.name,
          fmt::join(place.shape, ", "), fmt::join(shape, ", "));
    check(std::ssize(bytes) == place.size, "the page's {} must have {} bytes, not {}", place.name,
          place.size, bytes.size());
    check_finite(place, bytes);
    return bytes;
  }

  void copy(const std::vector<Place>& places, std::vector<std::byte>& to) {
    for (const Place& place : places) std::ranges::copy(take(place), place.in(to).begin());
  }

  void finish(const PageFormat& format) const {
    if (left_.empty()) return;
    fail("{} pages have no array named '{}'", name_of(format), left_.begin()->first);
  }

 private:
  PageArrays left_;
};

/// A missing array or an impossible extent changes nothing here, and is refused when it is read.
PageHeader with_counts_of(const PageArrays& arrays, PageHeader header) {
  const auto read = [&](const char* name, size_t axis, int& count) {
    const auto found = arrays.find(name);
    if (found == arrays.end() || found->second.shape.size() != 3) return;
    count = static_cast<int>(std::clamp<int64_t>(found->second.shape[axis], 0, INT32_MAX));
  };
  PageFormat& format = header.shape.format;
  read("coeffs", 2, format.rank);
  read(format.mode == PageMode::Lut ? "codebooks" : "mean", 1, format.segments);
  return header;
}

SharedBasis take_basis(const kv::PageLayout& layout, const SharedBasis& given,
                       ArrayReader& reader) {
  if (!layout.shares_basis() || (given && !reader.has("basis"))) return given;
  const Shape shape = {layout.groups, layout.format.rank, layout.format.group};
  const auto bytes = reader.take({"basis", shape, 0, 2 * shape[0] * shape[1] * shape[2]});
  if (!given) return SharedBasis::from_array({shape, bytes});
  check(std::ranges::equal(bytes, given.array().bytes),
        "the page's basis array differs from the shared basis");
  return given;
}

}  // namespace

SharedBasis SharedBasis::from_array(const PageArray& array) {
  constexpr int64_t kLongest = 1 << 16;
  const Shape& shape = array.shape;
  check(shape.size() == 3 && std::ranges::min(shape) >= 1 && std::ranges::max(shape) <= kLongest &&
            std::ssize(array.bytes) == 2 * shape[0] * shape[1] * shape[2],
        "a shared basis must be f16 [groups, rank, group]");
  check_finite({"basis", shape, 0, std::ssize(array.bytes)}, array.bytes);
  return SharedBasis(std::make_shared<SharedBasisData>(
      SharedBasisData{shape, {array.bytes.begin(), array.bytes.end()}}));
}

PageArrays KvPage::arrays() const {
  PageArrays arrays;
  const auto add = [&](const std::vector<Place>& places, const std::vector<std::byte>& bytes) {
    for (const Place& place : places) arrays[place.name] = {place.shape, place.in(bytes)};
  };
  add(array_places(data_->layout), data_->bytes);
  if (!data_->stored.bytes.empty()) add(statistics_places(data_->layout), data_->stored.bytes);
  if (data_->basis) arrays["basis"] = data_->basis.array();
  return arrays;
}

KvPage KvPage::from_arrays(const PageHeader& header, const PageArrays& arrays,
                           const SharedBasis& basis) {
  const PageHeader complete = with_counts_of(arrays, header);
  ArrayReader reader(arrays);
  const auto page = std::make_shared<KvPageData>(
      complete, take_basis(kv::PageLayout(complete.shape), basis, reader));
  reader.copy(array_places(page->layout), page->bytes);
  const std::vector<Place> places = statistics_places(page->layout);
  if (std::ranges::any_of(places, [&](const Place& place) { return reader.has(place.name); })) {
    page->stored.cols = page->layout.head_size;
    page->stored.bytes.resize(places.back().offset + places.back().size);
    reader.copy(places, page->stored.bytes);
  }
  reader.finish(page->layout.format);
  return KvPage(page);
}

KvPage KvPage::from_bytes(const PageHeader& header, std::span<const std::byte> bytes,
                          const SharedBasis& basis) {
  const auto page = std::make_shared<KvPageData>(kv::with_rank_of(basis, header), basis);
  check(bytes.size() == page->bytes.size(), "the page must have {} bytes, not {}",
        page->bytes.size(), bytes.size());
  for (const Place& place : array_places(page->layout)) check_finite(place, place.in(bytes));
  std::ranges::copy(bytes, page->bytes.begin());
  return KvPage(page);
}

}  // namespace packdot
