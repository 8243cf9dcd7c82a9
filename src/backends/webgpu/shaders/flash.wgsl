// Softmax attention for ROWS queries that read the same keys: HEADS heads of TOKENS tokens. Keys
// go by in tiles. A thread scores one key for every query, and then weighs four channels of some of
// the values for every query, so each key and value is decoded once, straight into registers.
//
// A kernel supplies `keys_read` and `values_read`, which give four channels of a row, and
// `find_key`, which says where a key is and who sees it.
#include "main.wgsl"
#include "team.wgsl"

const FOURS = (HEAD_SIZE + 3u) / 4u;
const KEY_LANES = THREADS / FOUR_LANES;

struct Key {
  // In the pool, or NONE.
  row: u32,
  // A bit for each token that sees it.
  tokens: u32,
}

// The queries of a workgroup.
struct Queries {
  first_token: u32,
  tokens: u32,
  first_head: u32,
  heads: u32,
}

// Each column is a channel of four queries. They are scaled, so that scores are powers of two.
var<workgroup> queries: array<array<mat4x4f, FOURS>, QUADS>;
var<workgroup> shares: array<array<vec4f, THREADS>, QUADS>;
var<workgroup> key_rows: array<u32, THREADS>;
var<workgroup> top_ranks: array<atomic<u32>, ROWS>;

// A query's largest score so far, and this thread's parts of its sums, which are relative to that.
var<private> tops: array<vec4f, QUADS>;
var<private> totals: array<vec4f, QUADS>;
var<private> sums: array<vec4f, ROWS>;

fn is_used(own: Queries, row: u32) -> bool {
  return row / HEADS < own.tokens && row % HEADS < own.heads;
}

fn load_queries(own: Queries) {
  for (var i = thread; i < QUADS * 4u * FOURS; i += THREADS) {
    let quad = i / (4u * FOURS);
    let d = i % (4u * FOURS);
    var channel: vec4f;
    unroll j < 4 {
      let row = 4u * quad + j;
      let col = (own.first_head + row % HEADS) * HEAD_SIZE + d;
      channel[j] = select(0.0, q_at(own.first_token + row / HEADS, col),
                          d < HEAD_SIZE && is_used(own, row));
    }
    queries[quad][d / 4u][d % 4u] = channel * (args.scale * LOG2_E);
  }
  if thread < ROWS { atomicStore(&top_ranks[thread], rank_of(LOWEST)); }
  unroll q < QUADS { tops[q] = vec4f(LOWEST); }
  workgroupBarrier();
}

fn sees(key: Key, quad: u32) -> vec4<bool> {
  return ((vec4u(key.tokens) >> ((4u * quad + LANES) / HEADS)) & vec4u(1u)) != vec4u();
}

fn score(key: Key) -> array<vec4f, QUADS> {
  var scores: array<vec4f, QUADS>;
  if key.row == NONE { return scores; }
  // In pairs, which one load of 16-bit keys serves.
  for (var start = 0u; 2u * start < FOURS; start += DEPTH) {
    unroll i < DEPTH {
      unroll odd < 2 {
        let index = 2u * (start + i) + odd;
        if FOURS % (2u * DEPTH) == 0u || index < FOURS {
          let four = keys_read(key.row, 4u * index);
          unroll q < QUADS { scores[q] = add_products(scores[q], queries[q][index], four); }
        }
      }
    }
  }
  return scores;
}

// Turns the scores of a tile into shares, and rescales the sums to any new largest score.
fn share_out(key: Key, scores: array<vec4f, QUADS>) {
  // A new largest score soon becomes rare, so this costs less than a reduction.
  unroll q < QUADS {
    let higher = sees(key, q) & (scores[q] > tops[q]);
    unroll j < 4 {
      if higher[j] { atomicMax(&top_ranks[4u * q + j], rank_of(scores[q][j])); }
    }
  }
  workgroupBarrier();
  unroll q < QUADS {
    var top: vec4f;
    unroll j < 4 { top[j] = value_of_rank(atomicLoad(&top_ranks[4u * q + j])); }
    let fade = exp2(max(tops[q] - top, vec4f(-200.0)));
    let share = select(vec4f(), shares_of(scores[q] - top), sees(key, q));
    tops[q] = top;
    totals[q] = fma(totals[q], fade, share);
    unroll j < 4 { sums[4u * q + j] *= fade[j]; }
    shares[q][thread] = share;
  }
  key_rows[thread] = key.row;
  workgroupBarrier();
}

