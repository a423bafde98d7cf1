/* The end of a recipe, for batches that stay on the CPU: levels to floats, erasing and mixing, in one pass over memory. */
#include "image.h"

#define PIECE 512

/* So many pixels of a plane, from `first` on. */
typedef struct {
    ptrdiff_t channel, first, count;
} Piece;

/* Copies what the patch covers of the piece. `values[corner]` is for its top left corner. */
static void paste(const Patch *patch, const float *values, ptrdiff_t corner, ptrdiff_t stride, ptrdiff_t width, Piece piece,
                  float *out) {
    ptrdiff_t end = piece.first + piece.count;
    for (ptrdiff_t y = MAX(patch->top, piece.first / width); y < patch->top + patch->rows && y * width < end; y++) {
        ptrdiff_t left = y * width + patch->left, from = MAX(left, piece.first), to = MIN(left + patch->columns, end);
        if (from >= to) continue;
        memcpy(out + (from - piece.first), values + (corner + (y - patch->top) * stride + from - left), (size_t)(to - from) * sizeof *out);
    }
}

/* A piece of one image, as it is before the mix. */
INLINE void convert(const Ending *ending, ptrdiff_t image, Piece piece, float *restrict out) {
    ptrdiff_t plane = image * ending->channels + piece.channel, start = 0;
    const uint8_t *restrict levels = ending->levels + plane * ending->height * ending->width + piece.first;
    float spread = ending->spreads[piece.channel], offset = ending->offsets[piece.channel];
    for (ptrdiff_t at = 0; at < piece.count; at++) out[at] = (float)levels[at] / spread + offset;
    for (ptrdiff_t number = 0; number < ending->erased_count; number++) {
        const Patch *patch = ending->erased + number;
        ptrdiff_t area = patch->rows * patch->columns;
        if (patch->image == image) paste(patch, ending->values, start + piece.channel * area, patch->columns, ending->width, piece, out);
        start += ending->channels * area;
    }
}

/* A batch is far larger than the cache, so the stores go past it. */
INLINE void store(const float *values, ptrdiff_t count, float *out) {
    ptrdiff_t at = 0;
#if HAS_AVX2
    for (; at < count && (uintptr_t)(out + at) % 16; at++) out[at] = values[at];
#pragma GCC unroll 8
    for (; at + 4 <= count; at += 4) _mm_stream_ps(out + at, _mm_loadu_ps(values + at));
#endif
    for (; at < count; at++) out[at] = values[at];
}

INLINE void finish(const Ending *ending, ptrdiff_t image, Piece piece, float *out) {
    _Alignas(64) float own[PIECE], other[PIECE];
    convert(ending, image, piece, own);
    if (ending->partners) {
        const Patch *cut = ending->partners + image;
        float share = ending->shares[image];
        ptrdiff_t width = ending->width, corner = cut->top * width + cut->left - piece.first;
        if (share < 1 || (corner < piece.count && corner + cut->rows * width > 0)) convert(ending, cut->image, piece, other);
        if (share < 1) for (ptrdiff_t at = 0; at < piece.count; at++) own[at] = (own[at] - other[at]) * share + other[at];
        else paste(cut, other, corner, width, width, piece, own);
    }
    store(own, piece.count, out);
}

INLINE void finish_all(const Ending *ending, float *out) {
    ptrdiff_t area = ending->height * ending->width;
    for (ptrdiff_t image = 0; image < ending->images; image++)
        for (ptrdiff_t channel = 0; channel < ending->channels; channel++, out += area)
            for (ptrdiff_t first = 0; first < area; first += PIECE)
                finish(ending, image, (Piece){channel, first, MIN(PIECE, area - first)}, out + first);
#if HAS_AVX2
    _mm_sfence();
#endif
}

#if HAS_AVX2
AVX2 static void vector_floats(const Ending *ending, float *out) { finish_all(ending, out); }
AVX512 static void wide_floats(const Ending *ending, float *out) { finish_all(ending, out); }
#endif

void to_floats(const Ending *ending, float *out) {
#if HAS_AVX2
    if (use_avx2) (use_avx512 ? wide_floats : vector_floats)(ending, out);
    else
#endif
        finish_all(ending, out);
}
