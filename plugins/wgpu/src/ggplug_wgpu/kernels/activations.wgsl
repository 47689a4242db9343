// The gates of `glu`, numbered as in ACTIVATIONS.

const SILU = 0u;
const GELU = 1u;
const SIGMOID = 2u;
const CLAMPED_SILU = 3u;

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(-x));
}

fn gated(activation: u32, gate: f32, up: f32) -> f32 {
    var argument = gate;
    var factor = gate * up;
    if activation == GELU {
        argument = 1.5957691216 * (gate + 0.044715 * gate * gate * gate);
    } else if activation == SIGMOID {
        factor = up;
    } else if activation == CLAMPED_SILU {
        // Comparisons keep a NaN, which `min` and `clamp` may not.
        let capped = select(gate, 7.0, gate > 7.0);
        argument = 1.702 * capped;
        factor = capped * (select(up, 7.0 * sign(up), abs(up) > 7.0) + 1.0);
    }
    return factor * sigmoid(argument);
}
