#include "backends/cpu/page_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "backends/cpu/kernels.h"
#include "backends/cpu/multiply.h"
#include "backends/cpu/page_pairs.h"
#include "backends/cpu/page_strips.h"
#include "formats/kv/decode.h"
#include "formats/kv/transforms.h"

PACKDOT_SIMD_BEGIN

namespace {

using kv::Array;
using Kernels = std::pair<PageLoop, PageLoop>;

Row halves(const std::byte* array, int64_t first, int64_t count) {
  return {const_cast<std::byte*>(array) + 2 * first, DType::F16, count};
}

#if HWY_TARGET == HWY_SCALAR

Kernels choose_kernels(const PageFormat& /*format*/) { return {}; }

#else

template <class Decoder>
Kernels kernels_of() {
  return {StripLoops<Decoder>::dot(), StripLoops<Decoder>::combine()};
}

template <template <int, int> class Decoder, int kRows>
Kernels kernels_for_bits(int bits) {
  if (bits == 2) return kernels_of<Decoder<2, kRows> >();
  return bits == 3 ? kernels_of<Decoder<3, kRows> >() : kernels_of<Decoder<4, kRows> >();
}

template <int kRows = 1>
Kernels kernels_for_codes(const PageFormat& format) {
  if (format.group % (4 * kLanes / kRows) != 0) {
    if constexpr (kLanes / kRows > 8) return kernels_for_codes<2>(format);
    return {};
  }
  if (format.mode != PageMode::Affine) return kernels_for_bits<Lookup, kRows>(format.bits);
  return format.bits == 8 ? kernels_of<Levels<8, kRows> >()
                          : kernels_for_bits<Levels, kRows>(format.bits);
}

Kernels choose_kernels(const PageFormat& format) {
  using enum EscapeType;
  if (!holds_values(format)) return {};
  if (format.mode != PageMode::Escape) return kernels_for_codes(format);
  if (format.group % (4 * kLanes) != 0) return {};
  if (format.escape == F16) return kernels_of<Numbers<F16> >();
  return format.escape == F32 ? kernels_of<Numbers<F32> >() : kernels_of<Numbers<Int8> >();
}

#endif

/// Absent where there is none.
template <int kWidth = kLanes>
PageLoop rounding_combine([[maybe_unused]] const kv::PageLayout& layout) {
#if defined(PACKDOT_AVX2) || defined(PACKDOT_AVX512)
  const PageFormat& format = layout.format;
  if (format.mode != PageMode::Affine || layout.rows % 2 != 0) return {};
  if (format.group % (4 * kWidth) == 0) {
    if (format.bits == 2) return PairLoop<2, kWidth>::combine();
    if (format.bits == 3) return PairLoop<3, kWidth>::combine();
    if (format.bits == 4) return PairLoop<4, kWidth>::combine();
  } else if constexpr (kWidth > 8) {
    return rounding_combine<kWidth / 2>(layout);
  }
#endif
  return {};
}

/// Turns [rows, groups] into [groups, kChunkRows], for a whole number of vectors of rows.
void transpose(const float* from, int rows, int groups, float* to) {
  for (int row = 0; row < rows; row += kLanes, from += groups * kLanes) {
    Floats parts[4];
    if (groups == 2) {
      hn::LoadInterleaved2(kF32, from, parts[0], parts[1]);
      for (int group = 0; group < 2; ++group) store(parts[group], to + group * kChunkRows + row);
    } else if (groups == 4) {
      hn::LoadInterleaved4(kF32, from, parts[0], parts[1], parts[2], parts[3]);
      for (int group = 0; group < 4; ++group) store(parts[group], to + group * kChunkRows + row);
    } else {
      for (int i = 0; i < kLanes; ++i) {
        for (int group = 0; group < groups; ++group)
          to[group * kChunkRows + row + i] = from[i * groups + group];
      }
    }
  }
}

bool is_plain_float(const PageFormat& format) {
  return format.mode == PageMode::Escape && format.escape != EscapeType::Int8;
}

}  // namespace

void PageLoop::operator()(const Chunk& chunk, Vectors in, Vectors out, int queries) const {
  for (int q = 0; q < queries; q += kQueriesAtOnce)
    functions[std::min(queries - q, kQueriesAtOnce) - 1](chunk, in.from(q), out.from(q));
}

