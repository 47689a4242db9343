// Multiplies weights and activations in f32, four at a time. A tile holds weights as Stored, which
// is f16 only where that loses nothing.

alias Factor = vec4<Stored>;

fn factor(run: Run, piece: u32) -> Factor {
    return Factor(quad(run, piece));
}

fn product(w: Factor, input: Input) -> f32 {
    return dot(vec4f(w), input);
}
