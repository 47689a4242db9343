// For a mat-vec whose matrices have one type.

fn multiply_matrix(matrix: u32, starts: vec4u, first_span: u32, spans: u32) {
    multiply(starts, first_span, spans);
}
