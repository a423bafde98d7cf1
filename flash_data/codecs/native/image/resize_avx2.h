/* The AVX2 forms of the loops in resize.c, which includes this file. */

#define LOAD(at) _mm256_loadu_si256((const __m256i *)(at))

AVX2 INLINE void down_taps(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int taps, uint8_t *restrict out,
                           ptrdiff_t count) {
    __m256i zero = _mm256_setzero_si256(), start = _mm256_set1_epi16((short)column_start(taps));
    for (ptrdiff_t next = 0; next < count; next += 32) {
        ptrdiff_t x = MIN(next, count - 32); /* the last vector overlaps, so nothing past the row is read */
        __m256i low = start, high = start;
        for (int tap = 0; tap < taps; tap++) {
            __m256i levels = LOAD(in + tap * stride + x), weight = _mm256_set1_epi16((short)column_weight(weights[tap]));
            low = _mm256_add_epi16(low, _mm256_mulhi_epu16(_mm256_unpacklo_epi8(zero, levels), weight));
            high = _mm256_add_epi16(high, _mm256_mulhi_epu16(_mm256_unpackhi_epi8(zero, levels), weight));
        }
        _mm256_storeu_si256((__m256i *)(out + x), _mm256_packus_epi16(_mm256_srli_epi16(low, 8), _mm256_srli_epi16(high, 8)));
    }
}

AVX2 static void vector_down(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int taps, uint8_t *out,
                             ptrdiff_t count) {
    switch (taps) { /* a constant count keeps the weights in registers */
    case 2: down_taps(in, stride, weights, 2, out, count); break;
    case 3: down_taps(in, stride, weights, 3, out, count); break;
    case 4: down_taps(in, stride, weights, 4, out, count); break;
    case 5: down_taps(in, stride, weights, 5, out, count); break;
    case 6: down_taps(in, stride, weights, 6, out, count); break;
    default: down_taps(in, stride, weights, taps, out, count);
    }
}

/* Two rows at a time. An odd last row is paired with itself, under the weight of zero that follows its own. */
AVX2 INLINE void signed_down_taps(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int taps,
                                  uint8_t *restrict out, ptrdiff_t count) {
    __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (WEIGHT_BITS - 1));
    for (ptrdiff_t next = 0; next < count; next += 32) {
        ptrdiff_t x = MIN(next, count - 32);
        __m256i sums[4] = {half, half, half, half};
        for (int tap = 0; tap < taps; tap += 2) {
            int32_t both;
            memcpy(&both, weights + tap, 4);
            __m256i upper = LOAD(in + tap * stride + x), lower = LOAD(in + MIN(tap + 1, taps - 1) * stride + x);
            __m256i pairs[2] = {_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)};
            for (int part = 0; part < 4; part++) {
                __m256i words = part % 2 ? _mm256_unpackhi_epi8(pairs[part / 2], zero) : _mm256_unpacklo_epi8(pairs[part / 2], zero);
                sums[part] = _mm256_add_epi32(sums[part], _mm256_madd_epi16(words, _mm256_set1_epi32(both)));
            }
        }
        for (int part = 0; part < 4; part++) sums[part] = _mm256_srai_epi32(sums[part], WEIGHT_BITS);
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
        _mm256_storeu_si256((__m256i *)(out + x), bytes);
    }
}

AVX2 static void vector_signed_down(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int taps, uint8_t *out,
                                    ptrdiff_t count) {
    if (taps == 4) signed_down_taps(in, stride, weights, 4, out, count);
    else signed_down_taps(in, stride, weights, taps, out, count);
}

/* Leaves job->groups NULL where four neighbouring outputs start too far apart for one 16-byte load. */
static int build_groups(Buffer *buffer, Job *job, int width) {
    const Filter *filter = &job->across;
    int pairs = CEIL_DIV(filter->taps, 2);
    if (width < GROUP || pairs > 8) return 1;
    job->group_size = sizeof(Group) + (size_t)pairs * 2 * GROUP * sizeof(int16_t);
    uint8_t *memory = reserve(buffer, job->group_size * (size_t)CEIL_DIV(width, GROUP));
    if (!memory) return 0;
    for (int next = 0; next < width; next += GROUP) {
        Group *group = (Group *)(memory + job->group_size * (size_t)(next / GROUP));
        group->x = MIN(next, width - GROUP);
        const int *firsts = filter->firsts + group->x;
        group->bases[0] = MIN(firsts[0], firsts[3]);
        group->bases[1] = MIN(firsts[4], firsts[7]);
        for (int at = 0; at < GROUP; at++) {
            int offset = firsts[at] - group->bases[at / 4];
            if (offset < 0 || offset > 14) return 1;
            memcpy(group->shuffle + 4 * at, (uint8_t[]){(uint8_t)offset, 0x80, (uint8_t)(offset + 1), 0x80}, 4);
            const int16_t *weights = filter->weights + (size_t)(group->x + at) * (size_t)filter->stride;
            for (int pair = 0; pair < pairs; pair++) memcpy(&group->weights[pair][2 * at], weights + 2 * pair, 4);
        }
    }
    job->groups = memory;
    return 1;
}

