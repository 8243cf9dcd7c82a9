/* The C API, for C99 and newer. docs/c.md introduces it, and ops.h defines what each op computes.
 *
 * - A call returns a status. After a failure, packdot_last_error() names the cause, and a handle
 *   that the call was to make is null.
 * - Handles are freed in any order. Freeing null does nothing.
 * - A struct that begins with `size` can grow. Start from zeros, which are the defaults, and set
 *   `size` to its sizeof. A null pointer to options stands for the defaults too.
 * - Text is UTF-8. Names of formats, presets and devices are those of the command.
 */
#ifndef PACKDOT_PACKDOT_H
#define PACKDOT_PACKDOT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "packdot/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum packdot_status {
  PACKDOT_OK = 0,
  PACKDOT_ERROR = 1,            /* bad input, or a file or device that failed */
  PACKDOT_INVALID_ARGUMENT = 2, /* a null pointer, a wrong `size` or an unknown constant */
  PACKDOT_OUT_OF_MEMORY = 3,
  PACKDOT_TOO_SMALL = 4, /* the result does not fit; the count that it needs has been written */
  PACKDOT_QUEUE_FULL = 5
} packdot_status;

/* The message of this thread's latest failure, which lasts until its next. */
PACKDOT_API const char* packdot_last_error(void);
/* `handler` gets this thread's warnings, one line each. With null they go to stderr. */
PACKDOT_API void packdot_set_warning_handler(void (*handler)(const char* message, void* user),
                                             void* user);
/* As in "0.1.0". */
PACKDOT_API const char* packdot_version(void);

enum { PACKDOT_F32, PACKDOT_F16, PACKDOT_BF16, PACKDOT_I32, PACKDOT_U8 };

/* A row-major matrix that is not owned. All zeros stand for an absent operand. It never grows. */
typedef struct packdot_tensor {
  void* data;
  int32_t type;
  int64_t rows;
  int64_t cols;
  int64_t stride; /* elements from one row to the next; 0 stands for cols */
  int64_t offset; /* bytes from `data` to the first element */
} packdot_tensor;

/* Formats: packed weights in host memory */

typedef struct packdot_packed packdot_packed;

/* A matrix as a file stores it; docs/formats.md has the layouts. */
typedef struct packdot_arrays {
  size_t size;
  const char* format;
  int64_t rows;
  int64_t cols;
  const void* data;
  size_t data_bytes;
  const void* scales; /* of groups or of rows */
  size_t scale_bytes;
  const void* zeros; /* zero points, which are optional, or biases */
  size_t zero_bytes;
  int32_t group;      /* of the formats that have groups */
  int32_t scale_bits; /* 16, or 32 for f32; 0 stands for 16 */
  int32_t zero_bits;  /* q4_zp: 4, or 16 or 32 for floats; 0 stands for 4 */
  float multiplier;   /* of every weight; 0 stands for 1 */
  bool bf16_scales;   /* whether scales and biases of 16 bits are bf16, not f16 */
  uint8_t reserved[7];
} packdot_arrays;

typedef struct packdot_quantize_options {
  size_t size;
  int32_t group;   /* for q4_zp and q4_zp_t; 0 stands for 32 */
  int32_t threads; /* 0: every core */
} packdot_quantize_options;

/* The names of the formats that packdot_quantize takes, from index 0, and then null. */
PACKDOT_API const char* packdot_format_name(size_t index);
PACKDOT_API packdot_status packdot_quantize(const float* values, int64_t rows, int64_t cols,
                                            const char* format,
                                            const packdot_quantize_options* options,
                                            packdot_packed** packed);
/* `count` is rows times cols. */
PACKDOT_API packdot_status packdot_dequantize(const packdot_packed* packed, float* values,
                                              size_t count);
/* Does not copy the arrays, which must outlive the result and its slices. */
PACKDOT_API packdot_status packdot_packed_view(const packdot_arrays* arrays,
                                               packdot_packed** packed);
/* Set arrays->size first. The pointers last as long as `packed`. */
PACKDOT_API packdot_status packdot_packed_arrays(const packdot_packed* packed,
                                                 packdot_arrays* arrays);
/* These two lose nothing. Columns are cut between blocks. */
PACKDOT_API packdot_status packdot_packed_rows(const packdot_packed* packed, int64_t first,
                                               int64_t count, packdot_packed** slice);
PACKDOT_API packdot_status packdot_packed_cols(const packdot_packed* packed, int64_t first,
                                               int64_t count, packdot_packed** slice);
PACKDOT_API void packdot_packed_free(packdot_packed* packed);

typedef struct packdot_checkpoint packdot_checkpoint;

/* Opens a GGUF file or a Hugging Face folder. Unless `type` is null, its matrices are quantised to
 * that as they are read. */
PACKDOT_API packdot_status packdot_checkpoint_open(const char* path, const char* type,
                                                   packdot_checkpoint** checkpoint);

