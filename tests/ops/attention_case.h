// A ragged batch for Attention, and the error that rounding may cause in it.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "core/check.h"
#include "core/math.h"
#include "ops/harness.h"
#include "ops/op.h"
#include "ops/ragged_case.h"

namespace packdot {

inline constexpr int32_t kLargestIndex = std::numeric_limits<int32_t>::max();

struct Span {
  int queries;
  int length;
};

struct AttentionCase {
  std::vector<Span> sequences;
  int heads = 4;
  int kv_heads = 2;
  int size = 64;
  int page_tokens = 64;
  int padding = 0;
  DType in = DType::F32;
  DType out = DType::F32;
  Placing placing = Placing::Packed;
  bool lse = true;
  bool causal = true;
  float scale = 0;
  double q_size = 3;  ///< 3 gives scores a deviation of 1
  bool bad_pages = false;
  int table_pages = 0;  ///< 0: two more than the longest sequence needs
  /// If given, most pages also have a compressed copy, and some have only that.
  std::string key_format;
  std::string value_format = key_format;
  int exact_pages = 0;
  int selected = 0;  ///< the length of each list of blocks; 0: no lists
  bool list_per_head = false;
  int block_pages = 1;
  bool ragged = false;
  std::vector<int32_t> offsets;
  DType cache_type = DType::F16;  ///< U8 for a coding
  KvCoding coding = KvCoding::Float;
  uint64_t seed = 0;
  int window = 0;
  bool sinks = false;  ///< in place of the lse
  bool mask = false;
  bool latent = false;            ///< the values are the keys
  std::string_view cuda_refusal;  ///< as in Refusals

  Refusals refusals() const {
    if (mask) return {cuda_refusal, "WebGPU has no kernel that takes a mask"};
    return {cuda_refusal, size > 512 ? "WebGPU takes heads of up to 512" : ""};
  }
};

/// A case's operands. Pages are shuffled, and every cache row without a token is NaN.
struct Batch {
  explicit Batch(const AttentionCase& test) : test(test) {
    Random random(test.seed + test.size + test.sequences.size());
    int64_t pages = 1;
    int64_t longest = 0;
    std::vector<int32_t> row_starts = {0};
    std::vector<int32_t> key_counts;
    for (const Span& span : test.sequences) {
      const int64_t used = ceil_div(std::max(span.length, 0), test.page_tokens);
      pages += used;
      longest = std::max(longest, used);
      row_starts.push_back(row_starts.back() + span.queries);
      key_counts.push_back(span.length);
    }
    starts = Array::indices(row_starts);
    lengths = Array::indices(key_counts);
    q = Array::random(random, test.in, row_starts.back() + test.padding, test.heads * test.size,
                      -test.q_size, test.q_size);
    std::fill(q.values.begin() + row_starts.back() * q.cols, q.values.end(), NAN);
    keys = values = Array::poison(test.cache_type, pages * test.kv_heads * test.page_tokens,
                                  test.coding == KvCoding::Nvfp4 ? test.size / 2 : test.size);
    if (test.coding == KvCoding::Nvfp4) {
      key_scales = value_scales = Array::poison(DType::U8, keys.rows, test.size / 16);
    }
    table = Array::poison(DType::I32, lengths.cols,
                          test.table_pages > 0 ? test.table_pages : longest + 2);
    fill_pages(random, pages);
    if (!test.key_format.empty()) compress(random, pages);
    if (test.selected > 0) select(random);
    if (test.sinks) draw_sinks(random);
    if (test.mask) draw_mask(random);
  }

  Attention stage_on(Stage& stage, const Tolerance& y_bound, const Tolerance& lse_bound) const {
    const Array lse =
        test.lse && !test.sinks ? Array::poison(DType::F32, q.rows, test.heads) : Array{};
    Attention op = {
        .q = stage.in(q, test.placing),
        .cache = {stage.in(keys), stage.in(values), test.kv_heads, test.page_tokens, test.coding,
                  stage.in(key_scales), stage.in(value_scales)},
        .page_table = stage.in(table, test.placing),
        .query_starts = stage.in(starts, test.placing),
        .lengths = stage.in(lengths, test.placing),
        .y = stage.out(Array::poison(test.out, q.rows, q.cols), test.placing, y_bound),
        .lse = stage.out(lse, test.placing, lse_bound),
        .scale = test.scale,
        .causal = test.causal,
        .packed = {stage.in(packed_keys), stage.in(packed_values), key_format, value_format},
        .packed_table = stage.in(packed_table, test.placing),
        .exact_pages = test.exact_pages,
        .selected = stage.in(selected, test.placing),
        .list_per_head = test.list_per_head,
        .block_pages = test.block_pages,
        .query_offsets = stage.in(Array::indices(test.offsets)),
        .window = test.window,
        .sinks = stage.in(sinks, test.placing),
        .mask = stage.in(mask, test.placing)};
    if (test.latent) op.cache.values = op.cache.keys;
    if (test.coding != KvCoding::Float) {
      // These keep keys and values within ±1.
      op.cache.key_tensor_scale = test.coding == KvCoding::E4m3 ? 0.3F : 0.05F;
      op.cache.value_tensor_scale = op.cache.key_tensor_scale / 2;
    }
    if (test.ragged) {
      op.ragged = ragged_pages(stage, table, lengths);
      op.packed_table = stage.in(flattened(packed_table));
      op.page_table = op.lengths = {};
    }
    return op;
  }

