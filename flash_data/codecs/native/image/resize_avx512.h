/* The AVX-512 forms of the loops in resize.c, which includes this file. Masks keep reads within a source's rows. */

AVX512 INLINE __mmask64 first_bytes(ptrdiff_t count) { return _bzhi_u64(~0ull, (unsigned)MIN(count, 64)); }

AVX512 INLINE void wide_down_taps(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int taps,
                                  uint8_t *restrict out, ptrdiff_t count) {
    __m512i start = _mm512_set1_epi16((short)column_start(taps));
    for (ptrdiff_t x = 0; x < count; x += 64) {
        __mmask64 within = first_bytes(count - x);
        __m512i even = start, odd = start;
        for (int tap = 0; tap < taps; tap++) {
            __m512i levels = _mm512_maskz_loadu_epi8(within, in + tap * stride + x);
            __m512i weight = _mm512_set1_epi16((short)column_weight(weights[tap]));
            even = _mm512_add_epi16(even, _mm512_mulhi_epu16(_mm512_slli_epi16(levels, 8), weight));
            odd = _mm512_add_epi16(odd, _mm512_mulhi_epu16(_mm512_and_si512(levels, _mm512_set1_epi16(-256)), weight));
        }
        _mm512_store_si512(out + x, _mm512_mask_blend_epi8(0xAAAAAAAAAAAAAAAA, _mm512_srli_epi16(even, 8), odd));
    }
}

AVX512 INLINE void wide_signed_down_taps(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int taps,
                                         uint8_t *restrict out, ptrdiff_t count) {
    __m512i zero = _mm512_setzero_si512(), half = _mm512_set1_epi32(1 << (WEIGHT_BITS - 1));
    for (ptrdiff_t x = 0; x < count; x += 64) {
        __mmask64 within = first_bytes(count - x);
        __m512i sums[4] = {half, half, half, half};
        for (int tap = 0; tap < taps; tap += 2) {
            int32_t both;
            memcpy(&both, weights + tap, 4);
            __m512i upper = _mm512_maskz_loadu_epi8(within, in + tap * stride + x);
            __m512i lower = _mm512_maskz_loadu_epi8(within, in + MIN(tap + 1, taps - 1) * stride + x);
            __m512i pairs[2] = {_mm512_unpacklo_epi8(upper, lower), _mm512_unpackhi_epi8(upper, lower)};
            for (int part = 0; part < 4; part++) {
                __m512i words = part % 2 ? _mm512_unpackhi_epi8(pairs[part / 2], zero) : _mm512_unpacklo_epi8(pairs[part / 2], zero);
                sums[part] = _mm512_dpwssd_epi32(sums[part], words, _mm512_set1_epi32(both));
            }
        }
        for (int part = 0; part < 4; part++) sums[part] = _mm512_srai_epi32(sums[part], WEIGHT_BITS);
        _mm512_store_si512(out + x, _mm512_packus_epi16(_mm512_packs_epi32(sums[0], sums[1]), _mm512_packs_epi32(sums[2], sums[3])));
    }
}

/* `out` is scratch, in whole vectors. */
AVX512 static void wide_down(const uint8_t *in, ptrdiff_t stride, const int16_t *weights, int taps, uint8_t *out,
                             ptrdiff_t count, int is_signed) {
    if (is_signed) {
        wide_signed_down_taps(in, stride, weights, taps, out, count);
        return;
    }
    switch (taps) {
    case 2: wide_down_taps(in, stride, weights, 2, out, count); break;
    case 3: wide_down_taps(in, stride, weights, 3, out, count); break;
    case 4: wide_down_taps(in, stride, weights, 4, out, count); break;
    default: wide_down_taps(in, stride, weights, taps, out, count);
    }
}

#define WIDE_GROUP 16

/* As a Group, for outputs that all read within one vector's bytes. */
typedef struct {
    int base, x, unused[14];
    uint32_t shuffle[WIDE_GROUP];
    int16_t weights[][2 * WIDE_GROUP];
} WideGroup;

