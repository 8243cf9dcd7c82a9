// The product of a quad's chunk with TOKENS tokens in int8. A kernel supplies `x_bytes`, which gives
// 16 of a token's, and `x_steps`, which gives a chunk's steps as `prepare` stores them.
#include "weights.wgsl"

alias Sums = array<vec4f, TOKENS>;
alias Rows = array<u32, TOKENS>;

struct Chunk {
  index: u32,
  codes: array<Codes, 8>,
  fields: array<Fields, SUMS>,
}

fn fetch_chunk(quad: u32, index: u32) -> Chunk {
  var chunk: Chunk;
  chunk.index = index;
  unroll j < 8 { chunk.codes[j] = fetch_codes(quad, index, j); }
  unroll part < SUMS { chunk.fields[part] = fetch_fields(quad, 32u * index + 16u * part); }
  return chunk;
}

// A chunk is SUMS integer sums, each with one scale of the weights and one of the token.
fn added(before: Sums, rows: Rows, chunk: Chunk) -> Sums {
  var sums = before;
  unroll part < SUMS {
    var integers: array<vec4i, TOKENS>;
    unroll v < SUM_VECTORS {
      unroll i < 4 {
        let j = 4u * (part + v) + i;
        let bytes = raised_levels(chunk.codes[j], j);
        unroll t < TOKENS {
          integers[t] += int8_products(bytes, x_bytes(rows[t], chunk.index, part + v)[i]);
        }
      }
    }
    let fields = chunk.fields[part];
    let scales = scales_of(fields);
    unroll t < TOKENS {
      let halves = x_steps(rows[t], chunk.index);
      let total = select(halves.y + halves.w, halves[2u * part + 1u], SUMS == 2u);
      sums[t] += scales * (vec4f(integers[t]) * halves[2u * part] - f32(ZERO) * total) +
                 offsets_of(fields) * total;
    }
  }
  return sums;
}
