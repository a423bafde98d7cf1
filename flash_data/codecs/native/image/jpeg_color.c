/* From component planes to RGB: shrinking, chroma upsampling and conversion, rounded as libjpeg rounds. */
#include "jpeg.h"

/* Rows are worked in whole vectors, into their slack, so the compiler's loops need no scalar tails. */
#define WHOLE_VECTORS(count) (((count) + 31) & ~31)

INLINE void average_across(const uint16_t *restrict sums, uint8_t *restrict out, int width, int across, int down) {
    int shift = __builtin_ctz((unsigned)(across * down));
    uint16_t half = (uint16_t)(across * down / 2), scale = (uint16_t)(1 << (16 - shift));
    for (ptrdiff_t x = 0; x < width; x++) {
        uint16_t sum = half;
        for (ptrdiff_t part = 0; part < across; part++) sum += sums[x * across + part];
        out[x] = (uint8_t)((uint32_t)sum * scale >> 16);
    }
}

INLINE void shrink_body(const uint8_t *restrict in, ptrdiff_t in_stride, int across, int down, uint8_t *restrict out,
                        ptrdiff_t out_stride, int width, int rows, uint16_t *restrict sums) {
    int count = WHOLE_VECTORS(width * across);
    for (; rows; rows--, out += out_stride) {
        for (ptrdiff_t x = 0; x < count; x++) sums[x] = in[x];
        in += in_stride;
        for (int part = 1; part < down; part++, in += in_stride)
            for (ptrdiff_t x = 0; x < count; x++) sums[x] += in[x];
        if (across == 1) average_across(sums, out, width, 1, down);
        else if (across == 2) average_across(sums, out, width, 2, down);
        else if (across == 4) average_across(sums, out, width, 4, down);
        else average_across(sums, out, width, 8, down);
    }
}

INLINE const uint8_t *pixel_at(const Pixels *plane, int x, int y) {
    return plane->data + (y - plane->top) * plane->row + (x - plane->left);
}

/* Row `y` of a chroma plane at luma's resolution, by the triangle filter. */
INLINE const uint8_t *upsampled(const Pixels *plane, int across, int down, Span columns, int y,
                                uint16_t *restrict blend, uint8_t *restrict out) {
    if (across == 1 && down == 1) return pixel_at(plane, columns.first, y);
    int near_y = y / down, far_y = down == 1 ? y : MAX(0, MIN(plane->height - 1, y % 2 ? near_y + 1 : near_y - 1));
    int first = columns.first / across, count = CEIL_DIV(columns.end, across) - first;
    const uint8_t *restrict near = pixel_at(plane, first, near_y), *restrict far = pixel_at(plane, first, far_y);
    if (across == 1) {
        uint16_t bias = (uint16_t)(1 + y % 2);
        for (ptrdiff_t x = 0; x < WHOLE_VECTORS(count); x++) out[x] = (uint8_t)((uint16_t)(3 * near[x] + far[x] + bias) >> 2);
        return out;
    }
    for (ptrdiff_t x = 0; x < WHOLE_VECTORS(count + 1); x++) blend[x + 1] = (uint16_t)(3 * near[x] + far[x]);
    blend[0] = first ? (uint16_t)(3 * near[-1] + far[-1]) : blend[1];
    if (first + count == plane->width) blend[count + 1] = blend[count];
    uint16_t even_bias = down == 2 ? 8 : 4, odd_bias = down == 2 ? 7 : 8;
    for (ptrdiff_t x = 0; x < WHOLE_VECTORS(count); x++) {
        out[2 * x] = (uint8_t)((uint16_t)(3 * blend[x + 1] + blend[x] + even_bias) >> 4);
        out[2 * x + 1] = (uint8_t)((uint16_t)(3 * blend[x + 1] + blend[x + 2] + odd_bias) >> 4);
    }
    return out;
}

static void portable_convert(const uint8_t *restrict luma, const uint8_t *restrict cb, const uint8_t *restrict cr,
                             uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, int count) {
    for (ptrdiff_t x = 0; x < count; x++) {
        int b = cb[x] - 128, r = cr[x] - 128;
        red[x] = clamp_level(luma[x] + ((91881 * r + 32768) >> 16));
        green[x] = clamp_level(luma[x] + ((-22554 * b - 46802 * r + 32768) >> 16));
        blue[x] = clamp_level(luma[x] + ((116130 * b + 32768) >> 16));
    }
}

#if HAS_AVX2
/* In 15 bits, these fractions round every level as libjpeg's 16 bits do. */
#define RED_FRACTION 13173
#define BLUE_FRACTION 25297
#define GREEN_FRACTIONS ((65536 - 46802) << 16 | (uint16_t)-22554)

AVX2 INLINE __m256i green_part(__m256i pairs) {
    __m256i weights = _mm256_set1_epi32(GREEN_FRACTIONS);
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_madd_epi16(pairs, weights), _mm256_set1_epi32(32768)), 16);
}

AVX2 INLINE void convert_words(__m256i y, __m256i b, __m256i r, __m256i rgb[3]) {
    b = _mm256_sub_epi16(b, _mm256_set1_epi16(128));
    r = _mm256_sub_epi16(r, _mm256_set1_epi16(128));
    __m256i green = _mm256_packs_epi32(green_part(_mm256_unpacklo_epi16(b, r)), green_part(_mm256_unpackhi_epi16(b, r)));
    rgb[0] = _mm256_add_epi16(_mm256_add_epi16(y, r), _mm256_mulhrs_epi16(r, _mm256_set1_epi16(RED_FRACTION)));
    rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(y, r), green);
    rgb[2] = _mm256_add_epi16(_mm256_add_epi16(y, b), _mm256_mulhrs_epi16(b, _mm256_set1_epi16(BLUE_FRACTION)));
}

