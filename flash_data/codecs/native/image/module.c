/* flash_data.codecs._image: unpacks a batch's arguments, then does all of its work without the GIL.
 * codecs/images.py is its only caller and documents the arguments. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "image.h"

#ifdef _WIN32
#define READ_ONLY (O_RDONLY | O_NOINHERIT | O_BINARY)
#else
#define READ_ONLY (O_RDONLY | O_CLOEXEC)
#endif

#define PLAN_COLUMNS 9
#define SAMPLING_COLUMNS 5
#define MAX_SIDE (1 << 28)
/* A thread keeps scratch buffers up to this size between batches. */
#define KEPT_BYTES (16 << 20)

int use_avx2, use_avx512;

/* The start of the Arrow C data interface's array, through which Pillow lends its pixels. */
struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children;
};

static int fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return 0;
}

/* `width` is the widest vectors to use, in bits, if the processor has them. */
static void choose_loops(long width) {
#if HAS_AVX2
    use_avx2 = width >= 256 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
    /* Processors older than VBMI lower their clock for wide vectors. */
    use_avx512 = width >= 512 && use_avx2 && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vl") &&
                 __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vnni");
#endif
}

static void trim(Workspace *workspace, size_t kept) {
    for (Buffer *buffer = workspace->buffers; buffer < workspace->buffers + BUFFER_COUNT; buffer++) {
        if (buffer->size <= kept) continue;
        free(buffer->data);
        *buffer = (Buffer){0};
    }
}

static void free_workspace(PyObject *capsule) {
    Workspace *workspace = PyCapsule_GetPointer(capsule, "workspace");
    trim(workspace, 0);
    free(workspace->huffman);
    free(workspace);
}

static PyObject *new_workspace(PyObject *module, PyObject *unused) {
    Workspace *workspace = calloc(1, sizeof *workspace);
    return workspace ? PyCapsule_New(workspace, "workspace", free_workspace) : PyErr_NoMemory();
}

static int is_image_array(const Py_buffer *view) {
    if (view->ndim != 3 || view->itemsize != 1) return 0;
    return view->shape[0] <= MAX_SIDE && view->shape[1] <= MAX_SIDE && view->shape[2] <= MAX_SIDE;
}

static int borrow_from_pillow(PyObject *lent, Pixels *source) {
    PyObject *capsule;
    int width, height;
    if (!PyArg_ParseTuple(lent, "Oii", &capsule, &width, &height)) return 0;
    struct ArrowArray *array = PyCapsule_GetPointer(capsule, "arrow_array");
    if (!array) return 0;
    struct ArrowArray *bytes = array->n_children == 1 ? array->children[0] : NULL;
    if (!bytes || bytes->n_buffers != 2 || !bytes->buffers[1] || bytes->length != 4 * (int64_t)width * height)
        return fail("Pillow's pixels are not laid out as expected.");
    *source = (Pixels){(uint8_t *)bytes->buffers[1], 4 * (ptrdiff_t)width, 4, 1, width, height, 3, 0, 0};
    return 1;
}

static int read_source(PyObject *object, Py_buffer *view, Item *item) {
    if (PyTuple_CheckExact(object)) return borrow_from_pillow(object, &item->source);
    if (PyTuple_Check(object) && !PyArg_ParseTuple(object, "Oi", &object, &item->orientation)) return 0; /* a Turned */
    if (PyObject_GetBuffer(object, view, PyBUF_STRIDES)) return 0;
    if (view->ndim == 1) {
        item->file = view->buf, item->file_size = (size_t)view->len;
        return PyBuffer_IsContiguous(view, 'C') || fail("An image's bytes must be contiguous.");
    }
    if (!is_image_array(view) || view->shape[2] < 1 || view->shape[2] == 2 || view->shape[2] > 4)
        return fail("An image must be a uint8 array of shape [H, W, 1, 3 or 4].");
    int width = (int)view->shape[1], channels = (int)view->shape[2];
    ptrdiff_t pixel = width == 1 ? 1 : view->strides[1], channel = channels == 1 ? 1 : view->strides[2];
    if (pixel != 1 && !(channel == 1 && (pixel == 3 || pixel == 4)))
        return fail("An image's rows must be planar or packed.");
    item->source = (Pixels){view->buf, view->strides[0], pixel, channel, width, (int)view->shape[0], channels, 0, 0};
    return 1;
}

