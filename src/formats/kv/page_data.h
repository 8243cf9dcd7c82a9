// What the handles of packdot/kv_page.h point to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "formats/kv/layout.h"
#include "formats/kv/statistics.h"
#include "packdot/kv_page.h"

namespace packdot {

struct SharedBasisData {
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;
};

struct KvPageData {
  /// Checks the header and the basis, and leaves the bytes zero.
  KvPageData(const PageHeader& given, const SharedBasis& shared);

  kv::PageView view() const;
  /// Those stored. Otherwise they are derived on first use, and kept.
  const kv::Statistics& statistics() const;

  uint64_t id;
  kv::PageLayout layout;
  PageHeader header;
  SharedBasis basis;
  std::vector<std::byte> bytes;
  kv::Statistics stored;  ///< may be empty

 private:
  mutable std::once_flag deriving_;
  mutable kv::Statistics derived_;
};

namespace kv {

/// Refuses anything but `rows` by `cols` finite numbers.
void check_matrix(std::string_view call, std::string_view name, std::span<const float> values,
                  int64_t rows, int64_t cols);

/// The number of rows in `values`, which must be finite and fill at least one.
int64_t checked_rows(std::string_view call, std::string_view name, std::span<const float> values,
                     int64_t cols);

void check_kind(PageKind kind, const PageFormat& format);

/// `header` with the rank of `basis`, if its format shares one.
PageHeader with_rank_of(const SharedBasis& basis, PageHeader header);

}  // namespace kv
}  // namespace packdot
