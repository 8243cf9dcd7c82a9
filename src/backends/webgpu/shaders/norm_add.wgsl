// A team for each row.
#include "main.wgsl"
#include "team.wgsl"

// What the norms of x and z multiply by.
var<private> factors: vec2f;

fn term(row: u32, col: u32) -> f32 {
#if z
  return x_at(row, col) * factors.x * x_norm_at(0u, col) +
         z_at(row, col) * factors.y * z_norm_at(0u, col);
#else
  return x_at(row, col);
#endif
}

fn run(group: u32) {
  let size = args.x.cols;
  let row = (group * THREADS + thread) / TEAM;
#if z
  var both = vec2f();
  for (var j = thread % TEAM; j < size; j += TEAM) {
    let values = vec2f(x_at(row, j), z_at(row, j));
    both += values * values;
  }
  factors = inverseSqrt(team_sum(both.xyxy, TEAM).xy / f32(size) + vec2f(args.x_eps, args.z_eps));
#endif
  var squares = 0.0;
  for (var j = thread % TEAM; j < size; j += TEAM) {
    let value = term(row, j);
    squares += value * value;
  }
  let factor = inverseSqrt(team_sum(vec4f(squares), TEAM).x / f32(size) + args.eps);
  for (var j = thread % TEAM; j < size && row < args.y.rows; j += TEAM) {
    y_set(row, j, args.scale * (residual_at(row, j) + term(row, j) * factor * norm_at(0u, j)));
  }
}