typedef struct packdot_lora {
  const char* path; /* a PEFT folder or a GGUF adapter */
  const char* name; /* by which sequences and requests pick it; null: that of its file or folder */
  float scale;      /* 0 stands for 1 */
  uint8_t reserved[4];
} packdot_lora;

typedef struct packdot_checkpoint_options {
  size_t size;
  const char* type;
  const char* tokenizer; /* in place of its own: a tokenizer.json, its folder, or a GGUF file */
  bool pure;             /* gives every matrix the one type, the embedding and the head too */
  bool force;            /* also makes the conversions that ruin a model */
  bool merge_loras;      /* before quantising; otherwise a model runs them beside its weights */
  uint8_t reserved[5];
  const char* const* tensor_types; /* each is PATTERN=FORMAT */
  size_t tensor_type_count;
  const char* imatrix;       /* the path of an importance matrix from llama-imatrix */
  const packdot_lora* loras; /* all of them apply, also to what is read or saved */
  size_t lora_count;
} packdot_checkpoint_options;

/* Either `type` or `bytes` is needed. docs/quantizing.md explains the fields. */
typedef struct packdot_calibrate_options {
  size_t size;
  const char* type;
  uint64_t bytes;     /* the most that the file may have */
  const char* text;   /* to run the model on; optional */
  int64_t tokens;     /* the most of it to use; 0 stands for 32,768 */
  const char* device; /* null stands for "auto" */
  const char* const* tensor_types;
  size_t tensor_type_count;
  const char* imatrix;
  int32_t threads; /* 0: every core */
  bool pure;
  uint8_t reserved[3];
} packdot_calibrate_options;

PACKDOT_API packdot_status packdot_checkpoint_open_with(const char* path,
                                                        const packdot_checkpoint_options* options,
                                                        packdot_checkpoint** checkpoint);
/* The GGUF names of the tensors, from index 0, and then null. */
PACKDOT_API const char* packdot_checkpoint_name(const packdot_checkpoint* checkpoint, size_t index);
PACKDOT_API packdot_status packdot_checkpoint_read(const packdot_checkpoint* checkpoint,
                                                   const char* name, packdot_packed** packed);
/* Writes a GGUF file, whole or not at all. It refuses to replace a file of an open checkpoint. */
PACKDOT_API packdot_status packdot_checkpoint_save(const packdot_checkpoint* checkpoint,
                                                   const char* path);
/* The same for a language model, whose matrices it rounds so that its predictions change least. */
PACKDOT_API packdot_status packdot_write_calibrated(const packdot_checkpoint* checkpoint,
                                                    const char* path,
                                                    const packdot_calibrate_options* options);
PACKDOT_API void packdot_checkpoint_free(packdot_checkpoint* checkpoint);

/* Devices and their memory */

typedef struct packdot_device packdot_device;
typedef struct packdot_buffer packdot_buffer;
typedef struct packdot_matrix packdot_matrix;

typedef struct packdot_device_options {
  size_t size;
  int32_t threads; /* 0: every core */
  int32_t reserved;
  /* Unless 0, the most bytes to take of a GPU. A language model keeps the rest on the CPU. */
  uint64_t gpu_memory;
} packdot_device_options;

/* A null name stands for "auto". */
PACKDOT_API packdot_status packdot_device_open(const char* name,
                                               const packdot_device_options* options,
                                               packdot_device** device);
PACKDOT_API const char* packdot_device_name(const packdot_device* device);
/* Waits for the device's own stream. */
PACKDOT_API packdot_status packdot_synchronize(packdot_device* device);
PACKDOT_API void packdot_device_free(packdot_device* device);

/* Ops also take memory that you allocated; on a CPU, that is any. */
PACKDOT_API packdot_status packdot_buffer_new(packdot_device* device, int32_t type, int64_t rows,
                                              int64_t cols, packdot_buffer** buffer);
PACKDOT_API packdot_tensor packdot_buffer_tensor(const packdot_buffer* buffer);
PACKDOT_API void packdot_buffer_free(packdot_buffer* buffer);
/* These copy the whole of a contiguous tensor on the device's own stream. A download waits. */
PACKDOT_API packdot_status packdot_upload(packdot_device* device, packdot_tensor to,
                                          const void* from, size_t bytes);
PACKDOT_API packdot_status packdot_download(packdot_device* device, packdot_tensor from, void* to,
                                            size_t bytes);

/* Repacks weights for the device's kernels, stacking the rows of `count` parts of one width. */
PACKDOT_API packdot_status packdot_matrix_load(packdot_device* device, packdot_packed* const* parts,
                                               size_t count, packdot_matrix** matrix);

