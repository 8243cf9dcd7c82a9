#include "formats/kv/layout.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "core/math.h"

namespace packdot {
namespace kv {
namespace {

void check_range(std::string_view name, int value, int most) {
  check(value >= 1 && value <= most, "the {} of a KV page must be 1 to {}, not {}", name, most,
        value);
}

template <class Enum>
void check_known(std::string_view name, Enum value, Enum last) {
  check(value <= last, "a KV page has the unknown {} {}", name, static_cast<int>(value));
}

void check_shape(const PageShape& shape) {
  const PageFormat& format = shape.format;
  check_range("token count", shape.tokens, kMostPageTokens);
  check_range("head size", shape.head_size, kMostPageChannels);
  check_range("group size", format.group, kMostPageChannels);
  check(format.rank >= 1, "the rank of a KV page must be at least 1, not {}", format.rank);
  check(format.segments >= 1, "a KV page needs at least 1 segment, not {}", format.segments);
  check_known("mode", format.mode, PageMode::Turbo3);
  check_known("payload order", format.order, PayloadOrder::TokenMajor);
  check_known("escape type", format.escape, EscapeType::Int8);
  check_known("basis", format.basis, ProjectBasis::SvdShared);
  const bool narrow = format.bits >= 2 && format.bits <= 4;
  check(format.mode != PageMode::Affine || narrow || format.bits == 8,
        "an affine page has 2, 3, 4 or 8 bits, not {}", format.bits);
  check(format.mode != PageMode::Lut || narrow, "a lut page has 2, 3 or 4 bits, not {}",
        format.bits);
}

PageFormat settled(const PageShape& shape) {
  check_shape(shape);
  const PageFormat& given = shape.format;
  PageFormat format = {.mode = given.mode, .group = given.group};
  const int segments = std::min(given.segments, shape.tokens);
  const int learned_rank = std::min({given.rank, given.group, shape.tokens});
  switch (given.mode) {
    case PageMode::Affine:
      format.bits = given.bits;
      format.order = given.order;
      format.symmetric = given.symmetric;
      format.per_channel = given.per_channel;
      break;
    case PageMode::Lut:
      format.bits = given.bits;
      format.order = given.order;
      format.segments = segments;
      break;
    case PageMode::Turbo3:
      format.bits = 3;
      format.order = given.order;
      break;
    case PageMode::Escape:
      format.group = shape.head_size;
      format.escape = given.escape;
      break;
    case PageMode::Sketch:
      format.rank = learned_rank;
      format.segments = segments;
      break;
    case PageMode::Project:
      format.basis = given.basis;
      // A shared basis comes from other tokens, and a fixed one leaves out its constant row.
      format.rank = given.basis == ProjectBasis::Svd ? learned_rank
                    : given.basis == ProjectBasis::SvdShared
                        ? std::min(given.rank, given.group)
                        : std::clamp(given.group - 1, 1, given.rank);
      break;
  }
  return format;
}

}  // namespace

PageLayout::PageLayout(const PageShape& shape)
    : format(settled(shape)),
      tokens(shape.tokens),
      head_size(shape.head_size),
      rows(format.per_channel ? head_size : tokens),
      cols(format.per_channel ? tokens : head_size),
      groups(static_cast<int>(ceil_div(cols, format.group))) {
  const PageMode mode = format.mode;
  const int64_t group = format.group;
  check((mode != PageMode::Turbo3 && !fixed_basis()) || std::has_single_bit<uint64_t>(group),
        "{} needs a group size that is a power of two, not {}",
        fixed_basis() ? "a fixed basis" : "turbo3", group);
  check(!fixed_basis() || group > 1, "a fixed basis needs a group size of at least 2");

  const auto set = [&](Array array, int64_t size) { sizes[static_cast<int>(array)] = size; };
  const int64_t cells = int64_t{rows} * groups;
  const int64_t parts = int64_t{groups} * format.segments;
  if (mode == PageMode::Escape) {
    set(Array::Escape, rows * row_stride());
    if (format.escape == EscapeType::Int8) set(Array::Scales, 2 * cells);
  } else if (low_rank()) {
    set(Array::Coeffs, 2 * cells * format.rank);
    if (!fixed_basis() && !shares_basis()) set(Array::Basis, 2 * parts * format.rank * group);
    set(Array::Mean, 2 * parts * group);
  } else {
    words = static_cast<int>(ceil_div(group * format.bits, 32));
    set(Array::Payload, 4 * cells * words);
    if (mode != PageMode::Lut) set(Array::Scales, 2 * cells);
    if (mode == PageMode::Affine && !format.symmetric) set(Array::Bias, 2 * cells);
    if (mode != PageMode::Affine) {
      set(Array::Codebooks, (mode == PageMode::Lut ? parts : 1) * (2 << format.bits));
    }
  }
  for (int array = 0; array < kArrays; ++array) {
    offsets[array] = bytes;
    bytes += round_up(sizes[array], 16);
  }
}

}  // namespace kv

int64_t page_bytes(const PageShape& shape) { return kv::PageLayout(shape).bytes; }

}  // namespace packdot
