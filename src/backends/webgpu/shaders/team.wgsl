// Reductions over a *team*: a run of threads whose size is a power of two. All threads of the
// workgroup must call these, and each gets the very same result as the rest of its team.

var<workgroup> team_values: array<vec4f, THREADS>;

fn publish(value: vec4f) {
  workgroupBarrier();
  team_values[thread] = value;
  workgroupBarrier();
}

// The value of the thread whose index differs in these bits.
fn from_partner(value: vec4f, bits: u32) -> vec4f {
  publish(value);
  return team_values[thread ^ bits];
}

fn combine(a: vec4f, b: vec4f, largest: bool) -> vec4f {
  return select(a + b, max(a, b), largest);
}

fn team_reduce(value: vec4f, team: u32, largest: bool) -> vec4f {
  var total = value;
#if SUBGROUPS
  // A subgroup is a run of 4 threads or more, of a size that only the running shader knows.
  unroll i < 5 {
    if (1u << i) < team {
      let both = combine(total, subgroupShuffleXor(total, 1u << i), largest);
      total = select(total, both, i < 2u || (1u << i) < subgroup_threads);
    }
  }
  if team > 4u {
    publish(total);
    let first = thread & ~(team - 1u);
    let done = min(subgroup_threads, 32u);
    total = team_values[first];
    for (var other = done; other < team; other += done) {
      total = combine(total, team_values[first + other], largest);
    }
  }
#else
  for (var bit = 1u; bit < team; bit *= 2u) {
    total = combine(total, from_partner(total, bit), largest);
  }
#endif
  return total;
}

fn team_sum(value: vec4f, team: u32) -> vec4f {
  return team_reduce(value, team, false);
}

fn team_max(value: vec4f, team: u32) -> vec4f {
  return team_reduce(value, team, true);
}
