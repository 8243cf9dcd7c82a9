// One workgroup sorts the pairs of a token and an expert into runs, as runs.wgsl reads them. Their
// order within an expert is left to chance, since a product does not depend on it.
#include "main.wgsl"

// Each expert's pairs, and then the next free place among the runs.
var<workgroup> places: array<atomic<u32>, MOST_EXPERTS>;

fn expert_of(pair: u32) -> u32 {
  return experts_bits(pair / args.experts.cols, pair % args.experts.cols);
}

fn run(group: u32) {
  let pairs = args.experts.rows * args.experts.cols;
  let length = args.runs.cols - 1u;
  for (var e = thread; e < args.count; e += THREADS) { atomicStore(&places[e], 0u); }
  for (var i = thread; i < args.runs.rows * args.runs.cols; i += THREADS) {
    runs_set_bits(i / args.runs.cols, i % args.runs.cols, NONE);
  }
  storageBarrier();
  workgroupBarrier();
  for (var pair = thread; pair < pairs; pair += THREADS) {
    if expert_of(pair) < args.count { atomicAdd(&places[expert_of(pair)], 1u); }
  }
  workgroupBarrier();
  if thread == 0u {
    var next = 0u;
    for (var e = 0u; e < args.count; e++) {
      next += ceil_div(atomicExchange(&places[e], next), length) * length;
    }
  }
  workgroupBarrier();
  for (var pair = thread; pair < pairs; pair += THREADS) {
    let expert = expert_of(pair);
    if expert >= args.count { continue; }
    let place = atomicAdd(&places[expert], 1u);
    if place % length == 0u { runs_set_bits(place / length, 0u, expert); }
    runs_set_bits(place / length, 1u + place % length, pair);
  }
}
