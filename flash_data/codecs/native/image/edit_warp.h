/* Affine warps, as PIL's `transform` and torch's `grid_sample` do them. edit.c includes this file.
 * A row goes through several short loops, so that only the one that fetches pixels is not vectorised. */

#define MARGIN 3
#define RUN 256

/* Where each pixel of a run reads. `shown` is how much of it is picture, and not fill. */
typedef struct {
    int32_t offsets[RUN];
    float across[4][RUN], down[4][RUN], shown[RUN];
} Run;

/* PIL repeats the edge beyond the picture. For torch it is black there. */
INLINE void copy_with_margin(const uint8_t *plane, int width, int height, int repeats, uint8_t *out) {
    for (int y = -MARGIN; y < height + MARGIN; y++, out += width + 2 * MARGIN) {
        const uint8_t *in = plane + (ptrdiff_t)MAX(0, MIN(y, height - 1)) * width;
        if (repeats || (y >= 0 && y < height)) memcpy(out + MARGIN, in, (size_t)width);
        else memset(out + MARGIN, 0, (size_t)width);
        memset(out, repeats ? in[0] : 0, MARGIN);
        memset(out + MARGIN + width, repeats ? in[width - 1] : 0, MARGIN);
    }
}

INLINE void weights_at(float part, int taps, float weights[4][RUN], int at) {
    float rest = 1 - part;
    if (taps == 2) weights[0][at] = rest, weights[1][at] = part;
    if (taps < 4) return;
    weights[0][at] = -part * rest * rest, weights[3][at] = -part * part * rest;
    weights[1][at] = rest + part * rest * rest, weights[2][at] = part + part * part * rest;
}

INLINE float coverage(float position, float size) { return at_least(at_most(at_most(position, size - position) + 0.5f, 1), 0); }

/* `matrix` leads from the run's first pixel's centre, in steps of one pixel. */
INLINE void locate(Run *restrict run, int count, const double start[2], const double step[2], int width, int height,
                   int taps, int is_pil) {
    float x0 = (float)start[0], y0 = (float)start[1], dx = (float)step[0], dy = (float)step[1];
    float right = (float)width, bottom = (float)height, back = taps == 1 ? 0 : 0.5f;
    int stride = width + 2 * MARGIN, corner = (MARGIN - 1 - taps / 4) * (stride + 1);
    for (int at = 0; at < count; at++) {
        float x = x0 + dx * (float)at, y = y0 + dy * (float)at;
        if (taps == 1 && !is_pil) { /* torch rounds a tie to the even pixel */
            x = (x - 0.5f + 12582912.0f) - 12582912.0f, y = (y - 0.5f + 12582912.0f) - 12582912.0f;
        }
        if (taps == 1 || is_pil) run->shown[at] = (x >= 0) & (x < right) & (y >= 0) & (y < bottom) ? 1 : 0;
        else run->shown[at] = coverage(x, right) * coverage(y, bottom);
        x = at_most(at_least(x - back, -1), right) + 1, y = at_most(at_least(y - back, -1), bottom) + 1;
        int column = (int)x, row = (int)y;
        run->offsets[at] = row * stride + column + corner;
        weights_at(x - (float)column, taps, run->across, at);
        weights_at(y - (float)row, taps, run->down, at);
    }
}

INLINE void sample_run(const Run *restrict run, int count, const uint8_t *restrict source, int stride, int taps, Span rows,
                       float fill, float rounding, uint8_t *restrict out) {
    uint32_t fours[RUN];
    float sums[RUN];
    for (int at = 0; at < count; at++) sums[at] = 0;
    for (int row = rows.first; row < rows.end; row++) {
        const uint8_t *line = source + row * stride;
        for (int at = 0; at < count; at++) memcpy(&fours[at], line + run->offsets[at], 4);
        for (int at = 0; at < count; at++) {
            float sum = 0;
            for (int tap = 0; tap < taps; tap++) {
                int shift = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 8 * tap : 24 - 8 * tap;
                sum += (float)(int)(fours[at] >> shift & 255) * (taps == 1 ? 1 : run->across[tap][at]);
            }
            sums[at] += sum * (taps == 1 ? 1 : run->down[row][at]);
        }
    }
    if (fill < 0) for (int at = 0; at < count; at++) out[at] = level_of(sums[at] + rounding);
    else for (int at = 0; at < count; at++) out[at] = level_of((sums[at] - fill) * run->shown[at] + fill + rounding);
}

INLINE void warp_rows(const Pixels *image, const uint8_t *source, ptrdiff_t source_channel, const double *matrix,
                      const double *fill, int taps, int is_pil) {
    Run run;
    double step[2] = {matrix[0], matrix[3]};
    /* Where rows stay rows, as in a sideways shear, the others have no weight. */
    int keeps_rows = taps > 1 && matrix[3] == 0 && matrix[4] == 1 && matrix[5] == floor(matrix[5]);
    Span rows = keeps_rows ? (Span){taps / 4, taps / 4 + 1} : (Span){0, taps};
    float rounding = is_pil ? 1e-3f : 0.5f;
    for (int y = 0; y < image->height; y++) {
        for (int x = 0; x < image->width; x += RUN) {
            int count = MIN(RUN, image->width - x);
            double start[2];
            for (int axis = 0; axis < 2; axis++)
                start[axis] = matrix[3 * axis] * (x + 0.5) + matrix[3 * axis + 1] * (y + 0.5) + matrix[3 * axis + 2];
            locate(&run, count, start, step, image->width, image->height, taps, is_pil);
            for (int c = 0; c < 3; c++)
                sample_run(&run, count, source + c * source_channel, image->width + 2 * MARGIN, taps, rows, (float)fill[c],
                           rounding, image->data + c * image->channel + y * image->row + x);
        }
    }
}

/* `matrix` leads from the result to the image. A negative fill is torch's lack of one. */
INLINE Status warp(Workspace *workspace, const Pixels *image, const double *matrix, Kernel kernel, const double *fill, Form form) {
    ptrdiff_t channel = (ptrdiff_t)(image->width + 2 * MARGIN) * (image->height + 2 * MARGIN);
    if (channel > INT32_MAX || MAX(image->width, image->height) > 1 << 22) return BAD_PLAN;
    uint8_t *source = reserve(&workspace->buffers[EDIT_IMAGE], 3 * (size_t)channel);
    if (!source) return NO_MEMORY;
    for (int c = 0; c < 3; c++)
        copy_with_margin(image->data + c * image->channel, image->width, image->height, form == PIL, source + c * channel);
    if (kernel == BICUBIC) warp_rows(image, source, channel, matrix, fill, 4, 1);
    else if (kernel == BILINEAR && form == PIL) warp_rows(image, source, channel, matrix, fill, 2, 1);
    else if (kernel == BILINEAR) warp_rows(image, source, channel, matrix, fill, 2, 0);
    else if (form == PIL) warp_rows(image, source, channel, matrix, fill, 1, 1);
    else warp_rows(image, source, channel, matrix, fill, 1, 0);
    return OK;
}
