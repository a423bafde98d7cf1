/* The inverse DCT, in the 13-bit fixed point that makes it agree with libjpeg's accurate integer method. */
#include "jpeg.h"

#define FIRST_SHIFT 11
#define SECOND_SHIFT 18
#define ONE 8192

/* Where each coefficient of a block, row by row, comes in the stream. */
static const uint8_t ZIGZAG[64] = {
    0,  1,  5,  6,  14, 15, 27, 28, 2,  4,  7,  13, 16, 26, 29, 42, 3,  8,  12, 17, 25, 30, 41, 43, 9,  11, 18, 24, 31, 40, 44, 53,
    10, 19, 23, 32, 39, 45, 52, 54, 20, 22, 33, 38, 46, 51, 55, 60, 21, 34, 37, 47, 50, 56, 59, 61, 35, 36, 48, 49, 57, 58, 62, 63,
};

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

static void portable_block(const Block block, const Block quant, uint8_t *out, ptrdiff_t stride) {
    Block values, turned;
    for (int at = 0; at < 64; at++) turned[at] = (int16_t)(block[at] * quant[at]);
#pragma GCC unroll 64
    for (int at = 0; at < 64; at++) values[at] = turned[ZIGZAG[at]];
    portable_pass(values, turned, FIRST_SHIFT);
    portable_pass(turned, values, SECOND_SHIFT);
    for (int row = 0; row < 8; row++, out += stride)
        for (int column = 0; column < 8; column++) out[column] = clamp_level(values[row * 8 + column] + 128);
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

/* One row of the block, from the eighths of its zigzag. All but the shuffles is worked out by the compiler. */
AVX2 INLINE __m256i natural_row(const __m256i eighths[8], int row) {
    __m256i found = _mm256_setzero_si256();
#pragma GCC unroll 8
    for (int eighth = 0; eighth < 8; eighth++) {
        uint64_t picks[2] = {0, 0};
#pragma GCC unroll 8
        for (int column = 0; column < 8; column++) {
            int at = ZIGZAG[8 * row + column];
            picks[column / 4] |= (uint64_t)(at / 8 == eighth ? 0x0100 + 0x0202 * (at % 8) : 0xFFFF) << column % 4 * 16;
        }
        __m256i shuffle = _mm256_setr_epi64x((int64_t)picks[0], (int64_t)picks[1], (int64_t)picks[0], (int64_t)picks[1]);
        if (~(picks[0] & picks[1])) found = _mm256_or_si256(found, _mm256_shuffle_epi8(eighths[eighth], shuffle));
    }
    return found;
}

AVX2 static void vector_blocks(BlockRow blocks, const Block quant, uint8_t *out, ptrdiff_t stride) {
    for (int at = 0; at < blocks.count; at += 2, out += 16) {
        const __m128i *first = (const __m128i *)block_in(blocks, at), *second = (const __m128i *)block_in(blocks, at + 1);
        __m256i eighths[8], x[8], y[4];
        for (int eighth = 0; eighth < 8; eighth++)
            eighths[eighth] = _mm256_mullo_epi16(_mm256_loadu2_m128i(second + eighth, first + eighth),
                                                 _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)quant + eighth)));
#pragma GCC unroll 8
        for (int row = 0; row < 8; row++) x[row] = natural_row(eighths, row);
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
            uint8_t *upper = out + 2 * pair * stride;
            _mm256_storeu2_m128i((__m128i *)(upper + stride), (__m128i *)upper, _mm256_permute4x64_epi64(y[pair], 0xD8));
        }
    }
}

/* With AVX-512 a block is two vectors, and any order of them is one permutation away. A pass transforms eight
 * lines. Each of its inputs is a pair from every line, twice over, and each of its sums is two outputs of every line. */
static const uint8_t PAIRS[8] = {0, 4, 2, 6, 1, 3, 5, 7};
static const uint8_t OUTPUTS[4][2] = {{0, 1}, {3, 2}, {7, 6}, {4, 5}};

static struct {
    int16_t from_zigzag[4][32], even[2][32], odd[2][2][32];
    int32_t turned[4][16];
    uint8_t to_rows[64];
} wide __attribute__((aligned(64)));

