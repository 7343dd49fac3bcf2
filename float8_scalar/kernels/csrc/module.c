/* The Python entry points. They take addresses and sizes as integers, so that one build serves
 * every torch; kernels/cpu/ checks the tensors behind them. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stddef.h>
#include <sys/mman.h>

#include "kernels.h"

#define INTERFACE 6 /* kernels/cpu/extension.py refuses a build with another number */
#define ADDRESS(value) ((void *)(intptr_t)(value))

static const char *const INSTRUCTION_NAMES[] = {"portable", "avx2", "avx512", "bf16", "amx"};
static Instructions best = PORTABLE, instructions = PORTABLE;

static const Runs *runs(void) {
#if defined(__x86_64__)
    if (instructions != PORTABLE) return &avx2_runs;
#endif
    return &portable_runs;
}

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_Format(PyExc_ValueError, "float8 CPU kernel: %s", message);
    return condition;
}

static bool read_integers(PyObject *const *args, Py_ssize_t given, int64_t *out, Py_ssize_t count) {
    if (!require(given == count, "wrong number of arguments")) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        out[i] = PyLong_AsLongLong(args[i]);
        if (out[i] == -1 && PyErr_Occurred()) return false;
        if (!require(out[i] >= 0, "an argument is negative")) return false;
    }
    return true;
}

static bool check_axis(Axis axis) {
    return require(axis.size > 0 && axis.offset < axis.block,
                   "sizes and blocks must be positive, and an offset below its block");
}

static bool check_memory(bool present) {
    return require(present, "a tensor has no memory; its storage may have been freed");
}

/* Faulting in a fresh result 4 KiB at a time takes longer than computing it. NumPy gives the
 * same advice for its large arrays. */
static void prefer_huge_pages(int64_t address, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    int64_t page = 1 << 21, start = CEIL_DIV(address, page) * page, end = (address + bytes) / page * page;
    if (end > start) madvise(ADDRESS(start), end - start, MADV_HUGEPAGE);
#endif
}

enum { AMAX, QUANTIZE, DEQUANTIZE, CAST_COUNT };

typedef struct {
    int64_t kind, source, result, scale, dtype, format, rule, threads, batch, batch_stride, row_stride;
    Axis rows, columns;
} CastArguments;

