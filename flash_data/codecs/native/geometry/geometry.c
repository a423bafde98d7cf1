/* flash_data.codecs._geometry: draws of augment/ and geometry of core/, whose NumPy code defines what they give.
 *
 * They run with the GIL held. In NumPy they take hundreds of small calls a batch, and each larger call hands
 * the GIL to a training thread that may keep it for milliseconds. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { FIRST_COLOR_DRAW = 1, FIRST_CROP_DRAW = 5 };
enum { RESIZED_CROP_TRIALS = 10, MOST_IOU_ROUNDS = 64, IOU_RULE_NUMBERS = 5 };

#define MOST_ARRAYS 6
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* An argument: a contiguous array with `row_bytes` for each image, or for each box, or in all, or for each number of a rule
 * or draw. */
typedef struct {
    enum { END, IMAGES, COUNTS, BOXES, ONCE, RULE, DRAWS } rows;
    Py_ssize_t row_bytes;
    int written;
} Argument;

typedef void Function(const Py_ssize_t *rows, void *const *arrays);

static int counts_add_up(const int64_t *counts, Py_ssize_t images, Py_ssize_t boxes) {
    for (Py_ssize_t image = 0; image < images; boxes -= counts[image++])
        if (counts[image] < 0 || counts[image] > boxes) return 0;
    return boxes == 0;
}

static PyObject *call(Function *function, const Argument *arguments, PyObject *const *given, Py_ssize_t given_count) {
    Py_buffer views[MOST_ARRAYS];
    void *arrays[MOST_ARRAYS] = {0};
    Py_ssize_t taken = 0, rows[] = {[IMAGES] = -1, [BOXES] = -1, [ONCE] = 1, [RULE] = -1, [DRAWS] = -1};
    const int64_t *counts = NULL;
    int fits = 1;
    for (; arguments[taken].rows != END && taken < given_count; taken++) {
        Argument argument = arguments[taken];
        if (PyObject_GetBuffer(given[taken], &views[taken], argument.written ? PyBUF_WRITABLE : PyBUF_SIMPLE)) break;
        arrays[taken] = views[taken].buf;
        if (argument.rows == COUNTS) counts = arrays[taken], argument.rows = IMAGES;
        if (rows[argument.rows] < 0) rows[argument.rows] = views[taken].len / argument.row_bytes;
        fits &= views[taken].len == rows[argument.rows] * argument.row_bytes;
    }
    fits = fits && arguments[taken].rows == END && (!counts || counts_add_up(counts, rows[IMAGES], rows[BOXES]));
    fits = fits && (rows[RULE] < 0 || rows[RULE] > IOU_RULE_NUMBERS);
    if (fits) function(rows, arrays);
    while (taken) PyBuffer_Release(&views[--taken]);
    if (!fits && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "The arrays' sizes do not match.");
    return fits ? Py_NewRef(Py_None) : NULL;
}

/* randomness.hashed */
static uint64_t hashed(uint64_t key, uint64_t value) {
    uint64_t mixed = key + (value + 1) * 0x9E3779B97F4A7C15u;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9u;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBu;
    return mixed ^ (mixed >> 31);
}

/* randomness.uniforms */
static double uniform(uint64_t seed, int64_t draw) { return (double)(hashed(seed, (uint64_t)draw) >> 11) * 0x1p-53; }

static void uniforms(const Py_ssize_t *rows, void *const *arrays) {
    const uint64_t *seeds = arrays[0];
    double *out = arrays[1];
    for (Py_ssize_t image = 0; image < rows[IMAGES]; image++)
        for (Py_ssize_t draw = 0; draw < rows[DRAWS] / rows[IMAGES]; draw++) *out++ = uniform(seeds[image], draw);
}

static void colors(const Py_ssize_t *rows, void *const *arrays) {
    const uint64_t *seeds = arrays[0];
    const double *jitter = arrays[1], *grey = arrays[2], *chroma = grey + 9, *quarter_turn = grey + 18;
    float *matrix = arrays[3];
    for (Py_ssize_t image = 0; image < rows[IMAGES]; image++, matrix += 12) {
        double factors[4];
        for (int at = 0; at < 4; at++)
            factors[at] = (2 * uniform(seeds[image], FIRST_COLOR_DRAW + at) - 1) * jitter[at] + (at < 3);
        double brightness = factors[0], contrast = factors[1], angle = 2 * Py_MATH_PI * factors[3];
        double cosine = cos(angle), sine = sin(angle);
        for (int at = 0; at < 9; at++) {
            double turned = factors[2] * (cosine * chroma[at] + sine * quarter_turn[at]);
            matrix[at / 3 * 4 + at % 3] = (float)(brightness * contrast * (grey[at] + turned));
        }
        matrix[3] = matrix[7] = matrix[11] = (float)(brightness * (1 - contrast) * 128);
    }
}

