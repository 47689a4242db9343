// Takes a piece of the activations as it is.

const STAGERS = 1u;

fn staged(row: u32, piece: u32) -> Input {
    return input_quad(row, piece);
}

fn rescaled(input: Input, scale: f32) -> Input {
    return input * scale;
}
