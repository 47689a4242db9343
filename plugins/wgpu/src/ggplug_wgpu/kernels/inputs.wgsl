// Reads the activations of a matrix product. A norm's weight is applied here, and its division is
// left to the caller, who finds the sum of what this thread has read in `squares`.

@group(0) @binding(1) var<storage, read_write> x: array<vec4f>;
@group(0) @binding(2) var<storage, read> norm: array<vec4f>;

var<private> squares: f32;

// Values 4 × i onwards of a row, with zeros past its end. Only float weights allow a RAGGED width.
fn input_quad(row: u32, i: u32) -> vec4f {
    if 4u * i >= p.width {
        return vec4f();
    }
    var values = vec4f();
    if RAGGED && p.width % 4u != 0u {
        for (var j = 0u; j < min(p.width - 4u * i, 4u); j++) {
            let at = row * p.width + 4u * i + j;
            values[j] = x[at / 4u][at % 4u];
        }
    } else {
        values = x[row * (p.width / 4u) + i];
    }
    if p.has_norm != 0u {
        squares += dot(values, values);
        values *= norm[i];
    }
    return values;
}

fn norm_scales(sums_of_squares: vec4f) -> vec4f {
    if p.has_norm == 0u {
        return vec4(1.0);
    }
    return inverseSqrt(group_sum(sums_of_squares) / f32(p.width) + p.eps);
}
