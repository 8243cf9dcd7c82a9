#include "main.wgsl"

const SPAN = 4u * THREADS;

var<workgroup> best_rank: atomic<u32>;
var<workgroup> inverse_col: atomic<u32>;

// NONE is above the rank of any number.
fn rank_in_row(value: f32) -> u32 {
#if FINITE
  return select(rank_of(value), NONE, (bitcast<u32>(value) & INFINITY_BITS) == INFINITY_BITS);
#else
  return rank_of(value);
#endif
}

fn run(row: u32) {
  atomicStore(&best_rank, 0u);
  atomicStore(&inverse_col, 0u);
  workgroupBarrier();
  var rank = 0u;
  var best = 0u;
  for (var start = 4u * thread; start < args.x.cols; start += 8u * SPAN) {
    unroll i < 8 {
      let col = start + i * SPAN;
      let four = x_four(row, col);
      unroll j < 4 {
        let own = select(0u, rank_in_row(four[j]), col + j < args.x.cols);
        best = select(best, col + j, own > rank);
        rank = max(rank, own);
      }
    }
  }
  atomicMax(&best_rank, rank);
  workgroupBarrier();
  if rank == atomicLoad(&best_rank) { atomicMax(&inverse_col, ~best); }
  workgroupBarrier();
  if thread == 0u {
    y_set_bits(0u, row, select(~atomicLoad(&inverse_col), NONE, atomicLoad(&best_rank) == NONE));
  }
}
