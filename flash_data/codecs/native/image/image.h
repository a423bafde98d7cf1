/* The tuned image path. Nothing declared here touches Python, so all of it runs without the GIL.
 *
 * Each hot loop has a portable form and AVX2 or AVX-512 forms, chosen at run time, that give the same bytes. */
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
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vbmi,avx512vbmi2,avx512vnni,bmi,bmi2")))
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

extern int use_avx2, use_avx512;

typedef struct {
    uint8_t *data;
    size_t size;
} Buffer;

/* At least `size` bytes plus SLACK from the start of a cache line, or NULL. What the buffer held is lost. */
INLINE void *reserve(Buffer *buffer, size_t size) {
    size += SLACK + 63;
    if (buffer->size < size) {
        free(buffer->data);
        size += size / 4;
        buffer->data = malloc(size);
        buffer->size = buffer->data ? size : 0;
    }
    return buffer->data ? buffer->data + (-(uintptr_t)buffer->data & 63) : NULL;
}

INLINE uint8_t clamp_level(int value) { return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value); }

/* An image of `width` x `height`, of which `data` may hold only a part that starts at (`left`, `top`). */
typedef struct {
    uint8_t *data;
    ptrdiff_t row, pixel, channel; /* strides */
    int width, height, channels, left, top;
} Pixels;

typedef struct {
    int first, end;
} Span;

/* As codecs/edits.py numbers them. The three kinds of nearest neighbour differ in how they round. */
typedef enum { BILINEAR, BICUBIC, BILINEAR_ALIASED, NEAREST_PIL, NEAREST_EXACT, NEAREST_FLOOR, KERNEL_COUNT } Kernel;

/* [low, high) of the source becomes `count` pixels. The filter reads nothing outside `bounds`. */
typedef struct {
    double low, high;
    int count;
    Span bounds;
    Kernel kernel;
} Axis;

/* Resize along these axes, and write the result at (x, y) of the output. */
typedef struct {
    Axis across, down;
    int x, y, flip;
    const float *color; /* a 3 x 4 affine map, or NULL */
} Plan;

typedef struct HuffmanCache HuffmanCache;

enum { STREAM, RESTARTS, COEFFICIENTS, PLANES, RGB, ROWS, FILTER_X, FILTER_Y, GROUPS, SHARED, TRANSPOSED, EDIT_IMAGE, EDIT_ROWS, BUFFER_COUNT };

/* One thread's scratch memory. */
typedef struct {
    Buffer buffers[BUFFER_COUNT];
    HuffmanCache *huffman;
} Workspace;

/* The source pixels that resizing reads. */
Span filter_span(const Axis *axis);
/* How far the filter reaches to each side, in source pixels. */
INLINE double filter_support(const Axis *axis) {
    if (axis->kernel > BICUBIC) return 1;
    return MAX((axis->high - axis->low) / axis->count, 1) * (axis->kernel == BICUBIC ? 2 : 1);
}
/* No output pixel reads more source pixels than this. */
INLINE int filter_reach(const Axis *axis) { return (int)(2 * filter_support(axis)) + 2; }

/* The plan for the same image, of this size, once it is shrunk by `scale`. Gives whether it lies inside. */
int fit_plan(Plan *plan, int width, int height, int scale);

/* Makes a source hold the `filter_reach` rows before `end`, moving its `top` as it goes. Decoding a few rows
 * at a time keeps them in the CPU's cache. */
typedef Status Supply(void *supplier, int end);

/* `supply` is NULL for a source that is all there. */
Status resize(Workspace *workspace, const Pixels *source, Supply *supply, void *supplier, const Plan *plan,
              const Pixels *out);

/* One output to make. */
typedef struct {
    const uint8_t *file; /* an encoded image, or NULL */
    size_t file_size;
    int orientation; /* EXIF's, by which a JPEG is turned before the plan applies; or 0 */
    Pixels source, out;
    Plan plan;
    int upside_down, edit_count;
    const uint8_t *fill;
    const double *edits;
    Status status;
} Item;

/* Makes `count` outputs, `step` apart, that all have one source. It is decoded once. */
void render_items(Workspace *workspace, Item *items, ptrdiff_t count, ptrdiff_t step);

/* What a file's metadata has said so far. `exif` is from 1 to 8, or one of these. */
enum { ABSENT = -1, ASK_PILLOW };
typedef struct {
    int exif, may_have_other;
} Orientation;

/* From 1 to 8, or ASK_PILLOW. */
int orientation_of(const uint8_t *data, size_t size);
void read_exif(const uint8_t *data, size_t size, Orientation *found);
void read_xmp(const uint8_t *data, size_t size, Orientation *found);
void jpeg_orientation(const uint8_t *data, size_t size, Orientation *found);

/* Whether the header of a JPEG gave its size. */
int jpeg_size(const uint8_t *data, size_t size, int *width, int *height);
/* By how much a JPEG may be shrunk while it is decoded for this plan. */
int jpeg_scale(const Plan *plan);
Status jpeg_resize(Workspace *workspace, const uint8_t *data, size_t size, Plan plan, int scale, const Pixels *out);

/* As codecs/edits.py describes them. */
#define EDIT_COLUMNS 12
/* Changes an image in place. Its three planes must each be contiguous. */
Status edit(Workspace *workspace, const Pixels *image, const double *edits, int count);

/* A rectangle of one image of a batch. */
typedef struct {
    int64_t image, top, left, rows, columns;
} Patch;

/* A batch on its way to floats. codecs/images.py describes the parts. */
typedef struct {
    const uint8_t *levels;
    ptrdiff_t images, channels, height, width, erased_count;
    const float *spreads, *offsets, *values, *shares;
    const Patch *erased, *partners; /* without a mix there are no partners */
} Ending;

void to_floats(const Ending *ending, float *out);

#pragma GCC visibility pop
#endif