fn weigh(count: u32) {
  let d = min(thread % FOUR_LANES, FOURS - 1u) * 4u;
  for (var start = thread / FOUR_LANES; start < count; start += DEPTH * KEY_LANES) {
    var fours: array<vec4f, DEPTH>;
    unroll i < DEPTH {
      let index = start + i * KEY_LANES;
      let row = select(NONE, key_rows[index % THREADS], FOUR_LANES >= DEPTH || index < THREADS);
      fours[i] = select(values_read(select(row, 0u, row == NONE), d), vec4f(), row == NONE);
    }
    unroll i < DEPTH {
      unroll q < QUADS {
        let share = shares[q][(start + i * KEY_LANES) % THREADS];
        unroll j < 4 { sums[4u * q + j] += share[j] * fours[i]; }
      }
    }
  }
}

// Indexing a variable in place could move it from the registers to memory.
fn element(four: vec4f, index: u32) -> f32 {
  return four[index];
}

// Adds up the threads' parts, a quarter of the queries at a time since `shares` holds no more.
fn store_results(own: Queries, part: u32) {
  unroll q < QUADS { totals[q] = team_sum(totals[q], THREADS); }
  for (var j = 0u; j < 4u; j++) {
    workgroupBarrier();
    unroll q < QUADS {
      let total = element(totals[q], j);
      shares[q][thread] = sums[4u * q] * select(args.value_scale / total, 0.0, total == 0.0);
      unroll i < 3 { sums[4u * q + i] = sums[4u * q + i + 1u]; }
    }
    workgroupBarrier();
    for (var i = thread; i < QUADS * FOURS; i += THREADS) {
      let row = i / FOURS * 4u + j;
      if !is_used(own, row) { continue; }
      var four = vec4f();
      for (var lane = 0u; lane < KEY_LANES; lane++) {
        four += shares[i / FOURS][lane * FOUR_LANES + i % FOURS];
      }
      let first = (own.first_head + row % HEADS) * HEAD_SIZE;
      y_set_four((own.first_token + row / HEADS) * args.parts + part, first + i % FOURS * 4u,
                 first + HEAD_SIZE, four);
    }
  }
#if lse
  if !is_used(own, thread) { return; }
  var state = vec2f();
  unroll q < QUADS {
    let both = vec2f(element(tops[q], thread % 4u), element(totals[q], thread % 4u));
    state = select(state, both, thread / 4u == q);
  }
  let bits = bitcast<u32>((state.x + log2(state.y)) / LOG2_E);
  lse_set_bits((own.first_token + thread / HEADS) * args.parts + part,
               own.first_head + thread % HEADS,
               select(bits, MINUS_INFINITY_BITS, state.y == 0.0));
#endif
}

#if GAPS
var<workgroup> wanted_tile: atomic<u32>;
var<workgroup> tile_is_wanted: bool;

// Whether any thread has a key in the tile at `start`. A stale mark costs only time.
fn any_key(key: Key, start: u32) -> bool {
  if key.row != NONE { atomicStore(&wanted_tile, start); }
  workgroupBarrier();
  if thread == 0u { tile_is_wanted = atomicLoad(&wanted_tile) == start; }
  return workgroupUniformLoad(&tile_is_wanted);
}
#endif

// Over keys `first` to `end`, as `find_key` counts them.
fn attend(own: Queries, first: u32, end: u32, part: u32) {
  load_queries(own);
  for (var start = first; start < end; start += THREADS) {
    var key = Key(NONE, 0u);
    if start + thread < end { key = find_key(start + thread); }
    if key.tokens == 0u { key.row = NONE; }
#if GAPS
    if !any_key(key, start) { continue; }
#endif
    share_out(key, score(key));
    weigh(min(end - start, THREADS));
  }
  store_results(own, part);
}
