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

/* Each pixel blends `columns` x `rows` others. */
INLINE void sample_run(const Run *restrict run, ptrdiff_t count, const uint32_t *restrict source, ptrdiff_t stride,
                       int columns, int rows, const float fill[3], float rounding, uint32_t *restrict out) {
    uint32_t near[4][4 * RUN];
    for (ptrdiff_t at = 0; at < count; at++)
        for (int row = 0; row < rows; row++)
            memcpy(&near[row][at * columns], source + row * stride + run->offsets[at], (size_t)columns * sizeof *source);
    for (ptrdiff_t at = 0; at < count; at++) {
        uint32_t pixel = 0;
        UNROLLED for (int c = 0; c < 3; c++) {
            float total = 0;
            UNROLLED for (int row = 0; row < rows; row++) {
                float sum = 0;
                UNROLLED for (int tap = 0; tap < columns; tap++) {
                    float level = (float)(int)(near[row][at * columns + tap] >> 8 * c & 255);
                    if (columns > 1) level *= run->across[tap][at];
                    sum = tap ? sum + level : level;
                }
                if (rows > 1) sum *= run->down[row][at];
                total = row ? total + sum : sum;
            }
            int level = (int)((total - fill[c]) * run->shown[at] + fill[c] + rounding);
            pixel |= (uint32_t)MIN(MAX(level, 0), 255) << 8 * c;
        }
        out[at] = pixel;
    }
}

/* Where rows stay rows, as in a sideways shear, the others have no weight. Likewise for columns. */
INLINE int keeps_rows(const double *matrix) { return matrix[3] == 0 && matrix[4] == 1 && matrix[5] == floor(matrix[5]); }
INLINE int keeps_columns(const double *matrix) { return matrix[0] == 1 && matrix[1] == 0 && matrix[2] == floor(matrix[2]); }

/* Each pixel of `source` is one word, so that one load fetches all three planes. */
INLINE void warp_rows(const Pixels *image, const uint32_t *source, const double *matrix, const double *given_fill,
                      int taps, int is_pil) {
    Run run;
    uint32_t pixels[RUN] = {0};
    uint8_t planes[3][RUN];
    double step[2] = {matrix[0], matrix[3]};
    ptrdiff_t stride = image->width + 2 * MARGIN;
    int one_row = keeps_rows(matrix), one_column = !one_row && keeps_columns(matrix);
    source += taps / 4 * (one_row * stride + one_column);
    float rounding = is_pil ? 1e-3f : 0.5f, fill[3];
    for (int c = 0; c < 3; c++) fill[c] = (float)MAX(given_fill[c], 0);
    for (int y = 0; y < image->height; y++) {
        for (int x = 0; x < image->width; x += RUN) {
            /* Whole vectors, since the pixels that are left over would take as long as all the others. */
            int count = MIN(RUN, image->width - x), whole = ROUND_UP(count, 16);
            double start[2];
            for (int axis = 0; axis < 2; axis++)
                start[axis] = matrix[3 * axis] * (x + 0.5) + matrix[3 * axis + 1] * (y + 0.5) + matrix[3 * axis + 2];
            locate(&run, whole, start, step, image->width, image->height, taps, is_pil);
            if (given_fill[0] < 0) for (int at = 0; at < whole; at++) run.shown[at] = 1;
            if (one_row) sample_run(&run, whole, source, stride, taps, 1, fill, rounding, pixels);
            else if (one_column) sample_run(&run, whole, source, stride, 1, taps, fill, rounding, pixels);
            else sample_run(&run, whole, source, stride, taps, taps, fill, rounding, pixels);
            for (ptrdiff_t at = 0; at < ROUND_UP(count, 64); at++)
                for (int c = 0; c < 3; c++) planes[c][at] = (uint8_t)(pixels[at] >> 8 * c);
            for (int c = 0; c < 3; c++) memcpy(image->data + c * image->channel + y * image->row + x, planes[c], (size_t)count);
        }
    }
}