  AttentionCase test;
  Array q, keys, values, key_scales, value_scales, table, starts, lengths;
  PageFormat key_format, value_format;
  Array packed_keys, packed_values, packed_table, selected, sinks, mask;

 private:
  /// Most are near the lse of some query. The others weigh nothing, or overflow exp.
  void draw_sinks(Random& random) {
    sinks = Array::of(DType::F32, 1, test.heads, [&](int64_t, int64_t head) {
      return head % 7 == 5 ? -1e4 : head % 7 == 6 ? 200 : uniform(random, 1, 7);
    });
  }

  /// Tokens take turns at these. Bits beyond the last key are set like any others.
  void draw_mask(Random& random) {
    const int64_t words = key_mask_words(table.cols * test.page_tokens);
    mask = Array::of(DType::I32, q.rows, words, [&](int64_t m, int64_t word) {
      const uint64_t bits = random(), all = ~uint64_t{0};
      const uint64_t kinds[] = {
          (word / 4 + m) % 3 == 1 ? 0 : bits,  // whole pages are hidden
          bits,
          random() % 2 * (uint64_t{0xF} << bits % 8 * 4),  // a few blocks, as an index leaves
          word < 2 ? 0 : all,                              // the softmax starts with no key
          all,
          0,
          word == 0 ? 1U : 0U};
      return static_cast<int32_t>(kinds[m % 7]);
    });
  }

  /// The copies hold other values, so that reading the wrong one shows.
  void compress(Random& random, int64_t pages) {
    key_format = parse_page_format(test.key_format);
    value_format = parse_page_format(test.value_format);
    const int64_t rows = pages * test.kv_heads;
    packed_keys = random_pages(random, {key_format, test.page_tokens, test.size}, rows);
    packed_values = random_pages(random, {value_format, test.page_tokens, test.size}, rows);
    packed_table = Array::of(DType::I32, table.rows, table.cols, [&](int64_t s, int64_t i) {
      const int64_t outside[] = {-1, pages, kLargestIndex};
      return (s + i) % 5 == 4 ? outside[i % 3] : static_cast<int64_t>(random() % pages);
    });
    for (double& page : table.values) page = random() % 4 == 0 ? -1 : page;
  }

  /// In any order, and with places before and beyond the sequence.
  void select(Random& random) {
    selected = Array::poison(DType::I32, q.rows,
                             (test.list_per_head ? test.heads : test.kv_heads) * test.selected);
    std::vector<double> places(std::max<int64_t>(table.cols / test.block_pages + 2, test.selected));
    std::iota(places.begin(), places.end(), -1);
    places.back() = kLargestIndex;
    for (auto list = selected.values.begin(); list != selected.values.end();
         list += test.selected) {
      std::ranges::shuffle(places, random);
      std::copy_n(places.begin(), test.selected, list);
    }
  }

  void fill_pages(Random& random, int64_t pages) {
    std::vector<int64_t> unused(pages);
    std::iota(unused.begin(), unused.end(), 0);
    for (int64_t i = 1; i < pages; ++i) std::swap(unused[i], unused[random() % (i + 1)]);
    const int64_t outside[] = {-1, pages, kLargestIndex, -kLargestIndex};
    for (int64_t s = 0; s < table.rows; ++s) {
      for (int64_t i = 0; i < table.cols; ++i) {
        const int64_t tokens = test.sequences[s].length - i * test.page_tokens;
        const bool left =
            test.window > 0 &&
            tokens - test.sequences[s].queries - test.page_tokens >= int64_t{test.window} - 1;
        if (tokens <= 0 || left) {
          // Past the end, or before every window: the one page that is all NaN, or no page.
          table.at(s, i) = static_cast<double>(i % 2 == 0 ? unused.front() : outside[s % 4]);
        } else if (test.bad_pages && (s + i) % 3 == 0) {
          table.at(s, i) = static_cast<double>(outside[(s + i) % 4]);
        } else {
          table.at(s, i) = static_cast<double>(unused.back());
          fill_page(random, unused.back(), std::min<int64_t>(tokens, test.page_tokens));
          unused.pop_back();
        }
      }
    }
  }

