/* PIL's and torch's resizing, a row at a time: down the columns, then along the row, then colour.
 * A flip costs nothing, because it only reverses the order of the horizontal filters. */
#include <math.h>

#include "image.h"

#define WEIGHT_BITS 14
#define COLOR_BITS 12
#define GROUP 8
#define AHEAD 4 /* rows of the output that are fetched early */

/* Output pixel i is the sum of counts[i] source pixels from firsts[i], weighted by row i of `weights`. */
typedef struct {
    int *firsts, *counts;
    int16_t *weights;
    int stride, taps, is_signed;
} Filter;

/* For GROUP output pixels: where each half loads its 16 bytes, and how it shuffles them into pairs.
 * The weights for each pair of taps follow. */
typedef struct {
    int bases[2], x, unused[5];
    uint8_t shuffle[32];
    int16_t weights[][2 * GROUP];
} Group;

typedef struct {
    Filter across, down;
    Span columns, rows;
    Supply *supply;
    void *supplier;
    uint8_t *groups, *wide_groups, *packed, *planar, *finished;
    size_t group_size;
    ptrdiff_t planar_stride;
    int32_t color[3][4];
} Job;

INLINE Span taps_around(double centre, double support, Span within) {
    int first = MIN(within.end - 1, MAX(within.first, (int)(centre - support + 0.5)));
    return (Span){first, MAX(first + 1, MIN(within.end, (int)(centre + support + 0.5)))};
}

Span filter_span(const Axis *axis) {
    if (axis->kernel >= NEAREST_PIL) return (Span){taps_around(axis->low, 0.5, axis->bounds).first, taps_around(axis->high, 0.5, axis->bounds).end};
    double scale = (axis->high - axis->low) / axis->count, support = filter_support(axis);
    return (Span){taps_around(axis->low + 0.5 * scale, support, axis->bounds).first,
                  taps_around(axis->low + (axis->count - 0.5) * scale, support, axis->bounds).end};
}

static int fit_axis(Axis *axis, int size, int scale) {
    /* Within bounds of its own, the outermost output pixels may lie half outside. */
    double spare = axis->bounds.end <= size ? 0.501 * (axis->high - axis->low) / axis->count : 0;
    if (axis->low < -spare || axis->high > MAX(size + spare, ROUND_UP(size, scale)) || axis->bounds.first >= size) return 0;
    axis->low /= scale, axis->high /= scale;
    axis->bounds = (Span){axis->bounds.first / scale, CEIL_DIV(MIN(axis->bounds.end, size), scale)};
    if (axis->kernel == BICUBIC && axis->high - axis->low == axis->count && axis->low == floor(axis->low))
        axis->kernel = BILINEAR; /* both only copy */
    return 1;
}

int fit_plan(Plan *plan, int width, int height, int scale) {
    return fit_axis(&plan->across, width, scale) && fit_axis(&plan->down, height, scale);
}

