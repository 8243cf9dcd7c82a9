// A workgroup for each group joins the moments of its channels in every strip.
#include "main.wgsl"
#include "team.wgsl"

// The mean of x - centre, and that of its square.
fn moments_about(centre: f32, first: u32, size: u32) -> vec2f {
  let channels = args.y.cols;
  var sums = vec2f();
  for (var i = thread; i < args.moments.rows * size; i += THREADS) {
    let strip = i / size;
    let gap = moments_at(strip, first + i % size) - centre;
    sums += moments_at(strip, 2u * channels) * vec2f(gap, gap * gap);
    sums.y += moments_at(strip, channels + first + i % size);
  }
  return team_sum(sums.xyxy, THREADS).xy / (args.pixels * f32(size));
}

fn run(group: u32) {
  let size = args.y.cols / args.groups;
  let first = group * size;
  let guess = moments_at(0u, first);
  let mean = guess + moments_about(guess, first, size).x;
  let inverse = inverseSqrt(moments_about(mean, first, size).y + args.eps);
  for (var channel = first + thread; channel < first + size; channel += THREADS) {
    let factor = weight_at(0u, channel) * inverse;
    y_set(0u, channel, factor);
    y_set(1u, channel, bias_at(0u, channel) - factor * mean);
  }
}
