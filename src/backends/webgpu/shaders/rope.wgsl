// A team for each head of q and then of k, and a thread for EACH of its pairs. In a decode step,
// the heads of k go straight to the cache, and take those of v along.
#include "main.wgsl"
#include "angles.wgsl"
#include "team.wgsl"
#if keys
#include "slots.wgsl"
#endif

const SIZE = 2u * PAIRS;

struct Head {
  token: u32,
  of_q: bool,
  number: u32,
}

fn cols_of(pair: u32) -> vec2u {
#if ADJACENT
  return vec2u(2u * pair, 2u * pair + 1u);
#else
  return vec2u(pair, PAIRS + pair);
#endif
}

fn load_pair(head: Head, pair: u32) -> vec2f {
  if pair >= PAIRS { return vec2f(); }
  let cols = head.number * SIZE + cols_of(pair);
#if k
  if !head.of_q { return vec2f(k_at(head.token, cols.x), k_at(head.token, cols.y)); }
#endif
  return vec2f(q_at(head.token, cols.x), q_at(head.token, cols.y));
}

// `mean` is that of the head's squares.
fn finish_pair(head: Head, pair: u32, loaded: vec2f, mean: f32) {
  let token = head.token;
  if token >= args.q.rows || pair >= PAIRS { return; }
  let own = cols_of(pair);
  let cols = head.number * SIZE + own;
  let position = i32(positions_bits(pair * args.positions.rows / PAIRS, token));
  let turn = args.magnitude * cos_sin(f32(position) * frequencies_at(0u, pair));
  var two = loaded;
#if q_norm
  if head.of_q {
    two *= inverseSqrt(mean + args.q_eps) * vec2f(q_norm_at(0u, own.x), q_norm_at(0u, own.y));
  }
#endif
#if k_norm
  if !head.of_q {
    two *= inverseSqrt(mean + args.k_eps) * vec2f(k_norm_at(0u, own.x), k_norm_at(0u, own.y));
  }
#endif
  two = two.x * turn + two.y * vec2f(-turn.y, turn.x);

  if head.of_q {
    unroll i < 2 { q_set(token, cols[i], two[i]); }
    return;
  }
#if k
  unroll i < 2 { k_set(token, cols[i], two[i]); }
#endif
#if keys
  let row = cache_row(token, head.number);
  if row == NONE { return; }
  // Read back, so that it is rounded to its type as it would be between two ops.
  unroll i < 2 { keys_set_bits(row, own[i], cached_bits(k_at(token, cols[i]))); }
  let col = head.number * SIZE + 2u * pair;
  values_set_two_bits(row, 2u * pair, SIZE, cached_pair(v_at(token, col), v_at(token, col + 1u)));
#endif
}

fn run(group: u32) {
  let q_heads = args.q.cols / SIZE;
  let index = (group * THREADS + thread) / TEAM;
  let of_q = index % args.heads < q_heads;
  let head = Head(index / args.heads, of_q, index % args.heads - select(q_heads, 0u, of_q));

  var pairs: array<vec2f, EACH>;
  var squares = 0.0;
  unroll i < EACH {
    pairs[i] = load_pair(head, thread % TEAM + i * TEAM);
    squares += dot(pairs[i], pairs[i]);
  }
  let mean = team_sum(vec4f(squares), TEAM).x / f32(SIZE);
  unroll i < EACH { finish_pair(head, thread % TEAM + i * TEAM, pairs[i], mean); }
}
