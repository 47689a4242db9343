// Rounds a piece of the activations to bytes. Four threads share it, so that a team reads adjacent
// values, and the first of them gets the result.

const STAGERS = 4u;

alias Share = mat2x4f;

fn share_of(row: u32, piece: u32) -> Share {
    let first = piece * 8u + thread % STAGERS * 2u;
    return Share(input_quad(row, first), input_quad(row, first + 1u));
}

fn staged(share: Share) -> Input {
    let a = share[0];
    let b = share[1];
    let sizes = max(bitcast<vec4u>(a) & vec4(0x7fffffffu), bitcast<vec4u>(b) & vec4(0x7fffffffu));
    var largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    largest = max(largest, neighbour(vec4(largest), 1u).x);
    let peak = bitcast<f32>(max(largest, neighbour(vec4(largest), 2u).x));

    let inverse = 1.0 / max(peak, 1e-30);
    let own = vec2(pack4x8snorm(a * inverse), pack4x8snorm(b * inverse));
    let low = vec4(own, neighbour(own.xyxy, 1u).xy);
    let high = neighbour(low, 2u);
    let sums = vec2f(vec2(dot16(low, vec4(0x01010101u)), dot16(high, vec4(0x01010101u))));
    return Input(low, high, peak / 127.0 * vec4(1.0, sums.x + sums.y, sums));
}

fn rescaled(input: Input, scale: f32) -> Input {
    return Input(input.low, input.high, input.terms * scale);
}
