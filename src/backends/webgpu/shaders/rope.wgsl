// A team for each head of q and then of k, and a thread for each pair. In a decode step, the heads
// of k go straight to the cache, and take those of v along.
#include "main.wgsl"
#include "angles.wgsl"
#include "team.wgsl"
#if keys
#include "slots.wgsl"
#endif

const SIZE = 2u * PAIRS;

fn run(group: u32) {
  let q_heads = args.q.cols / SIZE;
  let heads = q_heads + args.k.cols / SIZE;
  let index = (group * THREADS + thread) / TEAM;
  let token = index / heads;
  let of_q = index % heads < q_heads;
  let head = index % heads - select(q_heads, 0u, of_q);
  let pair = thread % TEAM;
#if ADJACENT
  let own = vec2u(2u * pair, 2u * pair + 1u);
#else
  let own = vec2u(pair, PAIRS + pair);
#endif
  let cols = head * SIZE + own;
  let position = i32(positions_bits(pair * args.positions.rows / PAIRS, token));
  let turn = args.magnitude * cos_sin(f32(position) * frequencies_at(0u, pair));

  var two: vec2f;
  if of_q {
    two = vec2f(q_at(token, cols.x), q_at(token, cols.y));
  } else {
    two = vec2f(k_at(token, cols.x), k_at(token, cols.y));
  }
  let mean = team_sum(vec4f(select(0.0, dot(two, two), pair < PAIRS)), TEAM).x / f32(SIZE);
#if q_norm
  if of_q {
    two *= inverseSqrt(mean + args.q_eps) * vec2f(q_norm_at(0u, own.x), q_norm_at(0u, own.y));
  }
#endif
#if k_norm
  if !of_q {
    two *= inverseSqrt(mean + args.k_eps) * vec2f(k_norm_at(0u, own.x), k_norm_at(0u, own.y));
  }
#endif
  two = two.x * turn + two.y * vec2f(-turn.y, turn.x);

  if token >= args.q.rows || pair >= PAIRS { return; }
  if of_q {
    unroll i < 2 { q_set(token, cols[i], two[i]); }
    return;
  }
  unroll i < 2 { k_set(token, cols[i], two[i]); }
#if keys
  let row = cache_row(token, head);
  if row == NONE { return; }
  // Read back, so that it is rounded to its type as it would be between two ops.
  unroll i < 2 { keys_set(row, own[i], k_at(token, cols[i])); }
  let col = head * SIZE + 2u * pair;
  values_set_two(row, 2u * pair, SIZE, vec2f(v_at(token, col), v_at(token, col + 1u)));
#endif
}
