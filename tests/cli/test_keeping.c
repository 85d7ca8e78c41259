// No command loses a file that the user has.
#include <string.h>

#include "support/support.h"

static void write_inputs(void) {
    write_json("parts.json", "{'tpcc': 1, 'modules': {}}");
    write_json("m.json",
               "{'tpcc': 1, 'include': ['parts.json'], 'dims': {'B': 1}, 'batch': 'B', 'inputs': {'x': "
               "{'shape': ['B']}}, 'params': {'w': {'shape': [], 'init': 'ones'}}, 'nodes': ["
               "{'out': 'y', 'op': 'mul', 'in': ['x', 'w']}, {'out': 'loss', 'op': 'mean', 'in': "
               "['y']}], 'loss': 'loss', 'train': {'optimizer': 'sgd', 'lr': 1}}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(2), VALUES(1, 1)});
}

static const char *contents_of(const char *folder) {
    return shell(0, "find %s -type f ! -name printed ! -path '*.unsaved*' | sort | xargs cksum", folder);
}

#define TRAIN "tpcc train m.json --data x.safetensors --quiet "
#define RUN "tpcc run m.json --inputs x.safetensors "

static void no_output_replaces_an_input(void **state) {
    write_inputs();
    shell(0, TRAIN "--steps 2 --keep 1 --keep-best --eval-data x.safetensors -o base");
    shell(0,
          "mkdir shards && cp x.safetensors shards && ln -s x.safetensors soft && ln x.safetensors hard && "
          "ln -s . here && echo 1 >prompts && tpcc compile m.json --dump-ir lower >m.ir && "
          "cp \"$SOURCE/tests/fuzz/configs/gpt2.json\" base/config.json");
    static const char *const commands[] = {
        "tpcc compile m.json -o m.json",
        "tpcc compile m.json -o ./here/parts.json",
        "tpcc inspect m.json --html \"$PWD/m.json\"",
        "tpcc bench m.plan --trace m.plan",
        "tpcc opt m.ir -o m.ir",
        "tpcc import base -o base/config.json",
        "tpcc generate m.json --prompts prompts -o prompts",
        RUN "-o soft",
        RUN "--weights base -o base/model.safetensors",
        RUN "--weights p=base/model.safetensors -o shards/../base/model.safetensors",
        "tpcc run m.json --inputs shards -o shards/x.safetensors",
        TRAIN "--steps 1 -o new --log hard",
        TRAIN "--steps 1 -o new --log absent/../x.safetensors",
        TRAIN "--steps 1 -o new --eval-data shards --log shards/x.safetensors",
        TRAIN "--steps 1 --overwrite -o base --weights base",
        TRAIN "--steps 1 --overwrite -o here/base/ --weights base/best",
        TRAIN "--steps 1 --overwrite -o base --weights base/checkpoint-0000000002.safetensors",
    };
    const char *before = contents_of(".");
    for (int i = 0; i < COUNT_OF(commands); i++)
        expect_contains(shell(2, "%s", commands[i]), "would replace");
    expect_contains(shell(2, TRAIN "--steps 3 --resume -o base --log base/checkpoint.safetensors"),
                    "would both write");
    expect_contains(shell(2, TRAIN "--steps 1 -o new --log new/model.safetensors"), "would both write");
    assert_string_equal(contents_of("."), before);

    shell(0, TRAIN "--steps 3 --resume -o base --weights base --log /dev/null --trace /dev/null");
    shell(0, RUN "--weights base -o base/out.safetensors && " RUN "--weights base -o base/out.safetensors");
    shell(0, "tpcc compile m.plan --also-batch 2");
}

static void an_overwritten_run_stays_whole_until_the_new_one_saves(void **state) {
    write_inputs();
    WRITE_TENSORS("bad.safetensors", {"x", F32, SHAPE(3), VALUES(2, 2, NAN)});
    const char *flags = "--eval-data x.safetensors --eval-every 1 --keep-best --keep 2 --no-shuffle "
                        "--log run/log --overwrite -o run";
    shell(0, TRAIN "--steps 5 %s", flags);
    const char *before = contents_of("run");
    expect_contains(shell(1, "tpcc train m.json --data bad.safetensors --steps 3 %s", flags),
                    "run/log.unsaved");
    assert_string_equal(contents_of("run"), before);
    log_column("run/log.unsaved", "loss", 2);

    shell(1, "tpcc train m.json --data bad.safetensors --steps 3 --save-every 1 %s", flags);
    log_column("run/log", "loss", 2);
    assert_true(read_tensor("run/best/model.safetensors", "w").values[0] == -3);
    assert_string_equal(shell(0, "LC_ALL=C ls run | xargs"),
                        "best checkpoint-0000000001.safetensors checkpoint-0000000002.safetensors "
                        "checkpoint.safetensors log loss.svg model.safetensors\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_output_replaces_an_input),
        cmocka_unit_test(an_overwritten_run_stays_whole_until_the_new_one_saves),
    };
    return RUN_TESTS(tests);
}
