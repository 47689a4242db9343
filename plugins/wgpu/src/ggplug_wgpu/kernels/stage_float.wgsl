// Takes a piece of the activations as it is.

const STAGERS = 1u;

alias Share = vec4f;

fn share_of(row: u32, piece: u32) -> Share {
    return input_quad(row, piece);
}

fn staged(share: Share) -> Input {
    return share;
}

fn rescaled(input: Input, scale: f32) -> Input {
    return input * scale;
}
