// The product of many int8 tokens, a chunk at a time. Each weight is decoded to int8 once for the
// tile, and the next chunk is fetched while this one is multiplied.
#include "tile.wgsl"

var<workgroup> tile_levels: array<array<vec4u, TILE_QUADS>, 8>;
var<workgroup> tile_tokens: array<array<vec4u, 2>, TILE_TOKENS>;
#if WHOLE_ROWS
// With no scale but those of the rows, the sums stay integers to the end.
alias Totals = array<vec4i, TOKENS>;
#else
alias Totals = Sums;
var<workgroup> tile_scales: array<array<vec4f, TILE_QUADS>, SUMS>;
var<workgroup> tile_offsets: array<array<vec4f, TILE_QUADS>, SUMS>;
var<workgroup> tile_steps: array<array<vec2f, SUMS>, TILE_TOKENS>;
#endif

struct Fetched {
  codes: Codes,
  tokens: vec4u,
  fields: Fields,
  halves: vec4f,
}

fn fetch(group: u32, chunk: u32) -> Fetched {
  let quad = first_quad(group) + own_quad();
  let j = thread / TILE_QUADS;
  var fetched: Fetched;
  fetched.codes = fetch_codes(quad, chunk, j);
  if thread < 2u * TILE_TOKENS {
    fetched.tokens = x_vector(x_token(first_token(group) + thread / 2u),
                              2u * chunk + thread % 2u);
  }
#if !WHOLE_ROWS
  if j < SUMS { fetched.fields = fetch_fields(quad, 32u * chunk + 16u * j); }
  if thread < TILE_TOKENS {
    fetched.halves = steps_four(x_token(first_token(group) + thread), 4u * chunk);
  }
#endif
  return fetched;
}

fn stage(fetched: Fetched) {
  let j = thread / TILE_QUADS;
  tile_levels[j][own_quad()] = levels(fetched.codes, j);
  if thread < 2u * TILE_TOKENS { tile_tokens[thread / 2u][thread % 2u] = fetched.tokens; }
#if !WHOLE_ROWS
  if j < SUMS {
    tile_scales[j][own_quad()] = scales_of(fetched.fields);
    tile_offsets[j][own_quad()] = offsets_of(fetched.fields);
  }
  if thread < TILE_TOKENS {
    let halves = fetched.halves;
    tile_steps[thread][0] = vec2f(halves.x, halves.y + select(0.0, halves.w, SUMS == 1u));
    if SUMS == 2u { tile_steps[thread][SUMS - 1u] = halves.zw; }
  }
#endif
}

// Over one of the chunk's SUMS parts.
fn add_int8_products(start: vec4i, held: array<vec4u, 8>, token: u32, part: u32) -> vec4i {
  var sums = start;
  unroll v < SUM_VECTORS {
    let words = tile_tokens[token][part + v];
    unroll i < 4 { sums += int8_products(held[4u * (part + v) + i], words[i]); }
  }
  return sums;
}

// Small sums are added to the bits of this float, which converts them with one subtraction.
const FLOAT_ORIGIN = 0x1.8p23f;

fn multiply(totals: ptr<function, Totals>) {
  var held: array<vec4u, 8>;
  unroll part < SUMS {
    unroll v < SUM_VECTORS {
      unroll i < 4 { held[4u * (part + v) + i] = tile_levels[4u * (part + v) + i][own_quad()]; }
    }
#if WHOLE_ROWS
    unroll t < TOKENS { (*totals)[t] = add_int8_products((*totals)[t], held, own_token(t), part); }
#else
    let scales = tile_scales[part][own_quad()];
    let offsets = tile_offsets[part][own_quad()];
    unroll t < TOKENS {
      let bits = add_int8_products(vec4i(bitcast<i32>(FLOAT_ORIGIN)), held, own_token(t), part);
      let unit = tile_steps[own_token(t)][part];
      (*totals)[t] = fma(bitcast<vec4f>(bits) - FLOAT_ORIGIN, scales * unit.x, (*totals)[t]);
#if OFFSET != none
      (*totals)[t] = fma(offsets, unit.yyyy, (*totals)[t]);
#endif
    }
#endif
  }
}

fn run(group: u32) {
  if !enter_tile(group % args.token_tiles) { return; }
  var totals: Totals;
  var fetched = fetch(group, 0u);
  for (var chunk = 1u; chunk <= args.chunks; chunk++) {
    stage(fetched);
    workgroupBarrier();
    fetched = fetch(group, chunk);
    multiply(&totals);
    workgroupBarrier();
  }
#if WHOLE_ROWS
  var sums: Sums;
  unroll t < TOKENS {
    sums[t] = vec4f(totals[t]) * steps_at(x_token(first_token(group) + own_token(t)), 0u);
  }
  finish_tile(group, sums);
#else
  finish_tile(group, totals);
#endif
}
