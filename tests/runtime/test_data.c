// Data is read as what it is, or refused.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/dataset.h"
#include "support/support.h"

static void write_model(void) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'B': 2, 'T': 2, 'V': 256}, 'batch': 'B', 'inputs': {"
        "'input_ids': {'shape': ['B', 'T'], 'dtype': 'i32'}, 'targets': {'shape': ['B', 'T'], 'dtype': "
        "'i32'}}, 'params': {'e': {'shape': ['V', 'V'], 'init': 'zeros'}}, 'nodes': ["
        "{'out': 'logits', 'op': 'embedding', 'in': ['input_ids', 'e']},"
        "{'out': 'loss', 'op': 'cross_entropy', 'in': ['logits', 'targets']}], 'loss': 'loss'}");
}

#define TRAIN "tpcc train m.json --steps 1 --quiet --overwrite "

static void text_is_bytes_only_for_a_model_of_bytes(void **state) {
    write_model();
    shell(0, "echo 'some words' | tee a.txt a.csv >a.jsonl && mkdir texts && cp a.txt texts");
    assert_string_equal(shell(0, TRAIN "--data a.txt -o bytes"), "");
    expect_contains(shell(0, TRAIN "--data a.txt -D V=300 -o words"), "a.txt is read as raw bytes");
    expect_contains(shell(0, "tpcc check m.json --data a.txt -D V=300"), "a.txt is read as raw bytes");
    write_json("words/tokenizer.json", "{'model': {'vocab': {'a': 0}}}");
    static const char *const refused[][2] = {
        {TRAIN "-o run --weights words --data a.txt", "python/make_tokens.py words a.txt -o tokens.npy"},
        {TRAIN "-o run --weights words --data texts", "python/make_tokens.py words texts/a.txt"},
        {TRAIN "-o run --weights words/model.safetensors --data a.csv", "save the field that holds it"},
        {"tpcc eval m.json --weights words --data a.jsonl", "python/make_conversations.py words a.jsonl"},
        {"tpcc run m.json --weights words --inputs a.txt -o out", "would be read as raw bytes"},
    };
    for (int i = 0; i < COUNT_OF(refused); i++)
        expect_contains(shell(2, "%s -D V=300", refused[i][0]), refused[i][1]);

    shell(0, "cp words/tokenizer.json bytes");
    expect_contains(shell(2, TRAIN "--weights bytes --data a.txt -o run"), "would be read as raw bytes");
    const char *letters = "'a': 97";
    for (int letter = 'b'; letter <= 'z'; letter++) letters = FORMAT("%s, '%c': %d", letters, letter, letter);
    write_json("bytes/tokenizer.json", FORMAT("{'model': {'vocab': {%s}}}", letters));
    assert_string_equal(shell(0, TRAIN "--weights bytes --data a.txt -o run"), "");
}

static void count_warning(void *count, const char *text) { ++*(int *)count; }

static const char *shards_for(const char *names, DataUse use, int *warnings) {
    Error error = {0};
    Strings paths = {0};
    shell(0, "rm -rf d && mkdir d && cd d && touch %s", names);
    EXPECT(list_shards(&test_arena, "d", use, (Sink){count_warning, warnings}, &paths, &error), &error);
    const char *joined = path_name(paths.items[0]);
    for (int i = 1; i < paths.count; i++) joined = FORMAT("%s %s", joined, path_name(paths.items[i]));
    return joined;
}

static void held_out_shards_are_not_trained_on(void **state) {
    static const char *const folders[][3] = {
        {"train.npy test.npy", "train.npy", "test.npy"},
        {"training.npy validation.npy", "training.npy", "validation.npy"},
        {"Train.bin DEV.bin test.bin", "Train.bin", "DEV.bin"},
        {"s0.npy s1.npy eval-0.npy", "s0.npy s1.npy", "eval-0.npy"},
        {"myTrainSet.txt myTestSet.txt", "myTrainSet.txt", "myTestSet.txt"},
        {"trainset.npz devset.npz", "trainset.npz", "devset.npz"},
        {"train_data_0.bin train_data_val.bin", "train_data_0.bin", "train_data_val.bin"},
        {"train.npy trainval_test.npy val.npy", "train.npy trainval_test.npy", "val.npy"},
    };
    for (int i = 0; i < COUNT_OF(folders); i++) {
        int warnings = 0;
        assert_string_equal(shards_for(folders[i][0], TRAINING_DATA, &warnings), folders[i][1]);
        assert_string_equal(shards_for(folders[i][0], EVALUATION_DATA, &warnings), folders[i][2]);
        assert_int_equal(warnings, 2);
    }
    int warnings = 0;
    const char *unnamed = "contest.npy device.npy interval.npy";
    assert_string_equal(shards_for(unnamed, TRAINING_DATA, &warnings), unnamed);
    assert_string_equal(shards_for("test.npy train.npy", ALL_DATA, &warnings), "test.npy train.npy");
    assert_int_equal(warnings, 0);
    assert_string_equal(shards_for("test0.npy test1.npy", TRAINING_DATA, &warnings), "test0.npy test1.npy");
    assert_int_equal(warnings, 1);
}

