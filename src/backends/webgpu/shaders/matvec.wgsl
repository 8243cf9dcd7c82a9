// The product for a few tokens, which is bound by reading the weights. A team walks along a quad,
// a chunk to a thread, for TOKENS tokens at once.
#include "main.wgsl"
#include "epilogue.wgsl"
#include "team.wgsl"

#if steps
#include "int8_chunk.wgsl"

fn x_bytes(row: u32, chunk: u32, half: u32) -> vec4u { return x_vector(row, 2u * chunk + half); }
fn x_steps(row: u32, chunk: u32) -> vec4f { return steps_four(row, 4u * chunk); }

fn add_chunk(sums: ptr<function, Sums>, rows: Rows, quad: u32, chunk: u32) {
  *sums = added(*sums, rows, fetch_chunk(quad, chunk));
}
#else
alias Sums = array<vec4f, TOKENS>;
alias Rows = array<u32, TOKENS>;

fn add_chunk(sums: ptr<function, Sums>, rows: Rows, quad: u32, chunk: u32) {
  unroll j < 8 {
    let col = 32u * chunk + 4u * j;
    let columns = decode(fetch_codes(quad, chunk, j), j, fetch_fields(quad, col));
    unroll t < TOKENS {
      (*sums)[t] = add_products((*sums)[t], columns, x_four_or_zeros(rows[t], col));
    }
  }
}
#endif

fn run(group: u32) {
  if !enter_tile(group % args.token_tiles) { return; }
  let first = group % args.token_tiles * TOKENS;
  let quad = (group / args.token_tiles * THREADS + thread) / TEAM;
  var rows: Rows;
  unroll t < TOKENS { rows[t] = x_token(first + t); }
  var sums: Sums;
  let scales = row_scales(quad);
  for (var chunk = thread % TEAM; chunk < args.chunks; chunk += TEAM) {
    add_chunk(&sums, rows, quad, chunk);
  }
  unroll t < TOKENS { sums[t] = team_sum(sums[t], TEAM); }
  if thread % TEAM == 0u {
    unroll t < TOKENS { finish_scaled(first + t, quad, sums[t] * scales); }
  }
}
