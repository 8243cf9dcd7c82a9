// Lloyd's algorithm from evenly spaced quantiles, with a workgroup for each table and a team for
// each level. The values are f16, so 16 rounds of counting find a quantile without a sort.
#include "page_writer.wgsl"
#include "team.wgsl"

const LEVELS = 1u << BITS;
const TEAM = THREADS / LEVELS;

var<workgroup> levels: array<f32, LEVELS>;
var<workgroup> unsettled: atomic<u32>;

var<private> first_row: u32;
var<private> first_col: u32;

fn pooled_bits(index: u32) -> u32 {
  return stored_bits(first_row + index / GROUP, first_col + index % GROUP);
}

fn pooled(index: u32) -> f32 {
  return input_of(pooled_bits(index));
}

// The values at two places in sorted order.
fn order_statistics(count: u32, places: vec2u) -> vec2f {
  var ranks = vec2u();
  for (var bit = 0x8000u; bit > 0u; bit /= 2u) {
    var below = vec2f();
    for (var i = thread % TEAM; i < count; i += TEAM) {
      let bits = pooled_bits(i);
      below += vec2f(vec2u(bits ^ select(0x8000u, 0xFFFFu, bits > 0x7FFFu)) < ranks + bit);
    }
    ranks += select(vec2u(), vec2u(bit), team_sum(below.xyxy, TEAM).xy <= vec2f(places));
  }
  let bits = ranks ^ select(vec2u(0xFFFFu), vec2u(0x8000u), ranks > vec2u(0x7FFFu));
  return vec2f(input_of(bits.x), input_of(bits.y));
}

fn border_above(level: u32) -> f32 {
  let next = (level + 1u) % LEVELS;
  return select(0.5 * (levels[level] + levels[next]), -LOWEST, next == 0u);
}

// Moves this team's level to the mean of the values that are nearest to it.
fn refined(count: u32, own: u32) -> f32 {
  let low = select(border_above(max(own, 1u) - 1u), LOWEST, own == 0u);
  let high = border_above(own);
  var sums = vec2f();
  var ends = vec2f(LOWEST);
  for (var i = thread % TEAM; i < count; i += TEAM) {
    let value = pooled(i);
    if value > low && value <= high {
      sums += vec2f(value, 1.0);
      ends = max(ends, vec2f(-value, value));
    }
  }
  sums = team_sum(sums.xyxy, TEAM).xy;
  ends = team_max(ends.xyxy, TEAM).xy;
  return select(min(max(divide(sums.x, sums.y), -ends.x), ends.y), levels[own], sums.y == 0.0);
}

fn run(index: u32) {
  if !find_pages(index / (GROUPS * SEGMENTS)) { return; }
  let part = index % (GROUPS * SEGMENTS);
  let group = part / SEGMENTS;
  let first = segment_start(part % SEGMENTS);
  let count = (segment_start(part % SEGMENTS + 1u) - first) * GROUP;
  first_row = first;
  first_col = group * GROUP;

  let own = thread / TEAM;
  let leader = thread % TEAM == 0u;
  let place = own * (count - 1u);
  let below = place / (LEVELS - 1u);
  let around = order_statistics(count, vec2u(below, min(below + 1u, count - 1u)));
  if leader {
    atomicStore(&unsettled, 0u);
    let share = divide(f32(place % (LEVELS - 1u)), f32(LEVELS - 1u));
    levels[own] = around.x + (around.y - around.x) * share;
  }
  for (var round = 0u; round < REFINE_STEPS; round++) {
    workgroupBarrier();
    // It holds the number of the last round that moved a level, plus one.
    let going = atomicLoad(&unsettled) == round;
    let level = refined(count, own);
    workgroupBarrier();
    if leader && going {
      if abs(level - levels[own]) > args.settled_move { atomicStore(&unsettled, round + 1u); }
      levels[own] = level;
    }
  }
  workgroupBarrier();

  if leader { put_half(CODEBOOKS_AT, part * LEVELS + own, levels[own]); }
  for (var i = thread; i < count; i += THREADS) {
    var code = 0u;
    for (var level = 0u; level < LEVELS; level++) { code += u32(pooled(i) > border_above(level)); }
    put_code(first + i / GROUP, group, i % GROUP, code);
  }
}