typedef struct packdot_load_options {
  size_t size;
  /* For packdot_experts, and no other op: the rows are those of this many equal experts, one after
   * another. If gates and ups differ in format, the parts are each expert's gate and then its up.
   */
  int32_t experts;
  int32_t reserved;
} packdot_load_options;

PACKDOT_API packdot_status packdot_matrix_load_with(packdot_device* device,
                                                    packdot_packed* const* parts, size_t count,
                                                    const packdot_load_options* options,
                                                    packdot_matrix** matrix);
PACKDOT_API void packdot_matrix_free(packdot_matrix* matrix);

/* Ops */

/* Given a workspace, an op neither allocates nor waits, so a CUDA graph can capture it. */
typedef struct packdot_launch {
  size_t size;
  void* stream;    /* a cudaStream_t; null is the device's own, not CUDA's default */
  void* workspace; /* aligned to 256 bytes; if null, the device lends its own */
  size_t workspace_bytes;
  size_t* measure; /* if set, nothing runs, and this gets the workspace_bytes that the op needs */
} packdot_launch;

/* How `swiglu` joins a gate g and its up value u, as Activation in ops.h. */
enum {
  PACKDOT_SILU,      /* silu(g) · u */
  PACKDOT_GELU_TANH, /* gelu(g) · u, with the approximation by tanh */
  PACKDOT_CLAMPED    /* that of gpt-oss, which first cuts g and u at 7 */
};

/* y = residual + gate · swiglu(norm(x) · weightsᵀ + bias). Every step but the product is optional.
 */
typedef struct packdot_linear_op {
  size_t size;
  packdot_tensor x;
  const packdot_matrix* weights;
  packdot_tensor y;
  packdot_tensor norm;
  packdot_tensor bias;
  packdot_tensor residual;
  packdot_tensor gate;
  float eps; /* 0 stands for 1e-6, here and below */
  bool swiglu;
  uint8_t reserved[3];
  int32_t activation;
  int32_t reserved2;
} packdot_linear_op;

/* y = x · weights, which carries a gradient back through packdot_linear. */
typedef struct packdot_transposed_linear_op {
  size_t size;
  packdot_tensor x; /* [M, N] */
  const packdot_matrix* weights;
  packdot_tensor y; /* [M, K] */
} packdot_transposed_linear_op;

/* Chooses each token's experts, from the best down, by the logits norm(x) · weightsᵀ + bias. */
typedef struct packdot_route_op {
  size_t size;
  packdot_tensor x;
  packdot_tensor weights; /* F32 [E, K] */
  packdot_tensor experts; /* I32 [M, k], written */
  packdot_tensor shares;  /* F32 [M, k], written */
  packdot_tensor norm;
  packdot_tensor bias;
  packdot_tensor choice_bias; /* only with `sigmoid` */
  float eps;
  float scale;       /* of every share; 0 stands for 1 */
  bool sigmoid;      /* in place of a softmax over all experts */
  bool no_normalize; /* does not divide the chosen scores by their sum */
  bool shared;       /* the last expert is last in every list, with the sigmoid of its logit */
  uint8_t reserved[5];
  packdot_tensor expert_scales; /* F32 [1, E], optional: multiplies the share of each chosen one */
} packdot_route_op;

/* y = residual + Σ share · swiglu(norm(x) · gate_upᵀ) · downᵀ, over each token's experts. */
typedef struct packdot_experts_op {
  size_t size;
  packdot_tensor x;
  const packdot_matrix* gate_up; /* both loaded with packdot_load_options.experts */
  const packdot_matrix* down;
  packdot_tensor experts;
  packdot_tensor shares;
  packdot_tensor y;
  packdot_tensor norm;
  packdot_tensor residual;
  /* Optional: runs first, and a device may run both as one. It has this op's x, eps, experts and
   * shares, and a norm if this op has one, whose weights may be others. */
  const packdot_route_op* route;
  float eps;
  int32_t reserved;
  packdot_tensor gate_up_bias; /* optional: F32 with a row for each expert, added to its product */
  packdot_tensor down_bias;
  int32_t activation;
  int32_t reserved2;
} packdot_experts_op;

typedef struct packdot_embed_op {
  size_t size;
  const packdot_matrix* table;
  packdot_tensor ids;
  packdot_tensor y;
} packdot_embed_op;

typedef struct packdot_rms_norm_op {
  size_t size;
  packdot_tensor x;
  packdot_tensor y;
  packdot_tensor weight;
  float eps;
  int32_t reserved;
} packdot_rms_norm_op;

typedef struct packdot_argmax_op {
  size_t size;
  packdot_tensor x;
  packdot_tensor indices;
} packdot_argmax_op;

/* The rows of a packdot_sample_op's biases and settings, as LogitBias and SampleSettings in ops.h.
 */
typedef struct packdot_logit_bias {
  int32_t token;
  float offset;
  int32_t repeated;
} packdot_logit_bias;

