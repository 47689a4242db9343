// Adds up the words of a buffer, modulo 2³². A workgroup reads CHUNK vectors of 16 bytes.

struct Params {
    groups: vec2u,
    vectors: u32,
}

@group(0) @binding(0) var<storage, read> data: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> total: atomic<u32>;

var<workgroup> own_total: atomic<u32>;

fn work(group: u32) {
    if thread == 0u {
        atomicStore(&own_total, 0u);
    }
    workgroupBarrier();
    var sum = vec4u();
    for (var i = group * CHUNK + thread; i < min((group + 1u) * CHUNK, p.vectors); i += THREADS) {
        sum += data[i];
    }
    atomicAdd(&own_total, sum.x + sum.y + sum.z + sum.w);
    workgroupBarrier();
    if thread == 0u {
        atomicAdd(&total, atomicLoad(&own_total));
    }
}
