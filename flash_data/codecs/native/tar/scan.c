/* The hot loop of the tar reader: turns whole, ordinary samples in a buffer or a file into records.
 *
 * It never judges. At anything unusual, damaged or incomplete it stops at the start of that sample, which
 * codecs/tar/samples.py then reads. So whatever it accepts, it must read exactly as that file does.
 * Headers are read and large members copied without the GIL, which is needed only to make the records.
 * Large members may also be left in the file, for `read_extents` to fetch when they are needed.
 * A small sample may become a Packed record, whose key and bytes are only made when they are asked for.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef _WIN32
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <sys/vfs.h>
#endif

enum {
    BLOCK = 512,
    NAME_FIELD = 100, SIZE_AT = 124, CHECKSUM_AT = 148, TYPE_AT = 156, MAGIC_AT = 257,
    PREFIX_AT = 345, PREFIX_FIELD = 155,
    LONGEST_NAME = 4096,
    LONGEST_EXTENSION_HEADER = 65536,
    MOST_MEMBERS = 64,
    LONGEST_LAYOUT = 1024,
    LONGEST_PADDING = 16384,
    BIG_MEMBER = 16384, /* from this size, members are copied without the GIL */
    SMALL_SAMPLE = 4096, /* below this size, copying once more costs less than the objects would */
    MOST_FOUND = 4096,  /* members in one call */
    FIRST_READ = 4096,
    SPARE_ROOM = 128 << 10,
};

typedef struct { const char *at; Py_ssize_t size; } Span;

/* Offsets count from where the scan starts. `data.at` is NULL for what is still in the file. */
typedef struct {
    Span key, field, data;
    int64_t start, data_offset, next;
    char *copy_to;
    uint16_t *packed; /* of a sample's first member, until a record owns it */
    int ends_sample;
} Member;

typedef struct {
    const char *window; /* the bytes from `window_start` to `window_end` */
    int64_t window_start, window_end, end;
    int file, is_part;  /* -1 for a buffer; a part's samples end at `end` */
    int64_t origin, goal, read_size;
    char *room, *room_end; /* for what is read, and for names that are joined */
    Member *members;
    int count; /* of the members of whole samples */

    int last_dot, keep_data, packs;
    PyObject *name, *layouts, *seen, *unchecked, *records, *sizes;
    PyObject *leave, *state; /* NULL, or the type of the (state, offset, size) that stands for a large member */
    PyObject *fields; /* the previous sample's, with its spelling in `layout` */
    char layout[LONGEST_LAYOUT];
    Py_ssize_t layout_size;
} Scan;

/* Reads as the tuple (name, key, fields, data...), and pickles as one. The garbage collector does not count it.
 * `packed` is the number of members, then the offsets in it between which the key and each member lie. */
typedef struct { PyObject_HEAD PyObject *name, *fields; uint16_t *packed; } Packed;
static PyTypeObject *packed_type;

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

static int read_exactly(int file, int64_t offset, int64_t size, char *to) {
#ifndef _WIN32
    while (size) {
        ssize_t got = pread(file, to, (size_t)size, (off_t)offset);
        if (got > 0) to += got, offset += got, size -= got;
        else if (!got || errno != EINTR) break;
    }
#endif
    return !size;
}

/* On a network's file system, whoever came for the members later would wait for a round trip each. */
static int is_on_own_disk(int file) {
#ifdef __linux__
    /* ext4, XFS, Btrfs, ZFS, F2FS, overlayfs, tmpfs */
    static const uint32_t kinds[] = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x794C7630, 0x01021994};
    struct statfs status;
    if (fstatfs(file, &status)) return 0;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if ((uint32_t)status.f_type == kinds[i]) return 1;
#endif
    return 0;
}

/* Has the disk bring a member, and the header after it, into the page cache. */
static void prefetch(const Scan *scan, const Member *member) {
#ifdef __linux__
    posix_fadvise(scan->file, scan->origin + member->data_offset, member->data.size + FIRST_READ, POSIX_FADV_WILLNEED);
#endif
}

