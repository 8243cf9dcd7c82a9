// The formats of compressed KV pages. docs/kv-formats.md defines their bytes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "packdot/export.h"

namespace packdot {

enum class PageMode : uint8_t {
  Affine,   ///< M0: integer codes, with a scale and a bias for each group
  Lut,      ///< M1: codes into tables that are fitted to the page
  Sketch,   ///< M2, for keys: coefficients in a low-rank basis for each segment of tokens
  Escape,   ///< M3: plain numbers
  Project,  ///< M4, for keys: a mean, and coefficients in a fixed or learned basis
  Turbo3,   ///< T3: 3-bit codes of Hadamard-rotated groups
};

enum class PayloadOrder : uint8_t { GroupMajor, TokenMajor };
enum class EscapeType : uint8_t { F16, F32, Int8 };
enum class ProjectBasis : uint8_t { Hadamard, Dct, Svd, SvdShared };

/// Each mode reads only the fields that name it. The default is the exact f16 page.
struct PageFormat {
  PageMode mode = PageMode::Escape;
  int bits = 4;            ///< Affine: 2, 3, 4 or 8. Lut: 2, 3 or 4
  int group = 32;          ///< all but Escape: channels in a group
  bool symmetric = false;  ///< Affine: no bias is stored
  /// Affine: the page is transposed first, so a group is a run of tokens in one channel. This suits
  /// keys, in which a few channels are far larger than the rest.
  bool per_channel = false;
  PayloadOrder order = PayloadOrder::GroupMajor;  ///< Affine, Lut, Turbo3
  EscapeType escape = EscapeType::F16;            ///< Escape
  ProjectBasis basis = ProjectBasis::Hadamard;    ///< Project
  int rank = 8;                                   ///< Sketch, Project; at most what the page allows
  int segments = 1;                               ///< Lut, Sketch; at most one for each token

  bool operator==(const PageFormat&) const = default;
};

/// All that is needed to read the bytes of a page: `tokens` keys or values of one head.
struct PageShape {
  PageFormat format;
  int tokens = 64;
  int head_size = 128;

  bool operator==(const PageShape&) const = default;
};

/// False for the low-rank modes, which are only for keys.
constexpr bool holds_values(const PageFormat& format) {
  return format.mode != PageMode::Sketch && format.mode != PageMode::Project;
}

/// A multiple of 16. Throws if no such page is possible.
PACKDOT_API int64_t page_bytes(const PageShape& shape);

/// Reads a name such as "affine4", "M0/4", "turbo3", "f16" or "affine4:g64:per-channel", in any
/// letter case.
PACKDOT_API PageFormat parse_page_format(std::string_view name);
/// The shortest name that parse_page_format reads as an equivalent format.
PACKDOT_API std::string name_of(const PageFormat& format);

}  // namespace packdot
