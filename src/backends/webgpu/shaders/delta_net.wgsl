// The delta rule, token by token, with a workgroup for each head of each sequence. A thread keeps a
// column of the state in its registers, and convolves that channel of q, k and v.
#include "main.wgsl"
#include "team.wgsl"

var<workgroup> own_rows: vec2u;
var<workgroup> queries: array<f32, THREADS>;
var<workgroup> keys: array<f32, THREADS>;

var<private> state: array<vec4f, FOURS>;
// The last three inputs of q, k and v, from the oldest.
var<private> history: mat3x3f;

fn first_row_of(sequence: u32) -> u32 {
  let row = clamp(i32(query_starts_bits(0u, sequence)), 0, i32(args.y.rows));
  return select(u32(row), 0u, sequence == 0u);
}

fn load_state(slot: u32, first: u32) {
  let kept = slot < args.states.rows;
  unroll i < FOURS {
    unroll j < 4 { state[i][j] = select(0.0, states_at(slot, first + (4u * i + j) * SIZE), kept); }
  }
  unroll i < 9 {
    history[i / 3u][i % 3u] = select(0.0, states_at(slot, first + (SIZE + i) * SIZE), kept);
  }
}

fn store_state(slot: u32, first: u32) {
  if slot >= args.states.rows || thread >= SIZE { return; }
  unroll i < FOURS {
    unroll j < 4 { states_set(slot, first + (4u * i + j) * SIZE, state[i][j]); }
  }
  unroll i < 9 { states_set(slot, first + (SIZE + i) * SIZE, history[i / 3u][i % 3u]); }
}

// q, k and v.
fn convolve(row: u32, channels: vec3u) -> vec3f {
  var sums: vec4f;
  unroll i < 3 {
    let inputs = vec4f(history[i], qkv_at(row, channels[i]));
    var weights: vec4f;
    unroll j < 4 { weights[j] = taps_at(j, channels[i]); }
    sums[i] = dot(inputs, weights);
    history[i] = inputs.yzw;
  }
  return select(vec3f(), silu(sums.xyzz).xyz, thread < SIZE);
}

// As a whole part and the rest. WGSL's own exp and log are not accurate enough near 1.
fn decay_of(row: u32, head: u32) -> vec2f {
  let a = a_at(row, head) + a_bias_at(0u, head);
  let small = shares_of(vec4f(-abs(a) * LOG2_E)).x;
  let ratio = small / (2.0 + small);
  var series = 1.0 / 13.0;
  unroll i < 6 { series = series * ratio * ratio + 1.0 / f32(11u - 2u * i); }
  let g = rates_at(0u, head) * (max(a, 0.0) + 2.0 * ratio * series);
  if abs(g) >= -args.slow_decay { return vec2f(0.0, exp2(max(g * LOG2_E, -126.0))); }
  var rest = 1.0;
  unroll i < 6 { rest = 1.0 + rest * g / f32(7u - i); }
  return vec2f(1.0, g * rest);
}

fn four_keys(i: u32) -> vec4f {
  return vec4f(keys[4u * i], keys[4u * i + 1u], keys[4u * i + 2u], keys[4u * i + 3u]);
}

fn four_queries(i: u32) -> vec4f {
  return vec4f(queries[4u * i], queries[4u * i + 1u], queries[4u * i + 2u], queries[4u * i + 3u]);
}

fn advance(row: u32, head: u32, channels: vec3u) {
  let own = convolve(row, channels);
  let squares = team_sum(own.xyxy * own.xyxy, THREADS).xy;
  queries[thread] = own.x * inverseSqrt((squares.x + args.unit_eps) * f32(SIZE));
  keys[thread] = own.y * inverseSqrt(squares.y + args.unit_eps);
  workgroupBarrier();

  let decay = decay_of(row, head);
  var sums = vec4f();
  unroll i < FOURS { sums += state[i] * four_keys(i); }
  let delta = sigmoid(vec4f(b_at(row, head))).x * (own.z - (decay.x + decay.y) * sum_of(sums));
  sums = vec4f();
  unroll i < FOURS {
    state[i] = decay.x * state[i] + fma(vec4f(decay.y), state[i], four_keys(i) * delta);
    sums += state[i] * four_queries(i);
  }
  let o = select(0.0, sum_of(sums), thread < SIZE);
  let mean = team_sum(vec4f(o * o), THREADS).x / f32(SIZE);
  if thread >= SIZE { return; }
  let col = head * SIZE + thread;
  let logit = z_at(row, col);
  let gate = sigmoid(vec4f(logit)).x * select(logit, 1.0, args.sigmoid_gate != 0u);
  y_set(row, col, o * inverseSqrt(mean + args.eps) * norm_at(0u, thread) * gate);
}

fn run(group: u32) {
  let sequence = group / args.heads;
  let head = group % args.heads;
  if sequence == 0u && thread < SIZE {
    for (var row = first_row_of(args.sources.cols); row < args.y.rows; row++) {
      y_set(row, head * SIZE + thread, 0.0);
    }
  }
  // Through workgroup memory, which tells the compiler that barriers may depend on it.
  if thread == 0u { own_rows = vec2u(first_row_of(sequence), first_row_of(sequence + 1u)); }
  let rows = workgroupUniformLoad(&own_rows);
  if rows.x >= rows.y { return; }

#if TILED
  let key_head = head % args.key_heads;
#else
  let key_head = head / (args.heads / args.key_heads);
#endif
  let channels = vec3u(key_head, args.key_heads + key_head, 2u * args.key_heads + head) * SIZE;
  let first = head * args.head_floats + thread;
  load_state(sources_bits(0u, sequence), first);
  for (var row = rows.x; row < rows.y; row++) {
    advance(row, head, channels + thread);
    workgroupBarrier();
#if snapshots
    if row + 1u - rows.x == snapshot_tokens_bits(0u, sequence) {
      store_state(snapshots_bits(0u, sequence), first);
    }
#endif
#if intermediates
    if row - rows.x < args.intermediates.rows {
      store_state(intermediates_bits(row - rows.x, sequence), first);
    }
#endif
  }
  store_state(targets_bits(0u, sequence), first);
}
