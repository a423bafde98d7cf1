/* The inverse DCT, in the 13-bit fixed point that makes it agree with libjpeg's accurate integer method. */
#include "jpeg.h"

#define FIRST_SHIFT 11
#define SECOND_SHIFT 18
#define ONE 8192

/* What inputs 2 and 6, and inputs 1, 3, 5 and 7, add to outputs 0 to 3. Outputs 7 to 4 mirror them. */
static const int16_t EVEN[2][2] = {{10703, 4433}, {4433, -10704}};
static const int16_t ODD[4][4] = {
    {11363, 9633, 6437, 2260}, {9633, -2259, -11362, -6436}, {6437, -11362, 2261, 9633}, {2260, -6436, 9633, -11363},
};

/* Transforms the columns and transposes. Sums are unsigned so that those of damaged files may wrap. */
static void portable_pass(const int16_t *restrict in, int16_t *restrict out, int shift) {
    int32_t sums[8][8];
    for (int column = 0; column < 8; column++) {
        const int16_t *x = in + column;
        uint32_t half = 1u << (shift - 1);
        uint32_t plus = (uint32_t)((x[0] + x[32]) * ONE) + half, minus = (uint32_t)((x[0] - x[32]) * ONE) + half;
        uint32_t outer = (uint32_t)(x[16] * EVEN[0][0] + x[48] * EVEN[0][1]);
        uint32_t inner = (uint32_t)(x[16] * EVEN[1][0] + x[48] * EVEN[1][1]);
        uint32_t even[4] = {plus + outer, minus + inner, minus - inner, plus - outer};
        for (int row = 0; row < 4; row++) {
            const int16_t *weight = ODD[row];
            uint32_t odd = (uint32_t)(x[8] * weight[0] + x[24] * weight[1] + x[40] * weight[2] + x[56] * weight[3]);
            sums[row][column] = (int32_t)(even[row] + odd) >> shift;
            sums[7 - row][column] = (int32_t)(even[row] - odd) >> shift;
        }
    }
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 8; column++)
            out[column * 8 + row] = (int16_t)MAX(INT16_MIN, MIN(INT16_MAX, sums[row][column]));
}

static void portable_block(int16_t *block, const BlockJob *job) {
    int16_t values[64], turned[64];
    for (int at = 0; at < 64; at++) values[at] = (int16_t)(block[at] * job->quant[at]);
    memset(block, 0, sizeof values);
    portable_pass(values, turned, FIRST_SHIFT);
    portable_pass(turned, values, SECOND_SHIFT);
    for (int row = 0; row < 8; row++) {
        uint8_t *out = job->out + row * job->stride;
        for (int column = 0; column < 8; column++) out[column] = clamp_level(values[row * 8 + column] + 128);
    }
}

#if HAS_AVX2
/* Each 128-bit lane works on a block of its own. */
AVX2 INLINE __m256i weigh(__m256i pairs, int first, int second) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((int)((uint32_t)second << 16 | (uint16_t)first)));
}

AVX2 INLINE void half_pass(__m256i x04, __m256i x26, __m256i x13, __m256i x57, int shift, __m256i out[8]) {
    __m256i half = _mm256_set1_epi32(1 << (shift - 1));
    __m256i plus = _mm256_add_epi32(weigh(x04, ONE, ONE), half), minus = _mm256_add_epi32(weigh(x04, ONE, -ONE), half);
    __m256i outer = weigh(x26, EVEN[0][0], EVEN[0][1]), inner = weigh(x26, EVEN[1][0], EVEN[1][1]);
    __m256i even[4] = {_mm256_add_epi32(plus, outer), _mm256_add_epi32(minus, inner),
                       _mm256_sub_epi32(minus, inner), _mm256_sub_epi32(plus, outer)};
    for (int row = 0; row < 4; row++) {
        __m256i odd = _mm256_add_epi32(weigh(x13, ODD[row][0], ODD[row][1]), weigh(x57, ODD[row][2], ODD[row][3]));
        out[row] = _mm256_srai_epi32(_mm256_add_epi32(even[row], odd), shift);
        out[7 - row] = _mm256_srai_epi32(_mm256_sub_epi32(even[row], odd), shift);
    }
}

