// A run survives signals, kills and a failing machine. With --long, it is killed a hundred times.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/hash.h"
#include "runtime/checkpoint.h"
#include "support/support.h"

#define TRAIN "train model.json --target cpu --data text -D T=16 --quiet"

static int kills = 4; // on each number of ranks

static int set_up(void **state) {
    if (enter_scratch_folder(state)) return -1;
    shell(0, "head -c 9000 \"$SOURCE/README.md\" >text && echo '{\"model_type\": \"gpt2\", \"n_embd\": 32, "
             "\"n_head\": 2, "
             "\"n_layer\": 1, \"vocab_size\": 256}' >config.json && tpcc import . -o model.json");
    return 0;
}

static pid_t start(const char *arguments) {
    pid_t child = fork();
    if (child) return child;
    execl("/bin/sh", "sh", "-c", FORMAT("exec '%s' %s 2>said", TPCC_COMMAND, arguments), NULL);
    _exit(127);
}

static int finish(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

static int count_lines(const char *path) {
    int lines = 0;
    for (const char *c = path_exists(path) ? read_text(path) : ""; *c; c++) lines += *c == '\n';
    return lines;
}

static void await_lines(const char *path, int lines) {
    for (double start_time = seconds_now(); count_lines(path) < lines; usleep(2000))
        if (seconds_now() - start_time > 120) fail_test(read_text("said"));
}

// Lets it take two more steps, and then ends it, so that a run has no set length to race against.
static int finish_like_unbroken(const char *flags, const char *folder) {
    int steps = count_lines(FORMAT("%s/log", folder)) + 2;
    shell(0, "tpcc " TRAIN " %s --steps %d --resume --log %s/log -o %s", flags, steps, folder, folder);
    shell(0, "rm -rf whole && tpcc " TRAIN " %s --steps %d --log whole/log -o whole && diff -r whole %s",
          flags, steps, folder);
    return steps;
}

// It waits for one, since the log may have grown through the last words of a killed run's ranks.
static pid_t newest_rank(pid_t launcher) {
    for (double start_time = seconds_now(); seconds_now() - start_time < 120; usleep(2000)) {
        const char *found = shell(0,
                                  "below() { cat /proc/$1/task/*/children; }; for p in $(below $(below %d)); "
                                  "do grep -qx tpcc /proc/$p/comm && echo $p; done 2>/dev/null | tail -n 1",
                                  launcher);
        pid_t rank = (pid_t)strtol(found, NULL, 10);
        if (rank > 0) return rank;
    }
    fail_test(read_text("said"));
    return launcher;
}

static void stop_by(int number, const char *flags, bool to_a_rank) {
    int before = count_lines("stopped/log");
    pid_t run = start(FORMAT(TRAIN " %s --steps 1000000 --resume --log stopped/log -o stopped", flags));
    await_lines("stopped/log", before + 2);
    kill(to_a_rank ? newest_rank(run) : run, number);
    assert_int_equal(finish(run), STATUS_STOPPED);
    expect_contains(read_text("said"), FORMAT("saved at step %d;", count_lines("stopped/log")));
}

static void a_signal_saves_and_stops(void **state) {
    stop_by(SIGINT, "", false);
    stop_by(SIGTERM, "", false);
    stop_by(SIGUSR1, "", false);
    finish_like_unbroken("", "stopped");
    shell(0, "rm -r stopped");
}

static void a_signal_to_one_rank_stops_them_all(void **state) {
    if (lacks_mpi()) skip();
    stop_by(SIGTERM, "--fsdp 2", true);
    stop_by(SIGINT, "--fsdp 2", false);
    finish_like_unbroken("--fsdp 2", "stopped");
}

// Saving takes most of such a run's time. Every third kill may come before the first step.
static void kill_often(const char *flags, bool has_ranks) {
    int while_saving = 0;
    shell(0, "rm -rf killed");
    for (int i = 0; i < kills; i++) {
        int before = count_lines("killed/log");
        pid_t run = start(
            FORMAT(TRAIN " %s --steps 1000000 --save-every 1 --resume --log killed/log -o killed", flags));
        bool early = i % 3 == 2;
        if (!early) await_lines("killed/log", before + 2);
        usleep((useconds_t)(hash_combine(7, (uint64_t)i) % (early && has_ranks ? 500000 : 40000)));
        kill(has_ranks && !early && i % 2 ? newest_rank(run) : run, SIGKILL);
        int status = finish(run);
        if (status != -SIGKILL &&
            !(status == STATUS_ENVIRONMENT && strstr(read_text("said"), "a rank was lost")))
            fail_test(read_text("said"));
        while_saving += strstr(shell(0, "ls killed || true"), "partial") != NULL;
    }
    printf("%d kills, %d of them in the middle of a file, over %d steps\n", kills, while_saving,
           finish_like_unbroken(flags, "killed"));
}

static void a_killed_run_resumes_to_the_same_bits(void **state) { kill_often("", false); }

static void killed_ranks_resume_to_the_same_bits(void **state) {
    if (lacks_mpi()) skip();
    kill_often("--fsdp 2", true);
}

static void a_folder_takes_one_run_at_a_time(void **state) {
    pid_t run = start(TRAIN " --steps 1000000 --save-minutes 0.001 --log busy/log -o busy");
    await_lines("busy/log", 1);
    expect_contains(shell(2, "tpcc " TRAIN " --steps 1 --overwrite -o busy"),
                    FORMAT("in use by another run (process %d", run));
    kill(run, SIGKILL);
    finish(run);
    assert_true(path_exists("busy/"
                            "checkpoint.safetensors"));
    finish_like_unbroken("", "busy");
}

static void the_last_and_the_best_are_kept(void **state) {
    write_json("line.json",
               "{'tpcc': 1, 'inputs': {'x': {'shape': []}}, 'params': {'w': {'shape': [], 'init': 'zeros'}}, "
               "'nodes': [{'out': 'loss', 'op': 'l1_loss', 'in': ['w', 'x']}], 'loss': 'loss', 'train': "
               "{'optimizer': 'sgd', 'lr': 1}}");
    WRITE_TENSORS("far.safetensors", {"x", F32, SCALAR_SHAPE, VALUES(100)});
    WRITE_TENSORS("near.safetensors", {"x", F32, SCALAR_SHAPE, VALUES(3)});
    const char *train =
        "tpcc train line.json --data far.safetensors --eval-data near.safetensors --save-every 2 -o kept";
    shell(0, "%s --keep-best --keep 2 --steps 4 && %s --keep-best --keep 2 --steps 7 --resume", train, train);
    assert_string_equal(shell(0, "cd kept && echo checkpoint-*"),
                        "checkpoint-0000000006.safetensors checkpoint-0000000007.safetensors\n");
    assert_true(read_tensor("kept/checkpoint-0000000006.safetensors", "param/w").values[0] == 6);
    assert_true(read_tensor("kept/best/model.safetensors", "w").values[0] == 3);
    assert_string_equal(
        shell(0, "%s --steps 1 --overwrite --quiet && ls kept/best kept | grep -c safetensors", train),
        "2\n");
}

static void resuming_names_each_change(void **state) {
    shell(0, "tpcc " TRAIN " --steps 1 -o first && sed s/gelu/silu/\\;'s/, \"approximate\": \"tanh\"//' "
             "model.json >other.json && tr e x <text >other");
    const char *resume = "--target cpu -D T=16 --steps 2 --resume -o first";
    expect_contains(shell(2, "tpcc train other.json --data text %s", resume),
                    "the module 'Activation' has changed");
    expect_contains(shell(2, "tpcc train model.json --data text -D H=4 %s", resume), "H was 2, but is now 4");
    expect_contains(shell(2, "tpcc train model.json --data text -D L=2 %s", resume),
                    "it has no 'param/transformer.h.1");
    expect_contains(shell(2, "tpcc train model.json --data other %s", resume),
                    "other values for 'input_ids'");
    shell(0,
          "cp text moved && tr -d '\\n' <model.json >other.json && tpcc train other.json --data moved -D B=3 "
          "%s",
          resume);
    expect_contains(shell(0, "tpcc train model.json --data other --allow-changes %s", resume),
                    "warning: since");
}

static void a_failing_machine_leaves_the_checkpoint(void **state) {
    shell(0, "tpcc " TRAIN " --steps 1 -o safe && cp -r safe before");
    const char *const failures[][2] = {
        {"ulimit -f 400; tpcc " TRAIN, "File too large"},
        {"tpcc " TRAIN " --log /dev/full", "No space left on device"},
        {"TPCC_CC=absent tpcc " TRAIN, "install one, or name it in TPCC_CC"},
        {"tpcc " TRAIN " -D D=262144", "out of memory"},
    };
    for (int i = 0; i < COUNT_OF(failures); i++) {
        expect_contains(shell(3, "%s --steps 2 --resume -o safe", failures[i][0]), failures[i][1]);
        shell(0, "diff -r before safe");
    }
    expect_contains(shell(3, "tpcc " TRAIN " --steps 1 -o /sys/kernel"), "cannot write to the folder");
}

static void no_bit_of_a_checkpoint_goes_unchecked(void **state) {
    const char *old = SOURCE_FOLDER "/tests/files/format-2";
    Engine engine;
    Error error = {0};
    Bytes whole;
    EXPECT(engine_open(&engine, &(EngineOptions){FORMAT("%s/../format-1/model.json", old), .target = "cpu"},
                       &error) &&
               engine_settle(&engine, &error) &&
               device_clear(engine.device, SPACE_STATE, engine.resident->signature.state_bytes, &error) &&
               read_file(&test_arena, FORMAT("%s/run/checkpoint.safetensors", old), &whole, &error),
           &error);
    // The last round changes nothing.
    for (size_t bit = 0; bit <= 9 * whole.length; bit++) {
        char *byte = (char *)whole.data + bit / 9, flip = (char)(bit % 9 ? 1 << (bit % 9 - 1) : 0);
        *byte = (char)(*byte ^ flip);
        EXPECT(write_file("damaged", (Bytes){whole.data, flip ? whole.length : bit / 9}, &error), &error);
        *byte = (char)(*byte ^ flip);
        Error refusal = {0};
        bool loads = checkpoint_load("damaged", &engine.resident->signature, engine.device,
                                     &(Progress){.scaler = &engine.scaler}, NULL, &refusal);
        assert_int_equal(loads, bit == 9 * whole.length);
    }
    engine_close(&engine);
}

static void the_cache_is_shared_repaired_private_and_bounded(void **state) {
    const char *compile =
        "TPCC_CACHE_DIR=cache tpcc compile \"$SOURCE/tests/files/format-1/model.json\" --target cpu";
    shell(0,
          "umask 0; for i in 1 2 3; do %s -o $i.plan & done; wait; tpcc bench 1.plan --steps 1 && tpcc bench "
          "2.plan --steps 1 && tpcc bench 3.plan --steps 1",
          compile);
    assert_string_equal(shell(0, "find cache -perm /077 -o -name '*tpcc*'"), "");
    shell(0,
          "for f in cache/*; do printf oops | dd of=$f bs=1 seek=99 conv=notrunc; done; %s -o 1.plan && tpcc "
          "bench 1.plan --steps 1",
          compile);
    assert_string_equal(
        shell(0, "touch cache/mine && TPCC_CACHE_MB=0 %s -D B=5 2>/dev/null && ls cache", compile), "mine\n");
    expect_contains(shell(3, "chmod 777 cache && %s", compile), "anyone can change it");
}

int main(int count, char **words) {
    if (count > 1 && !strcmp(words[1], "--long")) kills = 100;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_signal_saves_and_stops),
        cmocka_unit_test(a_signal_to_one_rank_stops_them_all),
        cmocka_unit_test(a_killed_run_resumes_to_the_same_bits),
        cmocka_unit_test(killed_ranks_resume_to_the_same_bits),
        cmocka_unit_test(a_folder_takes_one_run_at_a_time),
        cmocka_unit_test(the_last_and_the_best_are_kept),
        cmocka_unit_test(resuming_names_each_change),
        cmocka_unit_test(a_failing_machine_leaves_the_checkpoint),
        cmocka_unit_test(no_bit_of_a_checkpoint_goes_unchecked),
        cmocka_unit_test(the_cache_is_shared_repaired_private_and_bounded),
    };
    return cmocka_run_group_tests(tests, set_up, leave_scratch_folder);
}
