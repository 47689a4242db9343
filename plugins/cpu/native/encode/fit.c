// Chooses a block's scales and codes, for the least weighted squared error.
//
// A block's values fall into groups. A value is stored as a level, and comes back as
// `level × step - depth`, with its group's step and depth. In a block of several groups those are
// small multiples of two half floats, the units.
//
// Each lane of a vector holds a block of its own, and nothing here is fused, so every instruction
// set writes the same bytes.

enum { MAX_VALUES = 256, MAX_GROUPS = 16 };

typedef struct {
    int32_t type, bytes, groups, group_size;
    // The range of the levels. Those that start at 0 have a depth.
    float lowest, highest;
    // The range of a step's multiple, and of a depth's.
    float least_multiple, most_multiple;
    // How far from the last level the search puts a group's extreme, in levels.
    float stretch;
    // How many multiples it tries on each side of the nearest.
    int32_t neighbours;
} Format;

typedef struct {
    vfloat step, depth;
} Line;

typedef struct {
    vfloat values[MAX_VALUES], weights[MAX_VALUES];
    Line unit, multiples[MAX_GROUPS];
    vint codes[MAX_VALUES]; // Counted from the lowest level.
} Block;

// The places that an extreme is tried at, on each side of its level.
enum { PEAK_TRIES = 8, END_TRIES = 2, REFITS = 2 };

static const float IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};

INLINE bool has_depth(const Format *f) { return f->lowest == 0; }
INLINE bool has_iq4_levels(const Format *f) { return f->highest == IQ4_LEVELS[15]; }

INLINE vfloat vmin(vfloat a, vfloat b) { return -vmax(-a, -b); }
INLINE vfloat vabs(vfloat x) { return -minus_size(x); }
INLINE vint truncated(vfloat x) { return __builtin_convertvector(x, vint); }
INLINE vfloat reciprocal(vfloat x) { return vselect(vabs(x) > 1e-30f, 1 / x, vsplat(0)); }

// Instruction sets differ in the sign of the larger of two zeros.
INLINE vfloat plain_zero(vfloat x) { return x + 0.f; }

INLINE vfloat vsqrt(vfloat x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
}

INLINE vfloat within(vfloat x, float least, float most) {
    return vmin(vmax(x, vsplat(least)), vsplat(most));
}

INLINE vfloat nearest_whole(vfloat x, float least, float most) {
    return within(x, least, most) + ROUNDER - ROUNDER;
}

INLINE vfloat nearest_half_float(vfloat x) {
    vhalves halves = to_f16(within(x, -65504, 65504));
    return plain_zero(load_f16((const uint8_t *)&halves));
}

INLINE vint is_above_iq4_level(vfloat x, int i) {
    return x > (IQ4_LEVELS[i] + IQ4_LEVELS[i + 1]) / 2;
}

INLINE vfloat nearest_level(const Format *f, vfloat x) {
    if (!has_iq4_levels(f)) return nearest_whole(x, f->lowest, f->highest);
    vint level = (vint){0} + (int)IQ4_LEVELS[0];
    _Pragma("GCC unroll 15") for (int i = 0; i < 15; i++) {
        level += is_above_iq4_level(x, i) & (int)(IQ4_LEVELS[i + 1] - IQ4_LEVELS[i]);
    }
    return to_floats(level);
}

INLINE vint nearest_code(const Format *f, vfloat x) {
    if (!has_iq4_levels(f)) return truncated(nearest_level(f, x) - f->lowest);
    vint code = {0};
    for (int i = 0; i < 15; i++) code -= is_above_iq4_level(x, i);
    return code;
}

// The first value of the largest magnitude.
static vfloat peak_of(const vfloat *x, int count) {
    vfloat peak = {0};
    for (int i = 0; i < count; i++) peak = vselect(vabs(x[i]) > vabs(peak), x[i], peak);
    return peak;
}

static void find_ends(const vfloat *x, int count, vfloat *low, vfloat *high) {
    *low = *high = x[0];
    for (int i = 1; i < count; i++) *low = vmin(*low, x[i]), *high = vmax(*high, x[i]);
    *low = plain_zero(*low), *high = plain_zero(*high);
}

// A line with its merit, which is more for less error.
typedef struct {
    Line line;
    vfloat merit;
} Best;

INLINE void keep_better(Best *best, Line line, vfloat merit) {
    vint is_better = merit > best->merit;
    best->line.step = vselect(is_better, line.step, best->line.step);
    best->line.depth = vselect(is_better, line.depth, best->line.depth);
    best->merit = vselect(is_better, merit, best->merit);
}

