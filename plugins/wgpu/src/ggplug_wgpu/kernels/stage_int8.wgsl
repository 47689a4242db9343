// Rounds a piece of the activations to bytes.

fn staged(row: u32, piece: u32) -> Input {
    var quads: array<vec4f, 8>;
    var peaks = vec4u();
    for (var i = 0u; i < 8u; i++) {
        quads[i] = input_quad(row, piece * 8u + i);
        peaks = max(peaks, bitcast<vec4u>(quads[i]) & vec4(0x7fffffffu));
    }
    let peak = bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
    let inverse = 1.0 / max(peak, 1e-30);
    var words: array<vec4u, 2>;
    var sums = vec2i();
    for (var i = 0u; i < 8u; i++) {
        let word = pack4x8snorm(quads[i] * inverse);
        words[i / 4u][i % 4u] = word;
        sums[i / 4u] += dot4I8Packed(word, 0x01010101u);
    }
    return Input(words[0], words[1], vec2f(sums), peak / 127.0);
}

fn rescaled(input: Input, scale: f32) -> Input {
    return Input(input.low, input.high, input.sums, input.scale * scale);
}
