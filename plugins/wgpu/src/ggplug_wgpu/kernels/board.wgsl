// The workgroup memory of a kernel with matrices. It is one array, so that sums can take the place
// of the factors.

var<workgroup> board: array<vec4u, BOARD_VECTORS>;

const EIGHT_VECTORS = 8u / VECTOR_VALUES;

fn put_eight(at: u32, first: vec4f, second: vec4f) {
    board[at] = packed(first, second);
    if !HALVES {
        board[at + 1u] = bitcast<vec4u>(second);
    }
}

// Kernels share their matrices among as many subgroups as there are at the largest size. If the
// driver chooses a smaller one, the spare subgroups only help to fill the board.
fn subgroup_index() -> u32 {
    return thread / subgroup_threads();
}
