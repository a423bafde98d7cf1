/* From one source to its finished outputs: decode, resize, pad, edit. */
#include "image.h"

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

/* Decodes the rectangle around all that the items read, as far shrunk as the most demanding one allows. */
static Status decode_shared(Workspace *workspace, const Item *items, ptrdiff_t count, ptrdiff_t step, int width, int height,
                            int *scale, Pixels *shared) {
    Span columns = {INT32_MAX, 0}, rows = columns;
    *scale = 8;
    for (const Item *item = items; count && item <= items + (count - 1) * step; item += step)
        if (!is_empty(&item->plan)) *scale = MIN(*scale, jpeg_scale(&item->plan));
    for (const Item *item = items; count && item <= items + (count - 1) * step; item += step) {
        Plan plan = item->plan;
        if (is_empty(&plan)) continue;
        if (!fit_plan(&plan, width, height, *scale)) return BAD_PLAN;
        columns = joined(columns, filter_span(&plan.across)), rows = joined(rows, filter_span(&plan.down));
    }
    if (!columns.end) return OK;
    Plan copy = {copying(columns, *scale), copying(rows, *scale), 0, 0, 0, NULL};
    ptrdiff_t stride = ROUND_UP(copy.across.count, 32);
    Pixels part = {reserve(&workspace->buffers[SHARED], 3 * (size_t)stride * (size_t)copy.down.count), 3 * stride, 1, stride,
                   copy.across.count, copy.down.count, 3, columns.first, rows.first};
    *shared = part;
    return part.data ? jpeg_resize(workspace, items->file, items->file_size, copy, *scale, &part) : NO_MEMORY;
}

void render_items(Workspace *workspace, Item *items, ptrdiff_t count, ptrdiff_t step) {
    Pixels decoded = items->source;
    int width = decoded.width, height = decoded.height, scale = 1;
    Status status = OK;
    if (count > 1 && items->file && jpeg_size(items->file, items->file_size, &width, &height))
        status = decode_shared(workspace, items, count, step, width, height, &scale, &decoded);
    for (ptrdiff_t index = 0; index < count; index++) {
        Item *item = items + index * step;
        item->status = status ? status : render_item(workspace, item, &decoded, width, height, scale);
    }
}
