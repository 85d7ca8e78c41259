// The generate command: prompts from flags and files, and completions as text, ids, JSON or tensors.
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "engine/generate.h"

enum { ASCII_VOCABULARY = 128, BYTE_VOCABULARY = 256, DEFAULT_TOKENS = 64, MOST_SAMPLED = 1 << 28 };

typedef struct {
    Arguments *arguments;
    Error *error;
    bool byte_level, prints_text;
    Prompts prompts;
} Reader;

static bool parse_ids(const char *text, const char *where, Arena *arena, Tokens *tokens, Error *error) {
    static const char separators[] = ", \t[]";
    for (const char *at = text; *(at += strspn(at, separators));) {
        char *end;
        long long token = strtoll(at, &end, 10);
        if (end == at || token < 0 || token > INT32_MAX || (*end && !strchr(separators, *end)))
            return FAIL(error, "%s takes token ids such as 464,3290, not '%.60s'", where, text);
        VEC_PUSH(arena, *tokens, (int32_t)token);
        at = end;
    }
    return true;
}

static bool add_prompt(Reader *r, const char *text, bool as_text, const char *where) {
    Arena *arena = &r->arguments->arena;
    Tokens tokens = {0};
    if (as_text && !r->byte_level)
        return FAIL(r->error, "--prompt takes text only for a model of bytes, or with a tokenizer.json in "
                              "--weights; give this one ids, with --tokens");
    for (const char *c = text; as_text && *c; c++) VEC_PUSH(arena, tokens, (unsigned char)*c);
    if (!as_text && !parse_ids(text, where, arena, &tokens, r->error)) return false;
    int64_t samples = max64(r->arguments->samples, 1);
    if (samples > MOST_SAMPLED / max64(r->arguments->max_tokens, DEFAULT_TOKENS) - r->prompts.count)
        return FAIL(r->error, "one command samples at most %d tokens", MOST_SAMPLED);
    for (int64_t i = 0; i < samples; i++) VEC_PUSH(arena, r->prompts, (Prompt){tokens.items, tokens.count});
    r->prints_text |= as_text;
    return true;
}

static bool read_prompts(Reader *r) {
    Arguments *arguments = r->arguments;
    Bytes file = {""};
    if (!!arguments->prompts.count + !!arguments->token_prompts.count + !!arguments->prompt_file != 1)
        return FAIL(r->error, "generate needs one of --prompt TEXT, --tokens IDS and --prompts FILE");
    bool ok =
        !arguments->prompt_file || read_file(&arguments->arena, arguments->prompt_file, &file, r->error);
    for (int i = 0; ok && i < arguments->prompts.count; i++)
        ok = add_prompt(r, arguments->prompts.items[i], true, NULL);
    for (int i = 0; ok && i < arguments->token_prompts.count; i++)
        ok = add_prompt(r, arguments->token_prompts.items[i], false, "--tokens");
    for (char *rest = (char *)file.data, *line;
         ok && arguments->prompt_file && (line = strtok_r(rest, "\r\n", &rest));)
        ok = add_prompt(r, line, r->byte_level, arguments->prompt_file);
    return ok && (r->prompts.count || FAIL(r->error, "%s has no prompts", arguments->prompt_file));
}

static int64_t completion_length(const Completions *all, int index) {
    const uint8_t *mask = all->mask + index * all->max_tokens;
    int64_t length = 0;
    while (length < all->max_tokens && mask[length]) length++;
    return length;
}

static void put_bytes(const int32_t *tokens, int64_t count, Text *out) {
    for (int64_t i = 0; i < count; i++) text_append(out, &(char){(char)tokens[i]}, 1);
}

// Text follows its prompt, and ids stand alone.
static void print_completions(const Reader *r, const Completions *all, Text *out) {
    for (int index = 0; index < r->prompts.count; index++) {
        const Prompt *prompt = &r->prompts.items[index];
        const int32_t *tokens = all->tokens + index * all->max_tokens;
        int64_t length = completion_length(all, index);
        if (r->prints_text) {
            put_bytes(prompt->tokens, prompt->length, out);
            put_bytes(tokens, length, out);
        } else {
            for (int64_t i = 0; i < length; i++) text_printf(out, "%s%d", i ? "," : "", tokens[i]);
        }
        text_put(out, "\n");
    }
}

