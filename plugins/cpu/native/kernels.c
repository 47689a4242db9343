// Compiled once for each instruction set, with ISA set to its name. Each file builds on those
// above it, and all of them inline into one table.
#include "isa.h"

#include "kernels/rows.c"
#include "kernels/logits.c"
#include "kernels/sample.c"
#include "kernels/elementwise.c"
#include "kernels/rope.c"
#include "kernels/codebooks.c"
#include "kernels/weights.c"
#include "kernels/float_tile.c"
#include "kernels/activations.c"
#include "kernels/paired_tile.c"
#include "kernels/int_tile.c"
#include "kernels/linear.c"
#include "kernels/flat.c"
#include "kernels/experts.c"
#include "kernels/recurrent.c"
#include "kernels/cache.c"
#include "kernels/cache_write.c"
#include "kernels/cache_tile.c"
#include "kernels/value_scores.c"
#include "kernels/softmax.c"
#include "kernels/attention.c"
#include "kernels/spans.c"
#include "kernels/ceilings.c"

const Kernels SUFFIXED(ISA, _kernels) = {
    .name = STRING(ISA),
    .panel_rows = PANEL_ROWS,
    .page_size = PAGE_SLOTS,
    .encode = SUFFIXED(ISA, _encode),
    .repack = repack,
    .load = load_pieces,
    .page_bytes = page_bytes,
    .linear_workspace = linear_workspace,
    .expert_workspace = expert_workspace,
    .attention_workspace = attention_workspace,
    .span_workspace = span_workspace,
    .lookup = lookup,
    .linear = linear_of_any_shape,
    .norm = norm,
    .add = add,
    .mul = mul,
    .glu = glu,
    .scale = scale,
    .slice = slice,
    .hadamard = hadamard,
    .gather = gather,
    .top_k = top_k,
    .log_sum_exp = log_sum_exp,
    .sample = sample,
    .rope = rope,
    .kv_write = kv_write,
    .attention = attention,
    .copy_pages = copy_pages,
    .route = route,
    .experts = experts,
    .weighted_sum = weighted_sum,
    .causal_conv = causal_conv,
    .gated_delta = gated_delta,
    .selective_scan = selective_scan,
    .layer_norm = layer_norm,
    .gelu = gelu,
    .clamp = clamp,
    .axial_rope = axial_rope,
    .span_attention = span_attention,
    .span_mean = span_mean,
    .sweep = sweep,
    .spin = spin,
};
