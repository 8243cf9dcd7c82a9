// A radix select, as in CUDA's sample.cu, with the arithmetic of ops/sample_weights.h. A workgroup
// takes a row. A 64-bit sum is a vec2u with its low word first.
#include "main.wgsl"
#include "exact.wgsl"
#include "team.wgsl"

const BIN_BITS = 10u;
const BINS = 1u << BIN_BITS;
const OWN_BINS = BINS / THREADS;
const NOT_FINITE = NONE;
const NONE_ALLOWED = NONE - 1u;

var<workgroup> low: array<atomic<u32>, BINS>;
var<workgroup> high: array<atomic<u32>, BINS>;
var<workgroup> sums: array<vec2u, THREADS>;
var<workgroup> best: array<atomic<u32>, 2>;
var<workgroup> told: vec4u;

var<private> row: u32;
var<private> is_changed: bool;
var<private> top: f32;
var<private> top_token: u32;
var<private> scale: f32;
// The drop's bits and the token of the last that top-k keeps.
var<private> last: vec2u;
// Whether a token counts as 1, and not as its weight.
var<private> counting: bool;

fn plus(a: vec2u, b: vec2u) -> vec2u {
  return a + b + vec2u(0u, u32(a.x > ~b.x));
}

fn below(a: vec2u, b: vec2u) -> bool {
  return a.y < b.y || (a.y == b.y && a.x < b.x);
}

fn product(a: u32, b: u32) -> vec2u {
  let parts = vec4u(a & 0xFFFFu, a >> 16u, b & 0xFFFFu, b >> 16u);
  let cross = parts.xy * parts.wz;
  let outer = plus(parts.xy * parts.zw, vec2u(cross.x << 16u, cross.x >> 16u));
  return plus(outer, vec2u(cross.y << 16u, cross.y >> 16u));
}

fn part_of(weight: vec2u, fraction: u32) -> vec2u {
  return plus(product(weight.y, fraction), vec2u(product(weight.x, fraction).y, 0u));
}

// Gives every thread the value of the one that `knows`. Barriers may then depend on it.
fn tell(knows: bool, value: vec4u) -> vec4u {
  if knows { told = value; }
  return workgroupUniformLoad(&told);
}

fn agreed(value: u32) -> u32 {
  return tell(thread == 0u, vec4u(value)).x;
}

fn setting(index: u32) -> f32 {
  return bitcast<f32>(settings_bits(row, index));
}

fn logit_of(token: u32) -> f32 {
#if changed
  if is_changed { return changed_at(row, token); }
#endif
  return x_at(row, token);
}

fn drop_bits(token: u32) -> u32 {
  return bitcast<u32>(top - logit_of(token)) & ~SIGN_BIT;
}

// The least pair over all threads, by x and then by y.
fn least_of(own: vec2u) -> vec2u {
  workgroupBarrier();
  if thread < 2u { atomicStore(&best[thread], NONE); }
  workgroupBarrier();
  atomicMin(&best[0], own.x);
  workgroupBarrier();
  if own.x == atomicLoad(&best[0]) { atomicMin(&best[1], own.y); }
  workgroupBarrier();
  return tell(thread == 0u, vec4u(atomicLoad(&best[0]), atomicLoad(&best[1]), 0u, 0u)).xy;
}

// Sets `top`, and returns whether all logits are finite.
fn find_top() -> bool {
  var own = vec2u(NONE);
  for (var token = thread; token < args.x.cols; token += THREADS) {
    let logit = logit_of(token);
    let rank = select(~rank_of(logit), 0u, (bitcast<u32>(logit) & INFINITY_BITS) == INFINITY_BITS);
    if rank < own.x { own = vec2u(rank, token); }
  }
  let found = least_of(own);
  top = value_of_rank(~found.x);
  top_token = found.y;
  return found.x != 0u;
}

fn measure(drop: u32, token: u32) -> u32 {
  let exponent = pinned(bitcast<f32>(min(drop, INFINITY_BITS - 1u)) * scale);
  if bitcast<u32>(exponent) >= bitcast<u32>(31.0f) || below(last.yx, vec2u(token, drop)) {
    return 0u;
  }
  let whole = u32(exponent * 65536.0);
  let fraction = whole & 0xFFFFu;
  var slope = 3488u - ((449u * fraction) >> 16u);
  slope = 15692u - ((slope * fraction) >> 16u);
  slope = 45421u - ((slope * fraction) >> 16u);
  return select((SIGN_BIT - ((slope * fraction) >> 1u)) >> (whole >> 16u), 1u, counting);
}

