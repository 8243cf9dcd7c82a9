#include "backends/cuda/page_sources.h"

#include <fmt/format.h>

#include <bit>

#include "backends/cuda/operands.h"

namespace packdot::cuda {
namespace {

using kv::Array;

PageCodes codes_of(const kv::PageLayout& layout, bool keys) {
  using enum PageCodes;
  const PageFormat& format = layout.format;
  const int size = layout.head_size;
  if (format.mode == PageMode::Escape && format.escape == EscapeType::F16) {
    return size % 8 == 0 ? Halves : Other;
  }
  // A lane's strip must lie in one group, and a page must fit where its f16 would.
  if (layout.tokens != kCodedPageTokens ||
      !(is_tile_head_size(size) || is_column_head_size(size)) || format.group < 32 ||
      !std::has_single_bit<unsigned>(format.group) ||
      bytes_with_basis(layout) > 2 * kCodedPageTokens * size) {
    return Other;
  }
  switch (format.mode) {
    case PageMode::Escape: return format.escape == EscapeType::Int8 ? Affine8 : Other;
    case PageMode::Affine:
      if (format.per_channel && !keys) return Other;
      return format.bits == 8 ? Affine8 : std::array{Affine2, Affine3, Affine4}[format.bits - 2];
    case PageMode::Lut:
      return format.segments == 1 ? std::array{Table2, Table3, Table4}[format.bits - 2] : Other;
    case PageMode::Turbo3: return format.group <= size ? Table3 : Other;
    case PageMode::Sketch:
    case PageMode::Project:
      return is_tile_head_size(size) && format.group <= size && !layout.shares_basis() ? LowRank
                                                                                       : Other;
  }
  return Other;
}

PageSide side_of(const Rows& pages, const PageShape& shape, bool keys) {
  const kv::PageLayout layout(shape);
  const PageFormat& format = layout.format;
  const PageCodes codes = pages.aligned() ? codes_of(layout, keys) : PageCodes::Other;
  if (codes == PageCodes::Other) return {pages, layout, {}};
  const auto offset = [&](Array array) {
    return layout.has(array) ? static_cast<int>(layout.offsets[static_cast<int>(array)]) : 0;
  };
  const bool is_signed = format.mode == PageMode::Escape;
  return {pages,
          layout,
          {.codes = codes,
           .is_signed = is_signed,
           .per_channel = format.per_channel,
           .rotated = format.mode == PageMode::Turbo3 ? format.group : 0,
           .zero = is_signed ? 128 : layout.zero_code(),
           .bytes = static_cast<int>(layout.bytes),
           .group_shift = std::countr_zero<unsigned>(format.group),
           .row_stride = static_cast<int>(layout.row_stride()),
           .group_stride = static_cast<int>(layout.group_stride()),
           .scales = offset(Array::Scales),
           .bias = offset(Array::Bias),
           .tables = offset(Array::Codebooks),
           .scale_stride = layout.has(Array::Scales) ? 2 * layout.groups : 0,
           .table_stride = format.mode == PageMode::Lut ? 2 << format.bits : 0}};
}

}  // namespace

PageSource exact_source(const Attention& op) {
  const KvPages& cache = op.cache;
  // Rows are found alike in a page of any length, and a layout cannot have every length.
  const PageShape shape = {{}, 1, static_cast<int>(cache.head_size())};
  const auto side = [&](const Tensor& rows) {
    PageSide own = side_of({rows.row(0), 2 * cache.page_tokens * cache.head_size()}, shape, true);
    if (!pool_of(cache).plain()) own.reading = {};
    return own;
  };
  return {side(cache.keys), side(cache.values), static_cast<int>(cache.pages()),
          table_of(exact_table(op))};
}

PageSource packed_source(const Attention& op) {
  const PackedPages& packed = op.packed;
  if (!packed.keys) {
    PageSource absent = exact_source(op);
    absent.pages = 0;
    return absent;
  }
  return {side_of(rows_of(packed.keys), shape_of(op.cache, packed.key_format), true),
          side_of(rows_of(packed.values), shape_of(op.cache, packed.value_format), false),
          static_cast<int>(packed.keys.rows / op.cache.kv_heads), table_of(op.packed_table)};
}

PageSource tile_source(const Attention& op) {
  PageSource packed = packed_source(op);
  // Turbo3's rotation is undone within a thread, which holds 32 channels.
  for (PageSide* side : {&packed.keys, &packed.values}) {
    if (side->reading.rotated > 32) side->reading = {};
  }
  if (const PageFormat& keys = packed.keys.layout.format;
      packed.keys.reading.codes == PageCodes::LowRank &&
      (keys.rank > kMostExpandedRank || keys.segments > 1)) {
    packed.keys.reading = {};
  }
  return packed;
}

PackedAttentionArgs with_packed_pages(const Attention& op, const AttentionArgs& args) {
  return {args, tile_source(op), std::min(op.exact_pages, most_keys_of(op) / kCodedPageTokens)};
}

std::string describe_packed(const PageSource& packed) {
  if (packed.pages == 0) return "";
  return fmt::format(", {} keys and {} values{}", name_of(packed.keys.layout.format),
                     name_of(packed.values.layout.format),
                     is_slow(packed) ? " read slowly, an element at a time" : "");
}

}  // namespace packdot::cuda
