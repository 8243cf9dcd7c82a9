// A workgroup for each list. Four histograms, a byte of the rank each, find the k-th best rank.
// Then each thread lists the winners of a run of blocks, after those of the threads before it.
#include "main.wgsl"

const DEPTH = 8u;

var<workgroup> histogram: array<atomic<u32>, 256>;
var<workgroup> partial: array<vec2u, THREADS>;
// The bytes of the threshold that are known, and how many blocks with them are still wanted.
var<workgroup> sought: vec2u;

// The sum over the threads before this one.
fn sum_before(own: vec2u) -> vec2u {
  var sum = own;
  for (var reach = 1u; reach < THREADS; reach *= 2u) {
    workgroupBarrier();
    partial[thread] = sum;
    workgroupBarrier();
    if thread >= reach { sum += partial[thread - reach]; }
  }
  return sum - own;
}

// 0 past the last block, which is below every rank.
fn ranks_from(head: u32, token: u32, first: u32, end: u32, count: u32) -> array<u32, DEPTH> {
  var ranks: array<u32, DEPTH>;
#if scores
  unroll i < 8 {
    let block = first + i;
    let forced = block < args.force_begin || block + args.force_end >= count;
    let rank = max(rank_of(scores_at(head * args.blocks + block, token)), ~MINUS_INFINITY_BITS);
    ranks[i] = select(0u, select(rank, NONE, forced), block < end);
  }
#endif
  return ranks;
}

fn run(group: u32) {
  let token = group % args.y.rows;
  let head = group / args.y.rows;
  var count = args.blocks;
#if valid
  count = min(u32(max(i32(valid_bits(0u, token)), 0)), count);
#endif
  let wanted = min(args.k, count);
  if thread == 0u { sought = vec2u(0u, wanted); }

  for (var shift = 24u; shift < 32u; shift -= 8u) {
    atomicStore(&histogram[thread], 0u);
    workgroupBarrier();
    let known = sought;
    for (var first = thread * DEPTH; first < count; first += THREADS * DEPTH) {
      let ranks = ranks_from(head, token, first, count, count);
      unroll i < 8 {
        if ranks[i] != 0u && ((ranks[i] ^ known.x) >> shift) < 256u {
          atomicAdd(&histogram[(ranks[i] >> shift) & 255u], 1u);
        }
      }
    }
    workgroupBarrier();
    let digit = 255u - thread;
    let own = atomicLoad(&histogram[digit]);
    let above = sum_before(vec2u(own)).x;
    if above < known.y && known.y <= above + own {
      sought = vec2u(known.x | (digit << shift), known.y - above);
    }
  }
  workgroupBarrier();
  let threshold = sought.x;
  let ties = sought.y;

  let each = ceil_div(count, THREADS);
  let end = min(thread * each + each, count);
  var found = vec2u();
  for (var first = thread * each; first < end; first += DEPTH) {
    let ranks = ranks_from(head, token, first, end, count);
    unroll i < 8 { found += vec2u(vec2(ranks[i] > threshold, ranks[i] == threshold)); }
  }
  found = sum_before(found);
  for (var first = thread * each; first < end; first += DEPTH) {
    let ranks = ranks_from(head, token, first, end, count);
    unroll i < 8 {
      let better = ranks[i] > threshold;
      let tied = ranks[i] == threshold;
      if better || (tied && found.y < ties) {
        y_set_bits(token, head * args.k + found.x + min(found.y, ties), first + i);
      }
      found += vec2u(vec2(better, tied));
    }
  }
  for (var i = wanted + thread; i < args.k; i += THREADS) {
    y_set_bits(token, head * args.k + i, NONE);
  }
}
