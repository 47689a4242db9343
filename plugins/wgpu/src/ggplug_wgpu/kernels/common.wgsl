// What every kernel starts from. A kernel's own file defines `Params` and `work(group)`.
//
// Workgroups are numbered along one line. A dispatch runs those from p.groups.x up to p.groups.y,
// on a grid that is folded into rows where the line is too long for one dimension.
//
// A kernel has at most 10 storage buffers and 64 bytes of `Params`, and no byte may be in two
// `read_write` bindings. More parameters go in `Fixed`, a uniform named `fixed`. Each value of it
// takes a buffer, so it holds only what is the same in all of a node's steps.
//
// A value that one thread leaves for the others in workgroup memory must be atomic. Apple's
// compiler moves the load of a plain one ahead of the barrier (gfx-rs/wgpu#4500).

var<immediate> p: Params;
var<private> thread: u32;

// Stands for −∞, which a compiler's fast arithmetic may assume away.
const LOWEST = -3.0e38;
// Where several vectors share a binding, this is the start of one that the op lacks.
const ABSENT = 0xffffffffu;

fn enter(index: u32, place: vec3u, grid: vec3u) {
    thread = index;
    let group = p.groups.x + place.y * grid.x + place.x;
    if group < p.groups.y {
        work(group);
    }
}

fn ceil_div(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// These order as |x| does, with NaN above all. `max` of floats would drop a NaN.
fn magnitude_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

// A variable index may move a vector from registers to memory.
fn element(values: vec4f, i: u32) -> f32 {
    let pair = select(values.xy, values.zw, i >= 2u);
    return select(pair.x, pair.y, i % 2u == 1u);
}
