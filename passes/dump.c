#include "passes/dump.h"

#include <string.h>

#include "base/json_edit.h"
#include "ir/text.h"

enum {
    AFTER,
    GOAL,
    LOSS,
    TARGET,
    AUTOCAST,
    FP8,
    TF32,
    WINDOW,
    FSDP,
    TP,
    DP,
    EP,
    CP,
    PP,
    RANK,
    MICRO_BATCHES,
    RECOMPUTE,
    SPARED_QUARTERS,
    KEEP_GATHERED,
    RANDOM_KEYS,
    STATE,
    FIELD_COUNT
};

static const char *const truths[] = {"false", "true", NULL},
                         *const goals[] = {"forward", "gradients", "train", NULL},
                         *const fp8_ways[] = {"none", "emulated", "native", NULL},
                         *const halves[] = {"none", "f16", "bf16", "f32", NULL};

// A field is one of its words, a whole number up to `most`, or else any number.
static const struct {
    const char *name;
    const char *const *words;
    int64_t most;
    double fallback;
} fields[FIELD_COUNT] = {
    {"after", pass_names},
    {"goal", goals},
    {"loss", .most = INT32_MAX},
    {"target", target_kind_names},
    {"autocast", halves},
    {"fp8", fp8_ways},
    {"tf32", truths},
    {"window", .most = 1 << 16},
    {"fsdp", .most = MOST_RANKS},
    {"tp", .most = MOST_RANKS},
    {"dp", .most = MOST_RANKS},
    {"ep", .most = MOST_RANKS},
    {"cp", .most = MOST_RANKS},
    {"pp", .most = MOST_STAGES},
    {"rank", .most = MOST_RANKS},
    {"micro_batches", .most = MOST_MICRO_BATCHES},
    {"recompute", truths},
    {"spared_quarters", .most = ALL_QUARTERS - 1},
    {"keep_gathered", truths},
    {"random_keys", .most = 1 << 20},
    {"state", halves},
};

static double float_number(DType dtype) { return dtype ? word_index(halves, dtype_names[dtype]) : 0; }
static DType numbered_float(double number) { return float_named(halves[(int)number]); }

static void print_train(const Json *train, Text *out) {
    JsonTree *tree = json_new_object();
    for (const Json *item = train->items; item < END_OF(*train); item++)
        json_add_value(tree, item->key, item);
    text_put(out, " train=");
    json_print_inline(out, tree);
    json_free(tree);
}

static void print_heading(const PassContext *c, const char *pass, const Graph *graph, Text *out) {
    const Signature *s = c->signature;
    const double values[FIELD_COUNT] = {word_index(pass_names, pass),
                                        c->goal,
                                        (double)max64(c->loss_root, 0),
                                        c->target,
                                        float_number(c->autocast),
                                        c->fp8,
                                        c->tf32,
                                        (double)c->window.length,
                                        s->mesh.fsdp,
                                        s->mesh.tp,
                                        s->mesh.dp,
                                        s->mesh.ep,
                                        s->mesh.cp,
                                        s->mesh.pp,
                                        s->mesh.rank,
                                        c->memory.micro_batches,
                                        c->memory.recomputes,
                                        c->memory.spared_quarters,
                                        c->memory.keeps_gathered,
                                        graph->random_keys,
                                        float_number(s->precision.state)};
    text_printf(out, "; ---- after %s ----\nstep", pass);
    for (int i = 0; i < FIELD_COUNT; i++) {
        if (i != AFTER && values[i] == fields[i].fallback) continue;
        text_printf(out, " %s=%s", fields[i].name, fields[i].words ? fields[i].words[(int)values[i]] : "");
        if (!fields[i].words) text_number(out, values[i]);
    }
    bool awaits_optimizer = c->goal == GOAL_TRAIN && values[AFTER] < word_index(pass_names, "optimizer");
    if (awaits_optimizer && s->train.source) print_train(s->train.source, out);
    text_put(out, "\n");
}

bool wants_dump(const PassContext *context, const char *pass) {
    return context->dump && (!strcmp(context->dump, "all") || !strcmp(context->dump, pass));
}

