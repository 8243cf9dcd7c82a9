// The product for a few tokens, which is bound by reading the weights. A team walks along a quad,
// a chunk to a thread, for TOKENS tokens at once.
#include "main.wgsl"
#include "epilogue.wgsl"
#include "team.wgsl"

alias Sums = array<vec4f, TOKENS>;
alias Rows = array<u32, TOKENS>;

#if steps
// A chunk is SUMS integer sums, each with one scale of the weights and one of the token.
fn add_chunk(sums: ptr<function, Sums>, rows: Rows, quad: u32, chunk: u32) {
  unroll part < SUMS {
    var integers: array<vec4i, TOKENS>;
    unroll v < SUM_VECTORS {
      unroll i < 4 {
        let j = 4u * (part + v) + i;
        let bytes = raised_levels(fetch_codes(quad, chunk, j), j);
        unroll t < TOKENS {
          integers[t] += int8_products(bytes, x_vector(rows[t], 2u * chunk + part + v)[i]);
        }
      }
    }
    let fields = fetch_fields(quad, 32u * chunk + 16u * part);
    let scales = scales_of(fields);
    unroll t < TOKENS {
      let halves = steps_four(rows[t], 4u * chunk);
      let total = select(halves.y + halves.w, halves[2u * part + 1u], SUMS == 2u);
      (*sums)[t] += scales * (vec4f(integers[t]) * halves[2u * part] - f32(ZERO) * total) +
                    offsets_of(fields) * total;
    }
  }
}
#else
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
  for (var chunk = thread % TEAM; chunk < args.chunks; chunk += TEAM) {
    add_chunk(&sums, rows, quad, chunk);
  }
  unroll t < TOKENS { sums[t] = team_sum(sums[t], TEAM); }
  if thread % TEAM == 0u {
    unroll t < TOKENS { finish(first + t, quad, sums[t]); }
  }
}