static PyObject *cast(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    static void (*const kernels[CAST_COUNT])(const Cast *) = {cast_amax, cast_quantize, cast_dequantize};
    CastArguments a;
    if (!read_integers(args, count, (int64_t *)&a, sizeof a / sizeof(int64_t)) ||
        !require(a.kind < CAST_COUNT && a.dtype < DTYPE_COUNT && a.format < FORMAT_COUNT &&
                     a.rule < RULE_COUNT, "unknown cast, dtype, format or rule") ||
        !check_axis(a.rows) || !check_axis(a.columns) ||
        !require(a.kind == DEQUANTIZE || !(a.rows.offset || a.columns.offset),
                 "only dequantizing takes offsets") ||
        !check_memory(a.source && a.scale && (a.result || a.kind == AMAX)))
        return NULL;
    Cast c = {runs(), ADDRESS(a.source), ADDRESS(a.result), ADDRESS(a.scale), a.dtype,
              &formats[a.format], a.rule, (int)a.threads, a.batch, a.batch_stride, a.row_stride,
              a.rows, a.columns};
    Py_BEGIN_ALLOW_THREADS
    int64_t width = a.kind == AMAX ? 0 : a.kind == QUANTIZE ? 1 : size_of(c.dtype);
    prefer_huge_pages(a.result, a.batch * a.rows.size * a.columns.size * width);
    kernels[a.kind](&c);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* With no bias, its dtype is DTYPE_COUNT. */
typedef struct {
    int64_t out, x, bias, w, scale, x_scale, x_scale_stride_m, x_scale_stride_k, threads, instructions,
        out_dtype, x_dtype, bias_dtype, m;
    Axis k, n;
    int64_t format, w_stride_k, w_stride_n, scale_stride_k, scale_stride_n;
} ProductArguments;

static bool suits_avx512(const ProductArguments *a) {
    bool whole_runs = a->k.block >= a->k.size + a->k.offset || (a->k.block % 64 == 0 && a->k.offset % 64 == 0);
    return whole_runs && a->w_stride_k == 1 && !formats[a->format].unsigned_zero;
}

static bool suits_bf16(const ProductArguments *a) {
    bool whole_steps = !a->k.offset && (a->k.block >= a->k.size || a->k.block % 32 == 0);
    return whole_steps && a->w_stride_k == 1 && !formats[a->format].unsigned_zero && a->x_dtype == BFLOAT16;
}

static PyObject *product(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    ProductArguments a;
    if (!read_integers(args, count, (int64_t *)&a, sizeof a / sizeof(int64_t)) ||
        !require(a.instructions != PORTABLE && a.instructions <= best, "the processor lacks these instructions") ||
        !require(a.out_dtype < DTYPE_COUNT && a.x_dtype < DTYPE_COUNT && a.bias_dtype <= DTYPE_COUNT &&
                     a.format < FORMAT_COUNT, "unknown dtype or format") ||
        !require(a.m > 0 && (a.m <= PRODUCT_MAX_ROWS || a.instructions >= WITH_BF16), "too many or too few rows") ||
        !require(a.w_stride_k == 1 || a.w_stride_n == 1, "one stride of the weights must be 1") ||
        !check_axis(a.k) || !check_axis(a.n) ||
        !require(a.instructions != WITH_AVX512 || suits_avx512(&a), "AVX-512 cannot take these weights") ||
        !require(a.instructions >= WITH_BF16 ? suits_bf16(&a) : !a.x_scale, "these operands need other instructions") ||
        !check_memory(a.out && a.x && a.w && a.scale && (a.bias || a.bias_dtype == DTYPE_COUNT)))
        return NULL;
#if defined(__x86_64__)
    Product p = {ADDRESS(a.x), ADDRESS(a.bias), ADDRESS(a.w), ADDRESS(a.scale), ADDRESS(a.out),
                 a.x_dtype, a.bias_dtype, a.out_dtype, &formats[a.format], (int)a.threads, a.m,
                 a.w_stride_k, a.w_stride_n, a.scale_stride_k, a.scale_stride_n, a.k, a.n,
                 ADDRESS(a.x_scale), a.x_scale_stride_m, a.x_scale_stride_k};
    bool done;
    Py_BEGIN_ALLOW_THREADS
#if HAS_BF16_KERNELS
    if (a.instructions >= WITH_BF16)
        done = bf16_product(&p, a.instructions == WITH_AMX);
    else
#endif
        done = a.instructions == WITH_AVX512 ? avx512_product(&p) : avx2_product(&p);
    Py_END_ALLOW_THREADS
    if (!done) return PyErr_NoMemory();
#endif
    Py_RETURN_NONE;
}

static PyObject *rescale(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    int64_t integers[sizeof(Rescale) / sizeof(int64_t)];
    Rescale r;
    if (!read_integers(args, count, integers, sizeof integers / sizeof *integers)) return NULL;
    memcpy(&r, integers, sizeof r);
    if (!check_memory(r.sums && r.of_rows && r.of_columns && r.bias)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    rescale_sums(&r, instructions);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static bool check_rows(const CacheRows *rows) {
    return check_memory(rows->codes && rows->scale) &&
           require(rows->width > 0 && rows->width % 16 == 0 && rows->width <= ATTENTION_MAX_WIDTH, "unknown width");
}

static PyObject *attention(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    int64_t integers[offsetof(Attention, scale) / sizeof(int64_t)];
    Attention a;
    if (!require(best != PORTABLE, "the processor lacks these instructions") ||
        !read_integers(args, count - 2, integers, sizeof integers / sizeof *integers))
        return NULL;
    memcpy(&a, integers, sizeof integers);
    a.scale = PyFloat_AsDouble(args[count - 2]), a.softcap = PyFloat_AsDouble(args[count - 1]);
    if (PyErr_Occurred() || !require(a.dtype < DTYPE_COUNT && a.mask_dtype <= DTYPE_COUNT, "unknown dtype") ||
        !require(a.batch && a.key_heads && a.group && a.queries && a.tokens, "a size is zero") ||
        !check_rows(&a.keys) || !check_rows(&a.values) || !check_memory(a.out && a.query))
        return NULL;
#if defined(__x86_64__)
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = avx2_attention(&a);
    Py_END_ALLOW_THREADS
    if (!done) return PyErr_NoMemory();
#endif
    Py_RETURN_NONE;
}

typedef struct {
    int64_t tensors, count, steps, factors, dtype, grad_dtype, threads;
} AdamWArguments;

static PyObject *adamw(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    AdamWArguments a;
    if (!read_integers(args, count, (int64_t *)&a, sizeof a / sizeof(int64_t)) ||
        !require(a.dtype < DTYPE_COUNT && a.grad_dtype < DTYPE_COUNT, "unknown dtype") ||
        !check_memory(a.tensors && a.count && a.steps && a.factors))
        return NULL;
    AdamW step = {ADDRESS(a.tensors), a.count, ADDRESS(a.steps), ADDRESS(a.factors), a.dtype,
                  a.grad_dtype, (int)a.threads};
    for (const AdamWTensor *t = step.tensors; t < step.tensors + step.count; t++)
        if (t->size && (!require(t->block > 0 && t->block < 256, "a block has 1 to 255 elements") ||
                        !check_memory(t->param && t->grad && t->mean && t->mean_scale && t->rms &&
                                      t->rms_scale)))
            return NULL;
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = adamw_step(&step, instructions);
    Py_END_ALLOW_THREADS
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *limit_instructions(PyObject *self, PyObject *level) {
    long limit = PyLong_AsLong(level);
    if (PyErr_Occurred()) return NULL;
    instructions = MIN((long)best, MAX(limit, 0));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"cast", (PyCFunction)(void (*)(void))cast, METH_FASTCALL, "Measure, encode or dequantize."},
    {"product", (PyCFunction)(void (*)(void))product, METH_FASTCALL, "Multiply by float8 weights."},
    {"rescale", (PyCFunction)(void (*)(void))rescale, METH_FASTCALL, "Scale bfloat16 sums."},
    {"attention", (PyCFunction)(void (*)(void))attention, METH_FASTCALL, "Attend to a float8 cache."},
    {"adamw", (PyCFunction)(void (*)(void))adamw, METH_FASTCALL, "Update parameters and moments."},
    {"limit_instructions", limit_instructions, METH_O, "Work as lesser processors do; for tests."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    fill_format_tables();
#if defined(__x86_64__)
    /* Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best = WITH_AVX2;
    if (best == WITH_AVX2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq"))
        best = WITH_AVX512;
#if HAS_BF16_KERNELS
    if (best == WITH_AVX512) best = best_with_bf16();
#endif
    instructions = best;
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "INTERFACE", INTERFACE) ||
                   PyModule_AddIntConstant(module, "THREADED", find_thread_pool()) ||
                   PyModule_AddStringConstant(module, "INSTRUCTIONS", INSTRUCTION_NAMES[best])))
        Py_CLEAR(module);
    return module;
}