static int read_out(PyObject *object, Py_buffer *view, Item *item) {
    if (PyObject_GetBuffer(object, view, PyBUF_STRIDES | PyBUF_WRITABLE)) return 0;
    if (!is_image_array(view) || view->shape[0] != 3) return fail("An output must be a uint8 array of shape [3, H, W].");
    if (item->edit_count && !PyBuffer_IsContiguous(view, 'C')) return fail("An output to edit must be contiguous.");
    item->out = (Pixels){view->buf, view->strides[1], view->strides[2], view->strides[0],
                         (int)view->shape[2], (int)view->shape[1], 3, 0, 0};
    return 1;
}

/* The comparisons are written so that NaN fails them. */
static int read_plan(const double *row, const int32_t *sampling, Item *item) {
    Axis axes[2];
    if (sampling && (sampling[0] < 0 || sampling[0] >= KERNEL_COUNT)) return fail("There is no such filter.");
    for (int axis = 0; axis < 2; axis++) {
        double room = axis ? item->out.height : item->out.width;
        if (!(row[axis + 4] >= 0 && row[axis + 6] >= 0 && row[axis + 4] + row[axis + 6] <= room))
            return fail("A plan's place is outside the output.");
        Span bounds = sampling ? (Span){sampling[axis + 1], sampling[axis + 3]} : (Span){0, MAX_SIDE};
        int is_sound = row[axis] >= (sampling ? -MAX_SIDE : 0) && row[axis + 2] > row[axis] && row[axis + 2] <= MAX_SIDE;
        if (row[6] >= 1 && row[7] >= 1 && !(is_sound && bounds.first >= 0 && bounds.end > bounds.first))
            return fail("A plan's box is empty or outside the image.");
        axes[axis] = (Axis){row[axis], row[axis + 2], (int)row[axis + 6], bounds, sampling ? (Kernel)sampling[0] : BILINEAR};
    }
    item->plan = (Plan){axes[0], axes[1], (int)row[4], (int)row[5], row[8] == 1 || row[8] == 3, NULL};
    item->upside_down = row[8] >= 2;
    return 1;
}

static PyObject *failures_of(const Item *items, Py_ssize_t count) {
    PyObject *failures = PyList_New(0);
    for (Py_ssize_t index = 0; failures && index < count; index++) {
        Status status = items[index].status;
        if (status == OK) continue;
        PyObject *failure = NULL;
        if (status == NO_MEMORY) PyErr_NoMemory();
        else if (status == BAD_PLAN) fail("A plan's box is outside the image.");
        else failure = Py_BuildValue("ni", index, (int)status);
        if (!failure || PyList_Append(failures, failure)) Py_CLEAR(failures);
        Py_XDECREF(failure);
    }
    return failures;
}

INLINE int has_rows(const Py_buffer *view, Py_ssize_t count, size_t row_bytes) {
    return !view->buf || view->len == count * (Py_ssize_t)row_bytes;
}

static PyObject *render(PyObject *module, PyObject *args) {
    PyObject *capsule, *sources, *outs, *result = NULL;
    Py_buffer plans, colors, fills, sampling, edits;
    int edit_count;
    if (!PyArg_ParseTuple(args, "OO!y*O!z*y*z*z*i", &capsule, &PyList_Type, &sources, &plans, &PyList_Type, &outs, &colors,
                          &fills, &sampling, &edits, &edit_count))
        return NULL;
    Py_ssize_t count = PyList_Size(outs), distinct = PyList_Size(sources);
    Workspace *workspace = PyCapsule_GetPointer(capsule, "workspace");
    Item *items = calloc((size_t)count + 1, sizeof *items);
    Py_buffer *views = calloc(2 * (size_t)count + 1, sizeof *views);
    if (!items || !views) PyErr_NoMemory();
    int good = workspace && items && views;
    if (good && ((distinct ? count % distinct : count) || count < distinct || edit_count < 0 || (edit_count && !edits.buf) ||
                 !has_rows(&plans, count, PLAN_COLUMNS * sizeof(double)) || !has_rows(&colors, count, 12 * sizeof(float)) ||
                 !has_rows(&fills, count, 3) || !has_rows(&sampling, count, SAMPLING_COLUMNS * sizeof(int32_t)) ||
                 !has_rows(&edits, count, (size_t)edit_count * EDIT_COLUMNS * sizeof(double))))
        good = fail("There must be one plan and colour map for each output, and as many outputs for each image.");
    for (Py_ssize_t index = 0; good && index < count; index++) {
        Item *item = &items[index];
        item->fill = (const uint8_t *)fills.buf + 3 * index, item->edit_count = edit_count;
        if (edit_count) item->edits = (const double *)edits.buf + index * edit_count * EDIT_COLUMNS;
        good = read_source(PyList_GetItem(sources, index % distinct), &views[2 * index], item) &&
               read_out(PyList_GetItem(outs, index), &views[2 * index + 1], item) &&
               read_plan((const double *)plans.buf + PLAN_COLUMNS * index,
                         sampling.buf ? (const int32_t *)sampling.buf + SAMPLING_COLUMNS * index : NULL, item);
        if (colors.buf) item->plan.color = (const float *)colors.buf + 12 * index;
    }
    if (good) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t index = 0; index < distinct; index++) render_items(workspace, items + index, count / distinct, distinct);
        trim(workspace, KEPT_BYTES);
        Py_END_ALLOW_THREADS
        result = failures_of(items, count);
    }
    for (Py_ssize_t index = 0; views && index < 2 * count; index++) PyBuffer_Release(&views[index]);
    free(items), free(views);
    Py_buffer *given[] = {&plans, &colors, &fills, &sampling, &edits};
    for (size_t index = 0; index < sizeof given / sizeof *given; index++) PyBuffer_Release(given[index]);
    return result;
}