/* Leaves job->wide_groups NULL where they lie too far apart. */
static int build_wide_groups(Buffer *buffer, Job *job, int width) {
    const Filter *filter = &job->across;
    int pairs = CEIL_DIV(filter->taps, 2);
    if (width < WIDE_GROUP || pairs > 32) return 1;
    job->group_size = sizeof(WideGroup) + (size_t)pairs * 2 * WIDE_GROUP * sizeof(int16_t);
    uint8_t *memory = reserve(buffer, job->group_size * (size_t)CEIL_DIV(width, WIDE_GROUP));
    if (!memory) return 0;
    for (int next = 0; next < width; next += WIDE_GROUP) {
        WideGroup *group = (WideGroup *)(memory + job->group_size * (size_t)(next / WIDE_GROUP));
        group->x = MIN(next, width - WIDE_GROUP);
        const int *firsts = filter->firsts + group->x;
        group->base = MIN(firsts[0], firsts[WIDE_GROUP - 1]);
        for (int at = 0; at < WIDE_GROUP; at++) {
            int offset = firsts[at] - group->base;
            if (offset < 0 || offset + 2 * pairs > 64) return 1;
            group->shuffle[at] = (uint32_t)(offset | (offset + 1) << 16);
            const int16_t *weights = filter->weights + (size_t)(group->x + at) * (size_t)filter->stride;
            for (int pair = 0; pair < pairs; pair++) memcpy(&group->weights[pair][2 * at], weights + 2 * pair, 4);
        }
    }
    job->wide_groups = memory;
    return 1;
}

AVX512 INLINE void wide_across_pairs(const Job *job, int pairs, ptrdiff_t in_channel, uint8_t *out, ptrdiff_t out_channel,
                                     int width) {
    const uint8_t *next = job->wide_groups, *planar = job->planar;
    size_t group_size = job->group_size;
    for (int left = width; left > 0; left -= WIDE_GROUP, next += group_size) {
        const WideGroup *group = (const WideGroup *)next;
        __m512i shuffle = _mm512_load_si512(group->shuffle), half = _mm512_set1_epi32(1 << (WEIGHT_BITS - 1)), sums[3] = {half, half, half};
        __m512i levels[3];
        for (int c = 0; c < 3; c++) levels[c] = _mm512_loadu_si512(planar + group->base + c * in_channel);
        for (int pair = 0; pair < pairs; pair++, shuffle = _mm512_add_epi16(shuffle, _mm512_set1_epi16(2))) {
            for (int c = 0; c < 3; c++) {
                __m512i words = _mm512_maskz_permutexvar_epi8(0x5555555555555555, shuffle, levels[c]);
                sums[c] = _mm512_dpwssd_epi32(sums[c], words, _mm512_load_si512(group->weights[pair]));
            }
        }
        for (int c = 0; c < 3; c++) sums[c] = _mm512_srai_epi32(sums[c], WEIGHT_BITS);
        __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32(sums[0], sums[1]), _mm512_packs_epi32(sums[2], sums[2]));
        bytes = _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), bytes);
        uint8_t *to = out + group->x;
        _mm_storeu_si128((__m128i *)to, _mm512_castsi512_si128(bytes));
        _mm_storeu_si128((__m128i *)(to + out_channel), _mm512_extracti32x4_epi32(bytes, 1));
        _mm_storeu_si128((__m128i *)(to + 2 * out_channel), _mm512_extracti32x4_epi32(bytes, 2));
    }
}

AVX512 static void wide_across(const Job *job, ptrdiff_t in_channel, uint8_t *out, ptrdiff_t out_channel, int width) {
    int pairs = CEIL_DIV(job->across.taps, 2);
    switch (pairs) {
    case 1: wide_across_pairs(job, 1, in_channel, out, out_channel, width); break;
    case 2: wide_across_pairs(job, 2, in_channel, out, out_channel, width); break;
    case 3: wide_across_pairs(job, 3, in_channel, out, out_channel, width); break;
    case 4: wide_across_pairs(job, 4, in_channel, out, out_channel, width); break;
    default: wide_across_pairs(job, pairs, in_channel, out, out_channel, width);
    }
}