/* In a shift along one axis or a sideways shear, a row only slides, and all its pixels have the same weights. */
INLINE void slide_rows(const Pixels *image, const uint8_t *source, ptrdiff_t channel, const double *matrix,
                       const double *fill, int taps, int is_pil, uint8_t *restrict line) {
    ptrdiff_t width = image->width, stride = width + 2 * MARGIN, step = keeps_rows(matrix) ? 1 : stride;
    double fading = is_pil ? 0 : 0.5;
    for (int y = 0; y < image->height; y++) {
        /* Where the row's first pixel reads, counted between centres. */
        double across = matrix[1] * (y + 0.5) + matrix[2], down = matrix[4] * (y + 0.5) + matrix[5] - 0.5;
        ptrdiff_t first = (ptrdiff_t)fmin(fmax(ceil(-0.5 - fading - across), 0), (double)width);
        ptrdiff_t count = (ptrdiff_t)fmin(fmax(ceil((double)width - 0.5 + fading - across), 0), (double)width) - first;
        if (down < -0.5 - fading || down >= image->height - 0.5 + fading) count = 0;
        float weights[4][RUN];
        int16_t shares[4];
        weights_at((float)(step == 1 ? across - floor(across) : down - floor(down)), taps, weights, 0);
        for (int tap = 0; tap < taps; tap++) shares[tap] = (int16_t)at_most(weights[tap][0] * 32768, INT16_MAX);
        for (int c = 0; c < 3; c++) {
            uint8_t *out = image->data + c * image->channel + y * image->row;
            memset(out, (int)at_most(at_least((float)fill[c], 0), 255), (size_t)width);
            if (!count) continue;
            const uint8_t *in = source + c * channel + ((ptrdiff_t)floor(down) + MARGIN) * stride;
            in += (ptrdiff_t)floor(across) + MARGIN + first;
            /* By differences, so that a flat area stays exact. The sum has 6 bits after the point. */
            for (ptrdiff_t x = 0; x < ROUND_UP(count, 64); x++) {
                int16_t sum = (int16_t)(in[x] * 64 + (is_pil ? taps / 4 : 32));
                UNROLLED for (int tap = 0; tap < taps; tap++)
                    if (tap != taps / 4) sum += high_half((int16_t)((in[x + (tap - taps / 4) * step] - in[x]) * 128), shares[tap]);
                line[x] = clipped(sum >> 6);
            }
            memcpy(out + first, line, (size_t)count);
        }
    }
}

/* `matrix` leads from the result to the image. A negative fill is torch's lack of one. */
INLINE Status warp(Workspace *workspace, const Pixels *image, const double *matrix, Kernel kernel, const double *fill, Form form) {
    ptrdiff_t channel = (ptrdiff_t)(image->width + 2 * MARGIN) * (image->height + 2 * MARGIN);
    if (channel > INT32_MAX || MAX(image->width, image->height) > 1 << 22) return BAD_PLAN;
    uint8_t *restrict planes = reserve(&workspace->buffers[EDIT_IMAGE], 3 * (size_t)channel);
    uint32_t *restrict words = reserve(&workspace->buffers[EDIT_ROWS], (size_t)channel * sizeof *words);
    if (!planes || !words) return NO_MEMORY;
    for (int c = 0; c < 3; c++)
        copy_with_margin(image->data + c * image->channel, image->width, image->height, form == PIL, planes + c * channel);
    int slides = matrix[0] == 1 && matrix[3] == 0 && (keeps_rows(matrix) || keeps_columns(matrix));
    if (slides && kernel == BICUBIC) return slide_rows(image, planes, channel, matrix, fill, 4, 1, (uint8_t *)words), OK;
    /* torch would fade the edge into a fill a second time. */
    if (slides && kernel == BILINEAR && (form == PIL || fill[0] < 0))
        return slide_rows(image, planes, channel, matrix, fill, 2, form == PIL, (uint8_t *)words), OK;
    for (ptrdiff_t at = 0; at < channel; at++) words[at] = (uint32_t)(planes[at] | planes[channel + at] << 8 | planes[2 * channel + at] << 16);
    if (kernel == BICUBIC) warp_rows(image, words, matrix, fill, 4, 1);
    else if (kernel == BILINEAR && form == PIL) warp_rows(image, words, matrix, fill, 2, 1);
    else if (kernel == BILINEAR) warp_rows(image, words, matrix, fill, 2, 0);
    else if (form == PIL) warp_rows(image, words, matrix, fill, 1, 1);
    else warp_rows(image, words, matrix, fill, 1, 0);
    return OK;
}