/* How many pixels they cover together, or -1 if one is not inside the batch. */
static Py_ssize_t area_of(const Ending *batch, const Patch *patch, Py_ssize_t count) {
    Py_ssize_t area = 0;
    for (; count; count--, patch++) {
        if ((patch->image | patch->top | patch->left | patch->rows | patch->columns) < 0 || patch->image >= batch->images) return -1;
        if (patch->rows > batch->height - patch->top || patch->columns > batch->width - patch->left) return -1;
        area += patch->rows * patch->columns;
    }
    return area;
}

static PyObject *floats(PyObject *module, PyObject *args) {
    Py_buffer levels, spreads, offsets, erased, values, partners, shares, out;
    Py_ssize_t height, width;
    if (!PyArg_ParseTuple(args, "y*nny*y*z*z*z*z*w*", &levels, &height, &width, &spreads, &offsets, &erased, &values, &partners,
                          &shares, &out))
        return NULL;
    Py_ssize_t channels = spreads.len / (Py_ssize_t)sizeof(float);
    int good = channels && height > 0 && width > 0 && height <= levels.len / width / channels;
    Py_ssize_t size = good ? channels * height * width : 1, count = levels.len / size;
    Ending ending = {levels.buf, count, channels, height, width, erased.len / (Py_ssize_t)sizeof(Patch),
                     spreads.buf, offsets.buf, values.buf, shares.buf, erased.buf, partners.buf};
    good = good && offsets.len == spreads.len && levels.len == count * size && has_rows(&out, levels.len, sizeof(float));
    good = good && values.len == area_of(&ending, erased.buf, ending.erased_count) * spreads.len;
    if (good && partners.buf)
        good = has_rows(&partners, count, sizeof(Patch)) && shares.buf && has_rows(&shares, count, sizeof(float)) &&
               area_of(&ending, partners.buf, count) >= 0;
    if (good || fail("There must be one float for each level, whole images, and boxes inside them.")) {
        Py_BEGIN_ALLOW_THREADS
        to_floats(&ending, out.buf);
        Py_END_ALLOW_THREADS
    }
    Py_buffer *given[] = {&levels, &spreads, &offsets, &erased, &values, &partners, &shares, &out};
    for (size_t index = 0; index < sizeof given / sizeof *given; index++) PyBuffer_Release(given[index]);
    return good ? Py_NewRef(Py_None) : NULL;
}

static int size_of(PyObject *image, long long most_pixels, int64_t size[2]) {
    Py_buffer view;
    if (!PyObject_CheckBuffer(image)) return 0;
    if (PyObject_GetBuffer(image, &view, PyBUF_STRIDES)) {
        PyErr_Clear();
        return 0;
    }
    int width = 0, height = 0;
    if (is_image_array(&view)) width = (int)view.shape[1], height = (int)view.shape[0];
    else if (view.ndim == 1 && PyBuffer_IsContiguous(&view, 'C')) jpeg_size(view.buf, (size_t)view.len, &width, &height);
    PyBuffer_Release(&view);
    size[0] = width, size[1] = height;
    return width && height && size[0] * size[1] <= most_pixels;
}