AVX2 static void vector_convert(const uint8_t *luma, const uint8_t *cb, const uint8_t *cr, uint8_t *out,
                                ptrdiff_t channel, int count) {
    __m256i zero = _mm256_setzero_si256(), low[3], high[3];
    for (ptrdiff_t x = 0; x < count; x += 32) {
        __m256i y = _mm256_loadu_si256((const __m256i *)(luma + x));
        __m256i b = _mm256_loadu_si256((const __m256i *)(cb + x)), r = _mm256_loadu_si256((const __m256i *)(cr + x));
        convert_words(_mm256_unpacklo_epi8(y, zero), _mm256_unpacklo_epi8(b, zero), _mm256_unpacklo_epi8(r, zero), low);
        convert_words(_mm256_unpackhi_epi8(y, zero), _mm256_unpackhi_epi8(b, zero), _mm256_unpackhi_epi8(r, zero), high);
        for (int c = 0; c < 3; c++)
            _mm256_storeu_si256((__m256i *)(out + c * channel + x), _mm256_packus_epi16(low[c], high[c]));
    }
}

AVX512 INLINE __m512i wide_green_part(__m512i pairs) {
    return _mm512_dpwssd_epi32(_mm512_set1_epi32(32768), pairs, _mm512_set1_epi32(GREEN_FRACTIONS));
}

AVX512 INLINE void wide_convert_words(__m512i y, __m512i b, __m512i r, __m512i rgb[3]) {
    b = _mm512_sub_epi16(b, _mm512_set1_epi16(128));
    r = _mm512_sub_epi16(r, _mm512_set1_epi16(128));
    __m512i low = wide_green_part(_mm512_unpacklo_epi16(b, r)), high = wide_green_part(_mm512_unpackhi_epi16(b, r));
    __m512i green = _mm512_packs_epi32(_mm512_srai_epi32(low, 16), _mm512_srai_epi32(high, 16));
    rgb[0] = _mm512_add_epi16(_mm512_add_epi16(y, r), _mm512_mulhrs_epi16(r, _mm512_set1_epi16(RED_FRACTION)));
    rgb[1] = _mm512_add_epi16(_mm512_sub_epi16(y, r), green);
    rgb[2] = _mm512_add_epi16(_mm512_add_epi16(y, b), _mm512_mulhrs_epi16(b, _mm512_set1_epi16(BLUE_FRACTION)));
}

AVX512 static void wide_convert(const uint8_t *luma, const uint8_t *cb, const uint8_t *cr, uint8_t *out,
                                ptrdiff_t channel, int count) {
    __m512i zero = _mm512_setzero_si512(), low[3], high[3];
    for (ptrdiff_t x = 0; x < count; x += 64) {
        __m512i y = _mm512_loadu_si512(luma + x), b = _mm512_loadu_si512(cb + x), r = _mm512_loadu_si512(cr + x);
        wide_convert_words(_mm512_unpacklo_epi8(y, zero), _mm512_unpacklo_epi8(b, zero), _mm512_unpacklo_epi8(r, zero), low);
        wide_convert_words(_mm512_unpackhi_epi8(y, zero), _mm512_unpackhi_epi8(b, zero), _mm512_unpackhi_epi8(r, zero), high);
        for (int c = 0; c < 3; c++) _mm512_storeu_si512(out + c * channel + x, _mm512_packus_epi16(low[c], high[c]));
    }
}
#endif

INLINE void convert_body(const Pixels planes[3], int across, int down, Span columns, Span rows, const Pixels *out,
                         uint8_t *scratch, int vector) {
    int count = columns.end - columns.first, room = (count + SLACK) & ~31;
    uint16_t *blend = (uint16_t *)(scratch + 2 * room);
    for (int y = rows.first; y < rows.end; y++) {
        const uint8_t *luma = pixel_at(&planes[0], columns.first, y);
        const uint8_t *cb = upsampled(&planes[1], across, down, columns, y, blend, scratch);
        const uint8_t *cr = upsampled(&planes[2], across, down, columns, y, blend, scratch + room);
        uint8_t *red = out->data + (y - out->top) * out->row;
        if (!vector) portable_convert(luma, cb, cr, red, red + out->channel, red + 2 * out->channel, count);
#if HAS_AVX2
        else (use_avx512 ? wide_convert : vector_convert)(luma, cb, cr, red, out->channel, count);
#endif
    }
}

#if HAS_AVX2
AVX2 static void vector_shrink(const uint8_t *in, ptrdiff_t in_stride, int across, int down, uint8_t *out,
                               ptrdiff_t out_stride, int width, int rows, uint16_t *sums) {
    shrink_body(in, in_stride, across, down, out, out_stride, width, rows, sums);
}

AVX2 static void vector_to_rgb(const Pixels planes[3], int across, int down, Span columns, Span rows,
                               const Pixels *out, uint8_t *scratch) {
    convert_body(planes, across, down, columns, rows, out, scratch, 1);
}
#endif

void shrink_rows(const uint8_t *in, ptrdiff_t in_stride, int across, int down, uint8_t *out,
                 ptrdiff_t out_stride, int width, int rows, uint16_t *sums) {
#if HAS_AVX2
    if (use_avx2) vector_shrink(in, in_stride, across, down, out, out_stride, width, rows, sums);
    else
#endif
        shrink_body(in, in_stride, across, down, out, out_stride, width, rows, sums);
}

void ycc_to_rgb(const Pixels planes[3], int across, int down, Span columns, Span rows, const Pixels *out,
                uint8_t *scratch) {
#if HAS_AVX2
    if (use_avx2) vector_to_rgb(planes, across, down, columns, rows, out, scratch);
    else
#endif
        convert_body(planes, across, down, columns, rows, out, scratch, 0);
}