AVX2 INLINE void vector_pass(__m256i x[8], int shift) {
    __m256i low[8], high[8];
    half_pass(_mm256_unpacklo_epi16(x[0], x[4]), _mm256_unpacklo_epi16(x[2], x[6]),
              _mm256_unpacklo_epi16(x[1], x[3]), _mm256_unpacklo_epi16(x[5], x[7]), shift, low);
    half_pass(_mm256_unpackhi_epi16(x[0], x[4]), _mm256_unpackhi_epi16(x[2], x[6]),
              _mm256_unpackhi_epi16(x[1], x[3]), _mm256_unpackhi_epi16(x[5], x[7]), shift, high);
    for (int row = 0; row < 8; row++) x[row] = _mm256_packs_epi32(low[row], high[row]);
}

AVX2 INLINE void transpose(__m256i x[8]) {
    for (int round = 0; round < 3; round++) {
        __m256i mixed[8];
        for (int row = 0; row < 4; row++) {
            mixed[2 * row] = _mm256_unpacklo_epi16(x[row], x[row + 4]);
            mixed[2 * row + 1] = _mm256_unpackhi_epi16(x[row], x[row + 4]);
        }
        for (int row = 0; row < 8; row++) x[row] = mixed[row];
    }
}

AVX2 INLINE __m256i load_rows(const int16_t *first, const int16_t *second) {
    return _mm256_loadu2_m128i((const __m128i *)second, (const __m128i *)first);
}

AVX2 INLINE void store_rows(uint8_t *out, ptrdiff_t stride, __m128i rows) {
    _mm_storel_epi64((__m128i *)out, rows);
    _mm_storeh_pi((__m64 *)(out + stride), _mm_castsi128_ps(rows));
}

AVX2 static void vector_blocks(int16_t (*blocks)[BLOCK_SLOTS], const BlockJob *jobs, int count) {
    for (; count > 0; count -= 2, blocks += 2, jobs += 2) {
        BlockJob first = jobs[0], second = jobs[1];
        __m256i x[8], y[4];
        for (int row = 0; row < 8; row++)
            x[row] = _mm256_mullo_epi16(load_rows(blocks[0] + 8 * row, blocks[1] + 8 * row),
                                        load_rows(first.quant + 8 * row, second.quant + 8 * row));
        for (int at = 0; at < 64; at += 16) {
            _mm256_storeu_si256((__m256i *)(blocks[0] + at), _mm256_setzero_si256());
            _mm256_storeu_si256((__m256i *)(blocks[1] + at), _mm256_setzero_si256());
        }
        vector_pass(x, FIRST_SHIFT);
        transpose(x);
        vector_pass(x, SECOND_SHIFT);
        for (int pair = 0; pair < 4; pair++)
            y[pair] = _mm256_xor_si256(_mm256_packs_epi16(x[2 * pair], x[2 * pair + 1]), _mm256_set1_epi8(-128));
        for (int round = 0; round < 3; round++) { /* the same transposition, on bytes */
            __m256i a = y[0], b = y[1], c = y[2], d = y[3];
            y[0] = _mm256_unpacklo_epi8(a, c), y[1] = _mm256_unpackhi_epi8(a, c);
            y[2] = _mm256_unpacklo_epi8(b, d), y[3] = _mm256_unpackhi_epi8(b, d);
        }
        for (int pair = 0; pair < 4; pair++) {
            store_rows(first.out + 2 * pair * first.stride, first.stride, _mm256_castsi256_si128(y[pair]));
            store_rows(second.out + 2 * pair * second.stride, second.stride, _mm256_extracti128_si256(y[pair], 1));
        }
    }
}
#endif

void inverse_dct(int16_t (*blocks)[BLOCK_SLOTS], BlockJob *jobs, int count) {
#if HAS_AVX2
    if (use_avx2) {
        uint8_t unused[8];
        if (count % 2) jobs[count] = (BlockJob){jobs[0].quant, unused, 0};
        vector_blocks(blocks, jobs, count);
        return;
    }
#endif
    for (int index = 0; index < count; index++) portable_block(blocks[index], &jobs[index]);
}
