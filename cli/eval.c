// The eval command.
#include "cli/cli.h"
#include "train/evaluate.h"

typedef struct {
    const char *name;
    double value;
} Figure;

typedef VEC(Figure) Figures;

// A metric that has the name of one of tpcc's own figures goes by metric_NAME, as in a training log.
static Figures list_figures(const Scores *scores, Arena *arena) {
    static const char *const always[] = {"loss", "rows", NULL};
    static const char *const of_tokens[] = {"perplexity", "token_accuracy", "tokens", NULL};
    Figures figures = {0};
    for (int i = 0; i < scores->names.count; i++) {
        const char *name = scores->names.items[i];
        bool taken =
            word_index(always, name) >= 0 || (scores->has_tokens && word_index(of_tokens, name) >= 0);
        if (i && taken) name = arena_format(arena, "metric_%s", name);
        VEC_PUSH(arena, figures, (Figure){name, scores->values[i]});
    }
    if (scores->has_tokens) {
        VEC_PUSH(arena, figures, (Figure){"perplexity", scores->perplexity});
        VEC_PUSH(arena, figures, (Figure){"token_accuracy", scores->token_accuracy});
        VEC_PUSH(arena, figures, (Figure){"tokens", (double)scores->tokens});
    }
    VEC_PUSH(arena, figures, (Figure){"rows", (double)scores->rows});
    return figures;
}

static void print_figures(const Figures *figures, Text *out) {
    for (const Figure *figure = figures->items; figure < END_OF(*figures); figure++) {
        bool whole = figure->value == floor(figure->value);
        text_printf(out, "%-16s %.*g\n", figure->name, whole ? 15 : 6, figure->value);
    }
}

static void print_figures_as_json(const Figures *figures, Text *out) {
    JsonTree *object = json_new_object();
    for (const Figure *figure = figures->items; figure < END_OF(*figures); figure++)
        json_add_double(object, figure->name, figure->value);
    json_print_line(out, object);
    json_free(object);
}

bool evaluate_file(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    WeightSource weights = weight_source(arguments);
    DataSource data = {.path = arguments->train.data};
    Batches batches;
    Scores scores;
    bool ok = batches_open(&batches, engine, &data, evaluation_request(true), error) &&
              weights_load(&engine->resident->signature, &weights, engine->device, engine->warnings, error) &&
              evaluate_batches(&batches, &arguments->arena, &scores, error);
    batches_close(&batches);
    if (!ok) return false;
    if (!weights.paths.count && engine->resident->params.count)
        sink_printf(engine->warnings, "without --weights, the model is untrained");
    if (scores.has_tokens && !scores.tokens)
        sink_printf(engine->warnings, "every target in %s is ignored", arguments->train.data);
    Figures figures = list_figures(&scores, &arguments->arena);
    if (arguments->json)
        print_figures_as_json(&figures, out);
    else
        print_figures(&figures, out);
    return true;
}
