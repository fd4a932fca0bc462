// The warm launch: reads the arguments, finds the variant that such arguments got before, and calls it.
// Whatever it has not seen, or does not understand, goes to Python, which alone decides and reports.
// CPython's ABI is declared here, so that building needs no Python headers.
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct Object { ptrdiff_t references; struct Object *type; } Object;
typedef struct { Object head; ptrdiff_t size; } Sized;

extern Object _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
extern Object PyLong_Type, PyFloat_Type, PyTuple_Type, PyList_Type, PyDict_Type;
ptrdiff_t PySequence_Size(Object *);
Object *PySequence_GetItem(Object *, ptrdiff_t), *PyTuple_New(ptrdiff_t), *PyTuple_GetItem(Object *, ptrdiff_t), *PyList_GetItem(Object *, ptrdiff_t);
Object *PyDict_GetItem(Object *, Object *), *PyDict_Copy(Object *), *PyObject_GetAttr(Object *, Object *);
Object *PyBytes_FromStringAndSize(const char *, ptrdiff_t), *PyObject_CallFunctionObjArgs(Object *, ...);
Object *PyObject_CallMethod(Object *, const char *, const char *, ...), *PyCFunction_NewEx(void *, Object *, Object *);
int PyTuple_SetItem(Object *, ptrdiff_t, Object *), PyDict_SetItem(Object *, Object *, Object *);
int PyContextVar_Get(Object *, Object *, Object **), PyCallable_Check(Object *);
long long PyLong_AsLongLongAndOverflow(Object *, int *);
double PyFloat_AsDouble(Object *);
char *PyBytes_AsString(Object *);
void Py_IncRef(Object *), Py_DecRef(Object *), PyErr_Clear(void), PyErr_SetObject(Object *, Object *);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);

typedef struct {  // NumPy's PyArrayObject
    Object head;
    char *data;
    int rank;
    ptrdiff_t *shape, *strides;
    Object *base, *dtype;
    int flags;
} NumpyArray;

