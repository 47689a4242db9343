// Mamba-2's recurrence, in the layout of columns.cuh. KEY_SIZE is the state size.
#include "columns.cuh"

struct Scan {
    const float *xbc, *dt, *rate, *bias, *skip;
    float *y;
    int heads, groups, head_size;
};

KERNEL(COLUMN_LANES *COLUMNS)
void selective_scan(Slots slots, Scan op) {
    begin_kernel();
    const int keys = op.groups * KEY_SIZE, values = op.heads * op.head_size;
    auto advance = [&](float (&s)[EACH], int t, int head, int column) {
        const float *row = op.xbc + u64(t) * (values + 2 * keys);
        const float *b = row + values + head / (op.heads / op.groups) * KEY_SIZE;
        float step = softplus(op.dt[t * op.heads + head] + op.bias[head]);
        float decay = expf(op.rate[head] * step), change = row[column] * step, read = 0;
        UNROLL
        for (int i = 0; i < EACH; i++) {
            s[i] = s[i] * decay + element(b, i) * change;
            read += element(b + keys, i) * s[i];
        }
        return warp_sum<COLUMN_LANES>(read) + op.skip[head] * row[column];
    };
    scan_columns(slots, op.heads, op.head_size, op.y, advance);
}
