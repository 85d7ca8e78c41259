#include "support/support.h"

#include <errno.h>
#include <ftw.h>
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/hash.h"
#include "runtime/files/safetensors.h"

Arena test_arena;
static char scratch_folder[4096];

static void fail_fatally(void *context, bool internal, const char *message) { fail_test(message); }

int enter_scratch_folder(void **state) {
    on_fatal((FatalHandler){fail_fatally});
    snprintf(scratch_folder, sizeof scratch_folder, "%s/tpcc-test-XXXXXX",
             getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    return !mkdtemp(scratch_folder) || chdir(scratch_folder);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    return remove(path);
}

int leave_scratch_folder(void **state) {
    arena_free(&test_arena);
    return chdir("/") || nftw(scratch_folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

bool lacks_mpi(void) {
    bool lacks = system("command -v mpirun >/dev/null");
    if (lacks) printf("skipped: %s needs Open MPI's mpirun\n", program_invocation_short_name);
    return lacks;
}

void fail_test(const char *message) {
    fprintf(stderr, "%s\n", message);
    fail();
    abort(); // fail() has jumped back to cmocka
}

void expect_contains(const char *text, const char *part) {
    if (!strstr(text, part)) fail_test(FORMAT("expected \"%s\" in:\n%s", part, text));
}

void expect_near(double got, double want, double tolerance) {
    if (!(fabs(got - want) <= tolerance))
        fail_test(FORMAT("got %.9g, expected %.9g within %g", got, want, tolerance));
}

const char *write_json(const char *path, const char *text) {
    char *json = arena_string(&test_arena, text);
    for (char *quote = json; (quote = strchr(quote, '\''));) *quote = '"';
    Error error = {0};
    EXPECT(write_file(path, (Bytes){json, strlen(json)}, &error), &error);
    return path;
}

const char *read_text(const char *path) {
    Error error = {0};
    Bytes text;
    EXPECT(read_file(&test_arena, path, &text, &error), &error);
    return text.data;
}

Strings find_sources(const char *pattern) {
    glob_t found;
    Strings paths = {0};
    assert_int_equal(glob(FORMAT("%s/%s", SOURCE_FOLDER, pattern), 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        VEC_PUSH(&test_arena, paths, arena_string(&test_arena, found.gl_pathv[i]));
    globfree(&found);
    return paths;
}

const char *shell(int expected_status, const char *format, ...) {
    char command[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    int status = system(FORMAT("tpcc() { '%s' \"$@\"; }; SOURCE='%s'; { %s; } >printed 2>&1", TPCC_COMMAND,
                               SOURCE_FOLDER, command));
    const char *printed = read_text("printed");
    if (!WIFEXITED(status) || WEXITSTATUS(status) != expected_status)
        fail_test(
            FORMAT("`%s` exited %d, not %d:\n%s", command, WEXITSTATUS(status), expected_status, printed));
    return printed;
}

void write_tensors(const char *path, const TestTensor *tensors, int count) {
    Error error = {0};
    TensorWriter writer = {0};
    for (int i = 0; i < count; i++)
        writer_declare(&writer, (TensorSpec){tensors[i].name, tensors[i].dtype, tensors[i].shape});
    bool ok = writer_begin(&writer, path, &error);
    for (int i = 0; ok && i < count; i++) {
        const TestTensor *t = &tensors[i];
        int64_t size = shape_size(t->shape);
        void *data = NEW_ARRAY(&writer.arena, int64_t, size);
        for (int64_t j = 0; j < size; j++)
            scalar_store(t->dtype, data, j, scalar_cast((Scalar){.f = t->values[j]}, F32, t->dtype));
        ok = writer_put(&writer, i, 0, data, size * dtype_bytes(t->dtype), &error);
    }
    EXPECT(writer_finish(&writer, ok, &error), &error);
}

TestTensor read_tensor(const char *path, const char *name) {
    Error error = {0};
    TensorFile file;
    EXPECT(tensor_file_open(&file, path, AS_TENSORS, &error), &error);
    const StoredTensor *stored = file.unnamed ? file.tensors.items[0] : tensor_find(&file, name);
    if (!stored) fail_test(FORMAT("%s has no '%s'", path, name));
    DType dtype = stored->kind == STORED_BOOL    ? BOOL
                  : stored->kind == STORED_BF16  ? BF16
                  : stored->kind == STORED_FLOAT ? F32
                                                 : I64;
    if (dtype == F32 && stored->width == 2) dtype = F16;
    if (stored->kind == STORED_INT && stored->width == 4) dtype = I32;
    int64_t size = shape_size(stored->shape);
    void *raw = NEW_ARRAY(&file.arena, int64_t, size);
    double *values = NEW_ARRAY(&test_arena, double, size);
    EXPECT(tensor_read(stored, 0, size, dtype, raw, &error), &error);
    for (int64_t i = 0; i < size; i++) values[i] = scalar_number(scalar_load(dtype, raw, i), dtype);
    TestTensor tensor = {name, dtype, stored->shape, values};
    tensor_file_close(&file);
    return tensor;
}

Strings tensor_names(const char *path) {
    Error error = {0};
    TensorFile file;
    EXPECT(tensor_file_open(&file, path, AS_TENSORS, &error), &error);
    Strings names = {0};
    for (int i = 0; i < file.tensors.count; i++)
        VEC_PUSH(&test_arena, names, arena_string(&test_arena, file.tensors.items[i]->name));
    tensor_file_close(&file);
    return names;
}

double *random_values(int64_t count, int64_t bound, uint64_t seed) {
    double *values = NEW_ARRAY(&test_arena, double, count);
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = hash_combine(hash_mix(seed), (uint64_t)i);
        values[i] = bound ? (double)(bits % (uint64_t)bound) : (double)(int32_t)bits * 0x1p-31;
    }
    return values;
}

double root_mean_square(const double *values, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += isfinite(values[i]) ? values[i] * values[i] : 0;
    return sqrt(sum / (double)max64(count, 1));
}

double relative_error(const double *got, const double *want, int64_t count, double floor) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        if (got[i] != want[i] && !(isnan(got[i]) && isnan(want[i])))
            sum += (got[i] - want[i]) * (got[i] - want[i]);
    return isnan(sum) ? INFINITY
                      : sqrt(sum / (double)max64(count, 1)) /
                            fmax(fmax(root_mean_square(want, count), floor), 1e-30);
}

void expect_tensor(const char *path, TestTensor want, double tolerance) {
    TestTensor got = read_tensor(path, want.name);
    if (got.dtype != want.dtype || !shape_equal(got.shape, want.shape))
        fail_test(FORMAT("'%s' is %s%s, not %s%s", want.name, dtype_names[got.dtype],
                         phrase_shape(got.shape).text, dtype_names[want.dtype],
                         phrase_shape(want.shape).text));
    double error = relative_error(got.values, want.values, shape_size(want.shape), 0);
    if (error > tolerance)
        fail_test(
            FORMAT("'%s' has the relative error %g; it starts with %.9g", want.name, error, got.values[0]));
}

double json_figure(const char *text, const char *key) {
    Error error = {0};
    const Json *object = json_parse(&test_arena, "output", (Bytes){text, strcspn(text, "\n")}, &error);
    EXPECT(object, &error);
    return json_get(object, key) ? json_get(object, key)->number : NAN;
}

double *log_column(const char *path, const char *key, int expected_lines) {
    double *values = NEW_ARRAY(&test_arena, double, expected_lines + 1);
    int lines = 0;
    for (const char *line = read_text(path); *line && lines <= expected_lines; line = strchr(line, '\n') + 1)
        values[lines++] = json_figure(line, key);
    assert_int_equal(lines, expected_lines);
    return values;
}
