// The gated delta rule, in the layout of columns.wgsl.

@group(0) @binding(5) var<storage, read_write> qkv: array<f32>;
@group(0) @binding(6) var<storage, read_write> alpha: array<f32>;
@group(0) @binding(7) var<storage, read_write> beta: array<f32>;

fn advance(s: ptr<function, array<vec4f, THREAD_ROWS>>, token: u32, head: u32, columns: vec4u) -> vec4f {
    let lane = thread % TEAM;
    let keys = p.key_heads * p.key_size;
    let values = p.heads * p.value_size;
    let row = token * (2u * keys + values);
    var qk = array<vec2f, THREAD_ROWS>();
    var squares = vec2f();
    var recalled = vec4f();
    for (var i = 0u; i < THREAD_ROWS; i++) {
        let at = row + head / p.run % p.key_heads * p.key_size + i * TEAM + lane;
        if i * TEAM + lane < p.key_size {
            qk[i] = vec2(qkv[at], qkv[at + keys]);
        }
        squares += qk[i] * qk[i];
        recalled += qk[i].y * (*s)[i];
    }
    let units = inverseSqrt(team_sum(squares.xyxy).xy + p.eps);
    let gate = token * p.heads + head;
    let decay = exp(rate(head) * softplus(alpha[gate] + bias(head)));
    let at = row + 2u * keys + columns;
    let v = vec4(qkv[at.x], qkv[at.y], qkv[at.z], qkv[at.w]);
    let change = (v - decay * units.y * team_sum(recalled)) * sigmoid(beta[gate]) * units.y;
    var read = vec4f();
    for (var i = 0u; i < THREAD_ROWS; i++) {
        (*s)[i] = decay * (*s)[i] + qk[i].y * change;
        read += qk[i].x * (*s)[i];
    }
    return team_sum(read) * units.x * inverseSqrt(f32(p.key_size));
}
