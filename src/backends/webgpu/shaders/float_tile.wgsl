// The product of many tokens in f32, 16 columns at a time. A kernel supplies `fetch_token`, which
// gives four columns of a token, with zeros past its end.
#include "tile.wgsl"

var<workgroup> tile_weights: array<array<vec4f, TILE_QUADS>, 16>;
var<workgroup> tile_tokens: array<array<vec4f, 4>, TILE_TOKENS>;

struct Fetched {
  codes: Codes,
  fields: Fields,
  tokens: array<vec4f, FETCHES>,
}

fn fetch(group: u32, start: u32) -> Fetched {
  var fetched: Fetched;
  if thread < 4u * TILE_QUADS {
    let quad = first_quad(group) + own_quad();
    let col = start + thread / TILE_QUADS * 4u;
    fetched.codes = fetch_codes(quad, col / 32u, col / 4u % 8u);
    fetched.fields = fetch_fields(quad, col);
  }
  unroll i < FETCHES {
    let token = (i * THREADS + thread) / 4u;
    if token < TILE_TOKENS {
      fetched.tokens[i] = fetch_token(first_token(group) + token, start + thread % 4u * 4u);
    }
  }
  return fetched;
}

fn stage(fetched: Fetched, start: u32) {
  if thread < 4u * TILE_QUADS {
    let j = thread / TILE_QUADS;
    let columns = decode(fetched.codes, (start / 4u + j) % 8u, fetched.fields);
    unroll i < 4 { tile_weights[4u * j + i][own_quad()] = columns[i]; }
  }
  unroll i < FETCHES {
    let token = (i * THREADS + thread) / 4u;
    if token < TILE_TOKENS { tile_tokens[token][thread % 4u] = fetched.tokens[i]; }
  }
}

fn run(group: u32) {
  if !enter_tile(group % args.token_tiles) { return; }
  var sums: Sums;
  var fetched = fetch(group, 0u);
  for (var start = 0u; start < 32u * args.chunks; start += 16u) {
    stage(fetched, start);
    workgroupBarrier();
    fetched = fetch(group, start + 16u);
    unroll j < 4 {
      var held: mat4x4f;
      unroll i < 4 { held[i] = tile_weights[4u * j + i][own_quad()]; }
      unroll t < TOKENS { sums[t] = add_products(sums[t], held, tile_tokens[own_token(t)][j]); }
    }
    workgroupBarrier();
  }
  finish_tile(group, sums);
}