INLINE double tap_weight(int is_cubic, double distance, double support) {
    if (!is_cubic) return MAX(0, support - distance);
    double x = 2 * distance / support;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/* Each rounds as its original does, because many centres fall exactly between two pixels. */
static void choose_nearest(const Axis *axis, Span within, int flip, Filter *filter) {
    double step = (axis->high - axis->low) / axis->count, running = axis->low - within.first + step / 2;
    for (int index = 0; index < axis->count; index++, running += step) {
        float position = (float)(index + (axis->kernel == NEAREST_EXACT ? 0.5 : 0)) * (float)step;
        int place = flip ? axis->count - 1 - index : index;
        int chosen = axis->kernel == NEAREST_PIL ? (int)running : (int)position;
        filter->firsts[place] = MAX(0, MIN(within.end - within.first - 1, chosen));
        filter->counts[place] = 1;
        filter->weights[(size_t)place * (size_t)filter->stride] = 1 << WEIGHT_BITS;
    }
}

/* Positions are counted from the start of `within`, and never leave it. */
static int build_filter(Buffer *buffer, const Axis *axis, Span within, int flip, Filter *filter) {
    int count = axis->count, stride = ROUND_UP(filter_reach(axis), 8), is_cubic = axis->kernel == BICUBIC;
    double scale = (axis->high - axis->low) / count, support = filter_support(axis);
    size_t weights_size = (size_t)count * (size_t)stride * sizeof(int16_t);
    int *memory = reserve(buffer, 2 * (size_t)count * sizeof(int) + weights_size);
    if (!memory) return 0;
    *filter = (Filter){memory, memory + count, (int16_t *)(memory + 2 * (size_t)count), stride, 1, is_cubic};
    memset(filter->weights, 0, weights_size);
    if (axis->kernel >= NEAREST_PIL) return choose_nearest(axis, within, flip, filter), 1;
    for (int index = 0; index < count; index++) {
        double centre = axis->low - within.first + (index + 0.5) * scale, total = 1e-9, sum = 0;
        Span taps = taps_around(centre, support, (Span){0, within.end - within.first});
        for (int x = taps.first; x < taps.end; x++) total += tap_weight(is_cubic, fabs(x + 0.5 - centre), support);
        double unit = (1 << WEIGHT_BITS) / total;
        int place = flip ? count - 1 - index : index, given = 0, used = 0;
        int16_t *weights = filter->weights + (size_t)place * (size_t)stride;
        for (int x = taps.first; x < taps.end && (is_cubic || given < 1 << WEIGHT_BITS); x++) {
            sum += tap_weight(is_cubic, fabs(x + 0.5 - centre), support);
            /* Rounding the running sum makes the weights add up to exactly one. */
            int reached = x + 1 == taps.end ? 1 << WEIGHT_BITS : (int)(sum * unit + 0.5);
            if (reached || is_cubic) weights[used++] = (int16_t)(reached - given);
            else taps.first++;
            given = reached;
        }
        filter->firsts[place] = taps.first;
        filter->counts[place] = used;
        filter->taps = MAX(filter->taps, used);
    }
    return 1;
}

/* Columns are summed in 16 bits, with 8 after the point. The start makes up for truncating each product. */
INLINE uint16_t column_weight(int16_t weight) { return (uint16_t)(weight << (16 - WEIGHT_BITS)); }
INLINE uint16_t column_start(int taps) { return (uint16_t)(128 + MIN(taps / 2, 127)); }

static void portable_down(const uint8_t *restrict in, ptrdiff_t stride, const int16_t *weights, int taps,
                          uint8_t *restrict out, ptrdiff_t count) {
    enum { PIECE = 256 };
    for (; count > 0; count -= PIECE, in += PIECE, out += PIECE) {
        uint16_t sums[PIECE];
        int piece = (int)MIN(count, PIECE);
        for (ptrdiff_t x = 0; x < piece; x++) sums[x] = column_start(taps);
        for (int tap = 0; tap < taps; tap++) {
            uint32_t weight = column_weight(weights[tap]);
            for (ptrdiff_t x = 0; x < piece; x++) sums[x] += (uint16_t)(in[tap * stride + x] * weight >> 8);
        }
        for (ptrdiff_t x = 0; x < piece; x++) out[x] = (uint8_t)(sums[x] >> 8);
    }
}

/* For weights that may be negative, which need 32 bits. */
static void portable_signed_down(const uint8_t *restrict in, ptrdiff_t stride, const int16_t *weights, int taps,
                                 uint8_t *restrict out, ptrdiff_t count) {
    enum { PIECE = 256 };
    for (; count > 0; count -= PIECE, in += PIECE, out += PIECE) {
        int32_t sums[PIECE];
        int piece = (int)MIN(count, PIECE);
        for (ptrdiff_t x = 0; x < piece; x++) sums[x] = 1 << (WEIGHT_BITS - 1);
        for (int tap = 0; tap < taps; tap++)
            for (ptrdiff_t x = 0; x < piece; x++) sums[x] += in[tap * stride + x] * weights[tap];
        for (ptrdiff_t x = 0; x < piece; x++) out[x] = clamp_level(sums[x] >> WEIGHT_BITS);
    }
}

static void portable_across(const Filter *filter, const uint8_t *in, ptrdiff_t in_channel, uint8_t *out,
                            ptrdiff_t out_channel, int width) {
    for (int x = 0; x < width; x++) {
        const int16_t *weights = filter->weights + (size_t)x * (size_t)filter->stride;
        const uint8_t *from = in + filter->firsts[x];
        int half = 1 << (WEIGHT_BITS - 1), sums[3] = {half, half, half};
        for (int tap = 0; tap < filter->counts[x]; tap++)
            for (int c = 0; c < 3; c++) sums[c] += from[c * in_channel + tap] * weights[tap];
        for (int c = 0; c < 3; c++) out[c * out_channel + x] = clamp_level(sums[c] >> WEIGHT_BITS);
    }
}

static void portable_color(const int32_t color[3][4], uint8_t *restrict red, uint8_t *restrict green,
                           uint8_t *restrict blue, int count) {
    int32_t m[3][4];
    memcpy(m, color, sizeof m);
    for (int x = 0; x < count; x++) {
        int r = red[x], g = green[x], b = blue[x];
        red[x] = clamp_level((m[0][0] * r + m[0][1] * g + m[0][2] * b + m[0][3]) >> COLOR_BITS);
        green[x] = clamp_level((m[1][0] * r + m[1][1] * g + m[1][2] * b + m[1][3]) >> COLOR_BITS);
        blue[x] = clamp_level((m[2][0] * r + m[2][1] * g + m[2][2] * b + m[2][3]) >> COLOR_BITS);
    }
}

#if HAS_AVX2
#include "resize_avx2.h"
#include "resize_avx512.h"
#endif

INLINE void unpack(const uint8_t *restrict in, int pixel, uint8_t *restrict red, uint8_t *restrict green,
                   uint8_t *restrict blue, int count) {
    for (ptrdiff_t x = 0; x < count; x++)
        red[x] = in[x * pixel], green[x] = in[x * pixel + 1], blue[x] = in[x * pixel + 2];
}

INLINE void pack(const uint8_t *restrict in, int count, uint8_t *restrict out, ptrdiff_t pixel, ptrdiff_t channel) {
    for (ptrdiff_t x = 0; x < count; x++)
        for (int c = 0; c < 3; c++) out[x * pixel + c * channel] = in[(ptrdiff_t)c * count + x];
}

INLINE void down(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int taps, uint8_t *out,
                 ptrdiff_t count, int is_signed, int vector) {
    if (taps == 1) memcpy(out, in, (size_t)count);
#if HAS_AVX2
    else if (vector && use_avx512) wide_down(in, stride, weights, taps, out, count, is_signed);
    else if (vector && count >= 32) (is_signed ? vector_signed_down : vector_down)(in, stride, weights, taps, out, count);
#endif
    else (is_signed ? portable_signed_down : portable_down)(in, stride, weights, taps, out, count);
}

INLINE void across(const Job *job, ptrdiff_t in_channel, uint8_t *out, ptrdiff_t out_channel, int width, int vector) {
    const Filter *filter = &job->across;
    if (filter->taps == 1 && filter->firsts[width - 1] - filter->firsts[0] == width - 1)
        for (int c = 0; c < 3; c++)
            memcpy(out + c * out_channel, job->planar + c * in_channel + filter->firsts[0], (size_t)width);
#if HAS_AVX2
    else if (vector && job->wide_groups) wide_across(job, in_channel, out, out_channel, width);
    else if (vector && job->groups) grouped_across(job, in_channel, out, out_channel, width);
    else if (vector) long_across(filter, job->planar, in_channel, out, out_channel, width);
#endif
    else portable_across(filter, job->planar, in_channel, out, out_channel, width);
}

INLINE Status resize_rows(const Job *job, const Pixels *source, const Plan *plan, const Pixels *out, int vector) {
    int count = job->columns.end - job->columns.first, planes = source->channels == 1 ? 1 : 3;
    /* Over so many rows, 16 bits would lose too much of each product. */
    int width = plan->across.count, is_signed = job->down.is_signed || job->down.taps > 255;
    ptrdiff_t stride = job->planar_stride;
    for (int y = 0; y < plan->down.count; y++) {
        int first = job->rows.first + job->down.firsts[y], taps = job->down.counts[y];
        Status status = job->supply ? job->supply(job->supplier, first + taps) : OK;
        if (status) return status;
        const uint8_t *in =
            source->data + (first - source->top) * source->row + (job->columns.first - source->left) * source->pixel;
        const int16_t *weights = job->down.weights + (size_t)y * (size_t)job->down.stride;
        uint8_t *planar = job->planar;
        if (source->pixel == 1) {
            for (int c = 0; c < planes; c++)
                down(in + c * source->channel, source->row, weights, taps, planar + c * stride, count, is_signed, vector);
        } else {
            down(in, source->row, weights, taps, job->packed, (count - 1) * source->pixel + planes, is_signed, vector);
            int whole = (count + 31) & ~31; /* both rows have the slack for it */
            if (source->pixel == 3) unpack(job->packed, 3, planar, planar + stride, planar + 2 * stride, whole);
            else unpack(job->packed, 4, planar, planar + stride, planar + 2 * stride, whole);
        }
        uint8_t *place = out->data + (plan->y + y) * out->row + plan->x * out->pixel;
        /* A batch's memory is cold, and stores that wait for it would hold up all that follows. */
        for (int c = 0; out->pixel == 1 && y + AHEAD < plan->down.count && c < 3; c++)
            for (int x = 0; x < width; x += 64) __builtin_prefetch(place + AHEAD * out->row + c * out->channel + x, 1);
        uint8_t *row = out->pixel == 1 ? place : job->finished;
        ptrdiff_t channel = out->pixel == 1 ? out->channel : width;
        across(job, planes == 1 ? 0 : stride, row, channel, width, vector);
        if (plan->color) {
            int done = 0;
#if HAS_AVX2
            if (vector) done = vector_color(job->color, row, channel, width);
#endif
            portable_color(job->color, row + done, row + channel + done, row + 2 * channel + done, width - done);
        }
        if (out->pixel == 3 && out->channel == 1) pack(row, width, place, 3, 1);
        else if (out->pixel != 1) pack(row, width, place, out->pixel, out->channel);
    }
    return OK;
}

#if HAS_AVX2
AVX2 static Status vector_rows(const Job *job, const Pixels *source, const Plan *plan, const Pixels *out) {
    return resize_rows(job, source, plan, out, 1);
}
#endif

Status resize(Workspace *workspace, const Pixels *source, Supply *supply, void *supplier, const Plan *plan,
              const Pixels *out) {
    Buffer *buffers = workspace->buffers;
    Job job = {.supply = supply, .supplier = supplier};
    job.columns = filter_span(&plan->across), job.rows = filter_span(&plan->down);
    if (!build_filter(&buffers[FILTER_X], &plan->across, job.columns, plan->flip, &job.across) ||
        !build_filter(&buffers[FILTER_Y], &plan->down, job.rows, 0, &job.down))
        return NO_MEMORY;
    job.planar_stride = ROUND_UP((ptrdiff_t)job.columns.end - job.columns.first + job.across.stride + SLACK, 64);
    uint8_t *memory = reserve(&buffers[ROWS], 7 * (size_t)job.planar_stride + 3 * (size_t)plan->across.count);
    if (!memory) return NO_MEMORY;
    job.packed = memory;
    job.planar = job.packed + 4 * job.planar_stride;
    job.finished = job.planar + 3 * job.planar_stride;
    for (int at = 0; plan->color && at < 12; at++) {
        float limit = at % 4 == 3 ? 1 << 24 : INT16_MAX, value = plan->color[at] * (1 << COLOR_BITS);
        value += at % 4 == 3 ? 1 << (COLOR_BITS - 1) : 0;
        job.color[at / 4][at % 4] = (int32_t)lrintf(value > -limit ? MIN(value, limit) : -limit);
    }
#if HAS_AVX2
    if (use_avx2) {
        if (use_avx512 && !build_wide_groups(&buffers[GROUPS], &job, plan->across.count)) return NO_MEMORY;
        if (!job.wide_groups && !build_groups(&buffers[GROUPS], &job, plan->across.count)) return NO_MEMORY;
        return vector_rows(&job, source, plan, out);
    }
#endif
    return resize_rows(&job, source, plan, out, 0);
}
