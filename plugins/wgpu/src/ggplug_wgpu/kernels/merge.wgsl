// A workgroup merges the partial results of attention for one query, and adds its sink.

struct Params {
    groups: vec2u,
    first_query: u32,
    query_heads: u32,
    size: u32,
    parts: u32,
    has_sinks: u32,
}

@group(0) @binding(0) var<storage, read_write> partials: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read> sinks: array<f32>;

fn work(query: u32) {
    let quads = ceil_div(p.size, 4u);
    for (var i = thread; i < quads; i += THREADS) {
        var peak = LOWEST;
        var total = 0.0;
        if p.has_sinks != 0u {
            peak = sinks[query % p.query_heads];
            total = 1.0;
        }
        var sum = vec4f();
        for (var part = query * p.parts; part < (query + 1u) * p.parts; part++) {
            let own = partials[part * (quads + 1u) + quads];
            let higher = max(peak, own.x);
            let factors = exp(vec2(peak, own.x) - higher);
            sum = sum * factors.x + partials[part * (quads + 1u) + i] * factors.y;
            total = total * factors.x + own.y * factors.y;
            peak = higher;
        }
        for (var j = 0u; j < min(p.size - 4u * i, 4u); j++) {
            y[(p.first_query + query) * p.size + 4u * i + j] = sum[j] / total;
        }
    }
}
