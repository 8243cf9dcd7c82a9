// A workgroup for each four channels of a row.
#include "main.wgsl"
#include "team.wgsl"

fn run(group: u32) {
  let fours = ceil_div(args.y.cols, 4u);
  let row = group / fours;
  let d = group % fours * 4u;
  var sum = vec4f();
  for (var token = thread; token < args.weights.cols; token += THREADS) {
    sum += weights_at(row, token) * pages_read(token, d);
  }
  sum = team_sum(sum, THREADS);
  if thread != 0u { return; }
#if residual
  sum += residual_four(row, d);
#endif
  y_set_four(row, d, args.y.cols, sum);
}
