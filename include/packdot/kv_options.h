// How a language model keeps its KV cache. docs/kv-cache.md helps to choose.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "packdot/export.h"
#include "packdot/kv_format.h"

namespace packdot {

struct LayerFormats {
  int layer = 0;
  PageFormat keys;
  PageFormat values;
  std::optional<int> kv_head;  ///< for that head alone, in place of its layer's formats
};

/// Limits each token's attention to the pages whose keys are likeliest to matter.
struct Shortlist {
  int pages = 0;      ///< how many to choose, besides those below; 0: attend to every page
  int sink = 256;     ///< the first tokens, which are always seen
  int recent = 1024;  ///< the latest tokens, which are always seen
};

/// A page of 64 tokens is compressed when it fills. Counts of tokens are rounded up to whole pages.
struct KvOptions {
  PageFormat keys;
  PageFormat values;
  int window = 0;  ///< recent tokens that are read as f16, besides the page being filled
  int sink = 0;    ///< first tokens that stay f16
  std::vector<LayerFormats> layers;  ///< those that differ from the rest
  Shortlist shortlist;
  /// In place of a shortlist: keeps an FP4 index of the keys, by which each token picks this many
  /// blocks of 128 to attend to, besides the first and its own. 0: no index.
  int sparse = 0;
  /// For a model with an index of its own, such as MiniMax-M3: keeps that in FP4 instead of f16.
  bool fp4_index = false;
};

/// Those of a layer, or of one of its heads.
PACKDOT_API LayerFormats formats_of(const KvOptions& options, int layer,
                                    std::optional<int> kv_head = {});

/// "compact", or the name of a page format for both keys and values, in any letter case.
PACKDOT_API KvOptions kv_preset(std::string_view name);

}  // namespace packdot