// The sums over the threads before this one, in xy, and over all.
fn scan(own: vec2u) -> vec4u {
  var through = own;
  for (var step = 1u; step < THREADS; step *= 2u) {
    sums[thread] = through;
    workgroupBarrier();
    if thread >= step { through = plus(through, sums[thread - step]); }
    workgroupBarrier();
  }
  sums[thread] = through;
  workgroupBarrier();
  let both = vec4u(select(vec2u(), sums[max(thread, 1u) - 1u], thread > 0u), sums[THREADS - 1u]);
  workgroupBarrier();
  return both;
}

// The sum over the tokens whose measure is at least `least`.
fn total_from(least: u32) -> vec2u {
  var own = vec2u();
  for (var token = thread; token < args.x.cols; token += THREADS) {
    let amount = measure(drop_bits(token), token);
    own = plus(own, vec2u(select(0u, amount, amount >= least), 0u));
  }
  return scan(own).zw;
}

fn sum_in(bin: u32) -> vec2u {
  return vec2u(atomicLoad(&low[bin]), atomicLoad(&high[bin]));
}

// The token at which the running sum passes `goal`, in x, and that sum in zw.
fn select_by_sum(goal: vec2u) -> vec4u {
  // The drops that are left and, once that is only one, the tokens: the first, and how many.
  var drops = vec2u(0u, SIGN_BIT);
  var places = vec2u(0u, args.x.cols);
  var before = vec2u();
  loop {
    let tied = drops.y == 1u;
    let shift = max(32u - countLeadingZeros(select(drops.y, places.y, tied) - 1u), BIN_BITS) - BIN_BITS;
    for (var bin = thread; bin < BINS; bin += THREADS) {
      atomicStore(&low[bin], 0u);
      atomicStore(&high[bin], 0u);
    }
    workgroupBarrier();
    var seen = vec2u(0u, NONE);  // how many tokens this thread adds, and one of them
    for (var token = thread; token < args.x.cols; token += THREADS) {
      let drop = drop_bits(token);
      if drop - drops.x >= drops.y || token - places.x >= places.y { continue; }
      let amount = measure(drop, token);
      if amount == 0u { continue; }
      let bin = select(drop - drops.x, token - places.x, tied) >> shift;
      if atomicAdd(&low[bin], amount) > ~amount { atomicAdd(&high[bin], 1u); }
      seen = vec2u(seen.x + 1u, token);
    }
    workgroupBarrier();
    var own = vec2u();
    for (var i = 0u; i < OWN_BINS; i++) { own = plus(own, sum_in(thread * OWN_BINS + i)); }
    let scanned = scan(own);
    let total = scanned.zw;
    let alone = seen.x == 1u && all(total == vec2u(measure(drop_bits(min(seen.y, args.x.cols - 1u)), seen.y), 0u));
    let witness = least_of(vec2u(select(NONE, seen.y, alone), 0u)).x;
    if witness != NONE { return tell(thread == 0u, vec4u(witness, 0u, plus(before, total))); }

    var sum = plus(before, scanned.xy);
    var found = vec4u(NONE);
    for (var bin = thread * OWN_BINS; bin < (thread + 1u) * OWN_BINS; bin++) {
      let after = plus(sum, sum_in(bin));
      if !below(goal, sum) && below(goal, after) { found = vec4u(bin << shift, 0u, sum); }
      sum = after;
    }
    let chosen = tell(found.x != NONE, found);
    before = chosen.zw;
    if tied {
      places = vec2u(places.x + chosen.x, min(places.y - chosen.x, 1u << shift));
    } else {
      drops = vec2u(drops.x + chosen.x, min(drops.y - chosen.x, 1u << shift));
    }
  }
  return vec4u();  // never reached, but naga cannot tell
}

#if changed
fn biased(logit: f32, offset: f32, repeated: bool) -> f32 {
  if logit <= LOWEST || rank_of(offset) <= rank_of(LOWEST) { return LOWEST; }
  let factor = select(1.0, select(setting(6u), setting(5u), logit > 0.0), repeated);
  let rank = rank_of(pinned(logit * factor) + offset);
  return value_of_rank(clamp(rank, rank_of(LOWEST), rank_of(-LOWEST)));
}

