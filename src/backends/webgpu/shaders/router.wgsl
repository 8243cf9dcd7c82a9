// A team makes one logit.
#include "main.wgsl"
#include "team.wgsl"

fn run(group: u32) {
  let index = (group * THREADS + thread) / TEAM;
  let token = index / args.y.cols;
  let expert = index % args.y.cols;
  // The product, and the sum of the squares for the norm.
  var sums = vec2f();
  for (var col = 4u * (thread % TEAM); col < args.x.cols; col += 4u * TEAM) {
    var four = x_four(token, col);
    sums.y += dot(four, four);
#if norm
    four *= norm_four(0u, col);
#endif
    sums.x += dot(four, weights_four(expert, col));
  }
  sums = team_sum(sums.xyxy, TEAM).xy;
#if norm
  sums.x *= inverseSqrt(sums.y / f32(args.x.cols) + args.eps);
#endif
#if bias
  sums.x += bias_at(0u, expert);
#endif
  if thread % TEAM == 0u && token < args.y.rows { y_set(token, expert, sums.x); }
}
