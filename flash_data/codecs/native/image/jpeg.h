/* A decoder for sequential 8-bit grey and YCbCr JPEGs (ITU-T T.81). Other kinds are UNSUPPORTED.
 *
 * It exists to do less than a general decoder: blocks outside the crop are stepped over several symbols at
 * a time, or not read at all. At full scale its pixels equal those of libjpeg-turbo's defaults. */
#ifndef FLASH_JPEG_H
#define FLASH_JPEG_H

#include "image.h"

#pragma GCC visibility push(hidden)

/* More than the bytes that one MCU can take, so the reader's position is only checked between MCUs. */
#define STREAM_PADDING 4096
/* 64 coefficients, and a slot that takes the writes of runs that pass the last one. */
#define BLOCK_SLOTS 80

/* Where the n-th coefficient in the stream belongs in its block. */
extern const uint8_t NATURAL_ORDER[128];

typedef struct {
    int id, across, down; /* blocks in an MCU */
    int16_t quant[64];
    const uint8_t *dc_spec, *ac_spec; /* in the file: 16 counts, then the symbols */
} Component;

typedef struct {
    int width, height, component_count, restart_interval;
    Component components[3];
    const uint8_t *scan, *end;
} Jpeg;

/* The entropy-coded bytes, without stuffing and markers. Interval i is starts[i] to starts[i + 1]. */
typedef struct {
    const uint8_t *data;
    const size_t *starts;
} Stream;

Status jpeg_parse(const uint8_t *data, size_t size, Jpeg *jpeg);
Status jpeg_unstuff(Workspace *workspace, const Jpeg *jpeg, size_t intervals, Stream *stream);

typedef struct {
    const int16_t *quant;
    uint8_t *out;
    ptrdiff_t stride;
} BlockJob;

/* Transforms `count` blocks and leaves their coefficients zero. There must be room for an even count. */
void inverse_dct(int16_t (*blocks)[BLOCK_SLOTS], BlockJob *jobs, int count);
/* Averages boxes of `across` x `down` pixels into `rows` rows of `width`. `sums` holds one input row. */
void shrink_rows(const uint8_t *in, ptrdiff_t in_stride, int across, int down, uint8_t *out,
                 ptrdiff_t out_stride, int width, int rows, uint16_t *sums);
/* Fills the RGB planes of `out` within `columns` (which starts on an even one) and `rows`. The chroma planes
 * are `across` x `down` times coarser than luma. `scratch` holds 4 * (columns + SLACK) bytes. */
void ycc_to_rgb(const Pixels planes[3], int across, int down, Span columns, Span rows, const Pixels *out,
                uint8_t *scratch);

#pragma GCC visibility pop
#endif
