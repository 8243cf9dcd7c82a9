// A thread for each score.
#include "main.wgsl"
#include "bases.wgsl"

fn run(group: u32) {
  let index = group * THREADS + thread;
  let row = index / args.y.cols;
  let token = index % args.y.cols;
  if row >= args.y.rows { return; }
  var sums = vec4f();
  for (var d = 0u; d < args.q.cols; d += 4u) { sums += q_four(row, d) * pages_read(token, d); }
  y_set(row, token, sum_of(sums));
}
