// The inner loop of matvec.wgsl: ROWS rows of one type times the staged tokens.
//
// A thread takes SPAN adjacent runs of 32 values, which share their loads in a K-quant. It starts
// the loads of AHEAD such spans of every row before it uses any, since they wait far longer than
// the arithmetic takes.

fn multiply(starts: vec4u, first_span: u32, spans: u32) {
    for (var first = thread % LANES; first < spans; first += AHEAD * LANES) {
        var unpacked: array<array<Run, ROWS>, AHEAD * SPAN>;
        for (var j = 0u; j < AHEAD * SPAN; j++) {
            let span = first_span + min(first + j / SPAN * LANES, spans - 1u);
            for (var r = 0u; r < ROWS; r++) {
                unpacked[j][r] = unpack(starts[r], span * SPAN + j % SPAN);
            }
        }
        for (var j = 0u; j < AHEAD * SPAN; j++) {
            // A branch around a spare span would let the compiler move its loads down here.
            let is_spare = j >= SPAN && first + j / SPAN * LANES >= spans;
            let span = min(first + j / SPAN * LANES, spans - 1u);
            for (var piece = 0u; piece < PIECES; piece++) {
                var factors: array<Factor, ROWS>;
                for (var r = 0u; r < ROWS; r++) {
                    factors[r] = factor(unpacked[j][r], piece);
                }
                for (var t = 0u; t < TOKENS; t++) {
                    let start = (t * SPAN_PIECES + j % SPAN * PIECES + piece) * SPANS;
                    let input = inputs[start + span];
                    for (var r = 0u; r < ROWS; r++) {
                        let sum = plus_product(sums[t][r], factors[r], input);
                        sums[t][r] = select(sum, sums[t][r], is_spare);
                    }
                }
            }
        }
    }
}
