// Reinforcement learning with libtpcc: sample, reward, update.
//
//     build/grpo MODEL_DIR OUTPUT_DIR [STEPS]
//
// It teaches a pretrained model, such as SmolLM2-135M-Instruct, to finish "The largest of 3, 8, 5 is" with
// exactly " 8.". One plan trains and another samples, on the same weights. It also runs under mpirun.
#include <cjson/cJSON.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <tpcc.h>

enum { PROMPTS = 4, GROUP = 8, ROWS = PROMPTS * GROUP, TRIALS = 200, DEFAULT_STEPS = 60 };
enum { PROMPT_TOKENS = 16, ANSWER_TOKENS = 3, IGNORED = -100, PATH_ROOM = 4096 };

typedef struct {
    int32_t tokens[PROMPT_TOKENS];
    size_t length;
    char answer[8];
} Question;

typedef struct {
    tpcc_context *context;
    tpcc_plan *trainer, *sampler;
    cJSON *vocabulary; // from a token's text to its id
    uint64_t random;
} Lesson;

static _Noreturn void give_up(const char *why, int status) {
    fprintf(stderr, "grpo: %s\n", why);
    exit(status);
}

static void check(const Lesson *lesson, tpcc_status status) {
    if (status) give_up(tpcc_message(lesson->context), (int)status);
}

static void warn(void *user, const char *text) { fprintf(stderr, "grpo: warning: %s\n", text); }

// A byte-level vocabulary spells a space so.
#define SPACE "\xc4\xa0"

static void read_vocabulary(Lesson *lesson, const char *folder) {
    char path[PATH_ROOM], *text = NULL;
    snprintf(path, sizeof path, "%s/vocab.json", folder);
    FILE *file = fopen(path, "rb");
    if (file && getdelim(&text, &(size_t){0}, '\0', file) > 0) lesson->vocabulary = cJSON_Parse(text);
    if (file) fclose(file);
    free(text);
    if (!lesson->vocabulary) give_up("the model's folder needs a vocab.json", TPCC_BAD_INPUT);
}

// Taking the longest token each time is not BPE, but comes to the same on these few words.
static size_t tokenize(const Lesson *lesson, const char *text, int32_t *tokens, size_t room) {
    size_t count = 0;
    while (*text) {
        const cJSON *best = NULL;
        for (const cJSON *token = lesson->vocabulary->child; token; token = token->next)
            if (*token->string == *text && !strncmp(token->string, text, strlen(token->string)) &&
                (!best || strlen(token->string) > strlen(best->string)))
                best = token;
        if (!best || count == room) give_up("the vocabulary does not suit the task", TPCC_BAD_INPUT);
        tokens[count++] = best->valueint;
        text += strlen(best->string);
    }
    return count;
}

// One question in five is kept for the tests, and never trained on.
static Question ask(Lesson *lesson, bool for_test) {
    int digits;
    do {
        lesson->random = lesson->random * 6364136223846793005U + 1442695040888963407U;
        digits = (int)((lesson->random >> 33) % 1000);
    } while ((digits * 7919 % 1009 % 5 == 0) != for_test);
    int a = digits / 100, b = digits / 10 % 10, c = digits % 10, largest = a > b ? a : b;
    char text[64];
    Question question;
    snprintf(text, sizeof text,
             "The" SPACE "largest" SPACE "of" SPACE "%d," SPACE "%d," SPACE "%d" SPACE "is", a, b, c);
    snprintf(question.answer, sizeof question.answer, SPACE "%c.", '0' + (c > largest ? c : largest));
    question.length = tokenize(lesson, text, question.tokens, PROMPT_TOKENS);
    return question;
}

static float reward(const Lesson *lesson, const Question *question, const int32_t *completion) {
    int32_t right[ANSWER_TOKENS];
    size_t length = tokenize(lesson, question->answer, right, ANSWER_TOKENS);
    return memcmp(completion, right, length * sizeof *right) ? 0 : 1;
}

// Returns the mean reward.
static float sample(Lesson *lesson, const Question *questions, size_t count, tpcc_completions completions,
                    float *rewards) {
    tpcc_prompt prompts[TRIALS];
    float total = 0;
    for (size_t i = 0; i < count; i++) prompts[i] = (tpcc_prompt){questions[i].tokens, questions[i].length};
    check(lesson, tpcc_generate(lesson->sampler, prompts, count,
                                &(tpcc_sampling){.temperature = 1, .seed = lesson->random}, &completions));
    for (size_t i = 0; i < count; i++)
        total += rewards[i] = reward(lesson, &questions[i], completions.tokens + i * ANSWER_TOKENS);
    return total / (float)count;
}

