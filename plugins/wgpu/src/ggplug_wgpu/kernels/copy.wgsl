// A thread copies 16 bytes.

struct Params {
    groups: vec2u,
    vectors: u32,
}

@group(0) @binding(0) var<storage, read_write> x: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> y: array<vec4u>;

fn work(group: u32) {
    let i = group * THREADS + thread;
    if i < p.vectors {
        y[i] = x[i];
    }
}
