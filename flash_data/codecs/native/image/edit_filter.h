/* The edits that blend a pixel with its neighbours. edit.c includes this file. */

#define MOST_BLUR_RADIUS 1024

/* A blend with the image smoothed by 3 x 3 weights of 1, and 5 in the middle. The border stays. */
INLINE Status sharpen(Workspace *workspace, const Pixels *image, float factor, Form form) {
    ptrdiff_t width = image->width;
    uint8_t *before = reserve(&workspace->buffers[EDIT_IMAGE], (size_t)image->channel);
    if (!before) return NO_MEMORY;
    float rounding = rounding_of(form);
    for (uint8_t *plane = image->data; plane < image->data + 3 * image->channel; plane += image->channel) {
        memcpy(before, plane, (size_t)image->channel);
        /* As one long row, since the end of each would fill no vector. The sides are put back after it. */
        const uint8_t *restrict above = before, *restrict here = above + width, *restrict below = here + width;
        uint8_t *restrict out = plane + width;
        ptrdiff_t count = (image->height - 2) * width;
        for (ptrdiff_t x = 1; x + 1 < count; x++) {
            uint16_t sum = (uint16_t)(above[x - 1] + above[x] + above[x + 1] + here[x - 1] + 5 * here[x] + here[x + 1] +
                                      below[x - 1] + below[x] + below[x + 1] + 6);
            float smooth = (uint16_t)(sum / 13);
            out[x] = level_of(smooth + rounding + factor * (here[x] - smooth));
        }
        for (ptrdiff_t x = 0; x < count; x += width) out[x] = here[x], out[x + width - 1] = here[x + width - 1];
    }
    return OK;
}

/* Symmetric. `weights[i]` is for the pixels i away, with 16 bits after the point. */
typedef struct {
    int radius, mirrors;
    uint16_t weights[MOST_BLUR_RADIUS + 2];
} Blur;

INLINE int source_of(const Blur *blur, int at, int size) {
    if (blur->mirrors) at = at < 0 ? -at : at >= size ? 2 * size - 2 - at : at;
    return MAX(0, MIN(at, size - 1));
}

/* The taps lie `step` apart. Levels are kept with 7 bits after the point, so that two add up in 16. */
INLINE void blur_line(const uint16_t *restrict in, ptrdiff_t step, const Blur *blur, uint16_t start, uint16_t *restrict out,
                      ptrdiff_t count) {
    UNROLLED for (ptrdiff_t x = 0; x < count; x++) out[x] = start + weighted(in[x], blur->weights[0]);
    for (int tap = 1; tap <= blur->radius; tap++) {
        const uint16_t *restrict before = in - tap * step, *restrict after = in + tap * step, weight = blur->weights[tap];
        UNROLLED for (ptrdiff_t x = 0; x < count; x++) out[x] += weighted((uint16_t)(before[x] + after[x]), weight);
    }
}

