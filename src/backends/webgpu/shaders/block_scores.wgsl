// A workgroup scores one block for HEADS heads of a tile of queries. Twice an E2M1 value is an
// integer, so a group's products are exact in dot4I8Packed. A team holds a query in its registers,
// and shares out the keys, which are decoded once into workgroup memory.
// Queries without scales are FP8, and are multiplied in f32.
#include "main.wgsl"
#include "sequences.wgsl"

const STAGED = 64u;

var<workgroup> key_levels: array<array<vec4u, 8>, STAGED>;
var<workgroup> key_factors: array<array<vec4f, QUADS>, STAGED>;
var<workgroup> own_page: u32;

// Sixteen codes as int8.
fn levels_of(words: vec2u) -> vec4u {
  return vec4u(pack4xI8(e2m1_levels(words.x)), pack4xI8(e2m1_levels(words.x >> 16u)),
               pack4xI8(e2m1_levels(words.y)), pack4xI8(e2m1_levels(words.y >> 16u)));
}

#if NVFP4
const UNSCALED = vec4f(1.0);

fn factors_of(quad: u32) -> vec4f {
  return 0.5 * e4m3_values(unpack4xU8(quad));
}

fn scaled(sums: vec4f, query: vec4f, key: vec4f) -> vec4f {
  return sums * (query * key);
}
#else
const UNSCALED = vec4f(0.0);

// Exponents, since a scale may be subnormal, which WGSL may flush, while a product is not.
fn factors_of(quad: u32) -> vec4f {
  return vec4f(unpack4xU8(quad)) - 128.0;
}

fn scaled(sums: vec4f, query: vec4f, key: vec4f) -> vec4f {
  let exponents = clamp(vec4i(query + key), vec4i(-252), vec4i(252));
  return ldexp(ldexp(sums, exponents / 2), exponents - exponents / 2);
}
#endif

#if keys
fn stage_keys(block: u32, first: u32) {
  workgroupBarrier();
  for (var i = thread; i < STAGED * 4u; i += THREADS) {
    let words = keys_vector(block, 4u * first + i);
    key_levels[i / 4u][i % 4u * 2u] = levels_of(words.xy);
    key_levels[i / 4u][i % 4u * 2u + 1u] = levels_of(words.zw);
  }
  if thread < STAGED * QUADS {
    let word = key_scales_word_in_block(first + thread / QUADS, thread % QUADS);
    key_factors[thread / QUADS][thread % QUADS] = factors_of(key_scales_bits(block, word));
  }
  workgroupBarrier();
}

// The rank of the best of a block's first `count` keys, among this thread's.
fn best_of(block: u32, count: u32, token: u32, head: u32) -> u32 {
  var factors: array<vec4f, QUADS>;
#if q_scales
  var levels: array<vec4u, 8>;
  unroll i < 4 {
    let words = q_vector(token, 4u * head + i);
    levels[2u * i] = levels_of(words.xy);
    levels[2u * i + 1u] = levels_of(words.zw);
  }
  unroll i < QUADS { factors[i] = factors_of(q_scales_quad(args.first_row + token, head, i)); }
#else
  var values: array<vec4f, 32>;
  unroll i < 32 { values[i] = e4m3_values(unpack4xU8(q_word(token, 32u * head + i))); }
  unroll i < QUADS { factors[i] = UNSCALED; }
#endif

  var best = 0u;
  for (var start = 0u; start < PAGE_TOKENS; start += STAGED) {
    stage_keys(block, start);
    for (var key = thread % TEAM; key < STAGED && start + key < count; key += TEAM) {
#if q_scales
      var sums = array<vec4i, QUADS>();
#else
      var sums = array<vec4f, QUADS>();
#endif
      unroll i < 8 {
        let other = key_levels[key][i];
        let g = 16u * i / GROUP;
#if q_scales
        unroll j < 4 { sums[g / 4u][g % 4u] += dot4I8Packed(levels[i][j], other[j]); }
#else
        unroll j < 4 { sums[g / 4u][g % 4u] += dot(values[4u * i + j], vec4f(unpack4xI8(other[j]))); }
#endif
      }
      var score = 0.0;
      unroll i < QUADS { score += sum_of(scaled(vec4f(sums[i]), factors[i], key_factors[key][i])); }
      best = max(best, rank_of(score));
    }
  }
  return best;
}
#endif

var<workgroup> best_ranks: array<atomic<u32>, THREADS / TEAM>;

fn run(group: u32) {
  let blocks = max(args.blocks, 1u);
  let block = group % blocks;
  atomicStore(&best_ranks[thread / TEAM], 0u);
  let tile = find_tile(group / blocks % args.tiles);
  if tile.count == 0u { return; }
  let head_tile = group / blocks / args.tiles;
  let first_head = args.first_head + head_tile / args.head_tiles * args.sharing +
                   head_tile % args.head_tiles * HEADS;
  let key_head = first_head / args.sharing;
  let query = thread / TEAM;
  let token = query / HEADS;
  let head = first_head + query % HEADS;
  let visible = min(visible_keys(tile, token), args.blocks * PAGE_TOKENS);
  let leader = thread % TEAM == 0u && token < tile.count && head / args.sharing == key_head;
#if valid
  if leader && head == 0u && block == 0u {
    valid_set_bits(0u, tile.first + token, ceil_div(visible, PAGE_TOKENS));
  }
#endif

#if keys
  let first = block * PAGE_TOKENS;
  if first < visible_keys(tile, tile.count - 1u) {
    if thread == 0u { own_page = table_bits(0u, tile.first_entry + block); }
    let page = workgroupUniformLoad(&own_page);
    if page < args.keys.rows / args.key_heads {
      let row = page * args.key_heads + key_head;
      let best = best_of(row, max(visible, first) - first, tile.first + token, head);
      atomicMax(&best_ranks[query], best);
      workgroupBarrier();
    }
  }
#endif
#if y
  if !leader { return; }
  let rank = atomicLoad(&best_ranks[query]);
  y_set_bits((head - args.first_head) * args.blocks + block, tile.first + token,
             select(bitcast<u32>(value_of_rank(rank)), MINUS_INFINITY_BITS, rank == 0u));
#endif
}
