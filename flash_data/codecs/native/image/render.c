/* From one source to its finished outputs: decode, resize, pad, edit. */
#include "image.h"

#define TILE 16

INLINE int is_empty(const Plan *plan) { return plan->across.count < 1 || plan->down.count < 1; }

static void fill_run(const Pixels *out, uint8_t *row, int first, int end, int level) {
    if (out->pixel == 1) memset(row + first, level, (size_t)(end - first));
    else for (int x = first; x < end; x++) row[x * out->pixel] = (uint8_t)level;
}

static void fill_around(const Pixels *out, const Plan *plan, const uint8_t *levels) {
    int width = plan->across.count, height = plan->down.count;
    if (width == out->width && height == out->height) return;
    for (int c = 0; c < 3; c++) {
        for (int y = 0; y < out->height; y++) {
            uint8_t *row = out->data + c * out->channel + y * out->row;
            int inside = y >= plan->y && y < plan->y + height;
            fill_run(out, row, 0, inside ? plan->x : out->width, levels[c]);
            if (inside) fill_run(out, row, plan->x + width, out->width, levels[c]);
        }
    }
}

/* `decoded` stands in for the item's own source, and is that of `width` x `height` shrunk by `scale`. */
static Status render_item(Workspace *workspace, const Item *item, const Pixels *decoded, int width, int height, int scale) {
    Plan plan = item->plan;
    Pixels out = item->out;
    Status status = OK;
    fill_around(&out, &plan, item->fill);
    if (item->upside_down) out.data += (out.height - 1) * out.row, out.row = -out.row, plan.y = out.height - plan.y - plan.down.count;
    if (is_empty(&plan)) status = OK;
    else if (!decoded->data) status = jpeg_resize(workspace, item->file, item->file_size, plan, jpeg_scale(&plan), &out);
    else status = fit_plan(&plan, width, height, scale) ? resize(workspace, decoded, NULL, NULL, &plan, &out) : BAD_PLAN;
    return status || !item->edit_count ? status : edit(workspace, &item->out, item->edits, item->edit_count);
}

INLINE Span joined(Span a, Span b) { return (Span){MIN(a.first, b.first), MAX(a.end, b.end)}; }

INLINE Axis copying(Span span, int scale) {
    return (Axis){span.first * scale, span.end * scale, span.end - span.first, {0, INT32_MAX}, BILINEAR};
}

/* A shrunk image ends in a partial pixel, with which it starts once it is mirrored. This makes room for it. */
static void shift(Axis *axis, int size, int by) {
    axis->low += by, axis->high += by;
    axis->bounds = (Span){MIN(axis->bounds.first, size) + by, MIN(axis->bounds.end, size + 1) + by};
}

INLINE Span mirrored(Span span, int size) { return (Span){size - span.end, size - span.first}; }

/* Three planes, with room for whole tiles. */
static Pixels planes_in(Buffer *buffer, int width, int height) {
    ptrdiff_t stride = ROUND_UP(width, 32);
    return (Pixels){reserve(buffer, 3 * (size_t)stride * (size_t)ROUND_UP(height, TILE)), 3 * stride, 1, stride, width, height, 3, 0, 0};
}

/* Four perfect shuffles transpose a tile, and compilers make vector code of them. */
static void transpose(const Pixels *in, const Pixels *out) {
    enum { HALF = TILE * TILE / 2 };
    uint8_t tile[2 * HALF], shuffled[2 * HALF];
    for (int y = 0; y < in->height; y += TILE) {
        for (int c = 0; c < 3; c++) {
            for (int x = 0; x < in->width; x += TILE) {
                for (int row = 0; row < TILE; row++) memcpy(tile + row * TILE, in->data + (y + row) * in->row + c * in->channel + x, TILE);
                for (int twice = 0; twice < 2; twice++) {
                    for (int at = 0; at < HALF; at++) shuffled[2 * at] = tile[at], shuffled[2 * at + 1] = tile[HALF + at];
                    for (int at = 0; at < HALF; at++) tile[2 * at] = shuffled[at], tile[2 * at + 1] = shuffled[HALF + at];
                }
                for (int row = 0; row < TILE; row++) memcpy(out->data + (x + row) * out->row + c * out->channel + y, tile + row * TILE, TILE);
            }
        }
    }
}

/* Decodes the rectangle around all that the items read, upright, as far shrunk as the most demanding one allows.
 * `width` and `height` come in as the stored ones, and go out as those that the items' plans refer to. */
static Status decode_shared(Workspace *workspace, Item *items, ptrdiff_t count, ptrdiff_t step, int *width, int *height,
                            int *scale, Pixels *shared) {
    int turn = items->orientation, transposes = turn > 4;
    int mirrors_x = turn == 2 || turn == 3 || turn == 6 || turn == 7, mirrors_y = turn == 3 || turn == 4 || turn == 7 || turn == 8;
    int across = transposes ? *height : *width, down = transposes ? *width : *height;
    Span columns = {INT32_MAX, 0}, rows = columns;
    *scale = 8;
    for (const Item *item = items; item <= items + (count - 1) * step; item += step)
        if (!is_empty(&item->plan)) *scale = MIN(*scale, jpeg_scale(&item->plan));
    *width = mirrors_x ? ROUND_UP(across, *scale) : across;
    *height = mirrors_y ? ROUND_UP(down, *scale) : down;
    for (Item *item = items; item <= items + (count - 1) * step; item += step) {
        if (is_empty(&item->plan)) continue;
        shift(&item->plan.across, across, *width - across);
        shift(&item->plan.down, down, *height - down);
        Plan plan = item->plan;
        if (!fit_plan(&plan, *width, *height, *scale)) return BAD_PLAN;
        columns = joined(columns, filter_span(&plan.across)), rows = joined(rows, filter_span(&plan.down));
    }
    if (!columns.end) return OK;
    *shared = planes_in(&workspace->buffers[SHARED], columns.end - columns.first, rows.end - rows.first);
    shared->left = columns.first, shared->top = rows.first;
    if (mirrors_x) columns = mirrored(columns, *width / *scale);
    if (mirrors_y) rows = mirrored(rows, *height / *scale);

    /* The decoder mirrors as it writes, along the stored axes. */
    Pixels part = transposes ? planes_in(&workspace->buffers[TRANSPOSED], shared->height, shared->width) : *shared, out = part;
    if (!shared->data || !part.data) return NO_MEMORY;
    Plan copy = {copying(transposes ? rows : columns, *scale), copying(transposes ? columns : rows, *scale), 0, 0,
                 transposes ? mirrors_y : mirrors_x, NULL};
    if (transposes ? mirrors_x : mirrors_y) out.data += (out.height - 1) * out.row, out.row = -out.row;
    Status status = jpeg_resize(workspace, items->file, items->file_size, copy, *scale, &out);
    if (!status && transposes) transpose(&part, shared);
    return status;
}

void render_items(Workspace *workspace, Item *items, ptrdiff_t count, ptrdiff_t step) {
    Pixels decoded = items->source;
    int width = decoded.width, height = decoded.height, scale = 1;
    Status status = OK;
    if ((count > 1 || items->orientation > 1) && items->file && jpeg_size(items->file, items->file_size, &width, &height))
        status = decode_shared(workspace, items, count, step, &width, &height, &scale, &decoded);
    for (ptrdiff_t index = 0; index < count; index++) {
        Item *item = items + index * step;
        item->status = status ? status : render_item(workspace, item, &decoded, width, height, scale);
    }
}
