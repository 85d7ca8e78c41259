#include "train/evaluate.h"

#include <string.h>

#include "engine/pooling.h"

Request evaluation_request(bool counts_tokens) {
    return (Request){.goal = GOAL_FORWARD, .summary = true, .pooled = true, .counts_tokens = counts_tokens};
}

typedef struct {
    double total, weight;
    int64_t batches; // that had this result
} Sum;

static void add_weighted(Tally *tally, const char *name, double value, double weight) {
    Sum *sum = map_get(&tally->sums, name);
    if (!sum) {
        sum = NEW(&tally->arena, Sum);
        map_put(&tally->arena, &tally->sums, arena_string(&tally->arena, name), sum);
    }
    if (weight != 0) sum->total += value * weight; // the mean of no targets may be NaN
    sum->weight += weight;
    sum->batches++;
}

void tally_add(Tally *tally, const Executable *ran, int64_t rows) {
    const Program *program = ran->program;
    for (int i = 0; i < program->results.count; i++) {
        const char *name = program->results.items[i].tensor.name;
        double weight = (double)rows;
        if (starts_with(name, POOLED_PREFIX "ratio")) weight = executable_scalar(ran, i + 1);
        if (starts_with(name, POOLED_PREFIX "token")) weight = 1;
        add_weighted(tally, name, executable_scalar(ran, i), weight);
        if (!tally->batches && !starts_with(name, POOLED_PREFIX))
            VEC_PUSH(&tally->arena, tally->names, arena_string(&tally->arena, name));
    }
    tally->batches++;
    tally->rows += rows;
}

void tally_free(Tally *tally) {
    arena_free(&tally->arena);
    *tally = (Tally){0};
}

static double mean_of(const Sum *sum) { return sum->weight != 0 ? sum->total / sum->weight : 0; }

// Its terms stand for it only if every batch had the same ones.
static double pooled_value(Tally *tally, int result) {
    double by_examples = mean_of(map_get(&tally->sums, tally->names.items[result]));
    const Sum *rest = map_get(&tally->sums, arena_format(&tally->arena, POOLED_REST, result));
    if (!rest || rest->batches < tally->batches) return by_examples;
    double value = mean_of(rest);
    for (int i = 0;; i++) {
        const Sum *ratio = map_get(&tally->sums, arena_format(&tally->arena, POOLED_RATIO, result, i));
        if (!ratio) return value;
        if (ratio->batches < tally->batches) return by_examples;
        value += mean_of(ratio);
    }
}

static double total_of(const Tally *tally, const char *name) {
    const Sum *sum = map_get(&tally->sums, name);
    return sum->total;
}

Scores tally_scores(Tally *tally, Arena *arena) {
    Scores scores = {.values = NEW_ARRAY(arena, double, tally->names.count), .rows = tally->rows};
    for (int i = 0; i < tally->names.count; i++) {
        VEC_PUSH(arena, scores.names, i ? arena_string(arena, tally->names.items[i]) : "loss");
        scores.values[i] = pooled_value(tally, i);
    }
    scores.has_tokens = map_get(&tally->sums, POOLED_TOKENS) != NULL;
    if (!scores.has_tokens) return scores;
    double tokens = total_of(tally, POOLED_TOKENS);
    scores.tokens = (int64_t)tokens;
    scores.perplexity = exp(total_of(tally, POOLED_TOKEN_LOSS) / tokens);
    scores.token_accuracy = total_of(tally, POOLED_TOKENS_RIGHT) / tokens;
    return scores;
}

bool evaluate_batches(Batches *batches, Arena *arena, Scores *scores, Error *error) {
    Tally tally = {0};
    bool ok = true;
    for (int64_t row = 0; ok && row < batches->rows; row += batches->batch) {
        Batch batch;
        bool more = row + batches->batch < batches->rows;
        StepSettings settings = {.seed = (uint64_t)row}; // so that every evaluation meets the same draws
        ok = batches_run(batches, (Place){.row = row}, more, &settings, &batch, error);
        if (ok) tally_add(&tally, batch.executable, batch.rows);
    }
    if (ok) *scores = tally_scores(&tally, arena);
    tally_free(&tally);
    return ok;
}
