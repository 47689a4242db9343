// Stands for matrices.wgsl at any shape, on subgroups of SUBGROUP threads. A factor is only its
// place on the board, and a thread has every SUBGROUP-th of the sums.

struct Factor {
    at: u32,
    stride: u32,
    is_transposed: bool,
}

alias Left = Factor;
alias Right = Factor;

const OWN_SUMS = MATRIX_M * MATRIX_N / SUBGROUP;

struct Sums {
    own: array<f32, OWN_SUMS>,
}

fn load_left(at: u32, stride: u32) -> Left {
    return Factor(at, stride, false);
}

fn load_right(at: u32, stride: u32) -> Right {
    return Factor(at, stride, false);
}

fn load_right_transposed(at: u32, stride: u32) -> Right {
    return Factor(at, stride, true);
}

fn own_place(i: u32) -> vec2u {
    let index = i * SUBGROUP + thread % SUBGROUP;
    return vec2(index / MATRIX_N, index % MATRIX_N);
}

fn element_of(factor: Factor, row: u32, column: u32) -> f32 {
    let place = select(vec2(row, column), vec2(column, row), factor.is_transposed);
    let at = factor.at + place.x * factor.stride + place.y / VECTOR_VALUES;
    let word = board[at][place.y * 4u / VECTOR_VALUES % 4u];
    return select(bitcast<f32>(word), unpack2x16float(word >> (place.y % 2u * 16u)).x, HALVES);
}

fn load_sums(at: u32, stride: u32) -> Sums {
    var sums: Sums;
    for (var i = 0u; i < OWN_SUMS; i++) {
        let place = own_place(i);
        sums.own[i] = bitcast<f32>(board[at + place.x * stride + place.y / 4u][place.y % 4u]);
    }
    return sums;
}

fn store_sums(at: u32, stride: u32, sums: Sums) {
    for (var i = 0u; i < OWN_SUMS; i++) {
        let place = own_place(i);
        board[at + place.x * stride + place.y / 4u][place.y % 4u] = bitcast<u32>(sums.own[i]);
    }
}

fn plus_product(sums: Sums, left: Left, right: Right) -> Sums {
    var result = sums;
    // A bound that the compiler cannot see keeps the loop rolled, and so quick to compile.
    for (var k = 0u; k < min(MATRIX_K, p.groups.y * MATRIX_K); k++) {
        let factor = element_of(right, k, own_place(0u).y);
        for (var i = 0u; i < OWN_SUMS; i++) {
            result.own[i] += element_of(left, own_place(i).x, k) * factor;
        }
    }
    return result;
}
