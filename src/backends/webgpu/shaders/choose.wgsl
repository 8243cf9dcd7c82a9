// Top-k routing, with a workgroup for each token. An expert's place is the number that beat it.
#include "main.wgsl"
#include "team.wgsl"

var<workgroup> ranks: array<u32, MOST_EXPERTS>;
var<workgroup> chosen: array<u32, THREADS>;

// The logarithm of a score, but for a constant. It keeps the shares of very low logits apart.
fn log_score(logit: f32) -> f32 {
#if SIGMOID
  return min(logit, 0.0) - log(1.0 + shares_of(vec4f(-abs(logit) * LOG2_E)).x);
#else
  return logit;
#endif
}

fn relative(score: f32, most: f32) -> f32 {
  return shares_of(vec4f((score - most) * LOG2_E)).x;
}

fn rank_in_choice(token: u32, expert: u32) -> u32 {
  var key = logits_at(token, expert);
#if SIGMOID
  key = 1.0 / (1.0 + exp(min(-key, 87.0)));
#endif
#if choice_bias
  key += choice_bias_at(0u, expert);
#endif
  return rank_of(key);
}

fn run(token: u32) {
  let count = args.routed;
  var spoilt = 0.0;
  for (var e = thread; e < args.logits.cols; e += THREADS) {
    ranks[e] = rank_in_choice(token, e);
    spoilt += f32((logits_bits(token, e) & INFINITY_BITS) == INFINITY_BITS);
  }
  workgroupBarrier();
  for (var e = thread; e < count; e += THREADS) {
    var place = 0u;
    for (var other = 0u; other < count; other++) {
      place += u32(ranks[other] > ranks[e] || (ranks[other] == ranks[e] && other < e));
    }
    if place < args.chosen { chosen[place] = e; }
  }
  workgroupBarrier();

  let listed = thread < args.chosen;
  let expert = chosen[select(0u, thread, listed)];
  let score = log_score(logits_at(token, expert));
  let most = team_max(vec4f(score), THREADS).x;
  var own = relative(score, most);
  var part = 0.0;
#if NORMALIZE
  part = select(0.0, own, listed);
#elif SIGMOID
  own = relative(score, 0.0);
  part = f32(thread == 0u);
#else
  for (var e = thread; e < count; e += THREADS) { part += relative(logits_at(token, e), most); }
#endif
  let totals = team_sum(vec4f(part, spoilt, 0.0, 0.0), THREADS);
  if thread >= args.experts.cols { return; }
  // Any after the chosen ones is the shared expert.
  experts_set_bits(token, thread, select(count, expert, listed));
  let gate = sigmoid(vec4f(logits_at(token, count))).x;
#if expert_scales
  own *= expert_scales_at(0u, expert);
#endif
  let share = bitcast<u32>(select(gate, args.scale * own / totals.x, listed));
  shares_set_bits(token, thread, select(share, NONE, totals.y > 0.0));
}
