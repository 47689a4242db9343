// Reads the activations of a matrix product. A norm's weight is applied here, and its division is
// left to the caller, who finds the sum of what this thread has read in `squares`.

@group(0) @binding(1) var<storage, read_write> x: array<vec4f>;
@group(0) @binding(2) var<storage, read> norm: array<vec4f>;

var<private> squares: f32;

// Values 4 × i onwards of a row, with zeros past its end. Only float weights allow a RAGGED width.
// With no branch between them, the loads of several calls are in flight together.
fn input_quad(row: u32, i: u32) -> vec4f {
    let inside = min(i, (p.width - 1u) / 4u);
    var values = vec4f();
    if RAGGED && p.width % 4u != 0u {
        for (var j = 0u; j < min(p.width - 4u * inside, 4u); j++) {
            let at = row * p.width + 4u * inside + j;
            values[j] = x[at / 4u][at % 4u];
        }
    } else {
        values = x[row * (p.width / 4u) + inside];
    }
    values = select(vec4f(), values, i == inside);
    squares += dot(values, values);
    return values * select(vec4(1.0), norm[inside * p.has_norm], p.has_norm != 0u);
}

fn norm_scale(sum_of_squares: f32) -> f32 {
    return select(1.0, inverseSqrt(sum_of_squares / f32(p.width) + p.eps), p.has_norm != 0u);
}