typedef struct packdot_sample_settings {
  float scale; /* log2(e) / temperature; 0 takes the likeliest token */
  int32_t top_k;
  float top_p;
  float min_p;
  uint32_t uniform;
  float positive_factor;
  float negative_factor;
  int32_t first_bias;
  int32_t biases;
  int32_t mask;         /* -1: none */
  int32_t token;        /* -1: draw one */
  int32_t alternatives; /* -1: no log-probabilities */
} packdot_sample_settings;

typedef struct packdot_sample_op {
  size_t size;
  packdot_tensor x;
  packdot_tensor settings;
  packdot_tensor tokens;
  packdot_tensor biases;
  packdot_tensor masks;
  packdot_tensor logprobs;
  packdot_tensor alternatives;
} packdot_sample_op;

/* The norm of each head, if it has a weight, and then RoPE, in place. */
typedef struct packdot_rope_op {
  size_t size;
  packdot_tensor q;
  packdot_tensor k;
  packdot_tensor positions;
  packdot_tensor frequencies;
  packdot_tensor q_norm;
  packdot_tensor k_norm;
  float eps;
  float magnitude; /* 0 stands for 1 */
  bool adjacent;   /* pairs elements 2j and 2j + 1, not j and j + D/2 */
  uint8_t reserved[7];
} packdot_rope_op;

/* Gated DeltaNet for a ragged batch, with H value heads and G key heads of size D. packdot/ops.h
 * has the formulas. */
typedef struct packdot_delta_net_op {
  size_t size;
  packdot_tensor qkv; /* [M, (2G + H) · D] */
  packdot_tensor z;   /* [M, H · D] */
  packdot_tensor b;   /* [M, H] */
  packdot_tensor a;
  packdot_tensor taps;  /* F32 [4, columns of qkv] */
  packdot_tensor rates; /* F32 [1, H] */
  packdot_tensor a_bias;
  packdot_tensor norm; /* [1, D] */
  packdot_tensor y;
  packdot_tensor query_starts;
  packdot_tensor states;  /* F32 [slots, H · (D + 9) · D] */
  packdot_tensor sources; /* [1, S]: the slots that sequences start from, or -1 for new ones */
  packdot_tensor targets;
  packdot_tensor snapshots; /* optional: slots for the states after snapshot_tokens rows */
  packdot_tensor snapshot_tokens;
  float eps;
  bool tiled; /* head h uses key head h mod G, not h / (H / G) */
  uint8_t reserved[3];
} packdot_delta_net_op;

/* One layer's pools of KV pages, for callers that keep their own page tables. */
typedef struct packdot_pages {
  size_t size;
  packdot_tensor keys; /* [pages · kv_heads · page_tokens, D] */
  packdot_tensor values;
  int32_t kv_heads;
  int32_t page_tokens;        /* 0 stands for 64 */
  packdot_tensor packed_keys; /* optional: U8 [packed pages · kv_heads, packdot_page_bytes] */
  packdot_tensor packed_values;
  const char* key_format;
  const char* value_format;
} packdot_pages;

PACKDOT_API packdot_status packdot_page_bytes(const char* format, int32_t tokens, int32_t head_size,
                                              size_t* bytes);

typedef struct packdot_kv_append_op {
  size_t size;
  const packdot_pages* pages;
  packdot_tensor k;
  packdot_tensor v;
  packdot_tensor slots;
} packdot_kv_append_op;

typedef struct packdot_kv_compress_op {
  size_t size;
  const packdot_pages* pages;
  packdot_tensor sources;
  packdot_tensor targets;
} packdot_kv_compress_op;

typedef struct packdot_attention_op {
  size_t size;
  const packdot_pages* pages;
  packdot_tensor q;
  packdot_tensor y;
  packdot_tensor lse;
  packdot_tensor query_starts;
  packdot_tensor page_table; /* either these two, */
  packdot_tensor lengths;
  packdot_tensor key_starts; /* or these three */
  packdot_tensor page_starts;
  packdot_tensor page_list;
  packdot_tensor packed_table;
  packdot_tensor query_offsets;
  packdot_tensor selected;
  float scale; /* 0 stands for 1/√D */
  int32_t exact_pages;
  int32_t block_pages; /* 0 stands for 1 */
  bool causal;
  bool list_per_head;
  uint8_t reserved[2];
  int32_t window; /* when causal: the most keys that a query sees; 0: all */
  int32_t reserved2;
  /* F32 [1, heads], optional, and not with lse: the score of one more key, whose value is zero. */
  packdot_tensor sinks;
  /* I32 [M, 2 · ⌈keys that page_table spans / 64⌉], optional, and not with window or selected: a
   * token sees key t only if bit t % 32 of word t / 32 is set. */
  packdot_tensor mask;
} packdot_attention_op;

