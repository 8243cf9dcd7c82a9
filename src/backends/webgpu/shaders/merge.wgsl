// Joins `args.count` partial attentions of each query. A team takes four channels.
#include "main.wgsl"
#include "team.wgsl"

fn lse_of(row: u32, head: u32) -> f32 {
  let bits = part_lse_bits(row, head);
  return select(bitcast<f32>(bits), LOWEST, bits == MINUS_INFINITY_BITS);
}

fn run(group: u32) {
  let heads = args.part_lse.cols;
  let size = args.y.cols / heads;
  let fours = ceil_div(size, 4u);
  let index = (group * THREADS + thread) / TEAM;
  let token = index / fours / heads;
  let head = index / fours % heads;
  let col = head * size + index % fours * 4u;
  let first = token * args.count + thread % TEAM;
  let end = (token + 1u) * args.count;

  var top = LOWEST;
  for (var row = first; row < end; row += TEAM) { top = max(top, lse_of(row, head)); }
  top = team_max(vec4f(top), TEAM).x;
  var total = 0.0;
  var sum = vec4f();
  for (var row = first; row < end; row += TEAM) {
    let own = lse_of(row, head);
    let share = select(shares_of(vec4f((own - top) * LOG2_E)).x, 0.0, own == LOWEST);
    total += share;
#if WHOLE_FOURS
    sum += share * parts_four(row, col);
#else
    unroll j < 4 { sum[j] += share * parts_at(row, col + j); }
#endif
  }
  total = team_sum(vec4f(total), TEAM).x;
  sum = team_sum(sum, TEAM);

#if sinks
  total += exp2(clamp((sinks_at(0u, head) - max(top, -1e30)) * LOG2_E, -200.0, 100.0));
#endif
  if token >= args.y.rows || thread % TEAM != 0u { return; }
  y_set_four(token, col, (head + 1u) * size, select(sum / total, vec4f(), total == 0.0));
#if lse
  if index % fours == 0u {
    let bits = bitcast<u32>(top + log(total));
    lse_set_bits(token, head, select(bits, MINUS_INFINITY_BITS, total == 0.0));
  }
#endif
}