__attribute__((constructor)) static void prepare_wide(void) {
    for (int sum = 0; sum < 4; sum++) {
        for (int lane = 0; lane < 16; lane++) {
            int line = lane % 8, output = OUTPUTS[sum][lane / 8];
            /* Where packing puts this lane. The first pass has its columns in the order of PAIRS, so pairs stay together. */
            int word = sum / 2 * 32 + lane / 4 * 8 + sum % 2 * 4 + lane % 4, byte = lane / 4 * 16 + sum * 4 + lane % 4;
            wide.turned[line / 2][output] = wide.turned[line / 2][8 + output] = word / 2;
            wide.to_rows[8 * line + output] = (uint8_t)byte;
            for (int half = 0; half < 2; half++) {
                int at = 2 * lane + half;
                wide.from_zigzag[sum][at] = ZIGZAG[8 * PAIRS[2 * sum + half] + PAIRS[line]];
                if (sum == 0) wide.even[0][at] = half && output ? -ONE : ONE, wide.even[1][at] = EVEN[output][half];
                if (sum < 2) wide.odd[sum][0][at] = ODD[output][half], wide.odd[sum][1][at] = ODD[output][2 + half];
            }
        }
    }
}

AVX512 INLINE void wide_pass(const __m512i pairs[4], int shift, __m512i halves[2]) {
    __m512i base = _mm512_dpwssd_epi32(_mm512_set1_epi32(1 << (shift - 1)), pairs[0], _mm512_load_si512(wide.even[0]));
    __m512i rest = _mm512_madd_epi16(pairs[1], _mm512_load_si512(wide.even[1]));
    __m512i even[2] = {_mm512_add_epi32(base, rest), _mm512_sub_epi32(base, rest)}, sums[4];
    for (int sum = 0; sum < 2; sum++) {
        __m512i odd = _mm512_madd_epi16(pairs[2], _mm512_load_si512(wide.odd[sum][0]));
        odd = _mm512_dpwssd_epi32(odd, pairs[3], _mm512_load_si512(wide.odd[sum][1]));
        sums[sum] = _mm512_srai_epi32(_mm512_add_epi32(even[sum], odd), (unsigned)shift);
        sums[2 + sum] = _mm512_srai_epi32(_mm512_sub_epi32(even[sum], odd), (unsigned)shift);
    }
    halves[0] = _mm512_packs_epi32(sums[0], sums[1]), halves[1] = _mm512_packs_epi32(sums[2], sums[3]);
}

AVX512 static void wide_blocks(BlockRow blocks, const Block quant, uint8_t *restrict out, ptrdiff_t stride) {
    for (int at = 0; at < blocks.count; at += 4, out += 32) {
        __m512i halves[4][2], pairs[4], levels[4];
        /* Each step is taken for all four blocks, so that the processor has something to do while one waits. */
        for (int x = 0; x < 4; x++) {
            const int16_t *block = block_in(blocks, at + x);
            __m512i low = _mm512_mullo_epi16(_mm512_load_si512(block), _mm512_loadu_si512(quant));
            __m512i high = _mm512_mullo_epi16(_mm512_load_si512(block + 32), _mm512_loadu_si512(quant + 32));
            for (int pair = 0; pair < 4; pair++)
                pairs[pair] = _mm512_permutex2var_epi16(low, _mm512_load_si512(wide.from_zigzag[pair]), high);
            wide_pass(pairs, FIRST_SHIFT, halves[x]);
        }
        for (int x = 0; x < 4; x++) {
            for (int pair = 0; pair < 4; pair++)
                pairs[pair] = _mm512_permutex2var_epi32(halves[x][0], _mm512_load_si512(wide.turned[pair]), halves[x][1]);
            wide_pass(pairs, SECOND_SHIFT, halves[x]);
            __m512i bytes = _mm512_xor_si512(_mm512_packs_epi16(halves[x][0], halves[x][1]), _mm512_set1_epi8(-128));
            levels[x] = _mm512_permutexvar_epi8(_mm512_load_si512(wide.to_rows), bytes);
        }
        for (int odd = 0; odd < 2; odd++) {
            __m512i left = odd ? _mm512_unpackhi_epi64(levels[0], levels[1]) : _mm512_unpacklo_epi64(levels[0], levels[1]);
            __m512i right = odd ? _mm512_unpackhi_epi64(levels[2], levels[3]) : _mm512_unpacklo_epi64(levels[2], levels[3]);
            for (int y = 0; y < 8; y += 4) {
                __m512i order = _mm512_add_epi64(_mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), _mm512_set1_epi64(y));
                __m512i rows = _mm512_permutex2var_epi64(left, order, right);
                _mm256_storeu_si256((__m256i *)(out + (y + odd) * stride), _mm512_castsi512_si256(rows));
                _mm256_storeu_si256((__m256i *)(out + (y + odd + 2) * stride), _mm512_extracti64x4_epi64(rows, 1));
            }
        }
    }
}
#endif

void inverse_dct(BlockRow row, const Block quant, uint8_t *out, ptrdiff_t stride) {
#if HAS_AVX2
    if (use_avx512) wide_blocks(row, quant, out, stride);
    else if (use_avx2) vector_blocks(row, quant, out, stride);
    else
#endif
        for (int x = 0; x < row.count; x++) portable_block(block_in(row, x), quant, out + 8 * x, stride);
}
