/* Decodes the MCUs that a plan reads, and no more of the others than it takes to reach them. */
#include "huffman.h"

#define MCU_BLOCKS 6
#define QUEUE 16
/* A JPEG is shrunk while decoding only so far that the antialiasing filter still has this factor to go. */
#define FILTERED_FACTOR 2

/* One block of the MCU. In MCU column c, counted from the first that is wanted, it goes to out + c * step. */
typedef struct {
    const Huffman *dc, *ac;
    const int16_t *quant;
    uint8_t *out;
    ptrdiff_t stride, step, row_step;
    int component, dc_only;
} Slot;

/* A component is transformed straight into its plane, or into a strip of one MCU row that is then shrunk. */
typedef struct {
    uint8_t *strip;
    ptrdiff_t strip_stride;
    int across, down, mcu_width, mcu_height;
} Shrink;

typedef struct {
    Jpeg jpeg;
    Stream stream;
    Slot slots[MCU_BLOCKS];
    Pixels planes[3];
    Shrink shrinks[3];
    Span columns, rows; /* of MCUs */
    int slot_count, mcus_across, interval;
    uint16_t *sums;
    int16_t blocks[QUEUE + MCU_BLOCKS][BLOCK_SLOTS] __attribute__((aligned(32)));
    BlockJob jobs[QUEUE + MCU_BLOCKS];
} Decoder;

static void finish_row(const Decoder *decoder, int row) {
    for (int index = 0; index < decoder->jpeg.component_count; index++) {
        const Shrink *shrink = &decoder->shrinks[index];
        const Pixels *plane = &decoder->planes[index];
        if (!shrink->strip) continue;
        shrink_rows(shrink->strip, shrink->strip_stride, shrink->across, shrink->down,
                    plane->data + row * shrink->mcu_height * plane->row, plane->row,
                    (decoder->columns.end - decoder->columns.first) * shrink->mcu_width, shrink->mcu_height,
                    decoder->sums);
    }
}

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