/* The vectors of the FP4 block indexer, as in indexer.h: queries, or a pool of keys. */
typedef struct packdot_index {
  size_t size;
  packdot_tensor codes;
  packdot_tensor scales;
  const char* format; /* "nvfp4", the default, or "mxfp4" */
  const char* layout; /* "public", the default, or "preordered_mma" */
  int32_t pool_heads; /* just for a pool; 0 stands for 1 */
  float tensor_scale; /* 0 stands for 1 */
  /* Just for a pool, in place of codes and scales: a row has both for a block, as in vLLM. */
  packdot_tensor joined;
  bool fp8; /* just for queries: the codes are E4M3, with no scales, format or layout */
  uint8_t reserved[7];
} packdot_index;

/* With slots, stores keys in a pool. Without, writes a row of y for each of x. */
typedef struct packdot_index_quantize_op {
  size_t size;
  packdot_tensor x;
  const packdot_index* y;
  packdot_tensor slots;
} packdot_index_quantize_op;

typedef struct packdot_reorder_scales_op {
  size_t size;
  packdot_tensor x;
  packdot_tensor y;
  const char* format;
  const char* layout; /* of y */
} packdot_reorder_scales_op;

typedef struct packdot_block_scores_op {
  size_t size;
  const packdot_index* q;
  const packdot_index* keys;
  packdot_tensor query_starts;
  packdot_tensor key_starts;
  packdot_tensor page_starts;
  packdot_tensor page_list;
  packdot_tensor query_offsets;
  packdot_tensor y;
  packdot_tensor valid;
  bool causal;
  uint8_t reserved[7];
} packdot_block_scores_op;

typedef struct packdot_top_blocks_op {
  size_t size;
  packdot_tensor scores;
  packdot_tensor valid;
  packdot_tensor y;
  int32_t heads; /* 0 stands for 1 */
  int32_t force_begin;
  int32_t force_end;
  int32_t reserved;
} packdot_top_blocks_op;

PACKDOT_API packdot_status packdot_linear(packdot_device* device, const packdot_linear_op* op,
                                          const packdot_launch* launch);
PACKDOT_API packdot_status packdot_transposed_linear(packdot_device* device,
                                                     const packdot_transposed_linear_op* op,
                                                     const packdot_launch* launch);
PACKDOT_API packdot_status packdot_route(packdot_device* device, const packdot_route_op* op,
                                         const packdot_launch* launch);
PACKDOT_API packdot_status packdot_experts(packdot_device* device, const packdot_experts_op* op,
                                           const packdot_launch* launch);
PACKDOT_API packdot_status packdot_delta_net(packdot_device* device, const packdot_delta_net_op* op,
                                             const packdot_launch* launch);
PACKDOT_API packdot_status packdot_embed(packdot_device* device, const packdot_embed_op* op,
                                         const packdot_launch* launch);
PACKDOT_API packdot_status packdot_rms_norm(packdot_device* device, const packdot_rms_norm_op* op,
                                            const packdot_launch* launch);
PACKDOT_API packdot_status packdot_argmax(packdot_device* device, const packdot_argmax_op* op,
                                          const packdot_launch* launch);
PACKDOT_API packdot_status packdot_sample(packdot_device* device, const packdot_sample_op* op,
                                          const packdot_launch* launch);
PACKDOT_API packdot_status packdot_rope(packdot_device* device, const packdot_rope_op* op,
                                        const packdot_launch* launch);
PACKDOT_API packdot_status packdot_kv_append(packdot_device* device, const packdot_kv_append_op* op,
                                             const packdot_launch* launch);
PACKDOT_API packdot_status packdot_kv_compress(packdot_device* device,
                                               const packdot_kv_compress_op* op,
                                               const packdot_launch* launch);
PACKDOT_API packdot_status packdot_attention(packdot_device* device, const packdot_attention_op* op,
                                             const packdot_launch* launch);
PACKDOT_API packdot_status packdot_index_quantize(packdot_device* device,
                                                  const packdot_index_quantize_op* op,
                                                  const packdot_launch* launch);
PACKDOT_API packdot_status packdot_reorder_scales(packdot_device* device,
                                                  const packdot_reorder_scales_op* op,
                                                  const packdot_launch* launch);
PACKDOT_API packdot_status packdot_block_scores(packdot_device* device,
                                                const packdot_block_scores_op* op,
                                                const packdot_launch* launch);
PACKDOT_API packdot_status packdot_top_blocks(packdot_device* device,
                                              const packdot_top_blocks_op* op,
                                              const packdot_launch* launch);

/* The KV cache, which keeps its page tables itself; kv_cache.h has the details */

typedef struct packdot_cache packdot_cache;

