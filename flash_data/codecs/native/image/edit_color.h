/* The edits that change each pixel by itself. edit.c includes this file. */

#if HAS_AVX2
/* A shuffle looks up 16 levels, and gives 0 for a negative place. So each sixteenth of a half of the table is kept as its
 * change from the one before, and those up to the level's own add up. Both give how many levels they have done. */
AVX2 static ptrdiff_t vector_look_up(uint8_t *levels, ptrdiff_t count, const uint8_t *table) {
    __m256i changes[16];
    for (int part = 0; part < 16; part++) changes[part] = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + part));
    for (int part = 15; part; part--) if (part != 8) changes[part] ^= changes[part - 1];
    ptrdiff_t at = 0;
    for (; at + 32 <= count; at += 32) {
        __m256i old = _mm256_loadu_si256((const __m256i *)(levels + at)), place = old & _mm256_set1_epi8(127), dark = {0}, bright = {0};
        for (int part = 0; part < 8; part++, place = _mm256_sub_epi8(place, _mm256_set1_epi8(16))) {
            dark ^= _mm256_shuffle_epi8(changes[part], place);
            bright ^= _mm256_shuffle_epi8(changes[8 + part], place);
        }
        _mm256_storeu_si256((__m256i *)(levels + at), _mm256_blendv_epi8(dark, bright, old));
    }
    return at;
}

AVX512 static ptrdiff_t wide_look_up(uint8_t *levels, ptrdiff_t count, const uint8_t *table) {
    __m512i quarters[4];
    memcpy(quarters, table, sizeof quarters);
    ptrdiff_t at = 0;
    for (; at + 64 <= count; at += 64) {
        __m512i old = _mm512_loadu_si512(levels + at);
        __m512i dark = _mm512_permutex2var_epi8(quarters[0], old, quarters[1]);
        __m512i bright = _mm512_permutex2var_epi8(quarters[2], old, quarters[3]);
        _mm512_storeu_si512(levels + at, _mm512_mask_blend_epi8(_mm512_movepi8_mask(old), dark, bright));
    }
    return at;
}
#endif

static void look_up(uint8_t *levels, ptrdiff_t count, const uint8_t *table) {
    ptrdiff_t at = 0;
#if HAS_AVX2
    if (use_avx2) at = (use_avx512 ? wide_look_up : vector_look_up)(levels, count, table);
#endif
    UNROLLED for (; at < count; at++) levels[at] = table[levels[at]];
}

INLINE void blend_with(uint8_t *levels, ptrdiff_t count, float other, float factor, Form form) {
    float start = other + rounding_of(form);
    for (ptrdiff_t at = 0; at < count; at++) levels[at] = level_of(start + factor * (levels[at] - other));
}

/* PIL rounds a grey level, torchvision cuts it, and floats keep its fraction. */
typedef struct {
    uint16_t red, start, mask;
} Luma;

INLINE Luma luma_of(Form form) {
    if (form == PIL) return (Luma){139, 128, 0xFF00};
    return (Luma){133, 0, form == TENSOR ? 0xFF00 : 0xFFFF};
}

/* With 8 bits after the point. The weights have 16, and are taken a byte at a time. */
INLINE uint16_t grey_of(Luma luma, uint16_t red, uint16_t green, uint16_t blue) {
    uint16_t fine = (uint16_t)(luma.red * red + 70 * green + 47 * blue);
    return (uint16_t)(76 * red + 150 * green + 29 * blue + (fine >> 8) + luma.start) & luma.mask;
}

INLINE float mean_grey(const uint8_t *red, const uint8_t *green, const uint8_t *blue, ptrdiff_t count, Form form) {
    enum { PIECE = 1 << 15 };
    Luma luma = luma_of(form);
    double total = 0;
    for (ptrdiff_t first = 0; first < count; first += PIECE) {
        uint32_t sum = 0;
        for (ptrdiff_t at = first; at < MIN(count, first + PIECE); at++)
            sum += grey_of(luma, red[at], green[at], blue[at]);
        total += sum;
    }
    double mean = total / 256 / (double)count;
    return (float)(form == PIL ? floor(mean + 0.5) : mean);
}

INLINE uint8_t away_from(int16_t grey, int16_t level, int16_t whole, int16_t part) {
    int16_t distance = (int16_t)(level - grey);
    return clipped((int16_t)(grey + distance * whole + high_half(distance, part)));
}