INLINE int decode_body(Decoder *decoder, Reader *state, const uint8_t *limit, unsigned *predictions, int row,
                       Span columns) {
    Reader reader = *state;
    const Slot *end = decoder->slots + decoder->slot_count;
    int queued = 0;
    for (int column = columns.first; column < columns.end; column++) {
        if (UNLIKELY(reader.next > limit)) return 0;
        for (const Slot *slot = decoder->slots; slot < end; slot++) {
            if (UNLIKELY(!read_dc(&reader, slot, predictions))) return 0;
            int16_t dc = (int16_t)predictions[slot->component];
            uint8_t *out = slot->out + row * slot->row_step + column * slot->step;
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
typedef int Decode(Decoder *, Reader *, const uint8_t *, unsigned *, int, Span);

#define DEFINE_LOOPS(prefix, target)                                                                        \
    target static int prefix##_skip(const Decoder *decoder, Reader *reader, const uint8_t *limit,           \
                                    unsigned *predictions, int count) {                                     \
        return skip_body(decoder, reader, limit, predictions, count);                                       \
    }                                                                                                       \
    target static int prefix##_decode(Decoder *decoder, Reader *reader, const uint8_t *limit,               \
                                      unsigned *predictions, int row, Span columns) {                       \
        return decode_body(decoder, reader, limit, predictions, row, columns);                              \
    }

DEFINE_LOOPS(portable, )
#if HAS_AVX2
DEFINE_LOOPS(vector, AVX2)
#endif

/* Walks the wanted MCUs. Where the next lies in a later restart interval, reading jumps there. */
static Status decode_mcus(Decoder *decoder) {
    Skip *skip = portable_skip;
    Decode *decode = portable_decode;
#if HAS_AVX2
    if (use_avx2) skip = vector_skip, decode = vector_decode;
#endif
    Reader reader = {0};
    const uint8_t *data_end = NULL;
    unsigned predictions[3];
    int position = 0, interval_end = 0, width = decoder->columns.end - decoder->columns.first;
    for (int row = decoder->rows.first; row < decoder->rows.end; row++) {
        int row_start = row * decoder->mcus_across + decoder->columns.first;
        for (int wanted = row_start; wanted < row_start + width; wanted = position) {
            if (wanted >= interval_end) {
                int interval = wanted / decoder->interval;
                position = interval * decoder->interval;
                interval_end = position + decoder->interval;
                reader = (Reader){.next = decoder->stream.data + decoder->stream.starts[interval]};
                data_end = decoder->stream.data + decoder->stream.starts[interval + 1];
                memset(predictions, 0, sizeof predictions);
            }
            const uint8_t *limit = data_end + sizeof reader.bits;
            if (!skip(decoder, &reader, limit, predictions, wanted - position)) return DAMAGED;
            position = MIN(interval_end, row_start + width);
            Span columns = {wanted - row_start, position - row_start};
            if (!decode(decoder, &reader, limit, predictions, row - decoder->rows.first, columns)) return DAMAGED;
            if (reader.next - reader.count / 8 > data_end) return DAMAGED;
        }
        finish_row(decoder, row - decoder->rows.first);
    }
    return OK;
}

/* Sizes each component's plane, for an image `scale` times smaller, and says where its blocks go. */
static Status lay_out(Workspace *workspace, Decoder *decoder, int scale) {
    const Jpeg *jpeg = &decoder->jpeg;
    const Component *luma = jpeg->components;
    int columns = decoder->columns.end - decoder->columns.first, rows = decoder->rows.end - decoder->rows.first;
    size_t strip_stride = ROUND_UP((size_t)columns * 16, 64) + 64, strip_size = 16 * strip_stride;
    size_t total = 2 * strip_stride + 3 * strip_size, starts[3];
    for (int index = 0; index < jpeg->component_count; index++) {
        const Component *component = &jpeg->components[index];
        int coarser_x = luma->across / component->across, coarser_y = luma->down / component->down;
        int across = MAX(1, scale / coarser_x), down = MAX(1, scale / coarser_y);
        int mcu_width = 8 * component->across / across, mcu_height = 8 * component->down / down;
        decoder->shrinks[index] = (Shrink){NULL, (ptrdiff_t)strip_stride, across, down, mcu_width, mcu_height};
        decoder->planes[index] = (Pixels){
            .row = ROUND_UP(columns * mcu_width, 32) + 32, .pixel = 1, .channels = 1,
            .width = CEIL_DIV(jpeg->width, coarser_x * across), .height = CEIL_DIV(jpeg->height, coarser_y * down),
            .left = decoder->columns.first * mcu_width, .top = decoder->rows.first * mcu_height,
        };
        starts[index] = total;
        total += (size_t)decoder->planes[index].row * (size_t)(rows * mcu_height);
    }
    uint8_t *memory = reserve(&workspace->buffers[PLANES], total);
    if (!memory) return NO_MEMORY;
    decoder->sums = (uint16_t *)memory;
    decoder->slot_count = 0;
    for (int index = 0; index < jpeg->component_count; index++) {
        const Component *component = &jpeg->components[index];
        Shrink *shrink = &decoder->shrinks[index];
        Pixels *plane = &decoder->planes[index];
        plane->data = memory + starts[index];
        Slot slot = {.quant = component->quant, .out = plane->data, .stride = plane->row, .step = shrink->mcu_width,
                     .row_step = shrink->mcu_height * plane->row, .component = index,
                     .dc_only = shrink->across == 8 && shrink->down == 8};
        if (!slot.dc_only && shrink->across * shrink->down > 1) {
            slot.out = shrink->strip = memory + 2 * strip_stride + (size_t)index * strip_size;
            slot.stride = shrink->strip_stride, slot.step = 8 * component->across, slot.row_step = 0;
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

Status jpeg_decode(Workspace *workspace, const uint8_t *data, size_t size, Plan *plan, Pixels *decoded) {
    Decoder decoder;
    Jpeg *jpeg = &decoder.jpeg;
    Status status = jpeg_parse(data, size, jpeg);
    if (status) return status;
    if (plan->right > jpeg->width || plan->bottom > jpeg->height) return BAD_PLAN;
    int across = jpeg->components[0].across, down = jpeg->components[0].down;
    int mcus_down = CEIL_DIV(jpeg->height, 8 * down);
    decoder.mcus_across = CEIL_DIV(jpeg->width, 8 * across);
    int mcus = decoder.mcus_across * mcus_down;
    decoder.interval = jpeg->restart_interval ? jpeg->restart_interval : mcus;
    status = jpeg_unstuff(workspace, jpeg, (size_t)CEIL_DIV(mcus, decoder.interval), &decoder.stream);
    if (status) return status;
    /* A block takes at least two bits, so a small file cannot make us allocate a large image. */
    if ((size_t)mcus * (size_t)(across * down) > 4 * size) return DAMAGED;

    double ratio = MIN((plan->right - plan->left) / plan->width, (plan->bottom - plan->top) / plan->height);
    int scale = 1;
    while (scale < 8 && ratio >= 2 * scale * FILTERED_FACTOR) scale *= 2;
    plan->left /= scale, plan->top /= scale, plan->right /= scale, plan->bottom /= scale;
    int width = CEIL_DIV(jpeg->width, scale), height = CEIL_DIV(jpeg->height, scale);
    Span columns = filter_span(plan->left, plan->right, plan->width, width);
    Span rows = filter_span(plan->top, plan->bottom, plan->height, height);
    columns.first &= ~1;
    int upsample_x = scale == 1 ? across : 1, upsample_y = scale == 1 ? down : 1;
    decoder.columns = mcus_for(columns, 8 * across / scale, upsample_x > 1, decoder.mcus_across);
    decoder.rows = mcus_for(rows, 8 * down / scale, upsample_y > 1, mcus_down);
    memset(decoder.blocks, 0, sizeof decoder.blocks);
    if ((status = lay_out(workspace, &decoder, scale)) || (status = decode_mcus(&decoder))) return status;
    if (jpeg->component_count == 1) {
        *decoded = decoder.planes[0];
        return OK;
    }
    size_t count = (size_t)(columns.end - columns.first), stride = ROUND_UP(count, 32);
    *decoded = (Pixels){
        .data = reserve(&workspace->buffers[RGB], 3 * stride * (size_t)(rows.end - rows.first)),
        .row = 3 * (ptrdiff_t)stride, .pixel = 1, .channel = (ptrdiff_t)stride,
        .width = width, .height = height, .channels = 3, .left = columns.first, .top = rows.first,
    };
    uint8_t *scratch = reserve(&workspace->buffers[ROWS], 4 * (count + SLACK));
    if (!decoded->data || !scratch) return NO_MEMORY;
    ycc_to_rgb(decoder.planes, upsample_x, upsample_y, columns, rows, decoded, scratch);
    return OK;
}