static void resized_crops(const Py_ssize_t *rows, void *const *arrays) {
    const int64_t *size = arrays[0];
    const uint64_t *seeds = arrays[1];
    const double *scale = arrays[2], *ratio = scale + 2;
    double *crop = arrays[3];
    for (Py_ssize_t image = 0; image < rows[IMAGES]; image++, size += 2, crop += 4) {
        double extent[2];
        int found = 0;
        for (int trial = 0; trial < RESIZED_CROP_TRIALS && !found; trial++) {
            int draw = FIRST_CROP_DRAW + 2 + 2 * trial;
            double share = scale[0] + uniform(seeds[image], draw) * (scale[1] - scale[0]);
            double area = (double)(size[0] * size[1]) * share;
            double aspect = ratio[0] * pow(ratio[1] / ratio[0], uniform(seeds[image], draw + 1));
            extent[0] = rint(sqrt(area * aspect)), extent[1] = rint(sqrt(area / aspect));
            found = extent[0] >= 1 && extent[0] <= size[0] && extent[1] >= 1 && extent[1] <= size[1];
        }
        for (int axis = 0; axis < 2; axis++) {
            if (!found) extent[axis] = fmin(size[axis], fmax(1, rint(size[1 - axis] * (axis ? 1 / ratio[0] : ratio[1]))));
            double room = size[axis] - extent[axis];
            crop[axis] = floor(found ? uniform(seeds[image], FIRST_CROP_DRAW + axis) * (room + 1) : room / 2);
            crop[axis + 2] = crop[axis] + extent[axis];
        }
    }
}

/* The best IoU among the boxes whose centre the window holds, or -1. */
static double best_iou(const double *window, const float *box, int64_t count) {
    double best = -1, area = (window[2] - window[0]) * (window[3] - window[1]);
    for (; count; count--, box += 4) {
        double shared = 1, own = 1;
        int holds = 1;
        for (int axis = 0; axis < 2; axis++) {
            double low = box[axis], high = box[axis + 2], centre = (low + high) / 2;
            holds &= (window[axis] < centre) & (centre < window[axis + 2]);
            shared *= LESSER(window[axis + 2], high) - GREATER(window[axis], low);
            own *= high - low;
        }
        double iou = holds ? shared / (area + own - shared) : -1;
        best = GREATER(best, iou);
    }
    return best;
}

/* One round of trials. The rule holds the range of each side's share, that of the aspect, and the number of trials. */
static int find_window(const double *rule, const int64_t *size, uint64_t seed, double least, const float *boxes,
                       int64_t count, double *window) {
    for (int64_t trial = 0; trial < rule[4]; trial++) {
        double extent[2];
        for (int axis = 0; axis < 2; axis++) {
            int64_t draw = 1 + 4 * trial + axis;
            extent[axis] = floor(size[axis] * (rule[0] + uniform(seed, draw) * (rule[1] - rule[0])));
            window[axis] = floor(uniform(seed, draw + 2) * (size[axis] - extent[axis]));
            window[axis + 2] = window[axis] + extent[axis];
        }
        if (extent[0] < rule[2] * extent[1] || extent[0] > rule[3] * extent[1]) continue;
        if (best_iou(window, boxes, count) >= GREATER(least, 0)) return 1;
    }
    return 0;
}

static void ssd_crops(const Py_ssize_t *rows, void *const *arrays) {
    const int64_t *size = arrays[0], *counts = arrays[3];
    const uint64_t *seeds = arrays[1];
    const float *boxes = arrays[2];
    const double *rule = arrays[4], *thresholds = rule + IOU_RULE_NUMBERS;
    double *crop = arrays[5];
    for (Py_ssize_t image = 0; image < rows[IMAGES]; boxes += 4 * counts[image++], size += 2, crop += 4) {
        double window[4], whole[4] = {0, 0, (double)size[0], (double)size[1]};
        int found = 0;
        for (int attempt = 0; counts[image] && !found && attempt < MOST_IOU_ROUNDS; attempt++) {
            uint64_t seed = hashed((uint64_t)attempt, seeds[image]);
            double least = thresholds[(Py_ssize_t)(uniform(seed, 0) * (double)(rows[RULE] - IOU_RULE_NUMBERS))];
            if (least >= 1) break;
            found = find_window(rule, size, seed, least, boxes, counts[image], window);
        }
        memcpy(crop, found ? window : whole, sizeof whole);
    }
}

/* Placement.plans */
static void plans(const Py_ssize_t *rows, void *const *arrays) {
    const double *scale = arrays[0], *shift = arrays[1], *view = arrays[2];
    double *plan = arrays[3];
    for (Py_ssize_t image = 0; image < rows[IMAGES]; image++, scale += 2, shift += 2, view += 4, plan += 9) {
        for (int axis = 0; axis < 2; axis++) {
            double first = rint((view[axis] * scale[axis] + shift[axis]) * 1e9) / 1e9;
            double last = rint((view[axis + 2] * scale[axis] + shift[axis]) * 1e9) / 1e9;
            plan[axis] = last < first ? last : first, plan[axis + 2] = last < first ? first : last;
            plan[axis + 4] = rint(view[axis]), plan[axis + 6] = rint(view[axis + 2]) - rint(view[axis]);
        }
        plan[8] = (scale[0] < 0) + 2 * (scale[1] < 0);
    }
}

