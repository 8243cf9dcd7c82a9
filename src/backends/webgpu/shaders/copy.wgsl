#include "main.wgsl"

fn run(group: u32) {
  let index = group * THREADS + thread;
  if index < args.y.cols { y_set_bits(0u, index, x_bits(0u, index)); }
}