// Rounds a group to the levels of `trial`, and fits a line to those levels by least squares.
NOINLINE void try_levels(const Format *f, const vfloat *x, const vfloat *w, const Line *trial,
                         Best *best) {
    vfloat inverse = reciprocal(trial->step), ll = {0}, lx = {0};
    if (!has_depth(f)) {
        for (int i = 0; i < f->group_size; i++) {
            vfloat level = nearest_level(f, x[i] * inverse), weighted = w[i] * level;
            ll += weighted * level, lx += weighted * x[i];
        }
        vfloat step = lx * reciprocal(ll);
        return keep_better(best, (Line){step}, step * lx);
    }
    vfloat total = {0}, sum_l = {0}, sum_x = {0};
    for (int i = 0; i < f->group_size; i++) {
        vfloat level = nearest_whole((x[i] + trial->depth) * inverse, 0, f->highest);
        vfloat weighted = w[i] * level;
        ll += weighted * level, lx += weighted * x[i];
        total += w[i], sum_l += weighted, sum_x += w[i] * x[i];
    }
    vfloat mean_l = sum_l * reciprocal(total), mean_x = sum_x * reciprocal(total);
    vfloat spread = ll - mean_l * sum_l;
    // Where all the weight is on one level, the spread is only rounding error.
    vfloat step = vselect(spread > 1e-5f * ll, (lx - mean_x * sum_l) / spread, trial->step);
    vfloat depth = step * mean_l - mean_x;
    if (f->groups > 1) { // A multiple of the unit cannot be negative.
        step = vselect(depth < 0.f, lx * reciprocal(ll), step);
        depth = vmax(depth, vsplat(0));
    }
    vfloat merit =
        step * (2 * lx - step * ll) - depth * (2 * (sum_x - step * sum_l) + depth * total);
    keep_better(best, (Line){step, depth}, merit);
}

// The best line for a group, if its step and depth could be any floats.
static Line fit_group(const Format *f, const vfloat *x, const vfloat *w) {
    Best best = {0};
    if (has_depth(f)) {
        vfloat low, high;
        find_ends(x, f->group_size, &low, &high);
        if (f->groups > 1) low = vmin(low, vsplat(0));
        float stride = f->stretch / END_TRIES;
        for (int below = -END_TRIES; below <= END_TRIES; below++) {
            for (int above = -END_TRIES; above <= END_TRIES; above++) {
                vfloat step = (high - low) * (1 / (f->highest + stride * (below + above)));
                try_levels(f, x, w, &(Line){step, -low - step * (stride * below)}, &best);
            }
        }
    } else {
        vfloat peak = peak_of(x, f->group_size);
        for (int place = -PEAK_TRIES; place <= PEAK_TRIES; place++) {
            float shift = f->stretch * place / PEAK_TRIES;
            try_levels(f, x, w, &(Line){peak * (1 / (f->lowest + shift))}, &best);
            try_levels(f, x, w, &(Line){peak * (1 / (f->highest + shift))}, &best);
        }
    }
    for (int i = 0; i < REFITS; i++) try_levels(f, x, w, &best.line, &best);
    return best.line;
}

INLINE Line line_of(Line unit, Line multiples) {
    return (Line){unit.step * multiples.step, unit.depth * multiples.depth};
}

// The multiples that serve a group best, of those near to its own best line.
NOINLINE Line fit_multiples(const Format *f, const vfloat *x, const vfloat *w, const Line *unit,
                            const Line *wanted) {
    Best best = {.merit = vsplat(-INFINITY)};
    Line exact = line_of((Line){reciprocal(unit->step), reciprocal(unit->depth)}, *wanted);
    int depths = has_depth(f) ? f->neighbours : 0;
    for (int steeper = -f->neighbours; steeper <= f->neighbours; steeper++) {
        for (int deeper = -depths; deeper <= depths; deeper++) {
            Line multiples = {
                nearest_whole(exact.step + (float)steeper, f->least_multiple, f->most_multiple),
                nearest_whole(exact.depth + (float)deeper, 0, f->most_multiple)};
            Line line = line_of(*unit, multiples);
            vfloat inverse = reciprocal(line.step), error = {0};
            for (int i = 0; i < f->group_size; i++) {
                vfloat raised = x[i] + line.depth;
                vfloat miss = nearest_level(f, raised * inverse) * line.step - raised;
                error += w[i] * miss * miss;
            }
            keep_better(&best, multiples, -error);
        }
    }
    return best.line;
}

