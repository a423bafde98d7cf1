/* Runs an image's edits in turn. The loops are plain C that compilers vectorise, built again for AVX2 and AVX-512. */
#include <math.h>

#include "image.h"

/* As in codecs/edits.py. */
typedef enum {
    NOTHING, BRIGHTNESS, CONTRAST, SATURATION, HUE, GREY, SOLARIZE, SOLARIZE_ADD, POSTERIZE, INVERT, AUTOCONTRAST,
    EQUALIZE, PERMUTE, SHARPNESS, BLUR, BOX_BLUR, WARP, EDIT_COUNT
} Code;
typedef enum { PIL, TENSOR, FLOAT } Form;
enum { CODE, FORM, VALUES, KERNEL = 8, FILL };

#define UNROLLED _Pragma("GCC unroll 4")

INLINE float at_least(float value, float least) { return value > least ? value : least; }
INLINE float at_most(float value, float most) { return value < most ? value : most; }
INLINE uint8_t level_of(float value) { return (uint8_t)(int)at_most(at_least(value, 0), 255); }
/* For loops in 16 bits, whose vectors hold twice as many pixels. */
INLINE int16_t high_half(int16_t a, int16_t b) { return (int16_t)(a * b >> 16); }
INLINE uint16_t weighted(uint16_t value, uint16_t weight) { return (uint16_t)((uint32_t)value * weight >> 16); }
INLINE int16_t lesser(int16_t a, int16_t b) { return MIN(a, b); }
INLINE int16_t greater(int16_t a, int16_t b) { return MAX(a, b); }
INLINE uint8_t clipped(int16_t level) { return (uint8_t)lesser(greater(level, 0), 255); }
/* What is added before a result is cut to a whole level: the libraries truncate, unless they work in floats. */
INLINE float rounding_of(Form form) { return form == FLOAT ? 0.5f : 0; }

#include "edit_color.h"
#include "edit_filter.h"
#include "edit_warp.h"

/* Edits that map levels change a table in place of the image, so that neighbours share one pass. */
typedef struct {
    uint8_t levels[256];
    int is_pending;
} Table;

INLINE uint8_t *table_to_edit(Table *table) {
    if (!table->is_pending) for (int level = 0; level < 256; level++) table->levels[level] = (uint8_t)level;
    table->is_pending = 1;
    return table->levels;
}

static void apply_table(Table *table, const Pixels *image) {
    if (table->is_pending) look_up(image->data, 3 * image->channel, table->levels);
    table->is_pending = 0;
}

INLINE Status edit_once(Workspace *workspace, const Pixels *image, const double *row, Table *table) {
    const double *values = row + VALUES;
    uint8_t *red = image->data, *green = red + image->channel, *blue = green + image->channel, *levels = red;
    ptrdiff_t area = (ptrdiff_t)image->width * image->height, count = 3 * area;
    Code code = (Code)row[CODE];
    Form form = (Form)row[FORM];
    float value = (float)values[0];
    int reads_no_pixel = code == BRIGHTNESS || (code >= SOLARIZE && code <= INVERT);
    if (!reads_no_pixel) apply_table(table, image);
    /* The others are quicker alone than a lookup is. */
    if (table->is_pending || code == BRIGHTNESS || code == CONTRAST) levels = table_to_edit(table), count = 256;
    switch (code) {
    case BRIGHTNESS: blend_with(levels, count, 0, value, form); break;
    case CONTRAST: blend_with(levels, count, mean_grey(red, green, blue, area, form), value, form); break;
    case SATURATION: saturate(red, green, blue, area, value, form); break;
    case HUE:
        if (form == PIL) turn_hue_in_bytes(red, green, blue, area, values[0]);
        else turn_hue(red, green, blue, area, values[0], form);
        break;
    case GREY: saturate(red, green, blue, area, 0, form); break;
    case SOLARIZE: solarize(levels, count, (int)at_most(at_least(ceilf(value), 0), 256)); break;
    case SOLARIZE_ADD: add_to_dark(levels, count, level_of(value)); break;
    case POSTERIZE: posterize(levels, count, MIN(level_of(value), 8), form); break;
    case INVERT: solarize(levels, count, 0); break;
    case AUTOCONTRAST: for (int c = 0; c < 3; c++) autocontrast(red + c * area, area, form); break;
    case EQUALIZE: for (int c = 0; c < 3; c++) equalize(red + c * area, area); break;
    case PERMUTE: return permute(workspace, red, area, values);
    case SHARPNESS: return sharpen(workspace, image, value, form);
    case BLUR: return blur(workspace, image, values);
    case BOX_BLUR: return box_blur(workspace, image, values[0]);
    case WARP: return warp(workspace, image, values, (Kernel)row[KERNEL], row + FILL, form);
    default: break;
    }
    return OK;
}

static Status portable_edit(Workspace *workspace, const Pixels *image, const double *row, Table *table) {
    return edit_once(workspace, image, row, table);
}

#if HAS_AVX2
AVX2 static Status vector_edit(Workspace *workspace, const Pixels *image, const double *row, Table *table) {
    return edit_once(workspace, image, row, table);
}

AVX512 static Status wide_edit(Workspace *workspace, const Pixels *image, const double *row, Table *table) {
    return edit_once(workspace, image, row, table);
}
#endif

Status edit(Workspace *workspace, const Pixels *image, const double *edits, int count) {
    Status (*once)(Workspace *, const Pixels *, const double *, Table *) = portable_edit;
#if HAS_AVX2
    if (use_avx2) once = use_avx512 ? wide_edit : vector_edit;
#endif
    Pixels planes = *image; /* NumPy may give any stride to an axis of length 1 */
    planes.row = image->width, planes.channel = (ptrdiff_t)image->width * image->height;
    Status status = OK;
    Table table = {.is_pending = 0};
    for (const double *row = edits; !status && planes.channel && count--; row += EDIT_COLUMNS) {
        if (row[CODE] == NOTHING) continue;
        for (int column = 0; column < EDIT_COLUMNS; column++)
            if (!(fabs(row[column]) < 1e9)) return BAD_PLAN;
        status = once(workspace, &planes, row, &table);
    }
    apply_table(&table, &planes);
    return status;
}
