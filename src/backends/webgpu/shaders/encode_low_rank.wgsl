// Sketch and project pages, with a workgroup for each group of each segment.
//
// A learned basis comes from Jacobi rotations that make the block's columns orthogonal. They act on
// the block itself: its Gram matrix would square the condition number, which f32 cannot afford.
#include "page_writer.wgsl"
#include "bases.wgsl"
#include "team.wgsl"

const TEAM = 8u;
const MOST_SWEEPS = 30u;
const ORTHOGONAL = 2e-6f;
// Of the block's energy, a column with a smaller share is only rounding errors.
const NOISE = 1e-13f;
// The row of `work` has, for each column: its values, its row of the basis, and its energy.
const PITCH = ROWS + GROUP + 1u;

var<workgroup> means: array<f32, GROUP>;
var<workgroup> chosen: array<u32, RANK>;
var<workgroup> any_turned: u32;

var<private> own_work: u32;

fn column(col: u32, i: u32) -> f32 { return work_at(own_work, col * PITCH + i); }
fn set_column(col: u32, i: u32, value: f32) { work_set(own_work, col * PITCH + i, value); }

// The rounds of a sweep pair the columns as a tournament does. Returns whether this team's turned.
fn turn_pairs(rows: u32, round: u32, floor: f32) -> bool {
  const OTHERS = (GROUP - 1u) | 1u;
  var turned = false;
  for (var first = 0u; first <= OTHERS / 2u; first += THREADS / TEAM) {
    let k = first + thread / TEAM;
    let a = select((round + k) % OTHERS, OTHERS, k == 0u);
    let b = (round + OTHERS - k % OTHERS) % OTHERS;
    let paired = k <= OTHERS / 2u && a < GROUP;
    var sums = vec3f();
    for (var i = thread % TEAM; i < rows && paired; i += TEAM) {
      let two = vec2f(column(a, i), column(b, i));
      sums += two.xyx * two.xyy;
    }
    sums = team_sum(sums.xyzz, TEAM).xyz;
    let skewed = abs(sums.z) > ORTHOGONAL * sqrt(sums.x) * sqrt(sums.y);
    if paired && skewed && min(sums.x, sums.y) > floor {
      let ratio = (sums.y - sums.x) / (2.0 * sums.z);
      let tangent = select(1.0, -1.0, ratio < 0.0) / (abs(ratio) + sqrt(1.0 + ratio * ratio));
      let cosine = inverseSqrt(1.0 + tangent * tangent);
      for (var i = thread % TEAM; i < rows + GROUP; i += TEAM) {
        let two = vec2f(column(a, i), column(b, i)) * cosine;
        set_column(a, i, two.x - tangent * two.y);
        set_column(b, i, two.y + tangent * two.x);
      }
      turned = true;
    }
  }
  return turned;
}

fn squares_of(col: u32, first: u32, count: u32) -> f32 {
  var sum = 0.0;
  for (var i = first; i < first + count; i++) { sum += column(col, i) * column(col, i); }
  return sum;
}

// Leaves the columns with the most energy in `chosen`.
fn fit_basis(rows: u32) {
  var energy = 0.0;
  for (var col = thread; col < GROUP; col += THREADS) {
    for (var i = 0u; i < GROUP; i++) { set_column(col, rows + i, f32(i == col)); }
    energy += squares_of(col, 0u, rows);
  }
  let floor = NOISE * team_sum(vec4f(energy), THREADS).x;
  for (var sweep = 1u; sweep <= MOST_SWEEPS; sweep++) {
    var turned = false;
    for (var round = 0u; round < ((GROUP - 1u) | 1u); round++) {
      storageBarrier();
      turned |= turn_pairs(rows, round, floor);
    }
    let some = team_max(vec4f(f32(turned)), THREADS).x;
    if thread == 0u { any_turned = u32(some); }
    if workgroupUniformLoad(&any_turned) == 0u { break; }
  }
  storageBarrier();
  for (var col = thread; col < GROUP; col += THREADS) {
    set_column(col, PITCH - 1u, squares_of(col, 0u, rows));
    let factor = inverseSqrt(squares_of(col, rows, GROUP));
    for (var i = rows; i < rows + GROUP; i++) { set_column(col, i, column(col, i) * factor); }
  }
  storageBarrier();
  for (var col = thread; col < GROUP; col += THREADS) {
    let own = column(col, PITCH - 1u);
    var place = 0u;
    for (var other = 0u; other < GROUP; other++) {
      let theirs = column(other, PITCH - 1u);
      place += u32(theirs > own || (theirs == own && other < col));
    }
    if place < RANK { chosen[place] = col; }
  }
}

fn basis_at(rows: u32, r: u32, i: u32) -> f32 {
#if LEARNED
  return column(chosen[r], rows + i);
#elif BASIS == hadamard
  return hadamard_basis(GROUP, r, i);
#else
  return dct_basis(GROUP, r, i);
#endif
}

fn run(index: u32) {
  if !find_pages(index / (GROUPS * SEGMENTS)) { return; }
  let part = index % (GROUPS * SEGMENTS);
  let group = part / SEGMENTS;
  let first = segment_start(part % SEGMENTS);
  let rows = segment_start(part % SEGMENTS + 1u) - first;
  own_work = index;

  for (var col = thread; col < GROUP; col += THREADS) {
#if CENTRED
    var sum = 0.0;
    for (var i = 0u; i < rows; i++) { sum += stored(first + i, group * GROUP + col); }
    means[col] = divide(sum, f32(rows));
    put_half(MEAN_AT, part * GROUP + col, means[col]);
#else
    means[col] = 0.0;
#endif
    for (var i = 0u; i < rows; i++) {
      set_column(col, i, stored(first + i, group * GROUP + col) - means[col]);
    }
  }
#if LEARNED
  fit_basis(rows);
  workgroupBarrier();
  for (var i = thread; i < RANK * GROUP; i += THREADS) {
    put_half(BASIS_AT, part * RANK * GROUP + i, basis_at(rows, i / GROUP, i % GROUP));
  }
#endif
  workgroupBarrier();
  for (var i = thread; i < rows * RANK; i += THREADS) {
    let row = first + i / RANK;
    var sum = 0.0;
    for (var col = 0u; col < GROUP; col++) {
      sum += basis_at(rows, i % RANK, col) * (stored(row, group * GROUP + col) - means[col]);
    }
    put_half(COEFFS_AT, (row * GROUPS + group) * RANK + i % RANK, sum);
  }
}