typedef struct packdot_kv_options {
  size_t size;
  const char* preset; /* "f16", the default, "compact", a page format, or a policy's .json file */
  const char* keys;   /* another format for the keys */
  const char* values;
  const int32_t* window; /* another number of recent tokens to read as f16 */
  const int32_t* sink;   /* another number of first tokens that stay f16 */
  int32_t shortlist;     /* pages that a shortlist chooses; 0: none */
  int32_t sparse;        /* blocks that an FP4 index chooses; 0: none */
  int32_t fp4_index;     /* if not 0, a model's own index is kept in FP4 instead of f16 */
} packdot_kv_options;

typedef struct packdot_cache_options {
  size_t size;
  const packdot_kv_options* kv;
  int32_t layers; /* these four have no defaults */
  int32_t heads;
  int32_t kv_heads;
  int32_t head_size;
  int32_t context;      /* 0 stands for 8192 */
  int32_t sequences;    /* 0 stands for 1 */
  int32_t batch_tokens; /* 0 stands for 512 */
  int32_t reserved;
} packdot_cache_options;

typedef struct packdot_cache_op {
  size_t size;
  packdot_tensor q;
  packdot_tensor k;
  packdot_tensor v;
  packdot_tensor y;
  int32_t layer;
  float scale;
} packdot_cache_op;

PACKDOT_API packdot_status packdot_cache_new(packdot_device* device,
                                             const packdot_cache_options* options,
                                             packdot_cache** cache);
/* Begins a pass that adds counts[s] tokens to sequence s. Then attend once for each layer. */
PACKDOT_API packdot_status packdot_cache_advance(packdot_cache* cache, const int32_t* counts,
                                                 size_t sequences, void* stream);
PACKDOT_API packdot_status packdot_cache_attend(packdot_cache* cache, const packdot_cache_op* op,
                                                const packdot_launch* launch);
PACKDOT_API packdot_status packdot_cache_length(const packdot_cache* cache, int32_t sequence,
                                                int64_t* length);
PACKDOT_API packdot_status packdot_cache_bytes(const packdot_cache* cache, size_t* bytes);
PACKDOT_API packdot_status packdot_cache_truncate(packdot_cache* cache, int32_t sequence,
                                                  int64_t length);
/* Makes sequence s what sources[s] was. */
PACKDOT_API packdot_status packdot_cache_reorder(packdot_cache* cache, const int32_t* sources,
                                                 size_t sequences, void* stream);
PACKDOT_API void packdot_cache_free(packdot_cache* cache);

/* Text. A call with a `capacity` writes the size of its result to `count`, even if that is larger.
 */

typedef struct packdot_tokenizer packdot_tokenizer;

enum {
  PACKDOT_ENCODE_START = 1,   /* begin with the start token, if the model has one */
  PACKDOT_ENCODE_CONTROL = 2, /* turn spellings such as <|im_end|> into control tokens */
  PACKDOT_ENCODE_END = 4      /* append the end token, if the model wants one after a plain text */
};

typedef struct packdot_message {
  const char* role; /* "system", "user" or "assistant" */
  const char* content;
} packdot_message;

typedef struct packdot_chat_options {
  size_t size;
  bool no_generation_prompt; /* leaves out the opening of the assistant's turn */
  bool no_thinking;          /* asks a reasoning model to answer directly */
  uint8_t reserved[6];
} packdot_chat_options;

PACKDOT_API packdot_status packdot_tokenizer_new(const packdot_checkpoint* checkpoint,
                                                 packdot_tokenizer** tokenizer);
PACKDOT_API packdot_status packdot_encode(const packdot_tokenizer* tokenizer, const char* text,
                                          size_t bytes, uint32_t flags, int32_t* tokens,
                                          size_t capacity, size_t* count);
/* Applies the model's chat template. Control tokens spelled in a message stay text. */
PACKDOT_API packdot_status packdot_encode_chat(const packdot_tokenizer* tokenizer,
                                               const packdot_message* messages,
                                               size_t message_count,
                                               const packdot_chat_options* options, int32_t* tokens,
                                               size_t capacity, size_t* count);
/* The text gets no terminating zero. */
PACKDOT_API packdot_status packdot_decode(const packdot_tokenizer* tokenizer, const int32_t* tokens,
                                          size_t token_count, char* text, size_t capacity,
                                          size_t* count);
PACKDOT_API void packdot_tokenizer_free(packdot_tokenizer* tokenizer);

/* Language models */

typedef struct packdot_model packdot_model;
typedef struct packdot_sequence packdot_sequence;

/* Speculative decoding. */
typedef struct packdot_draft_options {
  size_t size;
  const char* source; /* "auto" (also if null), "none", "ngram" or "mtp" */
  const packdot_checkpoint*
      model;      /* a smaller one with the same vocabulary, in place of a source */
  int32_t tokens; /* drafts in each pass; 0: as many as pay */
  int32_t reserved;
} packdot_draft_options;

