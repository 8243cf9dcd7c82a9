// The product of many int8 tokens, a chunk at a time. Each weight is decoded to int8 once for the
// tile, and the next chunk is fetched while this one is multiplied.
#include "tile.wgsl"

var<workgroup> tile_levels: array<array<vec4u, TILE_QUADS>, 8>;
var<workgroup> tile_tokens: array<array<vec4u, 2>, TILE_TOKENS>;
#if WHOLE_ROWS
// With no scale but those of the rows, the sums stay integers to the end.
alias Totals = array<array<vec4i, QUADS>, TOKENS>;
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
  let quad = first_quad(group) + thread % TILE_QUADS;
  let j = thread / TILE_QUADS;
  var fetched: Fetched;
  fetched.codes = fetch_codes(quad, chunk, j);
  if thread < 2u * TILE_TOKENS {
    fetched.tokens = x_vector(first_token(group) + thread / 2u, 2u * chunk + thread % 2u);
  }
#if !WHOLE_ROWS
  if j < SUMS { fetched.fields = fetch_fields(quad, 32u * chunk + 16u * j); }
  if thread < TILE_TOKENS { fetched.halves = steps_four(first_token(group) + thread, 4u * chunk); }
#endif
  return fetched;
}

fn stage(fetched: Fetched) {
  let j = thread / TILE_QUADS;
  tile_levels[j][thread % TILE_QUADS] = levels(fetched.codes, j);
  if thread < 2u * TILE_TOKENS { tile_tokens[thread / 2u][thread % 2u] = fetched.tokens; }
#if !WHOLE_ROWS
  if j < SUMS {
    tile_scales[j][thread % TILE_QUADS] = scales_of(fetched.fields);
    tile_offsets[j][thread % TILE_QUADS] = offsets_of(fetched.fields);
  }
  if thread < TILE_TOKENS {
    let halves = fetched.halves;
    tile_steps[thread][0] = vec2f(halves.x, halves.y + select(0.0, halves.w, SUMS == 1u));
    if SUMS == 2u { tile_steps[thread][SUMS - 1u] = halves.zw; }
  }
#endif
}

// Small sums are added to the bits of this float, which converts them with one subtraction.
const FLOAT_ORIGIN = 0x1.8p23f;

fn multiply(totals: ptr<function, Totals>) {
  unroll part < SUMS {
    var held: array<array<vec4u, 8>, QUADS>;
    var scales: array<vec4f, QUADS>;
    var offsets: array<vec4f, QUADS>;
    unroll q < QUADS {
      unroll v < SUM_VECTORS {
        unroll i < 4 { held[q][4u * v + i] = tile_levels[4u * (part + v) + i][own_quad(q)]; }
      }
#if !WHOLE_ROWS
      scales[q] = tile_scales[part][own_quad(q)];
      offsets[q] = tile_offsets[part][own_quad(q)];
#endif
    }
    unroll t < TOKENS {
      unroll q < QUADS {
#if WHOLE_ROWS
        var integers = (*totals)[t][q];
#else
        var integers = vec4i(bitcast<i32>(FLOAT_ORIGIN));
#endif
        unroll v < SUM_VECTORS {
          let words = tile_tokens[own_token(t)][part + v];
          unroll i < 4 { integers += int8_products(held[q][4u * v + i], words[i]); }
        }
#if WHOLE_ROWS
        (*totals)[t][q] = integers;
#else
        let unit = tile_steps[own_token(t)][part];
        var sums = fma(bitcast<vec4f>(integers) - FLOAT_ORIGIN, scales[q] * unit.x, (*totals)[t][q]);
#if !OFFSET == none
        sums = fma(offsets[q], unit.yyyy, sums);
#endif
        (*totals)[t][q] = sums;
#endif
      }
    }
  }
}

fn run(group: u32) {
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
    let unit = steps_at(first_token(group) + own_token(t), 0u);
    unroll q < QUADS { sums[t][q] = vec4f(totals[t][q]) * unit; }
  }
  finish_tile(group, sums);
#else
  finish_tile(group, totals);
#endif
}