/* The plane gets margins, and is then filtered as one long line, in pieces that stay in the nearest cache. */
INLINE Status convolve(Workspace *workspace, const Pixels *image, const Blur *across, const Blur *down) {
    enum { PIECE = 2048 };
    ptrdiff_t width = image->width, height = image->height, stride = ROUND_UP(width + 2 * across->radius, 32);
    ptrdiff_t rows = CEIL_DIV(PIECE, stride), margin = ROUND_UP(across->radius, 32);
    uint16_t *wide = reserve(&workspace->buffers[EDIT_IMAGE], (size_t)(stride * (height + 2 * down->radius)) * sizeof *wide);
    size_t band_size = (size_t)(rows * stride + 2 * margin) * sizeof *wide;
    uint16_t *band = reserve(&workspace->buffers[EDIT_ROWS], band_size);
    if (!wide || !band) return NO_MEMORY;
    memset(band, 0, band_size);
    wide += down->radius * stride, band += margin;
    /* The start rounds, and makes up for cutting each product. */
    uint16_t start = (uint16_t)MIN(65 + (across->radius + down->radius) / 2, 127);
    for (uint8_t *plane = image->data; plane < image->data + 3 * image->channel; plane += image->channel) {
        for (ptrdiff_t top = 0; top < height; top += rows) {
            ptrdiff_t count = MIN(rows, height - top);
            for (ptrdiff_t y = 0; y < count; y++) {
                const uint8_t *restrict in = plane + (top + y) * width;
                uint16_t *restrict line = band + y * stride;
                for (ptrdiff_t x = 0; x < width; x++) line[x] = (uint16_t)(in[x] << 7);
                for (int x = 1; x <= across->radius; x++) {
                    line[-x] = (uint16_t)(in[source_of(across, -x, (int)width)] << 7);
                    line[width - 1 + x] = (uint16_t)(in[source_of(across, (int)width - 1 + x, (int)width)] << 7);
                }
            }
            blur_line(band, 1, across, 0, wide + top * stride, count * stride);
        }
        for (int y = 1; y <= down->radius; y++) {
            size_t size = (size_t)stride * sizeof *wide;
            memcpy(wide - y * stride, wide + source_of(down, -y, (int)height) * stride, size);
            memcpy(wide + (height - 1 + y) * stride, wide + source_of(down, (int)height - 1 + y, (int)height) * stride, size);
        }
        for (ptrdiff_t top = 0; top < height; top += rows) {
            ptrdiff_t count = MIN(rows, height - top);
            blur_line(wide + top * stride, stride, down, start, band, count * stride);
            for (ptrdiff_t y = 0; y < count; y++) {
                uint8_t *restrict out = plane + (top + y) * width;
                const uint16_t *restrict sums = band + y * stride;
                for (ptrdiff_t x = 0; x < width; x++) out[x] = (uint8_t)(sums[x] >> 7);
            }
        }
    }
    return OK;
}

/* Scales the weights to a sum of one, and leaves out the far ones that are too small to change a level. */
static void settle_weights(Blur *blur, const double *weights, int radius) {
    double total = weights[0];
    for (int tap = 1; tap <= radius; tap++) total += 2 * weights[tap];
    while (radius && weights[radius] < total / 4096) total -= 2 * weights[radius--];
    int left = 1 << 16;
    for (int tap = 1; tap <= radius; tap++) left -= 2 * (blur->weights[tap] = (uint16_t)(weights[tap] / total * 65536));
    blur->weights[0] = (uint16_t)MIN(left, 0xFFFF), blur->radius = radius;
}

/* torchvision's: `values` are sigma, and the kernel's width and height. */
INLINE Status blur(Workspace *workspace, const Pixels *image, const double *values) {
    Blur axes[2];
    double weights[MOST_BLUR_RADIUS + 1];
    if (!(values[0] > 1e-3)) return OK;
    for (int axis = 0; axis < 2; axis++) {
        int radius = (int)MAX(0, MIN(values[axis + 1] / 2, MOST_BLUR_RADIUS));
        for (int tap = 0; tap <= radius; tap++) weights[tap] = exp(-0.5 * tap * tap / (values[0] * values[0]));
        settle_weights(&axes[axis], weights, radius);
        axes[axis].mirrors = 1;
    }
    return axes[0].radius || axes[1].radius ? convolve(workspace, image, &axes[0], &axes[1]) : OK;
}

/* PIL's Gaussian: three passes of a box whose outermost pixels count in part, to reach the variance. */
INLINE Status box_blur(Workspace *workspace, const Pixels *image, double sigma) {
    double variance = sigma * sigma / 3, weights[MOST_BLUR_RADIUS + 2];
    int whole = (int)MIN((sqrt(12 * variance + 1) - 1) / 2, MOST_BLUR_RADIUS);
    for (int tap = 0; tap <= whole; tap++) weights[tap] = 1;
    double part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) * (whole + 1)));
    weights[whole + 1] = part > 0 ? MIN(part, 1) : 0;
    Blur box = {.mirrors = 0};
    settle_weights(&box, weights, whole + 1);
    Status status = OK;
    for (int pass = 0; pass < 3 && !status && box.radius; pass++) status = convolve(workspace, image, &box, &box);
    return status;
}