typedef struct packdot_model_options {
  size_t size;
  const packdot_kv_options* kv;
  int32_t context;      /* 0: as trained, up to 8192 */
  int32_t sequences;    /* most alive at once; 0 stands for 1 */
  int32_t batch_tokens; /* most in one pass; 0: 512, or up to 4096 with experts */
  /* MiB for snapshots of recurrent state; 0 stands for 1024, and -1 for none */
  int32_t snapshot_memory;
  const packdot_draft_options* draft;
  const packdot_lora* adapters; /* each sequence may pick one */
  size_t adapter_count;
} packdot_model_options;

typedef struct packdot_model_info {
  size_t size;
  size_t weight_bytes;
  size_t kv_bytes_per_token;
  int32_t vocabulary;
  int32_t context;
  int32_t experts;        /* in a layer; 0: none */
  int32_t chosen_experts; /* by each token */
  int32_t sliding_window; /* of the layers that have one; 0: none */
  int32_t recurrent_layers;
  size_t state_bytes; /* of those layers, for a sequence or a snapshot */
} packdot_model_info;

PACKDOT_API packdot_status packdot_model_load(packdot_device* device,
                                              const packdot_checkpoint* checkpoint,
                                              const packdot_model_options* options,
                                              packdot_model** model);
/* Set info->size first. */
PACKDOT_API packdot_status packdot_model_describe(const packdot_model* model,
                                                  packdot_model_info* info);
PACKDOT_API void packdot_model_free(packdot_model* model);

/* The cached tokens of one conversation. Unless `prefix` is null, it starts with that one's. */
PACKDOT_API packdot_status packdot_sequence_new(packdot_model* model,
                                                const packdot_sequence* prefix,
                                                packdot_sequence** sequence);
/* An empty one with one of the model's adapters, which its forks keep. */
PACKDOT_API packdot_status packdot_sequence_new_adapted(packdot_model* model, const char* adapter,
                                                        packdot_sequence** sequence);
PACKDOT_API packdot_status packdot_sequence_tokens(const packdot_sequence* sequence,
                                                   int32_t* tokens, size_t capacity, size_t* count);
PACKDOT_API packdot_status packdot_sequence_truncate(packdot_sequence* sequence, int64_t length);
PACKDOT_API void packdot_sequence_free(packdot_sequence* sequence);

typedef struct packdot_input {
  packdot_sequence* sequence;
  const int32_t* tokens;
  size_t count;
} packdot_input;

/* Appends each input's tokens to its sequence, in one batch, and writes the logits of the tokens
 * that come next. `logit_count` is input_count times the vocabulary. */
PACKDOT_API packdot_status packdot_logits(packdot_model* model, const packdot_input* inputs,
                                          size_t input_count, float* logits, size_t logit_count);

typedef struct packdot_generate_options {
  size_t size;
  /* Gets the answer in pieces of whole UTF-8, with a terminating zero that `bytes` leaves out.
   * Returning false ends it. */
  bool (*on_text)(const char* text, size_t bytes, void* user);
  void* user;
  int64_t max_tokens; /* 0: the makers' limit, if they set one */
  uint64_t seed;
  float temperature; /* 0: always the likeliest token */
  int32_t top_k;     /* 0: all */
  float top_p;       /* 0 stands for 1 */
  float min_p;
  bool continues; /* the answer goes on from the prompt's last word, and opens no turn */
  /* Makes zeros in temperature, top_k, top_p and min_p stand for the settings of the model's
   * makers, or else for those of the command. */
  bool recommended_sampling;
  /* Leaves out all of the makers' settings. Otherwise zeros in max_tokens and below stand for
   * theirs. */
  bool ignore_model_sampling;
  uint8_t reserved[5];
  float repetition_penalty; /* 1: none */
  float presence_penalty;
  float frequency_penalty;
  int32_t penalty_window;  /* how many of the latest tokens the penalties see; -1: all */
  const char* const* stop; /* the answer ends before the first of these strings */
  size_t stop_count;
} packdot_generate_options;

enum {
  PACKDOT_END_TOKEN,
  PACKDOT_TOKEN_LIMIT,
  PACKDOT_CONTEXT_FULL,
  PACKDOT_CANCELLED,
  PACKDOT_STOP_STRING
};

typedef struct packdot_generation {
  size_t size;
  int64_t tokens;        /* of the answer */
  int64_t reused_tokens; /* of the prompt, found in the sequence */
  double prefill_seconds;
  double decode_seconds;
  int32_t reason; /* why it ended */
  int32_t reserved;
  int64_t drafted_tokens;
  int64_t accepted_tokens; /* of those */
} packdot_generation;

/* Answers the tokens of `prompt`. What its sequence has in common with their start is not computed
 * again. `result` may be null; otherwise set its size first. */
PACKDOT_API packdot_status packdot_generate(packdot_model* model,
                                            const packdot_tokenizer* tokenizer,
                                            packdot_input prompt,
                                            const packdot_generate_options* options,
                                            packdot_generation* result);

