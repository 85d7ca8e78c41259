// Tensor files as other tools write them, plans, stored formats, and Hugging Face folders.
#include <string.h>

#include "support/support.h"

#define FILES SOURCE_FOLDER "/tests/files"

static void numpy_files_read_alike(void **state) {
    static const char *const names[] = {"f8.npy",        "big-endian-i2.npy", "fortran-f2.npy",
                                        "version-3.npy", "stored.npz",        "deflated.npz"};
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [2, 3], 'dtype': 'i32'}}, 'outputs': ['x']}");
    for (int i = 0; i < COUNT_OF(names); i++) {
        shell(0, "tpcc run m.json --inputs '" FILES "/%s' -o out.safetensors", names[i]);
        expect_tensor("out.safetensors", (TestTensor){"x", I32, SHAPE(2, 3), VALUES(1, -2, 3, 4, 5, -6)}, 0);
    }
}

static void a_token_stream_becomes_shifted_windows(void **state) {
    write_json("m.json", "{'tpcc': 1, 'dims': {'B': 4}, 'batch': 'B', 'outputs': ['input_ids', 'targets'],"
                         "'inputs': {'input_ids': {'shape': ['B', 3], 'dtype': 'i32'}, 'targets': {'shape': "
                         "['B', 3], 'dtype': 'i64'}}}");
    shell(0, "tpcc run m.json --inputs '" FILES "/tokens.npy' -o out.safetensors");
    expect_tensor("out.safetensors",
                  (TestTensor){"input_ids", I32, SHAPE(2, 3), VALUES(10, 11, 12, 13, 14, 15)}, 0);
    expect_tensor("out.safetensors",
                  (TestTensor){"targets", I64, SHAPE(2, 3), VALUES(11, 12, 13, 14, 15, 16)}, 0);
}

static void a_value_that_does_not_fit_is_refused(void **state) {
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [2], 'dtype': 'i32'}}, 'outputs': ['x']}");
    WRITE_TENSORS("x.safetensors", {"x", I64, SHAPE(2), VALUES(1, 3e9)});
    expect_contains(shell(2, "tpcc run m.json --inputs x.safetensors -o out"),
                    "holds 3000000000 at element 1");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(2), VALUES(1, 2.5)});
    expect_contains(shell(2, "tpcc run m.json --inputs x.safetensors -o out"), "holds 2.5 at element 1");
}

// Returns whether the file opened and all its tensors could be read.
static bool reads(Bytes contents) {
    Error error = {0};
    TensorFile file;
    EXPECT(write_file("damaged", contents, &error), &error);
    bool ok = tensor_file_open(&file, "damaged", false, &error);
    for (int i = 0; ok && i < file.tensors.count; i++) {
        const StoredTensor *tensor = file.tensors.items[i];
        int64_t size = shape_size(tensor->shape);
        ok = !tensor->kind || tensor_read(tensor, 0, size, F32, NEW_ARRAY(&file.arena, float, size), &error);
    }
    tensor_file_close(&file);
    assert_int_equal(error.status, ok ? STATUS_OK : STATUS_BAD_INPUT);
    return ok;
}

static void damaged_tensor_files_never_crash(void **state) {
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(2), VALUES(1, 2)}, {"y", BOOL, SHAPE(0, 2)});
    static const char *const paths[] = {"x.safetensors", FILES "/f8.npy", FILES "/stored.npz",
                                        FILES "/deflated.npz"};
    for (int p = 0; p < COUNT_OF(paths); p++) {
        Error error = {0};
        Bytes whole;
        EXPECT(read_file(&test_arena, paths[p], &whole, &error), &error);
        assert_true(reads(whole));
        for (size_t i = 0; i < whole.length; i++) {
            assert_false(reads((Bytes){whole.data, i}));
            char *flipped = arena_copy(&test_arena, whole.data, whole.length);
            flipped[i] = (char)(flipped[i] ^ 1 << i % 8);
            reads((Bytes){flipped, whole.length});
        }
    }
}

static void a_damaged_or_newer_plan_is_refused(void **state) {
    shell(0, "tpcc compile \"$SOURCE/models/mlp.json\"");
    expect_contains(shell(2, "head -c 9000 mlp.plan >cut.plan; tpcc inspect cut.plan"),
                    "damaged or cut short");
    expect_contains(shell(2, "sed s/fc3/fc9/ mlp.plan >changed.plan; tpcc inspect changed.plan"),
                    "damaged or cut short");
    expect_contains(shell(2, "printf 'TPCCPLAN\\11\\0\\0\\0\\0\\0\\0\\0' >new.plan; tpcc inspect new.plan"),
                    "plan format 9");
}

// The folder holds what version 1 of each format looks like. It must never be rewritten.
static void stored_files_of_format_1_still_open(void **state) {
    shell(0, "cp -r '" FILES "/format-1' old && chmod -R u+w old");
    shell(0, "tpcc train old/model.plan --data old/data.safetensors --epochs 2 --resume -o old/run");
    shell(0, "tpcc train old/model.json -D B=2 --data old/data.safetensors --epochs 2 --seed 7 -o new");
    for (int i = 0; i < 2; i++)
        expect_tensor("old/run/model.safetensors",
                      read_tensor("new/model.safetensors", i ? "fc.weight" : "fc.bias"), 1e-6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numpy_files_read_alike),
        cmocka_unit_test(a_token_stream_becomes_shifted_windows),
        cmocka_unit_test(a_value_that_does_not_fit_is_refused),
        cmocka_unit_test(damaged_tensor_files_never_crash),
        cmocka_unit_test(a_damaged_or_newer_plan_is_refused),
        cmocka_unit_test(stored_files_of_format_1_still_open),
    };
    return RUN_TESTS(tests);
}