PageReader::PageReader(const PageShape& shape, Workspace& workspace, bool may_round)
    : layout_(shape) {
  std::tie(dot_, combine_) = choose_kernels(layout_.format);
  if (const PageLoop quicker = rounding_combine(layout_); quicker && may_round) combine_ = quicker;
  const int64_t factors = dot_ ? layout_.groups * kChunkRows : 0;
  const int64_t basis = layout_.fixed_basis() ? layout_.format.rank * layout_.format.group : 0;
  scratch_ = workspace.own<float>(std::max<int64_t>(factors, layout_.padded_cols()) + kLanes);
  scales_ = workspace.own<float>(factors + kLanes);
  biases_ = workspace.own<float>(factors);
  basis_ = workspace.own<float>(basis);
  if (scratch_ == nullptr) return;  // the workspace is only being measured
  // These stay, in a format that stores none.
  std::fill_n(biases_, factors, 0.0F);
  if (basis > 0) kv::fixed_basis(layout_.format, std::span(basis_, basis));
}

std::string PageReader::description() const {
  const char* how = dot_                             ? "in registers"
                    : layout_.low_rank()             ? "by projected queries"
                    : is_plain_float(layout_.format) ? "row by row"
                    : kLanes == 1                    ? "by scalar code, slowly"
                                  : "by scalar code, slowly: a group is no whole number of vectors";
  return fmt::format("{} {}", name_of(layout_.format), how);
}

void PageReader::load_query(Row query, float scale, float* to) const {
  for (int64_t d = 0; d < channels() + kLanes; d += kLanes)
    store(d < query.size ? query.get(d) * splat(scale) : splat(0), to + d);
  restore(to);
}

void PageReader::restore(float* sum) const {
  if (layout_.format.mode == PageMode::Turbo3) {
    rotate(std::span(sum, channels()), layout_.format.group);
  }
}

void PageReader::score(const PageBytes& page, int tokens, Vectors queries, Vectors logits,
                       int count) const {
  if (layout_.format.per_channel) return combine(page, layout_.rows, queries, logits, count);
  if (!layout_.low_rank()) return dot(page, tokens, queries, logits, count);
  for (int64_t line = 0; line < layout_.bytes; line += kCacheLine) prefetch_page(page.next + line);
  for (int q = 0; q < count; ++q) score_low_rank(page, tokens, queries[q], logits[q]);
}

void PageReader::mix(const PageBytes& page, int tokens, Vectors weights, Vectors sums,
                     int count) const {
  if (layout_.format.per_channel) return dot(page, layout_.rows, weights, sums, count);
  combine(page, tokens, weights, sums, count);
}

void PageReader::dot(const PageBytes& page, int rows, Vectors in, Vectors out, int count) const {
  for (int row = 0; row < rows;) {
    if (dot_) {
      const Chunk chunk = chunk_at(page, row, rows);
      dot_(chunk, in, {out.data + row, out.stride}, count);
      row += chunk.rows;
    } else {
      const Row values = stored_row(page, row);
      for (int q = 0; q < count; ++q) out[q][row] += inner_product(values, in[q]);
      ++row;
    }
  }
}

void PageReader::combine(const PageBytes& page, int rows, Vectors in, Vectors out,
                         int count) const {
  for (int row = 0; row < rows;) {
    if (combine_) {
      const Chunk chunk = chunk_at(page, row, rows);
      combine_(chunk, {in.data + row, in.stride}, out, count);
      row += chunk.rows;
    } else {
      const Row values = stored_row(page, row);
      for (int64_t col = 0; col < values.size; col += kLanes) {
        const Floats value = values.get(col);
        for (int q = 0; q < count; ++q)
          store(hn::MulAdd(splat(in[q][row]), value, load(out[q] + col)), out[q] + col);
      }
      ++row;
    }
  }
}

