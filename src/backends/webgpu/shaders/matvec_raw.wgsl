// The product for one token as it is. A dispatch of its own to prepare it would take a third as long
// as the product. So each workgroup normalises and rounds it again, TEAM chunks at a time, while their
// weights are on the way. A thread uses its chunk for two quads.
#include "main.wgsl"
#include "epilogue.wgsl"
#include "int8_chunk.wgsl"
#include "int8_steps.wgsl"
#include "team.wgsl"

var<workgroup> staged_bytes: array<array<vec2u, TEAM>, 4>;
var<workgroup> staged_units: array<f32, TEAM>;
var<private> own_bytes: array<vec4u, 2>;
var<private> own_steps: vec4f;

fn x_bytes(row: u32, chunk: u32, half: u32) -> vec4u { return own_bytes[half]; }
fn x_steps(row: u32, chunk: u32) -> vec4f { return own_steps; }

fn take_chunk() {
  let own = thread % TEAM;
  var totals = vec2i();
  unroll half < 2 {
    own_bytes[half] = vec4u(staged_bytes[2u * half][own], staged_bytes[2u * half + 1u][own]);
    unroll i < 4 { totals[half] += dot4I8Packed(own_bytes[half][i], 0x01010101u); }
  }
  own_steps = staged_units[own] * vec4f(1.0, f32(totals.x), 1.0, f32(totals.y));
}

fn rounded(four: vec4f, factor: f32) -> u32 {
  // The sum leaves each integer in the low byte of a float's bits.
  let codes = bitcast<vec4u>(fma(four, vec4f(factor), vec4f(0x1.8p23f)));
  let halves = (codes.xz & vec2u(0xFFu)) | (codes.yw << vec2u(8u));
  return (halves.x & 0xFFFFu) | (halves.y << 16u);
}

// Four threads take a chunk. Returns this one's share of the sum of squares: the norm's other factor
// is the same for the whole token, so it waits for the outputs.
fn stage_chunks(first: u32) -> f32 {
  var squares = 0.0;
  var fours: array<array<vec4f, 2>, ROUNDS>;
  var sizes = vec4f();
  unroll r < ROUNDS {
    let place = r * THREADS + thread;
    unroll i < 2 {
      let col = 32u * first + 8u * place + 4u * i;
      var four = x_four(0u, col);
#if norm
      squares += select(0.0, dot(four, four), place < 4u * TEAM && col < args.x.cols);
      four *= norm_four(0u, col);
#endif
      fours[r][i] = four;
      sizes[r] = max(sizes[r], largest_size(four));
    }
  }
  let units = max(team_max(sizes, 4u), vec4f(0x1p-100f)) * (1.0 / 127.0);
  unroll r < ROUNDS {
    if TEAM >= THREADS / 4u || thread < 4u * TEAM {
      let chunk = (r * THREADS + thread) / 4u;
      let factor = 1.0 / units[r];
      staged_bytes[thread % 4u][chunk] = vec2u(rounded(fours[r][0], factor), rounded(fours[r][1], factor));
      if thread % 4u == 0u { staged_units[chunk] = units[r]; }
    }
  }
  return squares;
}

fn run(group: u32) {
  // Each half of a team adds up one of its quads.
  const HALF = TEAM / 2u;
  let first_quad = (group * THREADS + thread) / TEAM * 2u;
  let second = (thread & HALF) != 0u;
  let scales = row_scales(first_quad + u32(second));
  var sums: array<Sums, 2>;
  var squares = 0.0;
  for (var first = 0u; first < args.chunks; first += TEAM) {
    let index = first + thread % TEAM;
    var chunk = fetch_chunk(first_quad, index);
    squares += stage_chunks(first);
    workgroupBarrier();
    take_chunk();
    // Fetching both at once would leave registers for fewer workgroups.
    for (var q = 0u; index < args.chunks; q++) {
      sums = array(sums[1], added(sums[0], Rows(), chunk));
      if q == 1u { break; }
      chunk = fetch_chunk(first_quad + 1u, index);
    }
    workgroupBarrier();
  }

  let theirs = from_partner(select(sums[1][0], sums[0][0], second), HALF);
  var total = team_sum(select(sums[0][0], sums[1][0], second) + theirs, HALF);
#if norm
  total *= inverseSqrt(team_sum(vec4f(squares), THREADS).x / f32(args.x.cols) + args.eps);
#endif
  if thread % HALF == 0u { finish_scaled(0u, first_quad + u32(second), total * scales); }
}
