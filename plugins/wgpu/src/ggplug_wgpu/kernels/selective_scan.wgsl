// Mamba-2's recurrence, in the layout of columns.wgsl. Its groups' B and C are the key heads.

@group(0) @binding(5) var<storage, read_write> xbc: array<f32>;
@group(0) @binding(6) var<storage, read_write> dt: array<f32>;

fn advance(s: ptr<function, array<vec4f, THREAD_ROWS>>, token: u32, head: u32, columns: vec4u) -> vec4f {
    let lane = thread % TEAM;
    let keys = p.key_heads * p.key_size;
    let values = p.heads * p.value_size;
    let row = token * (values + 2u * keys);
    let b = row + values + head / (p.heads / p.key_heads) * p.key_size;
    let delta = softplus(dt[token * p.heads + head] + bias(head));
    let decay = exp(rate(head) * delta);
    let at = row + columns;
    let x = vec4(xbc[at.x], xbc[at.y], xbc[at.z], xbc[at.w]);
    var read = vec4f();
    for (var i = 0u; i < THREAD_ROWS; i++) {
        let own = i * TEAM + lane;
        if own < p.key_size {
            (*s)[i] = decay * (*s)[i] + xbc[b + own] * (delta * x);
            read += xbc[b + keys + own] * (*s)[i];
        }
    }
    return team_sum(read) + vectors[fixed.starts.z + head] * x;
}