void PageReader::score_low_rank(const PageBytes& page, int rows, const float* query,
                                float* logits) const {
  const kv::PageView view = {layout_, page.bytes, page.shared_basis};
  const int64_t size = layout_.format.group;
  const int64_t rank = layout_.format.rank;
  const int64_t width = layout_.groups * rank;
  float* const projected = scratch_;
  store(splat(0), projected + width);
  for (int segment = 0; layout_.segment_start(segment) < rows; ++segment) {
    float shift = 0;
    for (int64_t group = 0; group < layout_.groups; ++group) {
      const int64_t part = group * layout_.format.segments + segment;
      const float* const own = query + group * size;
      shift += inner_product(halves(view[Array::Mean], part * size, size), own);
      for (int64_t r = 0; r < rank; ++r) {
        const Row direction = layout_.fixed_basis()
                                  ? row_of(basis_ + r * size, size)
                                  : halves(view[Array::Basis], (part * rank + r) * size, size);
        projected[group * rank + r] = inner_product(direction, own);
      }
    }
    const int end = std::min(layout_.segment_start(segment + 1), rows);
    for (int row = layout_.segment_start(segment); row < end; ++row) {
      logits[row] +=
          shift + inner_product(halves(view[Array::Coeffs], row * width, width), projected);
    }
  }
}

Chunk PageReader::chunk_at(const PageBytes& page, int first, int rows) const {
  const PageFormat& format = layout_.format;
  const bool lut = format.mode == PageMode::Lut;
  const int segment = lut ? layout_.segment_of(first) : 0;
  const int count =
      std::min(kChunkRows, std::min(rows, lut ? layout_.segment_start(segment + 1) : rows) - first);
  if (layout_.has(Array::Scales)) {
    widen_factors(page, Array::Scales, first, count, scales_);
  } else {
    for (int row = 0; row < count; row += kLanes) {
      const Floats ones = hn::IfThenElseZero(hn::FirstN(kF32, count - row), splat(1));
      for (int group = 0; group < layout_.groups; ++group)
        store(ones, scales_ + group * kChunkRows + row);
    }
  }
  if (layout_.has(Array::Bias)) widen_factors(page, Array::Bias, first, count, biases_);
  if (format.symmetric) {
    const Floats lowest = splat(static_cast<float>(-layout_.zero_code()));
    for (int group = 0; group < layout_.groups; ++group) {
      for (int i = group * kChunkRows; i < group * kChunkRows + count; i += kLanes)
        store(load(scales_ + i) * lowest, biases_ + i);
    }
  }
  const int64_t table_bytes = lut ? 2 << format.bits : 0;
  const Array data = format.mode == PageMode::Escape ? Array::Escape : Array::Payload;
  return {.data = layout_.find(page.bytes, data) + first * layout_.row_stride(),
          .row_stride = layout_.row_stride(),
          .group_stride = layout_.group_stride(),
          .to_next_page = page.next - page.bytes,
          .rows = count,
          .groups = layout_.groups,
          .group = format.group,
          .scales = scales_,
          .biases = biases_,
          .tables = layout_.find(page.bytes, Array::Codebooks) + segment * table_bytes,
          .table_stride = format.segments * table_bytes};
}

void PageReader::widen_factors(const PageBytes& page, Array array, int first, int rows,
                               float* to) const {
  const int groups = layout_.groups;
  const Row factors = halves(layout_.find(page.bytes, array), first * groups, rows * groups);
  const auto padded_rows = static_cast<int>(round_up(rows, kLanes));
  float* const widened = groups == 1 ? to : scratch_;
  for (int i = 0; i < padded_rows * groups; i += kLanes) {
    prefetch_page(factors.at(i) + (page.next - page.bytes));
    store(i < factors.size ? factors.get(i) : splat(0), widened + i);
  }
  if (groups > 1) transpose(widened, padded_rows, groups, to);
}

Row PageReader::stored_row(const PageBytes& page, int row) const {
  if (is_plain_float(layout_.format)) {
    const std::byte* first = layout_.find(page.bytes, Array::Escape) + row * layout_.row_stride();
    return {const_cast<std::byte*>(first),
            layout_.format.escape == EscapeType::F16 ? DType::F16 : DType::F32, layout_.cols};
  }
  kv::decode_stored_row({layout_, page.bytes}, row, std::span(scratch_, layout_.padded_cols()));
  return row_of(scratch_, layout_.padded_cols());
}

PACKDOT_SIMD_END