static void a_run_saved_beside_its_data_resumes(void **state) {
    write_model();
    shell(0, "mkdir both && echo 'some words' >both/a.txt");
    const char *train = "tpcc train m.json --data both --keep 2 --resume -o both";
    shell(0, "%s --steps 1 && %s --steps 2", train, train);
    expect_contains(shell(2, "%s --steps 3 --log both/log.txt", train), "would become part of the data");
}

static bool opens_as_tokens(const double *ids, int count, int width) {
    FILE *file = fopen("ids.bin", "wb");
    for (int i = 0; i < count; i++) fwrite(&(int64_t){(int64_t)ids[i]}, (size_t)width, 1, file);
    fclose(file);
    Error error = {0};
    TensorFile tokens;
    bool opened = tensor_file_open(&tokens, "ids.bin", AS_DATA, &error);
    tensor_file_close(&tokens);
    if (!opened) expect_contains(error.message, "wider than 16 bits");
    return opened;
}

static void wide_tokens_are_not_read_as_narrow_ones(void **state) {
    enum { MANY = 20000 };
    static const int64_t vocabularies[] = {2, 4, 256, 50257, 262400};
    for (int i = 0; i < COUNT_OF(vocabularies); i++) {
        double *ids = random_values(MANY, vocabularies[i], 1);
        for (int variant = 0; variant < 3; variant++) {
            if (variant == 1) memset(ids, 0, MANY / 2 * sizeof *ids);          // padding comes first
            for (int at = 0; variant == 2 && at < MANY; at += 64) ids[at] = 9; // records of one length
            assert_true(opens_as_tokens(ids, MANY, 2));
            assert_false(opens_as_tokens(ids, MANY, 4));
            assert_false(opens_as_tokens(ids, MANY, 8));
        }
        assert_false(opens_as_tokens(random_values(40, vocabularies[i], 2), 40, 8));
    }
}

static int64_t reads_so_far(void) {
    return strtoll(strstr(read_text("/proc/self/io"), "syscr:") + 6, NULL, 10);
}

// Rows in any order, repeated, in two shards, and both narrower and wider than one read.
static void rows_on_disk_take_few_reads(void **state) {
    enum { ELEMENTS = 60000, TAKEN = 500 };
    static const int64_t widths[] = {3, 20000};
    double *values = random_values(2 * (int64_t)ELEMENTS, 1 << 20, 3);
    shell(0, "mkdir rows");
    for (int w = 0; w < COUNT_OF(widths); w++) {
        int64_t width = widths[w], rows[TAKEN];
        Shape shape = SHAPE(ELEMENTS / width, width);
        WRITE_TENSORS("rows/0.safetensors", {"x", I32, shape, values});
        WRITE_TENSORS("rows/1.safetensors", {"x", F32, shape, values + ELEMENTS});
        Signature signature = {.inputs = {&(InputSpec){{"x", F32, shape}, .batched = true}, 1}};
        Error error = {0};
        Dataset data;
        EXPECT(dataset_open(&data, "rows", ALL_DATA, (Sink){0}, &error) &&
                   dataset_match(&data, &signature, (bool[]){true}, &error) &&
                   dataset_fit(&data, &signature, &error),
               &error);
        const double *chosen = random_values(TAKEN, data.rows, 4);
        for (int i = 0; i < TAKEN; i++) rows[i] = (int64_t)chosen[i];
        float *got = NEW_ARRAY(&test_arena, float, TAKEN *width);
        bool counts = width == widths[0] && path_exists("/proc/self/io");
        int64_t before = counts ? reads_so_far() : 0;
        EXPECT(dataset_read(&data, 0, F32, rows, TAKEN, width, (char *)got, &error), &error);
        if (counts) assert_in_range(reads_so_far() - before, 1, TAKEN / 10);
        if (!counts && !w) printf("skipped: counting reads needs /proc/self/io\n");
        for (int64_t i = 0; i < TAKEN * width; i++)
            if (got[i] != values[rows[i / width] * width + i % width])
                fail_test(FORMAT("element %" PRId64, i));
        dataset_close(&data);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_is_bytes_only_for_a_model_of_bytes),
        cmocka_unit_test(held_out_shards_are_not_trained_on),
        cmocka_unit_test(a_run_saved_beside_its_data_resumes),
        cmocka_unit_test(wide_tokens_are_not_read_as_narrow_ones),
        cmocka_unit_test(rows_on_disk_take_few_reads),
    };
    return RUN_TESTS(tests);
}
