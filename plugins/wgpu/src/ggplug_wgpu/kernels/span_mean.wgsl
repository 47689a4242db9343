// A workgroup owns COLUMNS columns of one span. The threads of a column take its rows in turn.

struct Params {
    groups: vec2u,
    width: u32,
    x_rows: u32,
}

@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read_write> spans: array<vec2u>;

const STRANDS = THREADS / COLUMNS;

var<workgroup> sums: array<f32, THREADS>;

fn work(group: u32) {
    let tiles = ceil_div(p.width, COLUMNS);
    let column = group % tiles * COLUMNS + thread % COLUMNS;
    let span = min(spans[group / tiles], vec2(p.x_rows));
    var sum = 0.0;
    for (var row = span.x + thread / COLUMNS; row < span.y && column < p.width; row += STRANDS) {
        sum += x[row * p.width + column];
    }
    sums[thread] = sum;
    workgroupBarrier();
    if thread < COLUMNS && column < p.width {
        for (var strand = 1u; strand < STRANDS; strand++) {
            sum += sums[strand * COLUMNS + thread];
        }
        y[group / tiles * p.width + column] = sum / f32(span.y - span.x);
    }
}
