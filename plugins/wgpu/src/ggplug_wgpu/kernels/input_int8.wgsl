// Activations for packed dot products: a run of 32 is one piece, in signed bytes with one scale.

const PIECES = 1u;

// The sums of each half's bytes are what a weight's offset multiplies.
struct Input {
    low: vec4u,
    high: vec4u,
    sums: vec2f,
    scale: f32,
}