AVX2 INLINE void across_pairs(const Job *job, int pairs, ptrdiff_t in_channel, uint8_t *out, ptrdiff_t out_channel,
                              int width) {
    const uint8_t *next = job->groups, *planar = job->planar;
    size_t group_size = job->group_size;
    for (int left = width; left > 0; left -= GROUP, next += group_size) {
        const Group *group = (const Group *)next;
        const uint8_t *low = planar + group->bases[0], *high = planar + group->bases[1];
        __m256i shuffle = LOAD(group->shuffle), sums[3];
        for (int c = 0; c < 3; c++) {
            __m256i sum = _mm256_set1_epi32(1 << (WEIGHT_BITS - 1));
            for (int pair = 0; pair < pairs; pair++) {
                ptrdiff_t at = c * in_channel + 2 * pair;
                __m256i levels = _mm256_loadu2_m128i((const __m128i *)(high + at), (const __m128i *)(low + at));
                sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_shuffle_epi8(levels, shuffle), LOAD(group->weights[pair])));
            }
            sums[c] = _mm256_srai_epi32(sum, WEIGHT_BITS);
        }
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[2]));
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        uint8_t *to = out + group->x;
        _mm_storel_epi64((__m128i *)to, _mm256_castsi256_si128(bytes));
        _mm_storeh_pi((__m64 *)(to + out_channel), _mm_castsi128_ps(_mm256_castsi256_si128(bytes)));
        _mm_storel_epi64((__m128i *)(to + 2 * out_channel), _mm256_extracti128_si256(bytes, 1));
    }
}

AVX2 static void grouped_across(const Job *job, ptrdiff_t in_channel, uint8_t *out, ptrdiff_t out_channel, int width) {
    int pairs = CEIL_DIV(job->across.taps, 2);
    switch (pairs) {
    case 1: across_pairs(job, 1, in_channel, out, out_channel, width); break;
    case 2: across_pairs(job, 2, in_channel, out, out_channel, width); break;
    case 3: across_pairs(job, 3, in_channel, out, out_channel, width); break;
    case 4: across_pairs(job, 4, in_channel, out, out_channel, width); break;
    default: across_pairs(job, pairs, in_channel, out, out_channel, width);
    }
}

/* For strong shrinking: one output at a time, eight taps a step. */
AVX2 static void long_across(const Filter *filter, const uint8_t *in, ptrdiff_t in_channel, uint8_t *out,
                             ptrdiff_t out_channel, int width) {
    for (int x = 0; x < width; x++) {
        const int16_t *weights = filter->weights + (size_t)x * (size_t)filter->stride;
        __m128i sums[3] = {_mm_setzero_si128(), _mm_setzero_si128(), _mm_setzero_si128()};
        for (int tap = 0; tap < filter->counts[x]; tap += 8) {
            __m128i weight = _mm_loadu_si128((const __m128i *)(weights + tap));
            for (int c = 0; c < 3; c++) {
                __m128i levels = _mm_loadl_epi64((const __m128i *)(in + c * in_channel + filter->firsts[x] + tap));
                sums[c] = _mm_add_epi32(sums[c], _mm_madd_epi16(_mm_cvtepu8_epi16(levels), weight));
            }
        }
        __m128i total = _mm_hadd_epi32(_mm_hadd_epi32(sums[0], sums[1]), _mm_hadd_epi32(sums[2], sums[2]));
        total = _mm_srai_epi32(_mm_add_epi32(total, _mm_set1_epi32(1 << (WEIGHT_BITS - 1))), WEIGHT_BITS);
        total = _mm_min_epi32(_mm_max_epi32(total, _mm_setzero_si128()), _mm_set1_epi32(255));
        out[x] = (uint8_t)_mm_extract_epi8(total, 0);
        out[out_channel + x] = (uint8_t)_mm_extract_epi8(total, 4);
        out[2 * out_channel + x] = (uint8_t)_mm_extract_epi8(total, 8);
    }
}

/* Recolours whole vectors of a row in place, and gives how many pixels that was. */
AVX2 static int vector_color(const int32_t color[3][4], uint8_t *row, ptrdiff_t channel, int width) {
    __m256i red_green[3], blue[3], offset[3], zero = _mm256_setzero_si256();
    for (int c = 0; c < 3; c++) {
        red_green[c] = _mm256_set1_epi32((int)((uint32_t)color[c][1] << 16 | (uint16_t)color[c][0]));
        blue[c] = _mm256_set1_epi32((uint16_t)color[c][2]);
        offset[c] = _mm256_set1_epi32(color[c][3]);
    }
    int x = 0;
    for (; x + 16 <= width; x += 16) {
        __m256i in[3];
        for (int c = 0; c < 3; c++) in[c] = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)(row + c * channel + x)));
        __m256i pairs[2] = {_mm256_unpacklo_epi16(in[0], in[1]), _mm256_unpackhi_epi16(in[0], in[1])};
        __m256i blues[2] = {_mm256_unpacklo_epi16(in[2], zero), _mm256_unpackhi_epi16(in[2], zero)};
        for (int c = 0; c < 3; c++) {
            __m256i sums[2];
            for (int half = 0; half < 2; half++) {
                __m256i sum = _mm256_add_epi32(_mm256_madd_epi16(pairs[half], red_green[c]), _mm256_madd_epi16(blues[half], blue[c]));
                sums[half] = _mm256_srai_epi32(_mm256_add_epi32(sum, offset[c]), COLOR_BITS);
            }
            __m256i words = _mm256_packs_epi32(sums[0], sums[1]);
            __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
            _mm_storeu_si128((__m128i *)(row + c * channel + x), bytes);
        }
    }
    return x;
}
