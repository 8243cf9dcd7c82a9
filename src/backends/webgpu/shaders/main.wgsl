// What every kernel starts from. A kernel defines `run`, which gets the index of its workgroup of
// THREADS threads. kernel.cpp declares `Arguments` and the buffers, and adds tensor.wgsl for each
// operand.
//
// No kernel counts on zeros that it has not written, in workgroup memory or in a variable declared
// in a loop: wgpu does not always supply them.
#include "numbers.wgsl"

// A tensor in its binding. The start and the pitch are in bytes.
struct View {
  start: u32,
  pitch: u32,
  rows: u32,
  cols: u32,
}

@group(0) @binding(0) var<uniform> args: Arguments;

var<private> thread: u32;
#if SUBGROUPS
var<private> subgroup_threads: u32;
#endif

@compute @workgroup_size(THREADS)
fn main(
  @builtin(workgroup_id) place: vec3u,
  @builtin(local_invocation_index) index: u32,
#if SUBGROUPS
  @builtin(subgroup_size) size: u32,
#endif
) {
  thread = index;
#if SUBGROUPS
  subgroup_threads = size;
#endif
  // A dimension holds only 65,535 workgroups, so the grid is folded. Commands that are no
  // longer wanted run with `end_group` set to 0.
  let group = args.first_group + place.y * args.grid_width + place.x;
  if group < args.end_group {
    run(group);
  }
}

// For kernels with a thread for each four columns of a row: this thread's row and first column.
fn four_of(group: u32, cols: u32) -> vec2u {
  let index = group * THREADS + thread;
  let fours = ceil_div(cols, 4u);
  return vec2u(index / fours, index % fours * 4u);
}