static void print_completions_as_json(const Completions *all, int count, Text *out) {
    JsonTree *object = json_new_object();
    JsonTree *list = json_add_list(object, "completions");
    for (int index = 0; index < count; index++) {
        JsonTree *completion = json_add_object(list, NULL);
        JsonTree *tokens = json_add_list(completion, "tokens");
        JsonTree *logprobs = json_add_list(completion, "logprobs");
        int64_t first = index * all->max_tokens;
        int64_t end = first + completion_length(all, index);
        for (int64_t i = first; i < end; i++) {
            json_add_integer(tokens, NULL, all->tokens[i]);
            json_add_f32(logprobs, NULL, all->logprobs[i]);
        }
    }
    json_add_f32(object, "seconds", all->seconds);
    json_print_line(out, object);
    json_free(object);
}

static bool write_completions(const Completions *all, int64_t count, const char *path, Error *error) {
    Shape shape = SHAPE(count, all->max_tokens);
    const TensorSpec tensors[] = {{"tokens", I32, shape}, {"logprobs", F32, shape}, {"mask", BOOL, shape}};
    const void *const data[] = {all->tokens, all->logprobs, all->mask};
    TensorWriter writer = {0};
    for (int i = 0; i < COUNT_OF(tensors); i++) writer_declare(&writer, tensors[i]);
    bool ok = writer_begin(&writer, path, error);
    for (int i = 0; ok && i < COUNT_OF(tensors); i++)
        ok = writer_put(&writer, i, 0, data[i], tensor_bytes(&tensors[i]), error);
    return writer_finish(&writer, ok, error);
}

static bool read_options(Reader *r, Tokens *stop, GenerateOptions *options) {
    const Arguments *arguments = r->arguments;
    bool truncates = arguments->top_k || arguments->top_p >= 0 || arguments->min_p > 0;
    for (int i = 0; i < arguments->stop.count; i++)
        if (strcmp(arguments->stop.items[i], "none") != 0 &&
            !parse_ids(arguments->stop.items[i], "--stop", &r->arguments->arena, stop, r->error))
            return false;
    if (!read_prompts(r)) return false;
    *options =
        (GenerateOptions){r->prompts,
                          {arguments->temperature >= 0 ? arguments->temperature : truncates, arguments->top_k,
                           arguments->top_p >= 0 ? arguments->top_p : 1, arguments->min_p},
                          (uint64_t)max64(arguments->train.seed, 0),
                          arguments->stop.count ? stop : NULL,
                          !arguments->max_tokens,
                          .repetition_penalty = arguments->repetition_penalty};
    return true;
}

static bool is_of_bytes(const Model *model) {
    const Node *logits = model_value(model, "logits");
    int64_t vocabulary = logits ? shape_last(logits->shape) : BYTE_VOCABULARY;
    return vocabulary >= ASCII_VOCABULARY && vocabulary <= BYTE_VOCABULARY;
}

bool needs_tokenizer(Engine *engine, Arguments *arguments) {
    const Strings *weights = &arguments->train.weights;
    bool has_tokenizer = false;
    for (int i = 0; i < weights->count; i++)
        has_tokenizer |= path_exists(path_join(&arguments->arena, weights->items[i], "tokenizer.json"));
    if (!arguments->prompts.count || !has_tokenizer || engine->device->ranks) return false;
    Model *model = engine_lower(engine, &(Request){GOAL_FORWARD}, &(Error){0});
    bool needs = model && !is_of_bytes(model);
    model_free(model);
    return needs;
}

bool generate_completions(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    if (!engine_settle(engine, error)) return false;
    Reader r = {arguments, error, is_of_bytes(engine->resident)};
    Tokens stop = {0};
    GenerateOptions options;
    WeightSource weights = weight_source(arguments);
    if (!read_options(&r, &stop, &options) ||
        !weights_load(&engine->resident->signature, &weights, engine->device, engine->warnings, error))
        return false;
    if (!weights.paths.count && engine->resident->params.count)
        sink_printf(engine->warnings, "without --weights, the model is untrained");
    int64_t length = arguments->max_tokens ? arguments->max_tokens : DEFAULT_TOKENS,
            size = r.prompts.count * length;
    Completions all = {length, NEW_ARRAY(&arguments->arena, int32_t, size),
                       NEW_ARRAY(&arguments->arena, float, size),
                       NEW_ARRAY(&arguments->arena, uint8_t, size)};
    if (!generate(engine, &options, &all, error)) return false;
    if (arguments->json)
        print_completions_as_json(&all, r.prompts.count, out);
    else if (!arguments->output)
        print_completions(&r, &all, out);
    return !arguments->output || !engine_leads(engine) ||
           write_completions(&all, r.prompts.count, arguments->output, error);
}
