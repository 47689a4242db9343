// Multiplies weights and activations in f32, four at a time. A tile holds weights as Stored, which
// is f16 only where that loses nothing.

alias Factor = vec4<Stored>;

fn factor(run: Run, piece: u32) -> Factor {
    return Factor(quad(run, piece));
}

fn plus_product(sum: f32, w: Factor, input: Input) -> f32 {
    let terms = vec4f(w) * input;
    return sum + terms.x + terms.y + terms.z + terms.w;
}
