/* The edits that change each pixel by itself. edit.c includes this file. */

INLINE void blend_with(uint8_t *levels, ptrdiff_t count, float other, float factor, Form form) {
    float start = other + rounding_of(form);
    for (ptrdiff_t at = 0; at < count; at++) levels[at] = level_of(start + factor * (levels[at] - other));
}

/* PIL rounds a grey level, torchvision cuts it, and floats keep its fraction. */
typedef struct {
    int red, green, blue, start, mask;
} Luma;

INLINE Luma luma_of(Form form) {
    if (form == PIL) return (Luma){19595, 38470, 7471, 1 << 15, ~0xFFFF};
    return (Luma){19589, 38470, 7471, 0, form == TENSOR ? ~0xFFFF : ~0};
}

/* With 16 bits after the point. */
INLINE int grey_of(Luma luma, int red, int green, int blue) {
    return (luma.red * red + luma.green * green + luma.blue * blue + luma.start) & luma.mask;
}

INLINE float mean_grey(const uint8_t *red, const uint8_t *green, const uint8_t *blue, ptrdiff_t count, Form form) {
    enum { PIECE = 1 << 15 };
    Luma luma = luma_of(form);
    double total = 0;
    for (ptrdiff_t first = 0; first < count; first += PIECE) {
        uint32_t sum = 0;
        for (ptrdiff_t at = first; at < MIN(count, first + PIECE); at++)
            sum += (uint32_t)grey_of(luma, red[at], green[at], blue[at]) >> 8;
        total += sum;
    }
    double mean = total / 256 / (double)count;
    return (float)(form == PIL ? floor(mean + 0.5) : mean);
}

INLINE void saturate(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, ptrdiff_t count, float factor,
                     Form form) {
    Luma luma = luma_of(form);
    float rounding = rounding_of(form);
    for (ptrdiff_t at = 0; at < count; at++) {
        int r = red[at], g = green[at], b = blue[at];
        float grey = (float)grey_of(luma, r, g, b) * (1.0f / 65536), start = grey + rounding;
        red[at] = level_of(start + factor * ((float)r - grey));
        green[at] = level_of(start + factor * ((float)g - grey));
        blue[at] = level_of(start + factor * ((float)b - grey));
    }
}

/* How far below the brightest channel the one lies that peaks at this hue. Hues count in sixths of a circle. */
INLINE float fall_from(float hue, float peak) {
    float distance = fabsf(hue - peak);
    return at_most(at_least(at_most(distance, 6 - distance) - 1, 0), 1);
}

INLINE void turn_hues(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, ptrdiff_t count, float turn,
                      float gain, float rounding, int in_bytes) {
    for (ptrdiff_t at = 0; at < count; at++) {
        float r = red[at], g = green[at], b = blue[at];
        float high = at_least(r, at_least(g, b)), range = high - at_most(r, at_most(g, b));
        float rise = r == high ? g - b : g == high ? b - r + 2 * range : r - g + 4 * range;
        rise += rise < 0 ? 6 * range : 0;
        float hue = rise / at_least(range, 1);
        if (in_bytes) { /* PIL keeps hue and saturation in a byte each */
            hue = (float)((int)(hue * 42.5f + turn) & 255) * (6.0f / 255);
            range = (float)(int)(range * 255 / at_least(high, 1)) * high * (1.0f / 255);
        } else {
            hue += turn;
            hue -= hue >= 6 ? 6 : 0;
        }
        high = high * gain + rounding, range *= gain;
        red[at] = (uint8_t)(int)(high - range * fall_from(hue, 0));
        green[at] = (uint8_t)(int)(high - range * fall_from(hue, 2));
        blue[at] = (uint8_t)(int)(high - range * fall_from(hue, 4));
    }
}

INLINE void turn_hue(uint8_t *red, uint8_t *green, uint8_t *blue, ptrdiff_t count, double turns, Form form) {
    if (form == PIL) turn_hues(red, green, blue, count, (float)((int)(fmod(turns, 1) * 255) & 255), 1, 0.5f, 1);
    else turn_hues(red, green, blue, count, (float)(6 * (turns - floor(turns))), form == TENSOR ? 255.999f / 255 : 1,
                   rounding_of(form), 0);
}

INLINE void solarize(uint8_t *levels, ptrdiff_t count, int threshold) {
    if (threshold > 255) return;
    for (ptrdiff_t at = 0; at < count; at++) levels[at] = levels[at] >= (uint8_t)threshold ? (uint8_t)~levels[at] : levels[at];
}

INLINE void add_to_dark(uint8_t *levels, ptrdiff_t count, uint8_t amount) {
    uint8_t room = (uint8_t)~amount;
    for (ptrdiff_t at = 0; at < count; at++) levels[at] = levels[at] < 128 ? (uint8_t)(MIN(levels[at], room) + amount) : levels[at];
}

INLINE void posterize(uint8_t *levels, ptrdiff_t count, int bits, Form form) {
    uint8_t mask = (uint8_t)(0xFF00 >> bits), lowered = form == FLOAT ? 129 : 255; /* floats count in 256ths */
    for (ptrdiff_t at = 0; at < count; at++) levels[at] = (uint8_t)((levels[at] & mask) - ((levels[at] & mask) >= lowered && form == FLOAT));
}

INLINE void autocontrast(uint8_t *levels, ptrdiff_t count, Form form) {
    uint8_t low = 255, high = 0;
    for (ptrdiff_t at = 0; at < count; at++) low = MIN(low, levels[at]), high = MAX(high, levels[at]);
    if (high <= low || high - low == 255) return;
    float gain = 255.0f / (float)(high - low), rounding = rounding_of(form) + 1e-4f;
    for (ptrdiff_t at = 0; at < count; at++) levels[at] = level_of((float)(levels[at] - low) * gain + rounding);
}

INLINE void equalize(uint8_t *levels, ptrdiff_t count) {
    uint32_t counts[4][256] = {{0}}; /* four, so that equal neighbours do not wait for each other */
    ptrdiff_t at = 0;
    for (; at + 4 <= count; at += 4)
        for (int part = 0; part < 4; part++) counts[part][levels[at + part]]++;
    for (; at < count; at++) counts[0][levels[at]]++;
    int64_t brightest = 0;
    for (int level = 0; level < 256; level++) {
        counts[0][level] += counts[1][level] + counts[2][level] + counts[3][level];
        if (counts[0][level]) brightest = counts[0][level];
    }
    int64_t step = (count - brightest) / 255, darker = step / 2;
    if (!step) return;
    uint8_t table[256];
    for (int level = 0; level < 256; darker += counts[0][level++]) table[level] = (uint8_t)MIN(darker / step, 255);
    for (at = 0; at < count; at++) levels[at] = table[levels[at]];
}

INLINE Status permute(Workspace *workspace, uint8_t *planes, ptrdiff_t area, const double *order) {
    uint8_t *before = reserve(&workspace->buffers[EDIT_IMAGE], 3 * (size_t)area);
    if (!before) return NO_MEMORY;
    memcpy(before, planes, 3 * (size_t)area);
    for (int c = 0; c < 3; c++) memcpy(planes + c * area, before + (order[c] == 1 ? 1 : order[c] == 2 ? 2 : 0) * area, (size_t)area);
    return OK;
}
