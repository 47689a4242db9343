// Sums and maxima over a team of 32 adjacent threads, or over the workgroup.
//
// Kernels divide their work among teams, never among subgroups, so no other file depends on a
// subgroup's size. Shuffles go as far as a subgroup reaches, and workgroup memory does the rest.
// All the threads of a workgroup must make each call together, and all get the result.

const TEAM = 32u;
const TEAMS = THREADS / TEAM;

var<workgroup> exchange: array<vec4u, THREADS>;

// The value of thread `thread ^ distance`, for a power of two.
fn neighbour(value: vec4u, distance: u32) -> vec4u {
    if distance < subgroup_threads() {
        return shuffled(value, distance);
    }
    exchange[thread] = value;
    workgroupBarrier();
    let other = exchange[thread ^ distance];
    workgroupBarrier();
    return other;
}

fn merged(a: vec4f, b: vec4f, largest: bool) -> vec4f {
    return select(a + b, max(a, b), largest);
}

// From runs of `done` threads that agree to runs of `span`.
fn exchanged(value: vec4f, done: u32, span: u32, largest: bool) -> vec4f {
    if done >= span {
        return value;
    }
    exchange[thread] = bitcast<vec4u>(value);
    workgroupBarrier();
    let first = thread / span * span;
    var result = bitcast<vec4f>(exchange[first]);
    for (var i = done; i < span; i += done) {
        result = merged(result, bitcast<vec4f>(exchange[first + i]), largest);
    }
    workgroupBarrier();
    return result;
}

fn over_team(value: vec4f, largest: bool) -> vec4f {
    let reach = min(subgroup_threads(), TEAM);
    var result = value;
    for (var distance = 1u; distance < reach; distance *= 2u) {
        let other = shuffled(bitcast<vec4u>(result), distance);
        result = merged(result, bitcast<vec4f>(other), largest);
    }
    return exchanged(result, reach, TEAM, largest);
}

fn team_sum(value: vec4f) -> vec4f {
    return over_team(value, false);
}

fn team_max(value: vec4f) -> vec4f {
    return over_team(value, true);
}

fn group_sum(value: vec4f) -> vec4f {
    return exchanged(team_sum(value), TEAM, THREADS, false);
}

fn group_max(value: vec4f) -> vec4f {
    return exchanged(team_max(value), TEAM, THREADS, true);
}
