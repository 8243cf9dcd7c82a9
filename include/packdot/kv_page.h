// Compressed KV pages in host memory. docs/kv-formats.md defines their arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "packdot/export.h"
#include "packdot/kv_format.h"

namespace packdot {

struct KvPageData;
struct SharedBasisData;

enum class PageKind : uint8_t { Key, Value };

/// How much error a layer or head tolerates, from none to the most.
enum class SensitivityTier : uint8_t { Exact, Strict, Balanced, Aggressive };

/// Notes on why a page has its format. They affect no result.
struct PageLabels {
  std::string policy_id = "exact_baseline";
  SensitivityTier tier = SensitivityTier::Exact;
  std::string fallback_reason;
  std::string age_bucket = "aged";

  bool operator==(const PageLabels&) const = default;
};

struct PageHeader {
  PageShape shape;
  PageKind kind = PageKind::Key;
  int64_t token_start = 0;  ///< the position of the first token in its sequence
  int layer = 0;
  int kv_head = 0;
  PageLabels labels;

  bool operator==(const PageHeader&) const = default;
};

/// A row-major, little-endian array, not owned.
struct PageArray {
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;
};
/// By name: "payload", "scales", "stat_min" and so on.
using PageArrays = std::map<std::string, PageArray>;

/// The basis of ProjectBasis::SvdShared pages. Copies share it, as do the pages that use it.
class PACKDOT_API SharedBasis {
 public:
  SharedBasis() = default;
  explicit SharedBasis(std::shared_ptr<const SharedBasisData> data) : data_(std::move(data)) {}

  /// Fits `keys`, [any, shape.head_size], as they would be cut into pages of this shape.
  static SharedBasis fit(const PageShape& shape, std::span<const float> keys);
  /// Copies and checks what array() gave.
  static SharedBasis from_array(const PageArray& array);

  explicit operator bool() const { return data_ != nullptr; }
  bool operator==(const SharedBasis&) const = default;  ///< identity, not contents
  /// f16 [groups, rank, group].
  PageArray array() const;

 private:
  std::shared_ptr<const SharedBasisData> data_;
};

/// Each mode reads only the fields that name it.
struct PageEncodeOptions {
  bool statistics = false;  ///< keep PageStatistics of the original values, for shortlisting

  int refine_steps = 6;  ///< Lut
  bool tanh = false;     ///< Lut: fit the levels to values squashed by tanh
  float tanh_strength = 2;
  /// Lut: give an affine page of the same width if the mean error, relative to the page's RMS, or
  /// the 95th percentile of the tokens' relative errors is above its limit.
  bool fallback = true;
  float error_limit = 0.35F;
  float token_error_limit = 1e6F;

  bool center = false;  ///< Sketch: store each segment's mean
  /// Sketch: use fewer segments than the format's, unless more cut the error by this share.
  bool adaptive_segments = false;
  float min_improvement = 0.1F;

  SharedBasis basis;       ///< Project with SvdShared; it sets the rank. If absent, one is fitted
  bool unit_gain = false;  ///< Turbo3: reproduce DotCache's pages, which have far more error
};

struct PageStatistics {
  std::vector<float> min;  ///< [head_size], as are `max` and `mean`
  std::vector<float> max;
  std::vector<float> mean;
  std::vector<float> sketch;  ///< [min(4, tokens), head_size]: the means of runs of tokens
};

/// The keys or values of consecutive tokens in one head. It never changes, so any thread may read
/// it. Copies share its memory and its identity, and views of it last as long as any copy.
class PACKDOT_API KvPage {
 public:
  /// Compresses `values`, [tokens, head_size]. Refuses a value that is not finite or that would
  /// overflow a stored f16.
  static KvPage encode(const PageHeader& header, std::span<const float> values,
                       const PageEncodeOptions& options = {});
  /// Copies and checks what arrays() gave. Their shapes set the rank and the segment count. With
  /// `basis`, the page shares that one and needs no "basis" array.
  static KvPage from_arrays(const PageHeader& header, const PageArrays& arrays,
                            const SharedBasis& basis = {});
  /// Copies and checks what bytes() gave, or a page that KvCompress wrote.
  static KvPage from_bytes(const PageHeader& header, std::span<const std::byte> bytes,
                           const SharedBasis& basis = {});

  // Without moves, no page is ever empty.
  KvPage(const KvPage&) = default;
  KvPage& operator=(const KvPage&) = default;

  /// Unique in the process, and never used again.
  uint64_t id() const;
  /// Has the format that the page got, with defaults in the fields that its mode ignores.
  const PageHeader& header() const;
  int tokens() const { return header().shape.tokens; }
  int head_size() const { return header().shape.head_size; }

  /// What a device reads: page_bytes() of them, without statistics or a shared basis.
  std::span<const std::byte> bytes() const;
  PageArrays arrays() const;
  const SharedBasis& shared_basis() const;

  /// [tokens, head_size]. Attention does not need it.
  std::vector<float> decode() const;
  /// Those stored, or else those of the decoded values.
  PageStatistics statistics() const;

  /// For the library's own use.
  const std::shared_ptr<const KvPageData>& data() const { return data_; }

 private:
  explicit KvPage(std::shared_ptr<const KvPageData> data) : data_(std::move(data)) {}

  std::shared_ptr<const KvPageData> data_;
};

/// Packs each run of `group` codes, of 1 to 8 bits, into words of its own, lowest bits first.
PACKDOT_API std::vector<uint32_t> pack_codes(std::span<const uint8_t> codes, int bits, int group);
PACKDOT_API std::vector<uint8_t> unpack_codes(std::span<const uint32_t> words, int bits, int group);

/// What a PagePolicy looks at.
struct PageMeasures {
  float peak = 0;           ///< the largest magnitude
  float outlier_share = 0;  ///< of values whose magnitude is at least 6 and at least 3 RMS
  float channel_range = 0;  ///< the mean over channels of max - min
};

/// `values` are [any, head_size].
PACKDOT_API PageMeasures measure_page(std::span<const float> values, int head_size);

struct PageRule {
  SensitivityTier tier = SensitivityTier::Exact;
  /// What the Exact tier always gives. The others choose the mode and the bits, and keep the rest.
  PageFormat format;
};

struct PageOverride {
  PageKind kind = PageKind::Key;
  int layer = 0;
  std::optional<int> kv_head;  ///< absent for the whole layer
  PageRule rule;
};

/// Chooses a format for each page from its place, its age and its values.
struct PACKDOT_API PagePolicy {
  PageRule keys;
  PageRule values;
  /// One for a head beats one for its layer. Otherwise the last that matches wins.
  std::vector<PageOverride> overrides;
  int64_t recent_tokens = 128;  ///< a younger page is an Escape page, except in the Exact tier
  bool project_keys = false;    ///< choose Project in the place of Sketch

  /// `header` with the format and labels for `page`, [tokens, head_size], whose age is in tokens.
  PageHeader choose(const PageHeader& header, std::span<const float> page, int64_t age) const;
};

}  // namespace packdot
