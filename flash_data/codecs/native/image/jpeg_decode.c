/* Decodes the MCUs that a plan reads, and no more of the others than it takes to reach them. */
#include "huffman.h"

#define MCU_BLOCKS 6
#define QUEUE 16
/* More than one row of MCUs can finish at once. */
#define SPARE_ROWS 24
/* A JPEG is shrunk while decoding only so far that the antialiasing filter still has this factor to go. */
#define FILTERED_FACTOR 2

/* One block of the MCU. In MCU column c, counted from the first that is wanted, it goes to out + c * step. */
typedef struct {
    const Huffman *dc, *ac;
    const int16_t *quant;
    uint8_t *out;
    ptrdiff_t stride, step;
    int component, dc_only;
} Slot;

/* A component is transformed straight into its plane, or into a strip that is then shrunk. */
typedef struct {
    uint8_t *strip;
    ptrdiff_t strip_stride;
    int across, down, mcu_width, mcu_height;
} Shrink;

typedef struct {
    Jpeg jpeg;
    Stream stream;
    Slot slots[MCU_BLOCKS];
    int slot_count, mcus_across, interval;
    Span columns, rows; /* the MCUs still wanted */

    Reader reader;
    const uint8_t *data_end;
    unsigned predictions[3];
    int position, interval_end; /* in MCUs */
    int16_t blocks[QUEUE + MCU_BLOCKS][BLOCK_SLOTS] __attribute__((aligned(32)));
    BlockJob jobs[QUEUE + MCU_BLOCKS];

    Shrink shrinks[3];
    Pixels planes[3]; /* one row of MCUs, below the last row of pixels of the one before */
    uint8_t *scratch;
    int upsample_x, upsample_y;
    Pixels window;                  /* the latest finished rows */
    Span pixel_columns, pixel_rows; /* those still wanted */
    int window_rows, kept_rows;
} Decoder;

INLINE int read_dc(Reader *reader, const Slot *slot, unsigned *predictions) {
    int difference = 0;
    if (UNLIKELY(reader->count < DC_WINDOW)) refill(reader);
    Reader ahead = *reader;
    refill(reader);
    unsigned code = slot->dc->codes[ahead.bits >> (64 - DC_WINDOW)];
    if (code) {
        difference = top_value(reader->bits << (code >> 8), code & 15);
        consume(reader, (code >> 8) + (code & 15));
    } else if (read_symbol(reader, slot->dc, DC_WINDOW, &difference) < 0) {
        return 0;
    }
    predictions[slot->component] += (unsigned)difference;
    return 1;
}

/* `state` is copied so that the compiler keeps it in registers. */
INLINE int skip_body(const Decoder *decoder, Reader *state, const uint8_t *limit, unsigned *predictions, int count) {
    Reader reader = *state;
    for (const Slot *end = decoder->slots + decoder->slot_count; count; count--) {
        if (UNLIKELY(reader.next > limit)) return 0;
        for (const Slot *slot = decoder->slots; slot < end; slot++)
            if (UNLIKELY(!read_dc(&reader, slot, predictions) || !skip_ac(&reader, slot->ac))) return 0;
    }
    *state = reader;
    return 1;
}

INLINE int decode_body(Decoder *decoder, Reader *state, const uint8_t *limit, unsigned *predictions, Span columns) {
    Reader reader = *state;
    const Slot *end = decoder->slots + decoder->slot_count;
    int queued = 0;
    for (int column = columns.first; column < columns.end; column++) {
        if (UNLIKELY(reader.next > limit)) return 0;
        for (const Slot *slot = decoder->slots; slot < end; slot++) {
            if (UNLIKELY(!read_dc(&reader, slot, predictions))) return 0;
            int16_t dc = (int16_t)predictions[slot->component];
            uint8_t *out = slot->out + column * slot->step;
            if (slot->dc_only) {
                *out = clamp_level(((dc * slot->quant[0] + 4) >> 3) + 128);
                if (UNLIKELY(!skip_ac(&reader, slot->ac))) return 0;
                continue;
            }
            decoder->jobs[queued] = (BlockJob){slot->quant, out, slot->stride};
            decoder->blocks[queued][0] = dc;
            if (UNLIKELY(!decode_ac(&reader, slot->ac, decoder->blocks[queued++]))) return 0;
        }
        if (queued >= QUEUE || column + 1 == columns.end) {
            inverse_dct(decoder->blocks, decoder->jobs, queued);
            queued = 0;
        }
    }
    *state = reader;
    return 1;
}

typedef int Skip(const Decoder *, Reader *, const uint8_t *, unsigned *, int);
typedef int Decode(Decoder *, Reader *, const uint8_t *, unsigned *, Span);

#define DEFINE_LOOPS(prefix, target)                                                                        \
    target static int prefix##_skip(const Decoder *decoder, Reader *reader, const uint8_t *limit,           \
                                    unsigned *predictions, int count) {                                     \
        return skip_body(decoder, reader, limit, predictions, count);                                       \
    }                                                                                                       \
    target static int prefix##_decode(Decoder *decoder, Reader *reader, const uint8_t *limit,               \
                                      unsigned *predictions, Span columns) {                                \
        return decode_body(decoder, reader, limit, predictions, columns);                                   \
    }