void send_dump(const PassContext *context, const char *pass, const Graph *graph, Text *notes) {
    Text text = {0};
    print_heading(context, pass, graph, &text);
    graph_print(graph, context->signature, &text);
    if (notes) {
        text_printf(&text, "notes:\n%s", text_string(notes));
        text_free(notes);
    }
    if (context->dumps.write) context->dumps.write(context->dumps.context, pass, text_string(&text));
    text_free(&text);
}

// It takes the rest of the line.
static const Json *parse_train(Scanner *s) {
    scan_expect(s, "=");
    size_t length = strcspn(s->at, "\n");
    Bytes text = {arena_substring(s->arena, s->at, length), length};
    s->at += length;
    Error cause = {0};
    const Json *train = json_parse(s->arena, "train=", text, &cause);
    if (train && train->kind == JSON_OBJECT) return train;
    scan_fail(s, "train= takes a JSON object, to the end of the line");
    return NULL;
}

static void parse_heading(Scanner *s, double *values, const Json **train) {
    const char *names[FIELD_COUNT + 1] = {0};
    for (int i = 0; i < FIELD_COUNT; i++) {
        names[i] = fields[i].name;
        values[i] = fields[i].fallback;
    }
    if (!scan_next_line(s) || !scan_take(s, "step")) return;
    while (!scan_line_ends(s)) {
        if (scan_take(s, "train")) {
            *train = parse_train(s);
            break;
        }
        int i = scan_word(s, names, "a setting of the step");
        scan_expect(s, "=");
        values[i] = fields[i].words  ? scan_word(s, fields[i].words, names[i])
                    : fields[i].most ? (double)scan_integer(s, 0, fields[i].most)
                                     : scan_number(s);
    }
    double ranks = 1;
    for (int axis = FSDP; axis <= PP; axis++) ranks *= axis == EP ? 1 : fmax(values[axis], 1);
    if (ranks > MOST_RANKS || values[RANK] >= ranks)
        scan_fail(s, "the mesh is too large, or has no such rank");
    else if (!has_whole_expert_groups(
                 (Mesh){.fsdp = (int)values[FSDP], .dp = (int)values[DP], .ep = (int)values[EP]}))
        scan_fail(s, "ep does not fit fsdp and dp");
}

// State that the text has is known by its name, as in exp_avg/w.
static bool complete_signature(Signature *signature, Error *error) {
    for (Variable *state = signature->states.items; state < END_OF(signature->states); state++) {
        const char *slash = strchr(state->tensor.name, '/');
        state->follows = slash ? signature_find_param(signature, slash + 1)
                         : *state->tensor.name || !signature->params.count ? -1
                                                                           : 0;
        if (state->follows < 0)
            return FAIL(error, "the state '%s' is not named after a parameter, as in exp_avg/w",
                        state->tensor.name);
    }
    for (const InputSpec *input = signature->inputs.items; input < END_OF(signature->inputs); input++)
        if (input->batched) signature->batch_size = input->tensor.shape.dims[0];
    signature_lay_out(signature);
    return true;
}

bool dump_parse(Dump *dump, const char *file, const char *text, Error *error) {
    *dump = (Dump){0};
    Scanner s = scanner_new(file, text, &dump->arena, error);
    double v[FIELD_COUNT];
    const Json *train = NULL;
    parse_heading(&s, v, &train);
    dump->after = (int)v[AFTER];
    dump->signature = (Signature){
        file, .train.source = train, .precision.state = numbered_float(v[STATE]),
        .mesh = {(int)v[TP], (int)v[FSDP], (int)v[DP], (int)v[RANK], (int)v[EP], (int)v[CP], (int)v[PP]}};
    dump->context = (PassContext){
        &dump->signature,
        (Goal)v[GOAL],
        (int)v[LOSS],
        .error = error,
        numbered_float(v[AUTOCAST]),
        (TargetKind)v[TARGET],
        v[TF32] != 0,
        {(int)v[MICRO_BATCHES], v[RECOMPUTE] != 0, v[KEEP_GATHERED] != 0, (int)v[SPARED_QUARTERS]},
        {(int64_t)v[WINDOW]},
        .only_sizes = true,
        .fp8 = (Fp8Use)v[FP8]};
    if (!(dump->graph = graph_parse(&s, &dump->signature))) return false;
    dump->graph->random_keys = (int)v[RANDOM_KEYS];
    return complete_signature(&dump->signature, error);
}

void dump_free(Dump *dump) {
    graph_free(dump->graph);
    arena_free(&dump->arena);
}
