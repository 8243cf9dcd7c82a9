#include "capi/handles.h"
#include "packdot/kv_cache.h"
#include "packdot/kv_policy.h"

using namespace packdot;
using namespace packdot::capi;

struct packdot_cache {
  KvCache value;
};

KvOptions packdot::capi::kv_options_of(const packdot_kv_options* given) {
  const packdot_kv_options kv = read_optional(given, "options.kv");
  KvOptions options = open_kv_options(or_default(kv.preset, "f16"));
  if (kv.keys != nullptr) options.keys = parse_page_format(kv.keys);
  if (kv.values != nullptr) options.values = parse_page_format(kv.values);
  if (kv.window != nullptr) options.window = *kv.window;
  if (kv.sink != nullptr) options.sink = *kv.sink;
  options.shortlist.pages = kv.shortlist;
  options.sparse = kv.sparse;
  options.fp4_index = kv.fp4_index != 0;
  return options;
}

packdot_status packdot_cache_new(packdot_device* device, const packdot_cache_options* options,
                                 packdot_cache** cache) {
  return created(cache, [&] {
    constexpr KvCacheShape kUsual;
    const packdot_cache_options given = read(options, "options");
    return KvCache(
        deref(device, "device").value,
        {given.layers, given.heads, given.kv_heads, given.head_size,
         or_default(given.context, kUsual.context), or_default(given.sequences, kUsual.sequences),
         or_default(given.batch_tokens, kUsual.batch_tokens)},
        kv_options_of(given.kv));
  });
}

packdot_status packdot_cache_advance(packdot_cache* cache, const int32_t* counts, size_t sequences,
                                     void* stream) {
  return guarded(
      [&] { deref(cache, "cache").value.advance(span_of(counts, sequences, "counts"), stream); });
}

packdot_status packdot_cache_attend(packdot_cache* cache, const packdot_cache_op* op,
                                    const packdot_launch* launch) {
  return guarded([&] {
    KvCache& own = deref(cache, "cache").value;
    const packdot_cache_op given = read(op, "op");
    const KvLayerPass pass = {given.layer,        tensor_of(given.q), tensor_of(given.k),
                              tensor_of(given.v), tensor_of(given.y), given.scale};
    launch_with(
        launch, [&] { return own.workspace_bytes(pass); },
        [&](const Launch& where) { own.attend(pass, where); });
  });
}

packdot_status packdot_cache_length(const packdot_cache* cache, int32_t sequence, int64_t* length) {
  return guarded([&] { deref(length, "length") = deref(cache, "cache").value.length(sequence); });
}

packdot_status packdot_cache_bytes(const packdot_cache* cache, size_t* bytes) {
  return guarded([&] { deref(bytes, "bytes") = deref(cache, "cache").value.bytes_in_use(); });
}

packdot_status packdot_cache_truncate(packdot_cache* cache, int32_t sequence, int64_t length) {
  return guarded([&] { deref(cache, "cache").value.truncate(sequence, length); });
}

packdot_status packdot_cache_reorder(packdot_cache* cache, const int32_t* sources, size_t sequences,
                                     void* stream) {
  return guarded(
      [&] { deref(cache, "cache").value.reorder(span_of(sources, sequences, "sources"), stream); });
}

void packdot_cache_free(packdot_cache* cache) { delete cache; }
