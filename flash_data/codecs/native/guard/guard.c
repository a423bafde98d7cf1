/* Keeps a mapped file that is cut short from killing the process.
 *
 * Reading past a mapped file's end raises SIGBUS. For addresses that io/mapping.py has registered, the
 * handler puts a page of zeros there and counts the fault, and Python then refuses whatever was read.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_RANGES = 65536 };

static struct { _Atomic uintptr_t start, end; } ranges[MOST_RANGES];
static atomic_int used;
static atomic_long faults;
static uintptr_t page_size;
static struct sigaction earlier;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    uintptr_t address = (uintptr_t)info->si_addr;
    for (int i = 0; i < used; i++) {
        if (address < ranges[i].start || address >= ranges[i].end) continue;
        faults++;
        void *page = (void *)(address & ~(page_size - 1));
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (mmap(page, page_size, PROT_READ | PROT_WRITE, flags, -1, 0) == page) return;
    }
    sigaction(SIGBUS, &earlier, NULL); /* not ours: the access is repeated, and meets the earlier handler */
    if (info->si_code <= 0) raise(SIGBUS);
}

static PyObject *watch(PyObject *module, PyObject *args) {
    unsigned long long start, length;
    if (!PyArg_ParseTuple(args, "KK", &start, &length)) return NULL;
    struct sigaction now, ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, NULL, &now);
    if (now.sa_sigaction != on_bus_error) sigaction(SIGBUS, &ours, &earlier);
    page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
    int slot = 0;
    while (slot < used && ranges[slot].end) slot++;
    if (slot == MOST_RANGES) return PyLong_FromLong(-1);
    ranges[slot].start = (uintptr_t)start;
    ranges[slot].end = (uintptr_t)(start + length);
    if (slot == used) used++;
    return PyLong_FromLong(slot);
}

static PyObject *forget(PyObject *module, PyObject *argument) {
    long slot = PyLong_AsLong(argument);
    if (slot >= 0 && slot < MOST_RANGES) ranges[slot].end = 0;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *count_faults(PyObject *module, PyObject *unused) { return PyLong_FromLong(faults); }

static PyMethodDef methods[] = {
    {"watch", watch, METH_VARARGS, "watch(address, length) -> the slot to forget it by"},
    {"forget", forget, METH_O, "forget(slot)"},
    {"faults", count_faults, METH_NOARGS, "faults() -> how many pages were replaced by zeros"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_guard", "Guards mapped files.", -1, methods};

PyMODINIT_FUNC PyInit__guard(void) { return PyModule_Create(&definition); }