INLINE void saturate(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, ptrdiff_t count, float factor,
                     Form form) {
    Luma luma = luma_of(form);
    if (form != FLOAT && fabsf(factor) < 100) { /* the grey is a whole level, and all fits in 16 bits */
        int fixed = (int)lrintf(factor * 65536);
        int16_t whole = (int16_t)((fixed + 32768) >> 16), part = (int16_t)fixed;
        for (ptrdiff_t at = 0; at < count; at++) {
            int16_t r = red[at], g = green[at], b = blue[at], grey = grey_of(luma, r, g, b) >> 8;
            red[at] = away_from(grey, r, whole, part);
            green[at] = away_from(grey, g, whole, part);
            blue[at] = away_from(grey, b, whole, part);
        }
        return;
    }
    float rounding = rounding_of(form);
    for (ptrdiff_t at = 0; at < count; at++) {
        uint16_t r = red[at], g = green[at], b = blue[at];
        float grey = (float)grey_of(luma, r, g, b) * (1.0f / 256), start = grey + rounding;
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

/* PIL keeps hue and saturation in a byte each. */
INLINE void turn_hue_in_bytes(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, ptrdiff_t count, double turns) {
    float turn = (float)((int)(fmod(turns, 1) * 255) & 255);
    for (ptrdiff_t at = 0; at < count; at++) {
        float r = red[at], g = green[at], b = blue[at];
        float high = at_least(r, at_least(g, b)), range = high - at_most(r, at_most(g, b));
        float rise = r == high ? g - b : g == high ? b - r + 2 * range : r - g + 4 * range;
        rise += rise < 0 ? 6 * range : 0;
        float hue = (float)((int)(rise / at_least(range, 1) * 42.5f + turn) & 255) * (6.0f / 255);
        range = (float)(int)(range * 255 / at_least(high, 1)) * high * (1.0f / 255);
        red[at] = (uint8_t)(int)(high + 0.5f - range * fall_from(hue, 0));
        green[at] = (uint8_t)(int)(high + 0.5f - range * fall_from(hue, 2));
        blue[at] = (uint8_t)(int)(high + 0.5f - range * fall_from(hue, 4));
    }
}

INLINE int16_t magnitude(int16_t value) { return greater(value, (int16_t)-value); }

/* From 5 bits after the point. Floats are rounded, and torchvision multiplies by 256 / 255 before it cuts. */
INLINE uint8_t raised(int16_t low, int16_t rise, int16_t most, int16_t rounding, int16_t gain) {
    int16_t level = (int16_t)(low + lesser(greater(rise, 0), most));
    return (uint8_t)((int16_t)(level + rounding + high_half(level, gain)) >> 5);
}

/* A sixth of the circle is as long as the pixel's range of levels, which spares the division. */
INLINE void turn_hue(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, ptrdiff_t count, double turns,
                     Form form) {
    int16_t rounding = form == FLOAT ? 16 : 0, gain = form == FLOAT ? 0 : 256;
    uint16_t turn = (uint16_t)((lrint((turns - floor(turns)) * 6 * 8192) + 5 * 8192) % (6 * 8192)); /* less a sixth */
    for (ptrdiff_t at = 0; at < count; at++) {
        int16_t r = red[at], g = green[at], b = blue[at];
        int16_t high = greater(r, greater(g, b)), low = lesser(r, lesser(g, b)), range = (int16_t)(high - low);
        int16_t from_red = (int16_t)(g - b + range), from_green = (int16_t)(b - r + 3 * range), from_blue = (int16_t)(r - g + 5 * range);
        uint16_t old = (uint16_t)((r == high ? from_red : g == high ? from_green : from_blue) * 32);
        uint16_t forwards = weighted((uint16_t)(range * 256), turn), back = (uint16_t)(6 * 32 * range - forwards);
        int16_t sixth = (int16_t)(range * 32), least = (int16_t)(low * 32);
        int16_t hue = (int16_t)(old + (old < back ? forwards : (uint16_t)-back) - 3 * sixth); /* from cyan */
        red[at] = raised(least, (int16_t)(magnitude(hue) - sixth), sixth, rounding, gain);
        green[at] = raised(least, (int16_t)(2 * sixth - magnitude((int16_t)(hue + sixth))), sixth, rounding, gain);
        blue[at] = raised(least, (int16_t)(2 * sixth - magnitude((int16_t)(hue - sixth))), sixth, rounding, gain);
    }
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
    look_up(levels, count, table);
}

INLINE Status permute(Workspace *workspace, uint8_t *planes, ptrdiff_t area, const double *order) {
    uint8_t *before = reserve(&workspace->buffers[EDIT_IMAGE], 3 * (size_t)area);
    if (!before) return NO_MEMORY;
    memcpy(before, planes, 3 * (size_t)area);
    for (int c = 0; c < 3; c++) memcpy(planes + c * area, before + (order[c] == 1 ? 1 : order[c] == 2 ? 2 : 0) * area, (size_t)area);
    return OK;
}
