// Tensor files as other tools write them, plans, stored formats, and Hugging Face folders.
#include <string.h>

#include "support/support.h"

#define FILES SOURCE_FOLDER "/tests/files"

static void numpy_files_read_alike(void **state) {
    static const char *const names[] = {"f8.npy",        "big-endian-i2.npy", "fortran-f2.npy",
                                        "version-2.npy", "version-3.npy",     "stored.npz",
                                        "deflated.npz"};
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
    static const char *const names[] = {"tokens.npy", "bare.bin", "gpt2.bin", "llama3.bin"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        shell(0, "tpcc run m.json --inputs '" FILES "/%s' -o out.safetensors", names[i]);
        expect_tensor("out.safetensors",
                      (TestTensor){"input_ids", I32, SHAPE(2, 3), VALUES(10, 11, 12, 13, 14, 15)}, 0);
        expect_tensor("out.safetensors",
                      (TestTensor){"targets", I64, SHAPE(2, 3), VALUES(11, 12, 13, 14, 15, 16)}, 0);
    }
    shell(
        0,
        "mkdir shards && cd shards && cp '" FILES
        "/tokens.npy' s2.npy && printf '\\200\\0a\\0b\\0c\\0' >s10.bin && : >s3.bin && echo hi >README.txt");
    shell(0, "tpcc run m.json --inputs shards -o out.safetensors");
    expect_tensor("out.safetensors",
                  (TestTensor){"input_ids", I32, SHAPE(3, 3), VALUES(10, 11, 12, 13, 14, 15, 128, 97, 98)},
                  0);
}

static void files_of_other_kinds_are_named(void **state) {
    static const char *const cases[][2] = {
        {"cp '" FILES "/complex.npy' x.bin", "the type <c8"},
        {"head -c 1030 '" FILES "/gpt2.bin' >x.bin", "its header says 8 tokens"},
        {"printf abc >x.bin", "odd number of bytes"},
        {"for i in $(seq 99); do printf 'ab\\0\\0'; done >x.bin", "wider than 16 bits"},
        {"printf '\\200\\2\\212\\nl\\374' >x.bin", "convert_checkpoint.py"},
        {"echo 'version https://git-lfs.github.com/spec/v1' >x.bin", "git lfs pull"},
    };
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [2, 3]}}, 'outputs': ['x']}");
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_contains(shell(2, "%s; tpcc run m.json --inputs x.bin -o out", cases[i][0]), cases[i][1]);
}

static void shards_train_like_one_file(void **state) {
    write_json("m.json", "{'tpcc': 1, 'include': ['std/nn'], 'dims': {'B': 3}, 'batch': 'B', 'inputs': {'x': "
                         "{'shape': ['B', 1], 'dtype': 'i32'}}, 'nodes': ["
                         "{'out': 'y', 'op': 'Embedding', 'name': 'e', 'in': ['x'], 'Count': 9, 'Width': 2}, "
                         "{'out': 'loss', 'op': 'mse_loss', 'in': ['y', 1]}], 'loss': 'loss'}");
    shell(0, "mkdir \"d'é jà\" && ln -s \"d'é jà\" d");
    WRITE_TENSORS("all.safetensors", {"x", I32, SHAPE(7, 1), VALUES(1, 2, 3, 4, 5, 6, 7)});
    WRITE_TENSORS("d/train_0.safetensors", {"x", I64, SHAPE(2, 1), VALUES(1, 2)});
    WRITE_TENSORS("d/train_1.safetensors", {"x", I32, SHAPE(5, 1), VALUES(3, 4, 5, 6, 7)});
    WRITE_TENSORS("d/val_0.safetensors", {"x", I32, SHAPE(3, 1), VALUES(8, 8, 11)});
    const char *train = "tpcc train m.json --epochs 2 --overwrite";
    shell(0,
          "%s --data all.safetensors -o one && %s --data \"d'é jà\" -o '\"two\" $x' && diff -r one '\"two\" "
          "$x'",
          train, train);
    const char *fault = "index 11 is out of range: it must be from 0 to 8 (row 2 of d/val_0.safetensors";
    expect_contains(shell(2, "%s --data d --eval-data d -o one", train), fault);
    expect_contains(shell(2, "%s --data d --eval-data d --micro-batches 2 -o one", train), fault);
}

