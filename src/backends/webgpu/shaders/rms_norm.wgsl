// A team for each head.
#include "main.wgsl"
#include "team.wgsl"

fn run(group: u32) {
  let size = args.norm.cols;
  let heads = args.x.cols / size;
  let index = (group * THREADS + thread) / TEAM;
  let row = index / heads;
  let first = index % heads * size;
  var squares = 0.0;
  for (var j = thread % TEAM; j < size; j += TEAM) {
    let value = x_at(row, first + j);
    squares += value * value;
  }
  let factor = inverseSqrt(team_sum(vec4f(squares), TEAM).x / f32(size) + args.eps);
  for (var j = thread % TEAM; j < size && row < args.y.rows; j += TEAM) {
    y_set(row, first + j, x_at(row, first + j) * factor * norm_at(index % heads % args.norm.rows, j));
  }
}