fn apply_changes() {
  let mask = settings_bits(row, 9u);
  for (var token = thread; token < args.x.cols; token += THREADS) {
    var allowed = true;
#if masks
    allowed = mask >= args.masks.rows || ((masks_bits(mask, token / 32u) >> (token % 32u)) & 1u) != 0u;
#endif
    changed_set(row, token, select(LOWEST, x_at(row, token), allowed));
  }
  storageBarrier();
#if biases
  let run = vec2u(max(bitcast<vec2i>(vec2u(settings_bits(row, 7u), settings_bits(row, 8u))), vec2i()));
  for (var i = run.x + thread; i < min(run.x + run.y, args.biases.rows); i += THREADS) {
    let token = biases_bits(i, 0u);
    if token >= args.x.cols { continue; }
    let offset = bitcast<f32>(biases_bits(i, 1u));
    changed_set(row, token, biased(changed_at(row, token), offset, biases_bits(i, 2u) != 0u));
  }
  storageBarrier();
#endif
  is_changed = true;
  find_top();
}
#endif

fn draw() -> u32 {
#if changed
  apply_changes();
#endif
  let top_k = i32(agreed(settings_bits(row, 1u)));
  if agreed(u32(top <= LOWEST)) != 0u { return NONE_ALLOWED; }
  if agreed(u32(rank_of(setting(0u)) <= SIGN_BIT)) != 0u || top_k == 1 { return agreed(top_token); }
  scale = clamp(setting(0u), 1e-20, 1e30);
  last = vec2u(NONE);
  let top_p = setting(2u);

  // One loop serves top-k, top-p and the draw, so that the select is compiled once.
  var kept = vec2u();
  var token = 0u;
  for (var step = 0u; step < 3u; step++) {
    counting = step == 0u;
    if step == 0u && top_k <= 0 { continue; }
    var goal = part_of(kept, settings_bits(row, 4u));
    var wanted = true;
    if step < 2u {
      let total = total_from(1u);
      if step == 0u {
        goal = vec2u(u32(top_k) - 1u, 0u);
        wanted = below(goal, total);
      } else {
        kept = total_from(u32(clamp(setting(3u), 0.0, 1.0) * 0x1p31f));
        goal = part_of(total, u32(clamp(top_p, 0.0, 0x1.FFFFFEp-1f) * 0x1p32f));
        if any(goal != vec2u()) { goal = plus(goal, vec2u(NONE)); }
        wanted = top_p < 1.0;
      }
    }
    if agreed(u32(wanted)) == 0u { continue; }
    let found = select_by_sum(goal);
    token = found.x;
    if step == 0u { last = vec2u(drop_bits(token), token); }
    if step == 1u && below(found.zw, kept) { kept = found.zw; }
  }
  return token;
}

#if logprobs
fn write_logprobs(token: u32, listed: u32) {
  is_changed = false;
  find_top();
  var sum = 0.0;
  for (var each = thread; each < args.x.cols; each += THREADS) {
    sum += exp(max(x_at(row, each) - top, -100.0));
  }
  let log_sum = log(team_sum(vec4f(sum), THREADS).x);
  if thread == 0u { logprobs_set(row, 0u, x_at(row, token) - top - log_sum); }
#if alternatives
  var next = vec2u();  // the least token and drop that has not been listed
  for (var place = 0u; place < min(listed, min(args.alternatives.cols, args.x.cols)); place++) {
    var own = vec2u(NONE);
    for (var each = thread; each < args.x.cols; each += THREADS) {
      let key = vec2u(each, drop_bits(each));
      if !below(key, next) && below(key, own) { own = key; }
    }
    let found = least_of(own.yx);
    next = vec2u(found.y + 1u, found.x);
    if thread == 0u {
      alternatives_set_bits(row, place, found.y);
      logprobs_set(row, 1u + place, x_at(row, found.y) - top - log_sum);
    }
  }
#endif
}
#endif

fn run(group: u32) {
  row = group;
  is_changed = false;
  var token = agreed(settings_bits(row, 10u));
  if !find_top() {
    token = NOT_FINITE;
  } else if token >= args.x.cols {
    token = draw();
  }
  if thread == 0u { tokens_set_bits(0u, row, token); }
#if logprobs
  let listed = agreed(settings_bits(row, 11u));
  if token < args.x.cols && listed < SIGN_BIT { write_logprobs(token, listed); }
#endif
}