static void json_reads_alike_however_it_was_saved(void **state) {
    static const char *const savers[] = {"iconv -t UTF-16",
                                         "iconv -t UTF-16BE",
                                         "iconv -t UTF-16LE",
                                         "iconv -t UTF-32",
                                         "sed 's/$/\\r/; 1s/^/\\xef\\xbb\\xbf/'",
                                         "sed s/2/2.0/"};
    write_json(
        "clean.json",
        "{'tpcc': 1, 'dims': {'幅': 2},\n'inputs': {'größe😀': {'shape': ['幅']}},\n'outputs': ['größe😀']}");
    WRITE_TENSORS("x.safetensors", {"größe😀", F32, SHAPE(2), VALUES(1, 2)});
    for (int i = 0; i < COUNT_OF(savers); i++)
        shell(0,
              "LC_ALL=C.UTF-8 %s <clean.json >m.json && tpcc run m.json --inputs x.safetensors -o out && "
              "tpcc diff out x.safetensors",
              savers[i]);
    static const char *const refused[][2] = {{"{\n'caf\xe9': 1}", "m.json:2:5: this is not valid UTF-8"},
                                             {"{“tpcc”: 1}", "straight double quotes"},
                                             {"{'a': NaN}", "no NaN"},
                                             {"{'a': True}", "true, false and null"},
                                             {"{'a\\u0000b': 1}", "may not hold"}};
    for (int i = 0; i < COUNT_OF(refused); i++)
        expect_contains(shell(2, "tpcc inspect %s", write_json("m.json", refused[i][0])), refused[i][1]);
}

static void safetensors_may_be_unaligned_or_empty(void **state) {
    const char header[] =
        "{\"__metadata__\":{\"a\":\"b\"},\"none\":{\"dtype\":\"F32\",\"shape\":[0,3],\"data_offsets\":[0,0]},"
        "\"x\":{\"dtype\":\"F64\",\"shape\":[1],\"data_offsets\":[0,8]}}";
    Text file = {0};
    text_append(&file, (const char *)&(uint64_t){strlen(header)}, 8);
    text_put(&file, header);
    text_append(&file, (const char *)&(double){2.5}, 8);
    assert_true(strlen(header) % 4 &&
                write_file("x.safetensors", text_finish(&file, &test_arena), &(Error){0}));
    write_json(
        "m.json",
        "{'tpcc': 1, 'inputs': {'x': {'shape': [1]}, 'none': {'shape': [0, 3]}}, 'outputs': ['x', 'none']}");
    shell(0, "tpcc run m.json --inputs x.safetensors -o out");
    expect_tensor("out", (TestTensor){"x", F32, SHAPE(1), VALUES(2.5)}, 0);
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
    bool ok = tensor_file_open(&file, "damaged", AS_TENSORS, &error);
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

// Each folder holds what that version looks like, for the formats that have one. They must never be
// rewritten.
static void stored_files_still_open(void **state) {
    for (int version = 1; version <= 2; version++) {
        shell(0,
              "rm -rf old new && cp -r '" FILES "/format-1' old && chmod -R u+w old && cp -r '" FILES
              "/format-%d/run' old",
              version);
        shell(0, "tpcc train old/model.plan --data old/data.safetensors --epochs 2 --resume -o old/run");
        shell(0, "tpcc train old/model.json -D B=2 --data old/data.safetensors --epochs 2 --seed 7 -o new");
        for (int i = 0; i < 2; i++)
            expect_tensor("old/run/model.safetensors",
                          read_tensor("new/model.safetensors", i ? "fc.weight" : "fc.bias"), 1e-6);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numpy_files_read_alike),
        cmocka_unit_test(a_token_stream_becomes_shifted_windows),
        cmocka_unit_test(a_value_that_does_not_fit_is_refused),
        cmocka_unit_test(damaged_tensor_files_never_crash),
        cmocka_unit_test(a_damaged_or_newer_plan_is_refused),
        cmocka_unit_test(stored_files_still_open),
        cmocka_unit_test(files_of_other_kinds_are_named),
        cmocka_unit_test(shards_train_like_one_file),
        cmocka_unit_test(json_reads_alike_however_it_was_saved),
        cmocka_unit_test(safetensors_may_be_unaligned_or_empty),

    };
    return RUN_TESTS(tests);
}
