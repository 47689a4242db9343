// Every use of the matrix units. A subgroup adds Left × Right to Sums: MATRIX_M by MATRIX_K values
// times MATRIX_K by MATRIX_N. All its threads must make each call together, with equal arguments.
//
// WGSL gives no access to the values in a matrix, so they all pass through `board`, where places
// and strides count vectors of 16 bytes. A kernel uses a factor before the next barrier.

alias Left = subgroup_matrix_left<Element, MATRIX_K, MATRIX_M>;
alias Right = subgroup_matrix_right<Element, MATRIX_N, MATRIX_K>;
alias Sums = subgroup_matrix_result<f32, MATRIX_N, MATRIX_M>;

fn load_left(at: u32, stride: u32) -> Left {
    return subgroupMatrixLoad<Left, row_major>(&board, at, stride);
}

fn load_right(at: u32, stride: u32) -> Right {
    return subgroupMatrixLoad<Right, row_major>(&board, at, stride);
}

fn load_right_transposed(at: u32, stride: u32) -> Right {
    return subgroupMatrixLoad<Right, col_major>(&board, at, stride);
}

fn load_sums(at: u32, stride: u32) -> Sums {
    return subgroupMatrixLoad<Sums, row_major>(&board, at, stride);
}

fn store_sums(at: u32, stride: u32, sums: Sums) {
    subgroupMatrixStore<row_major>(&board, at, sums, stride);
}

fn plus_product(sums: Sums, left: Left, right: Right) -> Sums {
    return subgroupMatrixMultiplyAccumulate(left, right, sums);
}
