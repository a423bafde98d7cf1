/* The hot loop of the tar reader: turns whole, ordinary samples in a buffer into records.
 *
 * It never judges. At anything unusual, damaged or incomplete it stops at the start of that sample, which
 * codecs/tar/samples.py then reads. So whatever it accepts, it must read exactly as that file does.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum {
    BLOCK = 512,
    NAME_FIELD = 100, SIZE_AT = 124, CHECKSUM_AT = 148, TYPE_AT = 156, MAGIC_AT = 257,
    PREFIX_AT = 345, PREFIX_FIELD = 155,
    LONGEST_NAME = 4096,
    LONGEST_EXTENSION_HEADER = 65536,
    MOST_MEMBERS = 64,
    LONGEST_LAYOUT = 1024,
    BIG_MEMBER = 16384, /* from this size, members are copied without the GIL */
    MOST_BIG = 128,
};

typedef struct { const char *at; Py_ssize_t size; } Span;

typedef struct {
    Span key, field, data;
    const char *next;
    char joined[PREFIX_FIELD + 1 + NAME_FIELD];
} Member;

typedef struct { char *to; Span from; } Copy;

typedef struct {
    const char *end;
    int last_dot, keep_data;
    PyObject *name, *layouts, *seen, *records, *sizes;
    PyObject *fields; /* the previous sample's, with its spelling in `layout` */
    char layout[LONGEST_LAYOUT];
    Py_ssize_t layout_size;
    Copy copies[MOST_BIG + MOST_MEMBERS];
    int copy_count;
} Scan;

typedef enum { STOP, IGNORED, MEMBER } Found;

static int64_t octal(const char *text, int width) {
    int64_t value = 0;
    int i = 0;
    for (; i < width && text[i] >= '0' && text[i] <= '7'; i++) value = value * 8 + (text[i] - '0');
    if (i == 0) return -1;
    for (; i < width; i++)
        if (text[i] != ' ' && text[i] != '\0') return -1;
    return value;
}

/* The size that a sound header states, or -1. */
static int64_t checked_size(const char *header) {
    const unsigned char *bytes = (const unsigned char *)header;
    uint16_t first = 0, second = 0; /* half a block cannot overflow 16 bits, which vectorises well */
    for (int i = 0; i < BLOCK / 2; i++) {
        first += bytes[i];
        second += bytes[BLOCK / 2 + i];
    }
    int64_t sum = (int64_t)first + second;
    for (int i = CHECKSUM_AT; i < CHECKSUM_AT + 8; i++) sum += ' ' - bytes[i];
    return sum == octal(header + CHECKSUM_AT, 8) ? octal(header + SIZE_AT, 12) : -1;
}

static int64_t padded(int64_t size) { return (size + BLOCK - 1) / BLOCK * BLOCK; }

static Span until_nul(const char *text, Py_ssize_t most) {
    const char *nul = memchr(text, 0, most);
    return (Span){text, nul ? nul - text : most};
}

static int begins(Span text, const char *prefix) {
    Py_ssize_t size = strlen(prefix);
    return text.size >= size && memcmp(text.at, prefix, size) == 0;
}

static int is_word(Span text, const char *lower) {
    if (text.size != (Py_ssize_t)strlen(lower)) return 0;
    for (Py_ssize_t i = 0; i < text.size; i++)
        if (text.at[i] + (text.at[i] >= 'A' && text.at[i] <= 'Z' ? 'a' - 'A' : 0) != lower[i]) return 0;
    return 1;
}

static const char *last_of(const char *from, const char *to, char wanted) {
    while (to > from)
        if (*--to == wanted) return to;
    return NULL;
}

/* Records are "<length> <keyword>=<value>\n". */
static int read_pax(Span rest, Span *path) {
    while (rest.size) {
        Py_ssize_t length = 0, i = 0;
        for (; i < rest.size && i < 7 && rest.at[i] >= '0' && rest.at[i] <= '9'; i++)
            length = length * 10 + (rest.at[i] - '0');
        if (length > rest.size || length < i + 3 || rest.at[i] != ' ' || rest.at[length - 1] != '\n') return 0;
        Span record = {rest.at + i + 1, length - i - 2};
        if (!memchr(record.at, '=', record.size) || begins(record, "size=") || begins(record, "GNU.sparse."))
            return 0;
        if (begins(record, "path=")) *path = (Span){record.at + 5, record.size - 5};
        rest.at += length;
        rest.size -= length;
    }
    return 1;
}

