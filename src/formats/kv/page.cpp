#include <atomic>

#include "core/check.h"
#include "core/math.h"
#include "formats/kv/bit_packing.h"
#include "formats/kv/decode.h"
#include "formats/kv/page_data.h"
#include "formats/quantizers.h"

namespace packdot {
namespace {

uint64_t next_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

/// Returns the words in a group.
size_t check_packing(std::string_view call, int bits, int group) {
  check(bits >= 1 && bits <= 8, "{}: a code has 1 to 8 bits, not {}", call, bits);
  check(group >= 1 && group <= kv::kMostPageChannels, "{}: the group size must be 1 to {}, not {}",
        call, kv::kMostPageChannels, group);
  return ceil_div(int64_t{group} * bits, 32);
}

}  // namespace

namespace kv {

void check_matrix(std::string_view call, std::string_view name, std::span<const float> values,
                  int64_t rows, int64_t cols) {
  const int64_t count = std::ssize(values);
  check(count % cols == 0 && count / cols == rows, "{}: {} must be [{}, {}], not {} numbers", call,
        name, rows, cols, count);
  if (std::isfinite(largest_magnitude(values))) return;
  const auto at =
      std::ranges::find_if(values, [](float x) { return !std::isfinite(x); }) - values.begin();
  fail("{}: {} must be finite, but element [{}, {}] is {}", call, name, at / cols, at % cols,
       values[at]);
}

int64_t checked_rows(std::string_view call, std::string_view name, std::span<const float> values,
                     int64_t cols) {
  check(cols >= 1, "{}: the head size must be at least 1, not {}", call, cols);
  const int64_t rows = std::max<int64_t>(ceil_div(std::ssize(values), cols), 1);
  check_matrix(call, name, values, rows, cols);
  return rows;
}

void check_kind(PageKind kind, const PageFormat& format) {
  check(kind <= PageKind::Value, "a KV page has the unknown kind {}", static_cast<int>(kind));
  if (kind == PageKind::Value && !holds_values(format)) {
    fail("{} pages hold only keys", name_of(format));
  }
}

PageHeader with_rank_of(const SharedBasis& basis, PageHeader header) {
  if (basis && PageLayout(header.shape).shares_basis()) {
    header.shape.format.rank = static_cast<int>(basis.array().shape[1]);
  }
  return header;
}

}  // namespace kv

KvPageData::KvPageData(const PageHeader& given, const SharedBasis& shared)
    : id(next_id()),
      layout(given.shape),
      header(given),
      basis(layout.shares_basis() ? shared : SharedBasis()) {
  constexpr int64_t kLastStart = int64_t{1} << 62;
  kv::check_kind(header.kind, layout.format);
  check(header.token_start >= 0 && header.token_start <= kLastStart,
        "a KV page cannot start at token {}", header.token_start);
  check(header.layer >= 0 && header.kv_head >= 0, "a KV page cannot belong to layer {}, head {}",
        header.layer, header.kv_head);
  if (layout.shares_basis()) {
    check(static_cast<bool>(basis), "an svd-shared page needs a basis");
    const std::vector<int64_t> has = basis.array().shape;
    const std::vector<int64_t> needs = {layout.groups, layout.format.rank, layout.format.group};
    check(has == needs, "the shared basis is [{}, {}, {}], but the page needs [{}, {}, {}]", has[0],
          has[1], has[2], needs[0], needs[1], needs[2]);
  }
  header.shape.format = layout.format;
  if (layout.format.mode == PageMode::Escape) header.shape.format.group = PageFormat().group;
  bytes.resize(layout.bytes);
}

kv::PageView KvPageData::view() const {
  return {layout, bytes.data(), basis ? basis.array().bytes.data() : nullptr};
}

const kv::Statistics& KvPageData::statistics() const {
  if (!stored.bytes.empty()) return stored;
  std::call_once(deriving_, [&] {
    const std::vector<float> rows = kv::summarize(view());
    const std::span<const std::byte> floats = std::as_bytes(std::span(rows));
    derived_ = {DType::F32, layout.head_size, {floats.begin(), floats.end()}};
  });
  return derived_;
}

PageArray SharedBasis::array() const {
  check(data_ != nullptr, "the shared basis is absent");
  return {data_->shape, data_->bytes};
}

uint64_t KvPage::id() const { return data_->id; }
const PageHeader& KvPage::header() const { return data_->header; }
std::span<const std::byte> KvPage::bytes() const { return data_->bytes; }
const SharedBasis& KvPage::shared_basis() const { return data_->basis; }

std::vector<float> KvPage::decode() const {
  std::vector<float> values(static_cast<size_t>(tokens()) * head_size());
  kv::decode_page(data_->view(), values);
  return values;
}

PageStatistics KvPage::statistics() const {
  using kv::Statistics;
  const Statistics& all = data_->statistics();
  const auto rows = [&](int first, int count) {
    std::vector<float> values(count * all.cols);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = all.at(first, i);
    return values;
  };
  return {rows(Statistics::kMin, 1), rows(Statistics::kMax, 1), rows(Statistics::kMean, 1),
          rows(Statistics::kSketch, kv::sketch_rows(data_->layout))};
}

std::vector<uint32_t> pack_codes(std::span<const uint8_t> codes, int bits, int group) {
  const size_t step = check_packing("pack_codes", bits, group);
  check(codes.size() % group == 0, "pack_codes: {} codes are not a multiple of {}", codes.size(),
        group);
  for (const int code : codes) {
    check(code >> bits == 0, "pack_codes: the code {} does not fit in {} bits", code, bits);
  }
  std::vector<uint32_t> words(codes.size() / group * step);
  for (size_t i = 0; i < codes.size() / group; ++i) {
    kv::pack_bits(codes.subspan(i * group, group), bits,
                  reinterpret_cast<std::byte*>(&words[i * step]));
  }
  return words;
}

std::vector<uint8_t> unpack_codes(std::span<const uint32_t> words, int bits, int group) {
  const size_t step = check_packing("unpack_codes", bits, group);
  check(words.size() % step == 0, "unpack_codes: {} words are not a multiple of {}", words.size(),
        step);
  std::vector<uint8_t> codes;
  codes.reserve(words.size() / step * group);
  for (; !words.empty(); words = words.subspan(step)) {
    for (int i = 0; i < group; ++i) {
      codes.push_back(kv::code_at(std::as_bytes(words).data(), bits, i));
    }
  }
  return codes;
}

}  // namespace packdot