static float test(Lesson *lesson) {
    Question questions[TRIALS];
    int32_t tokens[TRIALS * ANSWER_TOKENS];
    float rewards[TRIALS];
    for (int i = 0; i < TRIALS; i++) questions[i] = ask(lesson, true);
    return sample(lesson, questions, TRIALS, (tpcc_completions){ANSWER_TOKENS, tokens}, rewards);
}

static float train_step(Lesson *lesson) {
    enum { ROOM = ROWS * (PROMPT_TOKENS + ANSWER_TOKENS) };
    Question questions[ROWS];
    int32_t tokens[ROWS][ANSWER_TOKENS], input_ids[ROOM], targets[ROOM];
    float logprobs[ROWS][ANSWER_TOKENS], rewards[ROWS], old_logprobs[ROOM];
    uint8_t mask[ROWS][ANSWER_TOKENS];
    int64_t length = 0;
    for (int i = 0; i < ROWS; i++) {
        questions[i] = i % GROUP ? questions[i - 1] : ask(lesson, false);
        if ((int64_t)questions[i].length + ANSWER_TOKENS - 1 > length)
            length = (int64_t)questions[i].length + ANSWER_TOKENS - 1;
    }
    float mean = sample(lesson, questions, ROWS, (tpcc_completions){ANSWER_TOKENS, *tokens, *logprobs, *mask},
                        rewards);

    // A row is its prompt and then its completion, and each position's target is the next token if that was
    // sampled.
    for (int64_t i = 0; i < ROWS * length; i++) {
        int64_t row = i / length, next = i % length + 1 - (int64_t)questions[row].length;
        bool sampled = next >= 0 && next < ANSWER_TOKENS && mask[row][next];
        input_ids[i] = next <= 0               ? questions[row].tokens[i % length]
                       : next <= ANSWER_TOKENS ? tokens[row][next - 1]
                                               : 0;
        targets[i] = sampled ? tokens[row][next] : IGNORED;
        old_logprobs[i] = sampled ? logprobs[row][next] : 0;
    }
    const tpcc_tensor inputs[] = {{"input_ids", input_ids, TPCC_I32, 3, {PROMPTS, GROUP, length}},
                                  {"targets", targets, TPCC_I32, 3, {PROMPTS, GROUP, length}},
                                  {"old_logprobs", old_logprobs, TPCC_F32, 3, {PROMPTS, GROUP, length}},
                                  {"rewards", rewards, TPCC_F32, 2, {PROMPTS, GROUP}}};
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++)
        check(lesson, tpcc_bind(lesson->trainer, &inputs[i]));
    check(lesson, tpcc_step(lesson->trainer, NULL, 0));
    return mean;
}

static tpcc_plan *compile(const Lesson *lesson, const char *model, const char *output, const char *loss,
                          const char *const *flags) {
    char path[PATH_ROOM];
    tpcc_plan *plan;
    snprintf(path, sizeof path, "%s/%s.json", output, loss);
    check(lesson, tpcc_import(lesson->context, model, TPCC_FLAGS("--loss", loss), path));
    check(lesson, tpcc_compile(lesson->context, path, flags, &plan));
    return plan;
}

int main(int count, char **words) {
    long steps = count > 3 ? strtol(words[3], NULL, 10) : DEFAULT_STEPS;
    if (count < 3 || count > 4 || steps < 1)
        give_up("usage: grpo MODEL_DIR OUTPUT_DIR [STEPS]", TPCC_BAD_INPUT);
    Lesson lesson = {tpcc_create()};
    char length[32];
    snprintf(length, sizeof length, "%ld", steps);
    mkdir(words[2], 0777); // a failure shows when the model file is written
    read_vocabulary(&lesson, words[1]);
    tpcc_on_warning(lesson.context, warn, NULL);
    lesson.trainer =
        compile(&lesson, words[1], words[2], "grpo",
                TPCC_FLAGS("-Ddropout=0", "--lr", "1e-5", "--schedule", "linear", "--steps", length));
    lesson.sampler = compile(&lesson, words[1], words[2], "cross-entropy", NULL);
    check(&lesson, tpcc_load(lesson.context, TPCC_FLAGS("--weights", words[1])));

    bool speaks = tpcc_rank(lesson.context) == 0;
    float before = test(&lesson);
    for (long step = 1; step <= steps; step++) {
        float mean = train_step(&lesson);
        if (speaks) fprintf(stderr, "step %ld/%ld  reward %.2f\n", step, steps, mean);
    }
    float after = test(&lesson);
    if (speaks) printf("mean reward on %d fresh samples: %.3f before, %.3f after\n", TRIALS, before, after);
    check(&lesson, tpcc_save(lesson.context, words[2]));
    tpcc_destroy(lesson.context);
    cJSON_Delete(lesson.vocabulary);
    return 0;
}