static Span header_name(const char *header, char *joined) {
    Span name = until_nul(header, NAME_FIELD);
    if (!header[PREFIX_AT] || memcmp(header + MAGIC_AT, "ustar", 6) != 0) return name;
    Span prefix = until_nul(header + PREFIX_AT, PREFIX_FIELD);
    memcpy(joined, prefix.at, prefix.size);
    joined[prefix.size] = '/';
    memcpy(joined + prefix.size + 1, name.at, name.size);
    return (Span){joined, prefix.size + 1 + name.size};
}

static Found split_name(Span name, int last_dot, Member *member) {
    while (begins(name, "./")) name = (Span){name.at + 2, name.size - 2};
    if (begins(name, "__")) return STOP;
    const char *end = name.at + name.size, *slash = last_of(name.at, end, '/');
    Span base = slash ? (Span){slash + 1, end - slash - 1} : name;
    const char *dot = memchr(base.at, '.', base.size);
    if (!dot || dot == base.at || end[-1] == '.' || is_word(base, "thumbs.db") || is_word(base, "desktop.ini"))
        return IGNORED;
    if (last_dot) {
        const char *last = last_of(dot, end, '.');
        dot = last > dot && is_word((Span){last, end - last}, ".gz") ? last_of(dot, last, '.') : last;
    }
    member->key = (Span){name.at, dot - name.at};
    member->field = (Span){dot + 1, end - dot - 1};
    return MEMBER;
}

/* Reads the entry at `at`. `member->next` is NULL if its data does not end inside the buffer. */
static Found read_entry(const Scan *scan, const char *at, Member *member) {
    Span name = {NULL, 0};
    int64_t size;
    if (scan->end - at < BLOCK || (size = checked_size(at)) < 0) return STOP;
    if (at[TYPE_AT] == 'L' || at[TYPE_AT] == 'x') {
        if (size > LONGEST_EXTENSION_HEADER || scan->end - at < 2 * BLOCK + padded(size)) return STOP;
        if (at[TYPE_AT] == 'L') name = until_nul(at + BLOCK, size);
        else if (!read_pax((Span){at + BLOCK, size}, &name)) return STOP;
        at += BLOCK + padded(size);
        if ((size = checked_size(at)) < 0) return STOP;
    }
    if (!name.size) name = header_name(at, member->joined);
    if (name.size > LONGEST_NAME) return STOP;
    if (at[TYPE_AT] == '5') {
        member->next = at + BLOCK;
        return IGNORED;
    }
    if (at[TYPE_AT] != '0' && at[TYPE_AT] != '\0') return STOP;
    member->data = (Span){at + BLOCK, (Py_ssize_t)size};
    member->next = scan->end - at >= BLOCK + padded(size) ? at + BLOCK + padded(size) : NULL;
    return split_name(name, scan->last_dot, member);
}

static int next_member(const Scan *scan, const char **at, Member *member) {
    Found found;
    while ((found = read_entry(scan, *at, member)) == IGNORED && member->next) *at = member->next;
    return found == MEMBER;
}

/* Sets `scan->fields` to the tuple for this spelling of extensions. 0: not known yet. -1: error. */
static int find_fields(Scan *scan, const char *layout, Py_ssize_t size) {
    if (scan->fields && size == scan->layout_size && memcmp(layout, scan->layout, size) == 0) return 1;
    PyObject *spelling = PyBytes_FromStringAndSize(layout, size);
    if (!spelling) return -1;
    scan->fields = PyDict_GetItemWithError(scan->layouts, spelling);
    Py_DECREF(spelling);
    if (!scan->fields) return PyErr_Occurred() ? -1 : 0;
    memcpy(scan->layout, layout, size);
    scan->layout_size = size;
    return 1;
}

