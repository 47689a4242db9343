// For a mat-vec whose matrices have two types, as q, k and v often do. The second has its own copy
// of matvec_rows.wgsl and of the files that this calls.

fn multiply_matrix(matrix: u32, starts: vec4u, first_span: u32, spans: u32) {
    if of_matrix(fixed.types, matrix) == 0u {
        multiply(starts, first_span, spans);
    } else {
        second_multiply(starts, first_span, spans);
    }
}