/* The engine, which answers many requests at once on a thread of its own. Any thread may submit.
 * Nothing else may use its device. */

typedef struct packdot_engine packdot_engine;
typedef struct packdot_reply packdot_reply;

typedef struct packdot_engine_options {
  size_t size;
  const packdot_kv_options* kv;
  uint64_t cache_bytes; /* 0: by what is free */
  int32_t context;      /* 0: as trained, or as much as the cache holds */
  int32_t sequences;    /* most in one pass; 0: by the device */
  int32_t batch_tokens; /* likewise */
  int32_t queue;        /* most requests that wait; 0 stands for any number, and -1 for none */
  bool no_prefix_cache;
  uint8_t reserved[7];
  const packdot_draft_options* draft;
  const packdot_lora* adapters; /* each request may pick one */
  size_t adapter_count;
} packdot_engine_options;

typedef struct packdot_engine_info {
  size_t size;
  uint64_t cache_bytes;
  uint64_t cache_bytes_in_use;
  int64_t running;
  int64_t waiting;
  int32_t context;
  int32_t sequences;
  int64_t drafted_tokens;  /* from the start */
  int64_t accepted_tokens; /* of those */
} packdot_engine_info;

enum { PACKDOT_NO_POOLING, PACKDOT_POOL_LAST, PACKDOT_POOL_MEAN };

typedef struct packdot_request {
  size_t size;
  const int32_t* tokens; /* the prompt, unless `json` has messages */
  size_t count;
  /* An object with any of these fields of OpenAI's chat requests: messages, tools, tool_choice,
   * parallel_tool_calls, response_format, reasoning_effort and chat_template_kwargs. */
  const char* json;
  const packdot_generate_options* generate; /* without on_text */
  const packdot_logit_bias* biases;         /* their `repeated` is not read */
  size_t bias_count;
  const int32_t* allowed; /* if there are any, the only tokens that may be picked */
  size_t allowed_count;
  /* Called on the engine's thread when there is something new to take. It must not use the reply.
   */
  void (*notify)(void* user);
  void* user;
  /* Asks for the log-probabilities of the prompt's tokens from here on. Then, as with pooling,
   * there is no answer unless `generate` is given. */
  int64_t score_from;
  int32_t pooling;      /* asks for the prompt's embedding */
  int32_t alternatives; /* to list with each log-probability */
  bool logprobs;        /* of the answer's tokens */
  bool ignore_end;      /* goes on past end tokens */
  uint8_t reserved[6];
  const char* adapter; /* null, or the name of one of the engine's */
} packdot_request;

typedef struct packdot_token_logprob {
  int32_t token;
  float logprob;
} packdot_token_logprob;

typedef struct packdot_tool_call {
  const char* id;
  const char* name;
  const char* arguments; /* a JSON object */
} packdot_tool_call;

/* What has come since the last one. Its arrays last until the next, or until the reply is freed. */
typedef struct packdot_response {
  size_t size;
  const char* text; /* with a terminating zero that text_bytes leaves out */
  size_t text_bytes;
  const char* reasoning;
  size_t reasoning_bytes;
  const packdot_tool_call* calls;
  size_t call_count;
  const int32_t* tokens;
  size_t token_count;
  /* Rows of 1 + alternatives: those of the prompt, of the answer, and of its end token. */
  const packdot_token_logprob* logprobs;
  size_t logprob_rows;
  const float* embedding;
  size_t embedding_size;
  int64_t reused_tokens; /* of the prompt, found in the prefix cache */
  int32_t reason;        /* once it is done */
  bool done;
  uint8_t reserved[3];
} packdot_response;

PACKDOT_API packdot_status packdot_engine_new(packdot_device* device,
                                              const packdot_checkpoint* checkpoint,
                                              const packdot_engine_options* options,
                                              packdot_engine** engine);
/* Set info->size first. */
PACKDOT_API packdot_status packdot_engine_describe(const packdot_engine* engine,
                                                   packdot_engine_info* info);
/* Cancels its requests. Their replies stay valid. */
PACKDOT_API void packdot_engine_free(packdot_engine* engine);

/* Returns PACKDOT_QUEUE_FULL if the request would have to wait, and may not. */
PACKDOT_API packdot_status packdot_submit(packdot_engine* engine, const packdot_request* request,
                                          packdot_reply** reply);
/* Waits up to `seconds` for more, or without a limit if that is negative. Returns the request's
 * failure, if it has failed. Set response->size first. */
PACKDOT_API packdot_status packdot_reply_take(packdot_reply* reply, double seconds,
                                              packdot_response* response);
/* Any thread may call it, also while another one waits. */
PACKDOT_API packdot_status packdot_reply_cancel(packdot_reply* reply);
/* Also cancels. */
PACKDOT_API void packdot_reply_free(packdot_reply* reply);

#ifdef __cplusplus
}
#endif

#endif
