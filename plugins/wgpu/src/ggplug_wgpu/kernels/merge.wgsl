// A thread merges the partial results of attention for four values of a query, and adds its sink.

struct Params {
    groups: vec2u,
    first_query: u32,
    queries: u32,
    query_heads: u32,
    size: u32,
    parts: u32,
    has_sinks: u32,
}

@group(0) @binding(0) var<storage, read_write> partials: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read> sinks: array<f32>;

// The parts that are loaded before any is used, so that their waits overlap.
const BATCH = 4u;

fn work(group: u32) {
    let quads = ceil_div(p.size, 4u);
    let query = (group * THREADS + thread) / quads;
    let quad = (group * THREADS + thread) % quads;
    if query >= p.queries {
        return;
    }
    var peak = LOWEST;
    var total = 0.0;
    if p.has_sinks != 0u {
        peak = sinks[query % p.query_heads];
        total = 1.0;
    }
    var sum = vec4f();
    for (var first = 0u; first < p.parts; first += BATCH) {
        var sums: array<vec4f, BATCH>;
        var ends: array<vec2f, BATCH>;
        for (var i = 0u; i < BATCH; i++) {
            let at = (query * p.parts + min(first + i, p.parts - 1u)) * (quads + 1u);
            sums[i] = partials[at + quad];
            ends[i] = partials[at + quads].xy;
        }
        for (var i = 0u; i < BATCH; i++) {
            let higher = max(peak, ends[i].x);
            let factors = exp(vec2(peak, ends[i].x) - higher) * vec2(1.0, f32(first + i < p.parts));
            sum = sum * factors.x + sums[i] * factors.y;
            total = total * factors.x + ends[i].y * factors.y;
            peak = higher;
        }
    }
    for (var i = 0u; i < 4u; i++) {
        if 4u * quad + i < p.size {
            y[(p.first_query + query) * p.size + 4u * quad + i] = sum[i] / total;
        }
    }
}