static const char *held(const Scan *scan, int64_t offset, int64_t size) {
    int is_held = offset >= scan->window_start && offset + size <= scan->window_end;
    return is_held ? scan->window + (offset - scan->window_start) : NULL;
}

/* These bytes, which stay valid until the scan ends, or NULL. Reads grow for as long as nothing is skipped. */
static const char *fetch(Scan *scan, int64_t offset, int64_t size) {
    if (held(scan, offset, size) || scan->file < 0) return held(scan, offset, size);
    scan->read_size = offset > scan->window_end + BLOCK ? FIRST_READ : 4 * scan->read_size;
    scan->read_size = Py_MAX(FIRST_READ, Py_MIN(scan->read_size, scan->goal + FIRST_READ - offset));
    int64_t wanted = Py_MIN(Py_MAX(size, scan->read_size), Py_MIN(scan->end - offset, scan->room_end - scan->room));
    if (wanted < size || !read_exactly(scan->file, scan->origin + offset, wanted, scan->room)) return NULL;
    scan->window = scan->room, scan->window_start = offset, scan->window_end = offset + wanted;
    scan->room += wanted;
    return scan->window;
}

/* Its `at` is NULL if there is no room to join it. */
static Span header_name(Scan *scan, const char *header) {
    Span name = until_nul(header, NAME_FIELD);
    if (!header[PREFIX_AT] || memcmp(header + MAGIC_AT, "ustar", 6) != 0) return name;
    Span prefix = until_nul(header + PREFIX_AT, PREFIX_FIELD), joined = {scan->room, prefix.size + 1 + name.size};
    if (joined.size > scan->room_end - scan->room) return (Span){NULL, 0};
    memcpy(scan->room, prefix.at, prefix.size);
    scan->room[prefix.size] = '/';
    memcpy(scan->room + prefix.size + 1, name.at, name.size);
    scan->room += joined.size;
    return joined;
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

static Found read_entry(Scan *scan, int64_t at, Member *member) {
    Span name = {NULL, 0};
    const char *header = fetch(scan, at, BLOCK);
    int64_t size;
    *member = (Member){.start = at};
    if (!header || (size = checked_size(header)) < 0) return STOP;
    if (header[TYPE_AT] == 'L' || header[TYPE_AT] == 'x') {
        const char *text = size > LONGEST_EXTENSION_HEADER ? NULL : fetch(scan, at + BLOCK, padded(size) + BLOCK);
        if (!text) return STOP;
        if (header[TYPE_AT] == 'L') name = until_nul(text, size);
        else if (!read_pax((Span){text, size}, &name) || (name.size && memchr(name.at, 0, name.size))) return STOP;
        at += BLOCK + padded(size), header = text + padded(size);
        if ((size = checked_size(header)) < 0) return STOP;
    }
    if (!name.size) name = header_name(scan, header);
    if (!name.at || name.size > LONGEST_NAME) return STOP;
    member->data_offset = member->next = at + BLOCK;
    if (header[TYPE_AT] == '5') return IGNORED;
    if (header[TYPE_AT] != '0' && header[TYPE_AT] != '\0') return STOP;
    member->data.size = (Py_ssize_t)size, member->next += padded(size);
    return split_name(name, scan->last_dot, member);
}

static int same(Span a, Span b) { return a.size == b.size && memcmp(a.at, b.at, a.size) == 0; }

/* Whether only an end marker and its padding are left. */
static int ends_file(Scan *scan, int64_t at) {
    int64_t size = scan->end - at;
    const char *rest = size < 2 * BLOCK || size > LONGEST_PADDING || size % BLOCK ? NULL : fetch(scan, at, size);
    return rest && !rest[0] && !memcmp(rest, rest + 1, size - 1);
}

/* Notes the members of whole samples, up to the first that ends beyond the goal. A sample is only whole once the
 * next one's first header has been seen, or the end. */
static void find_samples(Scan *scan) {
    int64_t at = 0, sample_bytes = 0;
    for (int found = 0; found < MOST_FOUND && at <= scan->end;) {
        Member *member = &scan->members[found];
        int is_end = scan->is_part && at == scan->end;
        Found kind = is_end ? STOP : read_entry(scan, at, member);
        if (kind == STOP && scan->file >= 0 && !scan->is_part && (is_end = ends_file(scan, at))) at = scan->end;
        if (found > scan->count && (is_end || (kind == MEMBER && !same(member->key, member[-1].key)))) {
            member[-1].ends_sample = 1, member[-1].next = at, scan->count = found, sample_bytes = 0;
            if (at >= scan->goal) return;
        }
        if (kind == STOP) return;
        at = member->next;
        if (kind == IGNORED) continue;
        int64_t size = member->data.size;
        if (at > scan->end || found - scan->count == MOST_MEMBERS || (sample_bytes += size) > 1 << 30) return;
        member->data.at = held(scan, member->data_offset, size);
        if (scan->keep_data && size < BIG_MEMBER && !(member->data.at = fetch(scan, member->data_offset, size))) return;
        if (scan->leave && size >= BIG_MEMBER) prefetch(scan, member);
        found++;
    }
}

/* NULL if the sample is not small, or for lack of memory. Each has its own, as any may outlive the others. */
static uint16_t *pack(const Member *members) {
    int count = 0;
    Py_ssize_t size = members->key.size;
    do size += members[count].data.size;
    while (!members[count++].ends_sample);
    uint16_t at = (count + 3) * sizeof at, *packed = size < SMALL_SAMPLE ? malloc(at + size) : NULL;
    if (!packed) return NULL;
    packed[0] = count, packed[1] = at;
    for (int i = 0; i <= count; i++) {
        Span part = i ? members[i - 1].data : members->key;
        memcpy((char *)packed + at, part.at, part.size);
        packed[i + 2] = at += part.size;
    }
    return packed;
}

static PyObject *key_of(Span key) { return PyUnicode_DecodeUTF8(key.at, key.size, "surrogateescape"); }

static Py_ssize_t packed_length(Packed *record) { return 3 + record->packed[0]; }

static PyObject *packed_item(Packed *record, Py_ssize_t at) {
    if (at == 0 || at == 2) return Py_NewRef(at ? record->fields : record->name);
    if (at < 0 || at >= packed_length(record)) return PyErr_SetNone(PyExc_IndexError), NULL;
    const uint16_t *bounds = record->packed + (at == 1 ? 1 : at - 1);
    Span part = {(char *)record->packed + bounds[0], bounds[1] - bounds[0]};
    return at == 1 ? key_of(part) : PyBytes_FromStringAndSize(part.at, part.size);
}

static PyObject *packed_reduce(PyObject *record, PyObject *protocol) {
    return Py_BuildValue("O(N)", &PyTuple_Type, PySequence_Tuple(record));
}

static void packed_free(Packed *record) {
    Py_DECREF(record->name);
    Py_DECREF(record->fields);
    free(record->packed);
    PyObject_Free(record);
    Py_DECREF(packed_type);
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

static PyObject *value_of(const Scan *scan, Member *member) {
    Span data = member->data;
    if (data.size < BIG_MEMBER) return PyBytes_FromStringAndSize(data.at, data.size);
    long long offset = scan->origin + member->data_offset;
    if (scan->leave) {
        PyObject *extent = PyObject_CallFunction(scan->leave, "((OLn))", scan->state, offset, data.size);
        if (extent) PyObject_GC_UnTrack(extent); /* as its record is */
        return extent;
    }
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, data.size);
    if (bytes) member->copy_to = PyBytes_AsString(bytes);
    return bytes;
}

/* 0: the key has had other fields. -1: error. While there is one layout that cannot be, so keys are only listed. */
static int note_key(Scan *scan, Span spelt) {
    if (PyDict_Size(scan->layouts) == 1) {
        Py_ssize_t size = PyByteArray_Size(scan->unchecked);
        if (PyByteArray_Resize(scan->unchecked, size + spelt.size + 1)) return -1;
        char *to = memcpy(PyByteArray_AsString(scan->unchecked) + size, spelt.at, spelt.size);
        to[spelt.size] = '\0';
        return 1;
    }
    PyObject *key = key_of(spelt);
    if (!key) return -1;
    PyObject *earlier = PyDict_GetItemWithError(scan->seen, key);
    if (!earlier && !PyErr_Occurred() && !PyDict_SetItem(scan->seen, key, scan->fields)) earlier = scan->fields;
    Py_DECREF(key);
    return earlier ? earlier == scan->fields : -1;
}

static PyObject *record_of(Scan *scan, Member *members, int count) {
    if (members->packed) {
        Packed *record = PyObject_New(Packed, packed_type);
        if (!record) return NULL;
        record->name = Py_NewRef(scan->name), record->fields = Py_NewRef(scan->fields);
        record->packed = members->packed, members->packed = NULL;
        return (PyObject *)record;
    }
    PyObject *record = PyTuple_New(3 + count);
    if (!record) return NULL;
    PyObject_GC_UnTrack(record); /* it can be in no cycle; a window of them would slow the collector */
    PyTuple_SetItem(record, 0, Py_NewRef(scan->name));
    PyTuple_SetItem(record, 2, Py_NewRef(scan->fields));
    for (int i = 0; record && i <= count; i++) {
        PyObject *value = i ? value_of(scan, members + i - 1) : key_of(members->key);
        if (value) PyTuple_SetItem(record, i ? 2 + i : 1, value);
        else Py_CLEAR(record);
    }
    return record;
}

/* Appends (name, key, fields, data...) and its size. -1: error. */
static int add_record(Scan *scan, Member *members, int count) {
    PyObject *record = record_of(scan, members, scan->keep_data ? count : 0);
    if (!record) return -1;
    Py_ssize_t total = members->key.size;
    for (int i = 0; i < count; i++) total += members[i].data.size;
    static PyObject *shared[SMALL_SAMPLE]; /* or each small record would need an object for its size */
    if (total < SMALL_SAMPLE && !shared[total]) shared[total] = PyLong_FromSsize_t(total);
    PyObject *size = total < SMALL_SAMPLE ? Py_XNewRef(shared[total]) : PyLong_FromSsize_t(total);
    int failed = !size || PyList_Append(scan->records, record) || PyList_Append(scan->sizes, size);
    Py_XDECREF(size);
    Py_DECREF(record);
    return failed ? -1 : 1;
}

/* Makes the records of the samples that were found. Gives how many members they took, or -1 after an error. */
static int take_samples(Scan *scan) {
    char layout[LONGEST_LAYOUT];
    for (int first = 0, end = 0; first < scan->count; first = end) {
        Py_ssize_t size = 0;
        do {
            Span field = scan->members[end].field;
            if (size + field.size >= LONGEST_LAYOUT) return first;
            memcpy(layout + size, field.at, field.size);
            size += field.size;
            layout[size++] = '/';
        } while (!scan->members[end++].ends_sample);
        int done = find_fields(scan, layout, size - 1);
        if (done > 0) done = note_key(scan, scan->members[first].key);
        if (done > 0) done = add_record(scan, scan->members + first, end - first);
        if (done <= 0) return done ? -1 : first;
    }
    return scan->count;
}

static int copy_big_members(const Scan *scan, int count) {
    for (const Member *member = scan->members; member < scan->members + count; member++) {
        if (!member->copy_to) continue;
        if (member->data.at) memcpy(member->copy_to, member->data.at, member->data.size);
        else if (!read_exactly(scan->file, scan->origin + member->data_offset, member->data.size, member->copy_to)) return 0;
    }
    return 1;
}

/* A file, and the state that it must be in. With a size of -1, any will do. */
typedef struct { const char *path; long long size, modified; } Wanted;

static int open_file(const Wanted *wanted) {
#ifdef _WIN32
    return -1;
#else
    return open(wanted->path, O_RDONLY | O_CLOEXEC);
#endif
}

/* Gives whether the file is still as wanted, which then holds for all that was read. */
static int close_file(int file, const Wanted *wanted) {
#ifdef _WIN32
    return 0;
#else
    struct stat status;
    int failed = fstat(file, &status);
    close(file);
#ifdef __APPLE__
    struct timespec time = status.st_mtimespec;
#else
    struct timespec time = status.st_mtim;
#endif
    if (wanted->size < 0) return 1;
    return !failed && status.st_size == wanted->size && time.tv_sec * 1000000000LL + time.tv_nsec == wanted->modified;
#endif
}

static PyObject *run(Scan *scan, const Wanted *wanted) {
    size_t room = SPARE_ROOM + (wanted ? (size_t)scan->goal : 0);
    Py_ssize_t before = PyList_Size(scan->records);
    if (!(scan->members = malloc(MOST_FOUND * sizeof(Member) + room))) return PyErr_NoMemory();
    scan->room = (char *)(scan->members + MOST_FOUND), scan->room_end = scan->room + room;
    int is_sound = 1, has_big = 0;
    Py_BEGIN_ALLOW_THREADS
    scan->file = wanted ? open_file(wanted) : -1;
    if (scan->leave && !is_on_own_disk(scan->file)) scan->leave = NULL;
    find_samples(scan);
    for (Member *member = scan->members; member < scan->members + scan->count; member++) {
        has_big |= scan->keep_data && !scan->leave && member->data.size >= BIG_MEMBER;
        if (scan->keep_data && scan->packs && (member == scan->members || member[-1].ends_sample))
            member->packed = pack(member);
    }
    if (!has_big && scan->file >= 0) is_sound = close_file(scan->file, wanted);
    Py_END_ALLOW_THREADS
    int taken = take_samples(scan);
    if (has_big) {
        Py_BEGIN_ALLOW_THREADS
        is_sound = copy_big_members(scan, taken);
        if (scan->file >= 0) is_sound &= close_file(scan->file, wanted);
        Py_END_ALLOW_THREADS
    }
    int64_t used = taken > 0 && is_sound ? scan->members[taken - 1].next : 0;
    for (int at = Py_MAX(taken, 0); at < scan->count; at++) free(scan->members[at].packed);
    free(scan->members);
    if (taken < 0) return NULL;
    if (!is_sound && (PyList_SetSlice(scan->records, before, PY_SSIZE_T_MAX, NULL) ||
                      PyList_SetSlice(scan->sizes, before, PY_SSIZE_T_MAX, NULL)))
        return NULL;
    return PyLong_FromLongLong(used);
}

static PyObject *scan_any(PyObject *module, PyObject *args) {
    PyObject *source, *used;
    Scan scan = {0};
    long long goal, start, end;
    if (!PyArg_ParseTuple(args, "OLUpppO!O!YO!O!", &source, &goal, &scan.name, &scan.last_dot, &scan.keep_data,
                          &scan.packs, &PyDict_Type, &scan.layouts, &PyDict_Type, &scan.seen, &scan.unchecked,
                          &PyList_Type, &scan.records, &PyList_Type, &scan.sizes))
        return NULL;
    scan.goal = Py_MAX(1, Py_MIN(goal, 1 << 26));
    if (PyTuple_Check(source)) {
        Wanted wanted;
        if (!PyArg_ParseTuple(source, "(yLL)LpOL", &wanted.path, &wanted.size, &wanted.modified, &end, &scan.is_part,
                              &scan.leave, &start))
            return NULL;
        if (scan.leave == Py_None) scan.leave = NULL;
        scan.state = PyTuple_GetItem(source, 0);
        scan.origin = start, scan.end = end - start;
        return run(&scan, &wanted);
    }
    Py_buffer buffer;
    if (PyObject_GetBuffer(source, &buffer, PyBUF_SIMPLE)) return NULL;
    scan.window = buffer.buf, scan.end = scan.window_end = buffer.len;
    used = run(&scan, NULL);
    PyBuffer_Release(&buffer);
    return used;
}

typedef struct { Wanted file; long long offset, size; char *to; } Extent;

static int read_extent(const Extent *extent) {
    int file = open_file(&extent->file);
    if (file < 0) return 0;
    int is_whole = read_exactly(file, extent->offset, extent->size, extent->to);
    return close_file(file, &extent->file) && is_whole;
}

/* Notes an extent, and gives the bytes that it will be read into. */
static PyObject *room_for(PyObject *given, Extent *extent) {
    Wanted *file = &extent->file;
    if (!PyArg_ParseTuple(given, "(yLL)LL", &file->path, &file->size, &file->modified, &extent->offset, &extent->size))
        return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)extent->size);
    if (bytes) extent->to = PyBytes_AsString(bytes);
    return bytes;
}

