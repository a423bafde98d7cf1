/* The tuned image path. Nothing declared here touches Python, so all of it runs without the GIL.
 *
 * Each hot loop has a portable form and an AVX2 form, chosen at run time, that give the same bytes. */
#ifndef FLASH_IMAGE_H
#define FLASH_IMAGE_H

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define HAS_AVX2 1
#define AVX2 __attribute__((target("avx2,bmi,bmi2")))
#else
#define HAS_AVX2 0
#endif

#pragma GCC visibility push(hidden)

#define INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* Vector loops may run this far past the end of a scratch row, never past a caller's array. */
#define SLACK 128

typedef enum { OK, UNSUPPORTED, TRUNCATED, DAMAGED, NO_MEMORY, BAD_PLAN } Status;

extern int use_avx2;

typedef struct {
    uint8_t *data;
    size_t size;
} Buffer;

/* At least `size` bytes plus SLACK, or NULL. What the buffer held is lost. */
INLINE void *reserve(Buffer *buffer, size_t size) {
    if (buffer->size < size + SLACK) {
        free(buffer->data);
        size += size / 4 + SLACK;
        buffer->data = malloc(size);
        buffer->size = buffer->data ? size : 0;
    }
    return buffer->data;
}

INLINE uint8_t clamp_level(int value) { return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value); }

/* An image of `width` x `height`, of which `data` may hold only a part that starts at (`left`, `top`). */
typedef struct {
    uint8_t *data;
    ptrdiff_t row, pixel, channel; /* strides */
    int width, height, channels, left, top;
} Pixels;

/* Read this box of the source, and write it at (x, y) of the output in this size. */
typedef struct {
    double left, top, right, bottom;
    int x, y, width, height, flip;
    const float *color; /* a 3 x 4 affine map, or NULL */
} Plan;

typedef struct {
    int first, end;
} Span;

typedef struct HuffmanCache HuffmanCache;

enum { STREAM, RESTARTS, PLANES, RGB, ROWS, FILTER_X, FILTER_Y, GROUPS, BUFFER_COUNT };

/* One thread's scratch memory. */
typedef struct {
    Buffer buffers[BUFFER_COUNT];
    HuffmanCache *huffman;
} Workspace;

/* The source pixels, of `size` on this axis, that resizing [low, high) to `count` pixels reads. */
Span filter_span(double low, double high, int count, int size);
/* No output pixel reads more source pixels than this. */
INLINE int filter_reach(double low, double high, int count) { return (int)(2 * MAX((high - low) / count, 1)) + 2; }

/* Makes a source hold the `filter_reach` rows before `end`, moving its `top` as it goes. Decoding a few rows
 * at a time keeps them in the CPU's cache. */
typedef Status Supply(void *supplier, int end);

/* `supply` is NULL for a source that is all there. */
Status resize(Workspace *workspace, const Pixels *source, Supply *supply, void *supplier, const Plan *plan,
              const Pixels *out);

/* Whether the header of a JPEG gave its size. */
int jpeg_size(const uint8_t *data, size_t size, int *width, int *height);
Status jpeg_resize(Workspace *workspace, const uint8_t *data, size_t size, Plan plan, const Pixels *out);

#pragma GCC visibility pop
#endif
