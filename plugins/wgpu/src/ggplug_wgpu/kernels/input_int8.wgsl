// Activations for packed dot products: a run of 32 is one piece, in signed bytes with one scale.

const PIECES = 1u;

// `terms` has the scale, then the sums of the run and of each half, which offsets multiply.
struct Input {
    low: vec4u,
    high: vec4u,
    terms: vec4f,
}

fn dot16(a: vec4u, b: vec4u) -> i32 {
    return plus_dot16(0, a, b);
}

// In this order each sum folds into the next dot product's instruction.
fn plus_dot16(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z)
        + dot4I8Packed(a.w, b.w);
}