static PyObject *read_extents(PyObject *module, PyObject *given) {
    Py_ssize_t count = PyTuple_Size(given), done = 0;
    if (count < 0) return NULL;
    Extent *extents = PyMem_Calloc(count, sizeof(Extent));
    PyObject *result = extents ? PyList_New(count) : PyErr_NoMemory();
    for (Py_ssize_t at = 0; result && at < count; at++) {
        PyObject *bytes = room_for(PyTuple_GetItem(given, at), extents + at);
        if (bytes) PyList_SetItem(result, at, bytes);
        else Py_CLEAR(result);
    }
    Py_BEGIN_ALLOW_THREADS
    while (result && done < count && read_extent(extents + done)) done++;
    Py_END_ALLOW_THREADS
    PyMem_Free(extents);
    if (result && PyList_SetSlice(result, done, count, NULL)) Py_CLEAR(result);
    return result;
}

static PyObject *column(PyObject *module, PyObject *args) {
    PyObject *records;
    Py_ssize_t at;
    if (!PyArg_ParseTuple(args, "O!n", &PyList_Type, &records, &at)) return NULL;
    Py_ssize_t count = PyList_Size(records);
    PyObject *values = PyList_New(count);
    for (Py_ssize_t i = 0; values && i < count; i++) {
        /* Shuffled records lie all over memory, so the wait for each begins some turns ahead. */
        Packed *later = (Packed *)PyList_GetItem(records, Py_MIN(i + 4, count - 1));
        if (later && at && at != 2 && Py_TYPE((PyObject *)later) == packed_type) {
            int end = at == 1 || at >= packed_length(later) ? 1 : later->packed[at];
            for (int byte = end == 1 ? 0 : later->packed[at - 1]; byte < end; byte += 64)
                __builtin_prefetch((char *)later->packed + byte);
        }
        PyObject *value = later ? PySequence_GetItem(PyList_GetItem(records, i), at) : NULL;
        if (value) PyList_SetItem(values, i, value);
        else Py_CLEAR(values);
    }
    return values;
}

static PyMethodDef packed_methods[] = {{"__reduce_ex__", packed_reduce, METH_O, NULL}, {NULL, NULL, 0, NULL}};
static PyType_Slot packed_slots[] = {
    {Py_sq_length, packed_length}, {Py_sq_item, packed_item}, {Py_tp_dealloc, packed_free},
    {Py_tp_methods, packed_methods}, {0, NULL},
};
static PyType_Spec packed_spec = {"_tar.Packed", sizeof(Packed), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION, packed_slots};

static PyMethodDef methods[] = {
    {"column", column, METH_VARARGS, "See _tar.pyi."},
    {"read_extents", read_extents, METH_O, "See _tar.pyi."},
    {"scan", scan_any, METH_VARARGS, "See _tar.pyi."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_tar", "Scans tar samples.", -1, methods};

PyMODINIT_FUNC PyInit__tar(void) {
    packed_type = (PyTypeObject *)PyType_FromSpec(&packed_spec);
    PyObject *module = packed_type ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddType(module, packed_type)) Py_CLEAR(module);
    return module;
}
