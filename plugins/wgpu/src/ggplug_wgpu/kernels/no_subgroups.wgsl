// The entry point where subgroups are not used: each thread counts as one.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) index: u32,
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
) {
    enter(index, place, grid);
}

fn subgroup_threads() -> u32 {
    return 1u;
}

fn shuffled(value: vec4u, distance: u32) -> vec4u {
    return value;
}