DEFINE_LOOPS(portable, )
#if HAS_AVX2
DEFINE_LOOPS(vector, AVX2)
#endif

/* Reads the wanted MCUs of the next row. Where one lies in a later restart interval, reading jumps there. */
static Status decode_row(Decoder *decoder) {
    Skip *skip = portable_skip;
    Decode *decode = portable_decode;
#if HAS_AVX2
    if (use_avx2) skip = vector_skip, decode = vector_decode;
#endif
    Reader *reader = &decoder->reader;
    int start = decoder->rows.first++ * decoder->mcus_across + decoder->columns.first;
    int end = start + decoder->columns.end - decoder->columns.first;
    for (int wanted = start; wanted < end; wanted = decoder->position) {
        if (wanted >= decoder->interval_end) {
            int interval = wanted / decoder->interval;
            decoder->position = interval * decoder->interval;
            decoder->interval_end = decoder->position + decoder->interval;
            *reader = (Reader){.next = decoder->stream.data + decoder->stream.starts[interval]};
            decoder->data_end = decoder->stream.data + decoder->stream.starts[interval + 1];
            memset(decoder->predictions, 0, sizeof decoder->predictions);
        }
        const uint8_t *limit = decoder->data_end + sizeof reader->bits;
        if (!skip(decoder, reader, limit, decoder->predictions, wanted - decoder->position)) return DAMAGED;
        decoder->position = MIN(decoder->interval_end, end);
        Span columns = {wanted - start, decoder->position - start};
        if (!decode(decoder, reader, limit, decoder->predictions, columns)) return DAMAGED;
        if (reader->next - reader->count / 8 > decoder->data_end) return DAMAGED;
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

/* Sizes each component's plane, for an image `scale` times smaller, and says where its blocks go. */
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
            .row = ROUND_UP(columns * mcu_width, 32) + 32, .pixel = 1, .channels = 1,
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
        const Component *component = &jpeg->components[index];
        Shrink *shrink = &decoder->shrinks[index];
        Pixels *plane = &decoder->planes[index];
        plane->data = memory + starts[index];
        Slot slot = {.quant = component->quant, .out = plane->data + plane->row, .stride = plane->row,
                     .step = shrink->mcu_width, .component = index,
                     .dc_only = shrink->across == 8 && shrink->down == 8};
        if (!slot.dc_only && shrink->across * shrink->down > 1) {
            slot.out = shrink->strip = memory + scratch_size + (size_t)index * strip_size;
            slot.stride = shrink->strip_stride, slot.step = 8 * component->across;
        }
        Status status = huffman_tables(workspace, component->dc_spec, 0, &slot.dc);
        if (status || (status = huffman_tables(workspace, component->ac_spec, 1, &slot.ac))) return status;
        for (int y = 0; y < component->down; y++) {
            for (int x = 0; x < component->across; x++) {
                decoder->slots[decoder->slot_count] = slot;
                decoder->slots[decoder->slot_count++].out += (y * slot.stride + x) * (slot.dc_only ? 1 : 8);
            }
        }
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
    int mcus_down = CEIL_DIV(jpeg->height, 8 * down);
    decoder.mcus_across = CEIL_DIV(jpeg->width, 8 * across);
    int mcus = decoder.mcus_across * mcus_down;
    decoder.interval = jpeg->restart_interval ? jpeg->restart_interval : mcus;
    status = jpeg_unstuff(workspace, jpeg, (size_t)CEIL_DIV(mcus, decoder.interval), &decoder.stream);
    if (status) return status;
    /* A block takes at least two bits, so a small file cannot make us allocate a large image. */
    if ((size_t)mcus * (size_t)(across * down) > 4 * size) return DAMAGED;

    int width = CEIL_DIV(jpeg->width, scale), height = CEIL_DIV(jpeg->height, scale);
    Span columns = filter_span(&plan.across), rows = filter_span(&plan.down);
    columns.first &= ~1;
    decoder.pixel_columns = columns, decoder.pixel_rows = rows;
    decoder.upsample_x = scale == 1 ? across : 1, decoder.upsample_y = scale == 1 ? down : 1;
    decoder.columns = mcus_for(columns, 8 * across / scale, decoder.upsample_x > 1, decoder.mcus_across);
    decoder.rows = mcus_for(rows, 8 * down / scale, decoder.upsample_y > 1, mcus_down);
    if ((status = lay_out(workspace, &decoder, scale))) return status;

    ptrdiff_t stride = ROUND_UP(columns.end - columns.first, 32), row = jpeg->component_count * stride;
    decoder.kept_rows = filter_reach(&plan.down);
    decoder.window_rows = 2 * decoder.kept_rows + SPARE_ROWS;
    decoder.window = (Pixels){
        .data = reserve(&workspace->buffers[RGB], (size_t)row * (size_t)decoder.window_rows),
        .row = row, .pixel = 1, .channel = stride, .width = width, .height = height,
        .channels = jpeg->component_count, .left = columns.first, .top = rows.first,
    };
    return decoder.window.data ? resize(workspace, &decoder.window, supply, &decoder, &plan, out) : NO_MEMORY;
}
