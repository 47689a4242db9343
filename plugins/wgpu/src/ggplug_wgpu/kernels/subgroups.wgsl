// The entry point where subgroups are used. SUBGROUP is their size if the API fixes it, or 0.

var<private> reported_size: u32;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) index: u32,
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(subgroup_size) size: u32,
) {
    reported_size = size;
    enter(index, place, grid);
}

fn subgroup_threads() -> u32 {
    return select(SUBGROUP, reported_size, SUBGROUP == 0u);
}

fn shuffled(value: vec4u, distance: u32) -> vec4u {
    return subgroupShuffleXor(value, distance);
}
