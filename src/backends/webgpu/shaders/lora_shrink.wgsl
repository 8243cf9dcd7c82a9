// An adapter's first product. A team makes two ranks of one token.
#include "main.wgsl"
#include "team.wgsl"

fn run(group: u32) {
  let index = (group * THREADS + thread) / TEAM * 2u;
  let token = index / args.y.cols;
  let rank = index % args.y.cols;
  let adapter = adapters_bits(0u, token);
  let row = adapter * args.y.cols + rank;
  let end = select(0u, args.x.cols, adapter < args.count);
  // The two products, and the sum of the squares for the norm.
  var sums = vec4f();
  for (var col = 4u * (thread % TEAM); col < end; col += 4u * TEAM) {
    var four = x_four(token, col);
    sums.z += dot(four, four);
#if norm
    four *= norm_four(0u, col);
#endif
    sums.x += dot(four, a_four(row, col));
    sums.y += dot(four, a_four(row + 1u, col));
  }
  sums = team_sum(sums, TEAM);
#if norm
  sums *= inverseSqrt(sums.z / f32(args.x.cols) + args.eps);
#endif
  if thread % TEAM == 0u && token < args.y.rows { y_set_two(token, rank, args.y.cols, sums.xy); }
}
