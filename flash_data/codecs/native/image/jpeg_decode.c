/* Decodes the MCUs that a plan reads, and no more of the others than it takes to reach them. */
#include "jpeg.h"

/* More than one row of MCUs can finish at once. */
#define SPARE_ROWS 24
/* A JPEG is shrunk while decoding only so far that the antialiasing filter still has this factor to go. */
#define FILTERED_FACTOR 2

/* A component is transformed straight into its plane, or into a strip that is then shrunk. */
typedef struct {
    uint8_t *strip;
    ptrdiff_t strip_stride;
    int across, down, mcu_width, mcu_height;
} Shrink;

typedef struct {
    Jpeg jpeg;
    Scan scan;
    Span columns, rows; /* the MCUs still wanted */

    Shrink shrinks[3];
    Pixels planes[3]; /* one row of MCUs, below the last row of pixels of the one before */
    uint8_t *scratch;
    int upsample_x, upsample_y;
    Pixels window;                  /* the latest finished rows */
    Span pixel_columns, pixel_rows; /* those still wanted */
    int window_rows, kept_rows;
} Decoder;

/* Transforms `count` MCUs, the first of which is `column` MCUs into the planes. */
static void transform(const Decoder *decoder, const Block *blocks, int column, int count) {
    for (int index = 0; index < decoder->jpeg.component_count; index++) {
        const Component *component = &decoder->jpeg.components[index];
        const Shrink *shrink = &decoder->shrinks[index];
        const Pixels *plane = &decoder->planes[index];
        int across = component->across, is_dc_only = shrink->across == 8 && shrink->down == 8, side = is_dc_only ? 1 : 8;
        ptrdiff_t stride = shrink->strip ? shrink->strip_stride : plane->row;
        uint8_t *out = (shrink->strip ? shrink->strip : plane->data + plane->row) + column * across * side;
        for (int y = 0; y < component->down; y++, blocks += across, out += side * stride) {
            BlockRow row = {blocks, count * across, across, decoder->scan.block_count};
            if (!is_dc_only) inverse_dct(row, component->quant, out, stride);
            for (int x = 0; is_dc_only && x < row.count; x++)
                out[x] = clamp_level(((block_in(row, x)[0] * component->quant[0] + 4) >> 3) + 128);
        }
    }
}

/* Reads the wanted MCUs of the next row. */
static Status decode_row(Decoder *decoder) {
    int start = decoder->rows.first++ * decoder->jpeg.mcus_across + decoder->columns.first;
    Span wanted = {start, start + decoder->columns.end - decoder->columns.first};
    for (int count; wanted.first < wanted.end; wanted.first += count) {
        const Block *blocks;
        Status status = read_mcus(&decoder->scan, wanted, &blocks, &count);
        if (status) return status;
        transform(decoder, blocks, wanted.first - start, count);
    }
    return OK;
}

/* Turns the row of MCUs that was just read into rows of the window. */
static void finish_row(Decoder *decoder) {
    int count = decoder->jpeg.component_count;
    for (int index = 0; index < count; index++) {
        const Shrink *shrink = &decoder->shrinks[index];
        Pixels *plane = &decoder->planes[index];
        plane->top = (decoder->rows.first - 1) * shrink->mcu_height - 1;
        if (!shrink->strip) continue;
        shrink_rows(shrink->strip, shrink->strip_stride, shrink->across, shrink->down, plane->data + plane->row,
                    plane->row, (decoder->columns.end - decoder->columns.first) * shrink->mcu_width,
                    shrink->mcu_height, (uint16_t *)decoder->scratch);
    }
    /* The last row's chroma is blended with that of the next MCUs, so it waits for them. */
    int waiting = decoder->upsample_y > 1 && decoder->rows.first < decoder->rows.end;
    Span columns = decoder->pixel_columns, rows = decoder->pixel_rows;
    rows.end = MAX(rows.first, MIN(rows.end, decoder->rows.first * decoder->shrinks[0].mcu_height - waiting));
    decoder->pixel_rows.first = rows.end;
    Pixels *window = &decoder->window, *luma = decoder->planes;
    if (rows.end - window->top > decoder->window_rows) {
        int top = rows.first - decoder->kept_rows;
        memmove(window->data, window->data + (top - window->top) * window->row, (size_t)(decoder->kept_rows * window->row));
        window->top = top;
    }
    if (count == 3)
        ycc_to_rgb(decoder->planes, decoder->upsample_x, decoder->upsample_y, columns, rows, window, decoder->scratch);
    for (int y = rows.first; count == 1 && y < rows.end; y++)
        memcpy(window->data + (y - window->top) * window->row,
               luma->data + (y - luma->top) * luma->row + columns.first - luma->left, (size_t)(columns.end - columns.first));
    for (int index = 0; decoder->upsample_y > 1 && index < count; index++) {
        Pixels *plane = &decoder->planes[index];
        memcpy(plane->data, plane->data + decoder->shrinks[index].mcu_height * plane->row, (size_t)plane->row);
    }
}