  void fill_page(Random& random, int64_t page, int64_t tokens) {
    for (int64_t head = 0; head < test.kv_heads; ++head) {
      const int64_t first = (page * test.kv_heads + head) * test.page_tokens;
      const auto fill = [&](Array& array, const Array& rows) {
        std::ranges::copy(rows.values, array.values.begin() + first * array.cols);
      };
      // Of either sign and up to 3, subnormals included.
      const auto e4m3 = [&](int64_t, int64_t) { return random() % 0x45 + random() % 2 * 0x80; };
      for (const auto& [rows, scales] : {std::pair(&keys, &key_scales), {&values, &value_scales}}) {
        if (test.coding == KvCoding::Float) {
          fill(*rows, Array::random(random, rows->type, tokens, test.size));
        } else if (test.coding == KvCoding::E4m3) {
          fill(*rows, Array::of(DType::U8, tokens, test.size, e4m3));
        } else {
          fill(*rows, Array::random(random, DType::U8, tokens, rows->cols, 0, 256));
          fill(*scales, Array::of(DType::U8, tokens, scales->cols, e4m3));
        }
      }
    }
  }
};

/// How far rounding can move each head's results, given keys and values within ±1.
class Bounds {
 public:
  Bounds(const Batch& batch, Precision precision) : size_(batch.test.size) {
    const AttentionCase& test = batch.test;
    const float scale = test.scale != 0 ? test.scale : 1 / std::sqrt(static_cast<float>(size_));
    // With q = 0 every probability is exactly 1, and the lse counts the keys.
    const bool rounds = precision.half_operands && test.q_size > 0;
    const auto narrow = [](const PageFormat& format) {
      return format.mode == PageMode::Affine && format.bits <= 4;
    };
    // A factor is off by 2^-16 of the largest, about twice the usual one, and meets up to 2.
    const bool rounds_factors =
        precision.int16_page_factors && (narrow(batch.key_format) || narrow(batch.value_format));
    const DType operands = test.cache_type == DType::BF16 ? DType::BF16 : DType::F16;
    const double noise = kSigmas * (rounds           ? rounding_noise(operands)
                                    : rounds_factors ? 0x1p-14 / std::sqrt(3.0)
                                                     : 0x1p-19);
    lse_ = Array::of(DType::F32, batch.q.rows, test.heads, [&](int64_t m, int64_t head) {
      double energy = 0;
      for (int64_t d = 0; d < size_; ++d) energy += std::pow(batch.q.at(m, head * size_ + d), 2);
      return noise * (1 + std::abs(scale) * std::sqrt(energy));
    });

    // Errors in the probabilities p average out as √Σp², and ln Σp² = lse(2·scale) - 2·lse(scale).
    Stage stage(reference_device());
    Attention op = batch.stage_on(stage, {}, {});
    op.lse = stage.out(lse_);
    op.sinks = {};  // they only lower every p
    const auto lse_at = [&](float factor) {
      op.scale = factor;
      reference_device().run(op);
      return stage.read(op.lse);
    };
    const Array once = lse_at(scale);
    const Array twice = lse_at(2 * scale);
    y_ = Array::of(DType::F32, lse_.rows, lse_.cols, [&](int64_t m, int64_t head) {
      if (std::isinf(once.at(m, head))) return 0.0;
      return lse_.at(m, head) * std::exp(twice.at(m, head) / 2 - once.at(m, head));
    });
  }

  Tolerance y() const {
    return [this](int64_t m, int64_t col) { return y_.at(m, col / size_); };
  }
  Tolerance lse() const {
    return [this](int64_t m, int64_t head) { return lse_.at(m, head); };
  }

 private:
  int64_t size_;
  Array lse_, y_;
};

inline void expect_attention(const Device& device, const AttentionCase& test) {
  std::string spans;
  for (const Span& span : test.sequences) spans += fmt::format(" {}/{}", span.queries, span.length);
  SCOPED_TRACE(fmt::format("{} heads on {} of size {}, pages of {}, causal {}, queries/keys{}",
                           test.heads, test.kv_heads, test.size, test.page_tokens, test.causal,
                           spans));
  SCOPED_TRACE(fmt::format("formats '{}' and '{}', {} exact pages, lists of {}, window {}",
                           test.key_format, test.value_format, test.exact_pages, test.selected,
                           test.window));
  const Batch batch(test);
  const Bounds bounds(batch, Precision::of(device));
  const auto build = [&](Stage& stage) -> std::vector<Op> {
    return {batch.stage_on(stage, bounds.y(), bounds.lse())};
  };
  expect_matches_reference(device, build, test.refusals());
}

inline const std::vector<Span> kDecode = {{1, 1}, {1, 64}, {1, 65}, {1, 200}};
inline const std::vector<Span> kRagged = {{1, 130}, {37, 37}, {0, 20}, {3, 64},
                                          {0, 0},   {18, 83}, {1, 1}};

}  // namespace packdot
