// A thread for each channel of a strip of pixels. Two passes keep a large mean from swamping the
// variance, and the second finds the strip in the cache.
#include "main.wgsl"

fn run(group: u32) {
  let index = group * THREADS + thread;
  let strip = index / args.x.cols;
  let channel = index % args.x.cols;
  if strip >= args.moments.rows { return; }
  let first = strip * STRIP;
  let count = min(args.x.rows - first, STRIP);
  var mean = x_at(first, channel);
  var sums: vec2f;
  unroll round < 2 {
    sums = vec2f();
    for (var start = 0u; start < count; start += 8u) {
      unroll i < 8 {
        let gap = select(0.0, x_at(first + start + i, channel) - mean, start + i < count);
        sums += vec2f(gap, gap * gap);
      }
    }
    mean += sums.x / f32(count);
  }
  moments_set(strip, channel, mean);
  moments_set(strip, args.x.cols + channel, sums.y);
  if channel == 0u { moments_set(strip, 2u * args.x.cols, f32(count)); }
}