// Moves the step's unit, and then the depth's, to where it serves the nearest levels best. A column
// that matters far more than the rest so comes out nearly exact.
NOINLINE void refit_units(const Format *f, Block *b) {
    // Sums of weighted products: u and v are what multiply the two units, and e is the miss.
    vfloat uu = {0}, uv = {0}, vv = {0}, ue = {0}, ve = {0};
    for (int g = 0; g < f->groups; g++) {
        Line line = line_of(b->unit, b->multiples[g]);
        vfloat inverse = reciprocal(line.step), v = -b->multiples[g].depth;
        for (int i = g * f->group_size; i < (g + 1) * f->group_size; i++) {
            vfloat raised = b->values[i] + line.depth, level = nearest_level(f, raised * inverse);
            vfloat u = level * b->multiples[g].step, e = raised - level * line.step;
            vfloat wu = b->weights[i] * u, wv = b->weights[i] * v;
            uu += wu * u, uv += wu * v, vv += wv * v, ue += wu * e, ve += wv * e;
        }
    }
    vfloat step = nearest_half_float(b->unit.step + ue * reciprocal(uu));
    ve -= (step - b->unit.step) * uv;
    b->unit = (Line){step, nearest_half_float(b->unit.depth + ve * reciprocal(vv))};
}

// Large values count for more, as they tend to meet large activations. `weights` holds each
// column's importance if `is_measured`, which leaves less to guess from the values.
static void weigh(const Format *f, Block *b, bool is_measured) {
    int span = is_measured ? f->groups * f->group_size : f->group_size;
    for (int first = 0; first < f->groups * f->group_size; first += span) {
        vfloat *x = b->values + first, *w = b->weights + first, squares = {0};
        for (int i = 0; i < span; i++) squares += x[i] * x[i];
        vfloat mean = squares / (float)span, typical = vsqrt(mean);
        for (int i = 0; i < span; i++)
            w[i] = is_measured ? w[i] * vsqrt(2 * mean + x[i] * x[i]) : typical + vabs(x[i]);
    }
}

static void fit_block(const Format *f, Block *b, bool is_measured) {
    weigh(f, b, is_measured);
    int size = f->group_size;
    Line lines[MAX_GROUPS];
    vfloat steepest = {0}, deepest = {0};
    for (int g = 0; g < f->groups; g++) {
        lines[g] = fit_group(f, b->values + g * size, b->weights + g * size);
        steepest = peak_of((vfloat[]){steepest, lines[g].step}, 2);
        deepest = peak_of((vfloat[]){deepest, lines[g].depth}, 2);
    }
    // Signed multiples reach one further below zero than above.
    float furthest = f->least_multiple < 0 ? f->least_multiple : f->most_multiple;
    b->unit =
        (Line){nearest_half_float(steepest / furthest), nearest_half_float(deepest / furthest)};
    if (f->groups == 1) {
        b->multiples[0] = (Line){vsplat(1), vsplat(1)};
    } else {
        for (int g = 0; g < f->groups; g++) {
            int at = g * size;
            b->multiples[g] =
                fit_multiples(f, b->values + at, b->weights + at, &b->unit, &lines[g]);
        }
        for (int i = 0; i < REFITS; i++) refit_units(f, b);
    }
    for (int g = 0; g < f->groups; g++) {
        Line line = line_of(b->unit, b->multiples[g]);
        vfloat inverse = reciprocal(line.step);
        for (int i = g * size; i < (g + 1) * size; i++)
            b->codes[i] = nearest_code(f, (b->values[i] + line.depth) * inverse);
    }
}

// The fixed rounding of the types of one group. Models that were trained for them count on it.
static void round_block(const Format *f, Block *b) {
    const vfloat *x = b->values;
    vfloat low = {0}, high, peak = peak_of(x, f->group_size), step = peak / f->lowest;
    bool is_even = f->lowest == -f->highest;
    if (is_even) step = vabs(step);
    if (has_depth(f)) {
        find_ends(x, f->group_size, &low, &high);
        step = (high - low) / f->highest;
    }
    b->unit = (Line){step, -low};
    vfloat inverse = reciprocal(step);
    for (int i = 0; i < f->group_size; i++) {
        vfloat level = (x[i] - low) * inverse;
        // Adding just under a half sends only true halves away from zero.
        vfloat away = level + vselect(level < 0.f, vsplat(-0x1.fffffep-2f), vsplat(0x1.fffffep-2f));
        b->codes[i] =
            is_even ? truncated(away) - (int)f->lowest
                    : truncated(vmin(level + (0.5f - f->lowest), vsplat(f->highest - f->lowest)));
    }
}