typedef struct {  // DLPack's DLTensor
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DlTensor;

// Python fills these in; see native.py.
struct {
    Object *recorder, *chosen_target, *ndarray, *tensor, *parameter;
    int (*describe_tensor)(Object *, DlTensor *);
    Object *descriptor, *descriptor_fields[5];  // Triton's class; base, shape, strides, padding and block_shape
    Object *is_negated;  // torch's method; DLPack leaves that flag out
} shared;

enum { MAX_PARAMETERS = 128, MAX_CLASSES = 256, MAX_TARGET_NAME = 64 };
enum { ALIGNED_AND_WRITEABLE = 0x500 };
enum { CONSTANT = 'c', DECLARED = 'd' };

typedef struct {
    Object *memo, *miss, *bound;
    int64_t count;
    struct { Object *name, *fallback; int64_t mode; } parameters[];
} Signature;

typedef struct {
    int (*run)(void *context, const int64_t *slots, const int32_t *grid);
    void *context;
    Object *compiled;
    int64_t slot_count, guard_count;
    int64_t words[];  // each slot's place among the arguments, and then each guard's holder, name and value
} Entry;

typedef struct { uint64_t kind, detail; } Class;  // arguments of one class get one variant
static const Class UNKNOWN = {0, 0};

static Class class_of_constant(Object *x) {
    int overflow = 0;
    if (x->type == &PyLong_Type) {
        long long value = PyLong_AsLongLongAndOverflow(x, &overflow);
        return overflow ? UNKNOWN : (Class){'i', value};
    }
    if (x->type != &PyFloat_Type) return (Class){'o', (uintptr_t)x};
    union { double value; uint64_t bits; } number = {PyFloat_AsDouble(x)};
    return (Class){'f', number.bits};
}

static Class class_of_argument(Object *x, int is_declared, int64_t *slot) {
    if (x->type == shared.tensor || x->type == shared.parameter) {
        DlTensor tensor;
        if (shared.describe_tensor(x, &tensor)) return PyErr_Clear(), UNKNOWN;
        Object *is_negated = PyObject_CallFunctionObjArgs(shared.is_negated, x, NULL);
        Py_DecRef(is_negated);
        if (is_negated != &_Py_FalseStruct) return PyErr_Clear(), UNKNOWN;
        uint64_t span = 1, is_empty = 0;
        for (int axis = 0; axis < tensor.rank; axis++) {
            span += (tensor.shape[axis] - 1) * tensor.strides[axis];
            is_empty |= !tensor.shape[axis];
        }
        *slot = (int64_t)tensor.data + tensor.byte_offset;
        if (!is_empty && (uint64_t)*slot < 1 << 22) return UNKNOWN; /* only an offset: its storage was freed */
        uint64_t traits = (*slot % 16 == 0) << 8 | (!is_empty && span >> 31) << 9 | tensor.code << 16 | (uint64_t)tensor.bits << 24;
        return (Class){'t' | traits, (uint64_t)tensor.device_type << 32 | (uint32_t)tensor.device_id};
    }
    if (x->type == shared.ndarray) {
        NumpyArray *array = (NumpyArray *)x;
        uint64_t bytes = 0;
        for (int axis = 0; axis < array->rank; axis++)
            bytes += array->shape[axis] ? (array->shape[axis] - 1) * llabs(array->strides[axis]) : 0;
        *slot = (int64_t)array->data;
        uint64_t traits = (*slot % 16 == 0) << 8 | (array->flags & ALIGNED_AND_WRITEABLE) << 8;
        return bytes >= INT32_MAX ? UNKNOWN : (Class){'n' | traits, (uintptr_t)array->dtype};
    }
    if (x == &_Py_TrueStruct || x == &_Py_FalseStruct) return *slot = x == &_Py_TrueStruct, (Class){'b', 0};
    Class constant = class_of_constant(x);
    *slot = constant.detail;
    if (constant.kind == 'f') return (Class){'F', 0};
    if (constant.kind != 'i') return x == &_Py_NoneStruct ? constant : UNKNOWN;
    uint64_t width = 63 - __builtin_clrsbll(*slot);
    uint64_t range = is_declared ? width << 1 | (*slot < 0) : width > 31;
    return (Class){'I' | (*slot == 1) << 8 | (*slot % 16 == 0) << 9, range};
}

static int guards_hold(const Entry *entry) {
    Object *const *guard = (Object *const *)(entry->words + entry->slot_count);
    for (int64_t k = 0; k < entry->guard_count; k++, guard += 3) {
        int is_dict = guard[0]->type == &PyDict_Type;
        Object *now = is_dict ? PyDict_GetItem(guard[0], guard[1]) : PyObject_GetAttr(guard[0], guard[1]);
        if (!is_dict) now ? Py_DecRef(now) : PyErr_Clear();
        if (now != guard[2]) return 0;
    }
    return 1;
}

static int read_extents(Object *grid, int32_t extents[3]) {
    if (grid->type != &PyTuple_Type && grid->type != &PyList_Type) return 0;
    ptrdiff_t rank = ((Sized *)grid)->size;
    for (int axis = 0; axis < rank && axis < 3; axis++) {
        Class extent = class_of_constant((grid->type == &PyTuple_Type ? PyTuple_GetItem : PyList_GetItem)(grid, axis));
        if (extent.kind != 'i' || extent.detail > INT32_MAX) return 0;
        extents[axis] = extent.detail;
    }
    return rank >= 1 && rank <= 3 && (double)extents[0] * extents[1] * extents[2] < 0x1p62;
}

// Returns 1 for a sound grid, 0 for one that Python must look at, and -1 if the grid function raised.
static int read_grid(const Signature *signature, Object *grid, Object **values, int32_t extents[3]) {
    if (!PyCallable_Check(grid)) return read_extents(grid, extents);
    Object *named = PyDict_Copy(signature->bound);
    if (!named) return -1;
    for (int k = 0; k < signature->count; k++) PyDict_SetItem(named, signature->parameters[k].name, values[k]);
    Object *result = PyObject_CallFunctionObjArgs(grid, named, NULL);
    int status = result ? read_extents(result, extents) : -1;
    Py_DecRef(named), Py_DecRef(result);
    return status;
}

static Object *context_value(Object *variable) {
    Object *value = NULL;
    PyContextVar_Get(variable, NULL, &value);
    Py_DecRef(value);  // the context keeps it alive
    return value;
}

typedef struct {
    Class classes[MAX_CLASSES + MAX_TARGET_NAME / sizeof(Class)];
    int64_t slots[MAX_CLASSES];  // of the run-time arguments, with tuples flattened
    int class_count, slot_count;
} Reading;

static int read_argument(Reading *reading, Object *x, int mode);

static int read_list(Reading *reading, Object *list, int mode) {
    ptrdiff_t size = PySequence_Size(list);
    int is_read = size >= 0 && reading->class_count < MAX_CLASSES;
    if (is_read) reading->classes[reading->class_count++] = (Class){'[', size};
    for (ptrdiff_t k = 0; is_read && k < size; k++) {
        Object *item = PySequence_GetItem(list, k);
        is_read = item && item->type == &PyLong_Type && read_argument(reading, item, mode);
        Py_DecRef(item);
    }
    return is_read;
}

static int read_descriptor(Reading *reading, Object *x, int mode) {
    int is_read = 1;
    for (int k = 0; is_read && k < 5; k++) {
        Object *field = PyObject_GetAttr(x, shared.descriptor_fields[k]);
        is_read = field && (k % 3 ? read_list : read_argument)(reading, field, k < 3 ? mode : CONSTANT);
        Py_DecRef(field);
    }
    if (is_read) reading->slot_count++;  // the padding takes a place, like any argument
    return is_read || (PyErr_Clear(), 0);
}

static int read_argument(Reading *reading, Object *x, int mode) {
    if (reading->class_count == MAX_CLASSES) return 0;
    Class *class = &reading->classes[reading->class_count++];
    if (x->type == &PyTuple_Type) {
        *class = (Class){'(', ((Sized *)x)->size};
        for (ptrdiff_t k = 0; k < ((Sized *)x)->size; k++)
            if (!read_argument(reading, PyTuple_GetItem(x, k), mode)) return 0;
    } else if (mode == CONSTANT) {
        *class = class_of_constant(x);
    } else if (x->type == shared.descriptor) {
        *class = (Class){'D', 0};
        return read_descriptor(reading, x, mode);
    } else {
        *class = class_of_argument(x, mode == DECLARED, &reading->slots[reading->slot_count++]);
    }
    return class->kind != 0;
}

// The memo's key for this call, with each parameter's value; NULL if there can be none.
static Object *key_of(const Signature *signature, Object *const *args, ptrdiff_t given, Object *names,
                      Object **values, Reading *reading) {
    int count = signature->count, guess = given;
    if (given > count || context_value(shared.recorder) != &_Py_NoneStruct) return NULL;
    reading->classes[0] = (Class){given, (uintptr_t)context_value(shared.chosen_target)};
    reading->class_count = 1, reading->slot_count = 0;
    for (int k = 0; k < count; k++) values[k] = k < given ? args[k] : NULL;
    for (ptrdiff_t k = 0; names && k < ((Sized *)names)->size; k++) {
        Object *name = PyTuple_GetItem(names, k);
        if (guess >= count || signature->parameters[guess].name != name)
            for (guess = 0; guess < count && signature->parameters[guess].name != name;) guess++;
        if (guess == count) {  // an option
            if (!read_argument(reading, name, CONSTANT) || !read_argument(reading, args[given + k], CONSTANT)) return NULL;
        } else if (values[guess]) {
            return NULL;
        } else {
            values[guess++] = args[given + k];
        }
    }
    for (int k = 0; k < count; k++) {
        if (!values[k]) values[k] = signature->parameters[k].fallback;
        if (!values[k] || !read_argument(reading, values[k], signature->parameters[k].mode)) return NULL;
    }
    const char *target = getenv("TILEWRIGHT_TARGET");
    size_t length = target ? strlen(target) : 0;
    if (length > MAX_TARGET_NAME) return NULL;
    if (length) memcpy(reading->classes + reading->class_count, target, length);
    return PyBytes_FromStringAndSize((char *)reading->classes, reading->class_count * sizeof(Class) + length);
}

static Object *run_entry(const Entry *entry, const Reading *reading, const int32_t extents[3]) {
    int64_t slots[MAX_CLASSES];
    for (int k = 0; k < entry->slot_count; k++) slots[k] = reading->slots[entry->words[k]];
    int status = 0;
    if (extents[0] && extents[1] && extents[2]) {
        void *thread = PyEval_SaveThread();
        status = entry->run(entry->context, slots, extents);
        PyEval_RestoreThread(thread);
    }
    if (!status) return Py_IncRef(entry->compiled), entry->compiled;
    Object *error = PyObject_CallMethod(entry->compiled, "failure", "i", status);
    if (error) PyErr_SetObject(error->type, error), Py_DecRef(error);
    return NULL;
}

static Object *ask_python(const Signature *signature, Object *key, Object *const *args, ptrdiff_t count, Object *names) {
    count += names ? ((Sized *)names)->size : 0;
    Object *all = PyTuple_New(count), *none = &_Py_NoneStruct;
    if (!all) return NULL;
    for (ptrdiff_t k = 0; k < count; k++) Py_IncRef(args[k]), PyTuple_SetItem(all, k, args[k]);
    Object *result = PyObject_CallFunctionObjArgs(signature->miss, key ? key : none, all, names ? names : none, NULL);
    Py_DecRef(all);
    return result;
}

// `state` and each entry of the memo are tuples: a packed struct, and then the objects that it points to.
static Object *launch(Object *state, Object *const *args, ptrdiff_t count, Object *names) {
    const Signature *signature = (Signature *)PyBytes_AsString(PyTuple_GetItem(state, 0));
    Object *values[MAX_PARAMETERS], *result = NULL;
    Reading reading;
    int32_t extents[3] = {1, 1, 1};
    Object *key = key_of(signature, args + 1, count - 1, names, values, &reading);
    Object *known = key ? PyDict_GetItem(signature->memo, key) : NULL;
    Py_IncRef(known);  // another thread may clear the memo while this one runs
    const Entry *entry = known ? (Entry *)PyBytes_AsString(PyTuple_GetItem(known, 0)) : NULL;
    int status = entry && guards_hold(entry) ? read_grid(signature, args[0], values, extents) : 0;
    if (status >= 0) result = status ? run_entry(entry, &reading, extents) : ask_python(signature, key, args, count, names);
    Py_DecRef(known), Py_DecRef(key);
    return result;
}

// All of a tensor but its address, as bytes; None for anything else.
static Object *layout_key(Object *unused, Object *x) {
    DlTensor tensor;
    int is_tensor = x->type == shared.tensor || x->type == shared.parameter;
    if (!is_tensor || shared.describe_tensor(x, &tensor)) return PyErr_Clear(), Py_IncRef(&_Py_NoneStruct), &_Py_NoneStruct;
    int64_t words[4 + 2 * tensor.rank];
    words[0] = tensor.device_type, words[1] = tensor.device_id, words[2] = tensor.code, words[3] = tensor.bits;
    for (int axis = 0; axis < tensor.rank; axis++)
        words[4 + 2 * axis] = tensor.shape[axis], words[5 + 2 * axis] = tensor.strides[axis];
    return PyBytes_FromStringAndSize((char *)words, sizeof words);
}

typedef struct { const char *name; void *function; int flags; const char *doc; } Method;
enum { ONE_ARGUMENT = 0x8, FASTCALL_WITH_KEYWORDS = 0x82 };

Object *new_launcher(Object *state) {
    static Method method = {"launch", launch, FASTCALL_WITH_KEYWORDS, NULL};
    return PyCFunction_NewEx(&method, state, NULL);
}

Object *new_layout_key(void) {
    static Method method = {"layout_key", layout_key, ONE_ARGUMENT, NULL};
    return PyCFunction_NewEx(&method, NULL, NULL);
}