static Status supply(void *supplier, int end) {
    Decoder *decoder = supplier;
    while (decoder->pixel_rows.first < end) {
        Status status = decoder->rows.first < decoder->rows.end ? decode_row(decoder) : BAD_PLAN;
        if (status) return status;
        finish_row(decoder);
    }
    return OK;
}

/* Sizes each component's plane, for an image `scale` times smaller. */
static Status lay_out(Workspace *workspace, Decoder *decoder, int scale) {
    const Jpeg *jpeg = &decoder->jpeg;
    const Component *luma = jpeg->components;
    int columns = decoder->columns.end - decoder->columns.first;
    size_t strip_stride = ROUND_UP((size_t)columns * 16, 64) + 64, strip_size = 16 * strip_stride;
    size_t scratch_size = 4 * (strip_stride + SLACK), total = scratch_size + 3 * strip_size, starts[3];
    for (int index = 0; index < jpeg->component_count; index++) {
        const Component *component = &jpeg->components[index];
        int coarser_x = luma->across / component->across, coarser_y = luma->down / component->down;
        int across = MAX(1, scale / coarser_x), down = MAX(1, scale / coarser_y);
        int mcu_width = 8 * component->across / across, mcu_height = 8 * component->down / down;
        decoder->shrinks[index] = (Shrink){NULL, (ptrdiff_t)strip_stride, across, down, mcu_width, mcu_height};
        decoder->planes[index] = (Pixels){
            .row = ROUND_UP(columns * mcu_width + 8 * SPARE_BLOCKS, 64), .pixel = 1, .channels = 1,
            .width = CEIL_DIV(jpeg->width, coarser_x * across), .height = CEIL_DIV(jpeg->height, coarser_y * down),
            .left = decoder->columns.first * mcu_width,
        };
        starts[index] = total;
        total += (size_t)decoder->planes[index].row * (size_t)(1 + mcu_height);
    }
    uint8_t *memory = reserve(&workspace->buffers[PLANES], total);
    if (!memory) return NO_MEMORY;
    decoder->scratch = memory;
    for (int index = 0; index < jpeg->component_count; index++) {
        Shrink *shrink = &decoder->shrinks[index];
        int shrunk_by = shrink->across * shrink->down;
        decoder->planes[index].data = memory + starts[index];
        if (shrunk_by > 1 && shrunk_by < 64) shrink->strip = memory + scratch_size + (size_t)index * strip_size;
    }
    return OK;
}

/* The MCUs that hold these pixels and, where chroma is upsampled, their neighbours. */
static Span mcus_for(Span pixels, int mcu_size, int upsampled, int mcu_count) {
    int margin = upsampled ? 2 : 0;
    return (Span){MAX(0, pixels.first - margin) / mcu_size, MIN(mcu_count, CEIL_DIV(pixels.end + margin, mcu_size))};
}

int jpeg_scale(const Plan *plan) {
    const Axis *x = &plan->across, *y = &plan->down;
    double ratio = MIN((x->high - x->low) / x->count, (y->high - y->low) / y->count);
    int scale = 1;
    while (x->kernel <= BICUBIC && scale < 8 && ratio >= 2 * scale * FILTERED_FACTOR) scale *= 2;
    return scale;
}

Status jpeg_resize(Workspace *workspace, const uint8_t *data, size_t size, Plan plan, int scale, const Pixels *out) {
    Decoder decoder = {0};
    Jpeg *jpeg = &decoder.jpeg;
    Status status = jpeg_parse(data, size, jpeg);
    if (status) return status;
    if (!fit_plan(&plan, jpeg->width, jpeg->height, scale)) return BAD_PLAN;
    int across = jpeg->components[0].across, down = jpeg->components[0].down;

    int width = CEIL_DIV(jpeg->width, scale), height = CEIL_DIV(jpeg->height, scale);
    Span columns = filter_span(&plan.across), rows = filter_span(&plan.down);
    columns.first &= ~1;
    decoder.pixel_columns = columns, decoder.pixel_rows = rows;
    decoder.upsample_x = scale == 1 ? across : 1, decoder.upsample_y = scale == 1 ? down : 1;
    decoder.columns = mcus_for(columns, 8 * across / scale, decoder.upsample_x > 1, jpeg->mcus_across);
    decoder.rows = mcus_for(rows, 8 * down / scale, decoder.upsample_y > 1, jpeg->mcus_down);
    if ((status = open_scan(workspace, jpeg, decoder.columns, decoder.rows, &decoder.scan))) return status;
    if ((status = lay_out(workspace, &decoder, scale))) return status;

    ptrdiff_t stride = ROUND_UP(columns.end - columns.first, 64), row = jpeg->component_count * stride;
    decoder.kept_rows = filter_reach(&plan.down);
    decoder.window_rows = 2 * decoder.kept_rows + SPARE_ROWS;
    decoder.window = (Pixels){
        .data = reserve(&workspace->buffers[RGB], (size_t)row * (size_t)decoder.window_rows),
        .row = row, .pixel = 1, .channel = stride, .width = width, .height = height,
        .channels = jpeg->component_count, .left = columns.first, .top = rows.first,
    };
    return decoder.window.data ? resize(workspace, &decoder.window, supply, &decoder, &plan, out) : NO_MEMORY;
}
