/* A decoder for sequential 8-bit grey and YCbCr JPEGs (ITU-T T.81). Other kinds are UNSUPPORTED.
 *
 * It exists to do less than a general decoder: blocks outside the crop are never transformed, and those after
 * it are not read at all. At full scale its pixels equal those of libjpeg-turbo's defaults. */
#ifndef FLASH_JPEG_H
#define FLASH_JPEG_H

#include "image.h"

#pragma GCC visibility push(hidden)

/* More than the bytes that one MCU can take, so a reader's position is only checked now and then. */
#define STREAM_PADDING 4096
#define MCU_BLOCKS 6

/* Coefficients and their quantisation stay in the file's zigzag order until they are transformed. */
typedef int16_t Block[64];

typedef struct {
    int id, across, down; /* blocks in an MCU */
    Block quant;
    const uint8_t *dc_spec, *ac_spec; /* in the file: 16 counts, then the symbols */
} Component;

typedef struct {
    int width, height, component_count, restart_interval;
    int mcus_across, mcus_down;
    Component components[3];
    const uint8_t *scan, *end;
    size_t file_size;
} Jpeg;

/* The entropy-coded bytes, without stuffing and markers. Interval i is starts[i] to starts[i + 1]. */
typedef struct {
    const uint8_t *data;
    const size_t *starts;
    size_t size;
} Stream;

Status jpeg_parse(const uint8_t *data, size_t size, Jpeg *jpeg);
Status jpeg_unstuff(Workspace *workspace, const Jpeg *jpeg, size_t intervals, Stream *stream);

typedef struct Huffman Huffman;
typedef struct Lanes Lanes;

/* Reads the MCUs of a stream from front to back. */
typedef struct {
    Stream stream;
    const Huffman *tables[MCU_BLOCKS][2]; /* DC and AC, for each block of an MCU */
    int block_count;
    int interval, mcus_across, mcu_count;
    Span columns, rows; /* the MCUs that will be asked for */

    int interval_end;
    size_t end_bit;
    int16_t predictions[3];
    Block *ready; /* `ready_count` MCUs from number `position`, which end at `bit` */
    int position, ready_count;
    size_t bit;
    Lanes *lanes;
} Scan;

Status open_scan(Workspace *workspace, const Jpeg *jpeg, Span columns, Span rows, Scan *scan);
/* Gives the first `count` of the wanted MCUs, at least one. They last until the next call, which must want later ones. */
Status read_mcus(Scan *scan, Span wanted, const Block **blocks, int *count);

/* A row of blocks. They come in groups of `across`, which is 1 or 2, and the groups are `step` blocks apart. */
typedef struct {
    const Block *blocks;
    int count, across, step;
} BlockRow;

INLINE const int16_t *block_in(BlockRow row, int x) {
    return row.blocks[row.across == 1 ? x * row.step : (x >> 1) * row.step + (x & 1)];
}

/* May go on for this many blocks of the row, reading and writing. */
#define SPARE_BLOCKS 3
void inverse_dct(BlockRow row, const Block quant, uint8_t *out, ptrdiff_t stride);
/* Averages boxes of `across` x `down` pixels into `rows` rows of `width`. `sums` holds one input row. */
void shrink_rows(const uint8_t *in, ptrdiff_t in_stride, int across, int down, uint8_t *out,
                 ptrdiff_t out_stride, int width, int rows, uint16_t *sums);
/* Fills the RGB planes of `out` within `columns` (which starts on an even one) and `rows`. The chroma planes
 * are `across` x `down` times coarser than luma. `scratch` holds 4 * (columns + SLACK) bytes. */
void ycc_to_rgb(const Pixels planes[3], int across, int down, Span columns, Span rows, const Pixels *out,
                uint8_t *scratch);

#pragma GCC visibility pop
#endif
