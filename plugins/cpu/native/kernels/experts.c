// A mixture of experts. A choice is one of a token's k experts, and has a row of y.
//
// The choices are sorted by expert, so that each expert has one batch, which goes through the tiles
// of linear.c. First a task gathers and quantizes one batch. Then a task is one panel of one
// expert. A row's result does not depend on its batch.
//
// Workspace: [that of linear.c, with a row for each choice][batches][counts][sorted choices].
#include "formats.h"

typedef struct {
    int32_t expert, first, count;
} ExpertBatch;

typedef struct {
    const Experts *op;
    Batch all;
    ExpertBatch *batches;
    int32_t *choices;
    bool any_float, any_quantized;
} ExpertJob;

static size_t expert_workspace(int32_t columns, int32_t choices, int32_t experts, bool any_float,
                               int32_t threads) {
    return batch_bytes(columns, choices, any_float, threads) +
           experts * (sizeof(ExpertBatch) + sizeof(int32_t)) + choices * sizeof(int32_t);
}

// A counting sort. Returns how many experts were chosen.
static int sort_choices(ExpertJob *job, int32_t *places) {
    const Experts *op = job->op;
    int chosen = 0;
    memset(places, 0, op->experts * sizeof *places);
    for (int i = 0; i < job->all.tokens; i++) places[op->ids[i]]++;
    for (int expert = 0, first = 0; expert < op->experts; expert++) {
        int count = places[expert];
        if (count) job->batches[chosen++] = (ExpertBatch){expert, first, count};
        places[expert] = first;
        first += count;
    }
    for (int i = 0; i < job->all.tokens; i++) job->choices[places[op->ids[i]]++] = i;
    return chosen;
}

INLINE Batch batch_of(const ExpertJob *job, ExpertBatch it) {
    Batch batch = job->all;
    batch.tokens = it.count;
    batch.targets = job->choices + it.first;
    batch.quantized += it.first * (batch.columns / 32);
    if (job->any_float) batch.floats += it.first * batch.columns;
    return batch;
}

static void gather_batch(const void *context, int64_t index, int thread) {
    const ExpertJob *job = context;
    const Experts *op = job->op;
    Batch batch = batch_of(job, job->batches[index]);
    for (int t = 0; t < batch.tokens; t++) {
        const float *x = op->x + batch.targets[t] / (op->shared_input ? op->k : 1) * batch.columns;
        if (job->any_float) memcpy(batch.floats + t * batch.columns, x, batch.columns * sizeof *x);
        if (job->any_quantized) quantize_token(&batch, t, x);
    }
}

// Each expert's matrix is padded to whole panels.
static Projection of_expert(Projection stack, int64_t expert) {
    Matrix *weight = &stack.weight;
    weight->panels = panel_at(weight, format_of(weight->type), expert * panel_count(&stack));
    if (stack.addend) stack.addend += expert * weight->rows;
    return stack;
}

static void expert_panel(const void *context, int64_t task, int thread) {
    const ExpertJob *job = context;
    const Experts *op = job->op;
    int64_t panels = panel_count(op->projection);
    ExpertBatch it = job->batches[task / panels];
    Batch batch = batch_of(job, it);
    if (op->gate) project_panel(&batch, of_expert(*op->gate, it.expert), task % panels, thread);
    project_panel(&batch, of_expert(*op->projection, it.expert), task % panels, thread);
}

static bool experts(Pool *pool, const void *arguments) {
    const Experts *op = arguments;
    int choices = *op->rows * op->k, columns = op->projection->weight.columns;
    if (!all_below(op->ids, choices, op->experts)) return false;
    const Projection *gate = op->gate ? op->gate : op->projection;
    ExpertJob job = {op};
    job.any_float = !is_quantized(gate) || !is_quantized(op->projection);
    job.any_quantized = is_quantized(gate) || is_quantized(op->projection);
    job.all = batch_in(op->workspace, columns, choices, job.any_float, pool_threads(pool));
    job.batches = (ExpertBatch *)(job.all.quantized + choices * (job.all.columns / 32));
    int32_t *places = (int32_t *)(job.batches + op->experts);
    job.choices = places + op->experts;
    int chosen = sort_choices(&job, places);
    parallel_for(pool, chosen, gather_batch, &job);
    parallel_for(pool, chosen * panel_count(op->projection), expert_panel, &job);
    return true;
}

static void route_row(const void *context, int64_t row, int thread) {
    const Reduction *op = context;
    top_k_row(op, row, thread);
    float *shares = op->y + row * op->k, peak = shares[0], total = 0;
    for (int i = 0; i < op->k; i++) total += shares[i] = expf(shares[i] - peak);
    for (int i = 0; i < op->k; i++)
        shares[i] = shares[i] / total * (op->scales ? op->scales[op->ids[row * op->k + i]] : 1);
}

static bool route(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Reduction *)arguments)->rows, route_row, arguments);
    return true;
}

static void weighted_sum_row(const void *context, int64_t row, int thread) {
    const WeightedSum *op = context;
    for (int64_t i = 0, width = op->width; i < width; i += LANES) {
        vfloat sum = {0};
        for (int64_t choice = row * op->k; choice < (row + 1) * op->k; choice++)
            sum = vfma(load_some(op->x + choice * width + i, width - i), vsplat(op->shares[choice]),
                       sum);
        store_some(op->y + row * width + i, sum, width - i);
    }
}

static bool weighted_sum(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const WeightedSum *)arguments)->rows, weighted_sum_row, arguments);
    return true;
}