/* Appends (name, key, fields, data...). 0: left to Python. -1: error. */
static int add_record(Scan *scan, Span key_bytes, const Span *data, int count) {
    PyObject *key = PyUnicode_DecodeUTF8(key_bytes.at, key_bytes.size, "surrogateescape");
    if (!key) return -1;
    PyObject *earlier = PyDict_GetItemWithError(scan->seen, key);
    if (!earlier && !PyErr_Occurred() && !PyDict_SetItem(scan->seen, key, scan->fields)) earlier = scan->fields;
    PyObject *record = earlier == scan->fields ? PyTuple_New(3 + (scan->keep_data ? count : 0)) : NULL;
    if (!record) {
        Py_DECREF(key);
        return PyErr_Occurred() ? -1 : 0;
    }
    PyTuple_SetItem(record, 0, Py_NewRef(scan->name));
    PyTuple_SetItem(record, 1, key);
    PyTuple_SetItem(record, 2, Py_NewRef(scan->fields));
    Py_ssize_t total = key_bytes.size;
    for (int i = 0; i < count; i++) {
        total += data[i].size;
        if (!scan->keep_data) continue;
        int big = data[i].size >= BIG_MEMBER;
        PyObject *bytes = PyBytes_FromStringAndSize(big ? NULL : data[i].at, data[i].size);
        if (!bytes) {
            Py_DECREF(record);
            return -1;
        }
        if (big) scan->copies[scan->copy_count++] = (Copy){PyBytes_AsString(bytes), data[i]};
        PyTuple_SetItem(record, 3 + i, bytes);
    }
    PyObject_GC_UnTrack(record); /* it holds only text and bytes; a window of them would slow the collector */
    PyObject *size = PyLong_FromSsize_t(total);
    int failed = !size || PyList_Append(scan->records, record) || PyList_Append(scan->sizes, size);
    Py_XDECREF(size);
    Py_DECREF(record);
    return failed ? -1 : 1;
}

/* Returns where the first sample that was not taken begins, or NULL after an error. */
static const char *take_samples(Scan *scan, const char *at) {
    Member member;
    char key[LONGEST_NAME], layout[LONGEST_LAYOUT];
    Span data[MOST_MEMBERS];
    if (!next_member(scan, &at, &member)) return at;
    while (scan->copy_count < MOST_BIG) {
        const char *start = at;
        Py_ssize_t key_size = member.key.size, layout_size = 0;
        int count = 0;
        memcpy(key, member.key.at, key_size);
        do { /* a sample is only whole once the next one's first header has been seen */
            if (!member.next || count == MOST_MEMBERS || layout_size + member.field.size >= LONGEST_LAYOUT)
                return start;
            data[count++] = member.data;
            memcpy(layout + layout_size, member.field.at, member.field.size);
            layout_size += member.field.size;
            layout[layout_size++] = '/';
            at = member.next;
            if (!next_member(scan, &at, &member)) return start;
        } while (member.key.size == key_size && memcmp(member.key.at, key, key_size) == 0);
        int done = find_fields(scan, layout, layout_size - 1);
        if (done > 0) done = add_record(scan, (Span){key, key_size}, data, count);
        if (done <= 0) return done ? NULL : start;
    }
    return at;
}

static PyObject *scan_buffer(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    Scan scan = {0};
    if (!PyArg_ParseTuple(args, "y*UppO!O!O!O!", &buffer, &scan.name, &scan.last_dot, &scan.keep_data,
                          &PyDict_Type, &scan.layouts, &PyDict_Type, &scan.seen,
                          &PyList_Type, &scan.records, &PyList_Type, &scan.sizes))
        return NULL;
    const char *start = buffer.buf;
    scan.end = start + buffer.len;
    const char *stop = take_samples(&scan, start);
    if (stop && scan.copy_count) {
        Py_BEGIN_ALLOW_THREADS
        for (int i = 0; i < scan.copy_count; i++)
            memcpy(scan.copies[i].to, scan.copies[i].from.at, scan.copies[i].from.size);
        Py_END_ALLOW_THREADS
    }
    PyObject *used = stop ? PyLong_FromSsize_t(stop - start) : NULL;
    PyBuffer_Release(&buffer);
    return used;
}

static PyMethodDef methods[] = {
    {"scan", scan_buffer, METH_VARARGS,
     "scan(buffer, name, last_dot, keep_data, layouts, seen, records, sizes) -> the number of bytes used"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_tar", "Scans tar samples.", -1, methods};

PyMODINIT_FUNC PyInit__tar(void) { return PyModule_Create(&definition); }