static PyObject *sizes(PyObject *module, PyObject *args) {
    PyObject *sequence, *unknown = NULL;
    Py_buffer out;
    long long most_pixels;
    if (!PyArg_ParseTuple(args, "Ow*L", &sequence, &out, &most_pixels)) return NULL;
    PyObject *images = PySequence_Tuple(sequence);
    Py_ssize_t count = images ? PyTuple_Size(images) : 0;
    if (images && (out.len == count * 2 * (Py_ssize_t)sizeof(int64_t) || fail("There must be one size for each image.")))
        unknown = PyList_New(0);
    for (Py_ssize_t index = 0; unknown && index < count; index++) {
        if (size_of(PyTuple_GetItem(images, index), most_pixels, (int64_t *)out.buf + 2 * index)) continue;
        PyObject *number = PyLong_FromSsize_t(index);
        if (!number || PyList_Append(unknown, number)) Py_CLEAR(unknown);
        Py_XDECREF(number);
    }
    Py_XDECREF(images);
    PyBuffer_Release(&out);
    return unknown;
}

static PyObject *orientation(PyObject *module, PyObject *file) {
    Py_buffer view;
    if (PyObject_GetBuffer(file, &view, PyBUF_SIMPLE)) return NULL;
    int found = orientation_of(view.buf, (size_t)view.len);
    PyBuffer_Release(&view);
    return PyLong_FromLong(found);
}

typedef struct {
    const char *path;
    char *data;
    off_t size; /* -1 after a failure */
} File;

static int read_whole(const File *file) {
    int descriptor = open(file->path, READ_ONLY);
    off_t done = 0;
    if (descriptor < 0) return 0;
    while (done < file->size) {
        ssize_t got = read(descriptor, file->data + done, (size_t)(file->size - done));
        if (got > 0) done += got;
        else if (!got || errno != EINTR) break;
    }
    close(descriptor);
    return done == file->size;
}

/* Gives None for each file with a problem, which Python then reads to learn what it is. */
static PyObject *read_files(PyObject *module, PyObject *list) {
    PyObject *paths = PySequence_Tuple(list);
    if (!paths) return NULL;
    Py_ssize_t count = PyTuple_Size(paths);
    File *files = calloc((size_t)count + 1, sizeof *files);
    PyObject *contents = files ? PyList_New(count) : PyErr_NoMemory();
    for (Py_ssize_t index = 0; contents && index < count; index++)
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(paths, index), (char **)&files[index].path, NULL)) Py_CLEAR(contents);
    if (contents) {
        Py_BEGIN_ALLOW_THREADS
        for (File *file = files; file < files + count; file++) {
            struct stat status;
            file->size = stat(file->path, &status) || !S_ISREG(status.st_mode) ? -1 : status.st_size;
        }
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t index = 0; contents && index < count; index++) {
        PyObject *bytes = PyBytes_FromStringAndSize(NULL, MAX(0, files[index].size));
        if (!bytes) Py_CLEAR(contents);
        else PyList_SetItem(contents, index, bytes), files[index].data = PyBytes_AsString(bytes);
    }
    if (contents) {
        Py_BEGIN_ALLOW_THREADS
        for (File *file = files; file < files + count; file++)
            if (file->size > 0 && !read_whole(file)) file->size = -1;
        Py_END_ALLOW_THREADS
        for (Py_ssize_t index = 0; index < count; index++)
            if (files[index].size <= 0) PyList_SetItem(contents, index, Py_NewRef(Py_None));
    }
    free(files);
    Py_DECREF(paths);
    return contents;
}

static PyObject *allow_simd(PyObject *module, PyObject *allowed) {
    choose_loops(allowed == Py_True ? 512 : PyLong_AsLong(allowed));
    return PyBool_FromLong(use_avx2);
}

static PyMethodDef METHODS[] = {
    {"workspace", new_workspace, METH_NOARGS, "Scratch memory for one thread."},
    {"render", render, METH_VARARGS, "render(workspace, images, plans, outs, colors, fills, sampling, edits, edit_count) -> [(index, status)]"},
    {"floats", floats, METH_VARARGS, "floats(levels, height, width, spreads, offsets, erased, values, partners, shares, out)"},
    {"sizes", sizes, METH_VARARGS, "sizes(images, out, most_pixels) -> the indices it could not size"},
    {"orientation", orientation, METH_O, "orientation(file) -> from 1 to 8, or 0 if only Pillow can tell"},
    {"read_files", read_files, METH_O, "read_files(paths as bytes) -> [bytes or None]"},
    {"allow_simd", allow_simd, METH_O, "Lets tests reach the other loops: True, False or a width in bits. Gives whether AVX2 is now in use."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_image", .m_size = -1, .m_methods = METHODS};

PyMODINIT_FUNC PyInit__image(void) {
    choose_loops(512);
    return PyModule_Create(&MODULE);
}
