/* Levels to floats, for batches that stay on the CPU. */
#include "image.h"

#if HAS_AVX2
/* A batch is far larger than the cache, so the stores go past it. Gives how many levels it has done. */
AVX2 static ptrdiff_t vector_floats(const uint8_t *levels, ptrdiff_t count, float spread, float offset, float *out) {
    ptrdiff_t at = 0;
    for (; at + 8 <= count; at += 8) {
        __m256 values = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(levels + at))));
        values = _mm256_add_ps(_mm256_div_ps(values, _mm256_set1_ps(spread)), _mm256_set1_ps(offset));
        _mm_stream_ps(out + at, _mm256_castps256_ps128(values));
        _mm_stream_ps(out + at + 4, _mm256_extractf128_ps(values, 1));
    }
    _mm_sfence();
    return at;
}
#endif

void to_floats(const uint8_t *restrict levels, ptrdiff_t count, float spread, float offset, float *restrict out) {
    ptrdiff_t at = 0;
#if HAS_AVX2
    if (use_avx2 && (uintptr_t)out % 16 == 0) at = vector_floats(levels, count, spread, offset, out);
#endif
    for (; at < count; at++) out[at] = (float)levels[at] / spread + offset;
}