/* Placement.flipped, in place. */
static void flip(const Py_ssize_t *rows, void *const *arrays) {
    double *scale = arrays[0], *shift = arrays[1], *view = arrays[2];
    const double *size = arrays[3];
    const char *chosen = arrays[4];
    int axis = *(const char *)arrays[5] != 0;
    for (Py_ssize_t image = 0; image < rows[IMAGES]; image++, scale += 2, shift += 2, view += 4, size += 2) {
        if (!chosen[image]) continue;
        double low = view[axis];
        view[axis] = size[axis] - view[axis + 2], view[axis + 2] = size[axis] - low;
        shift[axis] += scale[axis] * size[axis];
        scale[axis] = -scale[axis];
    }
}

/* Origin.followed_by, in place. */
static void follow(const Py_ssize_t *rows, void *const *arrays) {
    const double *scale = arrays[0], *shift = arrays[1];
    double *mapping = arrays[2];
    for (Py_ssize_t image = 0; image < rows[IMAGES]; image++, scale += 2, shift += 2, mapping += 4) {
        for (int axis = 0; axis < 2; axis++) {
            double factor = (float)mapping[axis], offset = (float)mapping[axis + 2];
            mapping[axis] = factor * scale[axis];
            mapping[axis + 2] = isinf(offset) ? offset : factor * shift[axis] + offset;
        }
    }
}

/* Boxes.moved. The comparisons keep a NaN, so that its box has no area, and the sum leaves no negative zero. */
static void moved_boxes(const Py_ssize_t *rows, void *const *arrays) {
    const double *scale = arrays[0], *shift = arrays[1], *view = arrays[2];
    const int64_t *counts = arrays[4];
    const char *need_centres = arrays[5];
    float *box = arrays[3];
    for (Py_ssize_t image = 0; image < rows[IMAGES]; image++, scale += 2, shift += 2, view += 4) {
        for (int64_t number = 0; number < counts[image]; number++, box += 4) {
            for (int axis = 0; axis < 2; axis++) {
                double first = (box[axis] - shift[axis]) / scale[axis], last = (box[axis + 2] - shift[axis]) / scale[axis];
                double low = view[axis], high = view[axis + 2], centre = (first + last) / 2;
                int is_kept = !*need_centres || (centre > low && centre < high);
                box[axis] = (float)(LESSER(high, GREATER(low, last < first ? last : first)) * is_kept + 0.0);
                box[axis + 2] = (float)(LESSER(high, GREATER(low, last < first ? first : last)) * is_kept + 0.0);
            }
        }
    }
}

#define EXPORT(name, ...)                                                                      \
    static PyObject *call_##name(PyObject *module, PyObject *const *given, Py_ssize_t count) { \
        static const Argument arguments[] = {__VA_ARGS__, {END}};                              \
        return call(name, arguments, given, count);                                            \
    }
#define SEEDS {IMAGES, sizeof(uint64_t)}
#define SIZES {IMAGES, 2 * sizeof(int64_t)}
#define BOXES_AND_COUNTS {BOXES, 4 * sizeof(float)}, {COUNTS, sizeof(int64_t)}
#define PAIRS(written) {IMAGES, 2 * sizeof(double), written}
#define PLACEMENT(written) PAIRS(written), PAIRS(written), {IMAGES, 4 * sizeof(double), written}
#define CROPS_OUT {IMAGES, 4 * sizeof(double), 1}

EXPORT(uniforms, SEEDS, {DRAWS, sizeof(double), 1})
EXPORT(colors, SEEDS, {ONCE, 4 * sizeof(double)}, {ONCE, 27 * sizeof(double)}, {IMAGES, 12 * sizeof(float), 1})
EXPORT(resized_crops, SIZES, SEEDS, {ONCE, 4 * sizeof(double)}, CROPS_OUT)
EXPORT(ssd_crops, SIZES, SEEDS, BOXES_AND_COUNTS, {RULE, sizeof(double)}, CROPS_OUT)
EXPORT(plans, PLACEMENT(0), {IMAGES, 9 * sizeof(double), 1})
EXPORT(flip, PLACEMENT(1), PAIRS(0), {IMAGES, 1}, {ONCE, 1})
EXPORT(follow, PAIRS(0), PAIRS(0), {IMAGES, 4 * sizeof(double), 1})
EXPORT(moved_boxes, PLACEMENT(0), {BOXES, 4 * sizeof(float), 1}, {COUNTS, sizeof(int64_t)}, {ONCE, 1})

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))call_##name, METH_FASTCALL, NULL}
static PyMethodDef METHODS[] = {METHOD(uniforms), METHOD(colors), METHOD(resized_crops), METHOD(ssd_crops), METHOD(plans),
                                METHOD(flip), METHOD(follow), METHOD(moved_boxes), {NULL, NULL, 0, NULL}};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_geometry", .m_size = -1, .m_methods = METHODS};

PyMODINIT_FUNC PyInit__geometry(void) { return PyModule_Create(&MODULE); }
