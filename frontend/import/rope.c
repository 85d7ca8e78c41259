// From a config's rope settings, in any of their spellings, to a module that rotates as transformers does.
#include <math.h>

#include "frontend/import/importer.h"

enum { LARGEST_HEAD = 1 << 12 };
typedef enum { PLAIN, LINEAR, LLAMA3, YARN, LONGROPE, PROPORTIONAL } Scaling;
static const char *const scaling_names[] = {"default",  "linear",       "llama3", "yarn",
                                            "longrope", "proportional", NULL};

typedef struct {
    Importer *im;
    const Json *spec;
    Json settings; // gathered from every place that has some
    Scaling scaling;
    double theta, size, width; // of a head, and of the part of it that turns
} Rope;

static void gather(Rope *r, const Json *place) {
    static const char *const known[] = {"rope_theta",
                                        "rope_type",
                                        "type",
                                        "factor",
                                        "low_freq_factor",
                                        "high_freq_factor",
                                        "original_max_position_embeddings",
                                        "partial_rotary_factor",
                                        "attention_factor",
                                        "beta_fast",
                                        "beta_slow",
                                        "mscale",
                                        "mscale_all_dim",
                                        "truncate",
                                        "short_factor",
                                        "long_factor",
                                        NULL};
    for (int i = 0; place && i < place->count; i++) {
        const Json *value = &place->items[i];
        if (value->kind == JSON_NULL || lists_key(json_get(r->spec, "ignores"), value->key)) continue;
        if (word_index(known, value->key) < 0) refuse_setting(r->im, value);
        json_set(&r->im->arena, &r->settings, value->key, *value);
    }
    const Json *older_name = json_get(place, "rope_type") ? NULL : json_get(place, "type");
    if (older_name) json_set(&r->im->arena, &r->settings, "rope_type", *older_name);
}

static void gather_key(Rope *r, const char *key, const char *as) {
    const Json *value = setting(r->im, key, JSON_NUMBER);
    if (value) json_set(&r->im->arena, &r->settings, as, *value);
}

static bool reads_older_keys(Rope *r, const Json *spec) {
    const Json *flag = setting_in(r->im, spec, "older_keys", JSON_BOOL);
    return !flag || flag->number != 0;
}

// A family that never had the older spelling takes only its defaults from those keys.
static void gather_older_keys(Rope *r, const Json *spec) {
    const char *own_theta = json_get_string(spec, "theta"), *theta = own_theta ? own_theta : "rope_theta";
    const Json *usual_theta = setting_in(r->im, family_part(r->im, "defaults"), theta, JSON_NUMBER);
    if (usual_theta) json_set(&r->im->arena, &r->settings, "rope_theta", *usual_theta);
    if (!reads_older_keys(r, spec)) return;
    gather_key(r, theta, "rope_theta");
    gather_key(r, "partial_rotary_factor", "partial_rotary_factor");
}

static void gather_for_layers(Rope *r, const Json *parameters, const Json *scaling, const char *layers) {
    Importer *im = r->im;
    for (int i = 0; parameters && i < parameters->count; i++)
        if (!ends_with(parameters->items[i].key, "_attention"))
            error_set_at(im->error, parameters->pos,
                         "'rope_parameters' must have an object for each type of layer");
    if (scaling && json_get(scaling, "type") && !json_get(scaling, "rope_type"))
        error_set_at(im->error, scaling->pos,
                     "write 'rope_type' for 'type', which transformers 5 passes over in %s models",
                     im->family->model_type);
    gather(r, setting_in(im, parameters, layers, JSON_OBJECT));
    gather(r, scaling);
}

static void gather_for_all_layers(Rope *r, const Json *parameters, const Json *scaling) {
    bool scaling_wins = scaling && scaling->count;
    if (scaling_wins && parameters)
        sink_printf(r->im->warnings, "as in transformers, 'rope_scaling' replaces all of 'rope_parameters', "
                                     "its rope_theta too");
    gather(r, scaling_wins ? scaling : parameters);
    gather_key(r, "original_max_position_embeddings", "original_max_position_embeddings");
}

// Older configs have rope_theta beside rope_scaling, and newer ones have everything under rope_parameters.
static void gather_settings(Rope *r, const Json *spec) {
    Importer *im = r->im;
    const char *layers = json_get_string(spec, "layers");
    bool is_scaled = reads_older_keys(r, spec) && !json_get(spec, "theta");
    const Json *parameters = setting(im, "rope_parameters", JSON_OBJECT),
               *scaling = is_scaled ? setting(im, "rope_scaling", JSON_OBJECT) : NULL;
    gather_older_keys(r, spec);
    if (!parameters && !(scaling && scaling->count)) gather(r, setting_in(im, spec, "defaults", JSON_OBJECT));
    if (layers)
        gather_for_layers(r, parameters, scaling, layers);
    else
        gather_for_all_layers(r, parameters, scaling);
}

// A fallback of 0 means that it is required.
static double number(Rope *r, const char *key, double fallback) {
    const Json *value = setting_in(r->im, &r->settings, key, JSON_NUMBER);
    double found = value ? value->number : fallback;
    if (found <= 0)
        error_set_at(r->im->error, (value ? value : r->im->config)->pos, "rope needs a positive '%s'", key);
    return found > 0 ? found : 1;
}

// For settings where transformers takes 0 for absent.
static double number_or(Rope *r, const char *key, double fallback) {
    const Json *value = setting_in(r->im, &r->settings, key, JSON_NUMBER);
    return value && value->number != 0 ? value->number : fallback;
}

static double first_context(Rope *r) {
    return number(r, "original_max_position_embeddings", dim_value(r->im, "P"));
}
static double stretch(Rope *r) { return number(r, "factor", dim_value(r->im, "P") / first_context(r)); }

// Llama 3 slows the pairs that turn few times in its first context, keeps those that turn often, and blends
// the rest.
static double kept_by_llama3(Rope *r, double frequency) {
    double turns = first_context(r) * frequency / (2 * M_PI), low = number(r, "low_freq_factor", 0),
           high = number(r, "high_freq_factor", 0);
    return turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
}

// The pair that turns so many times in the first context.
static double pair_with_turns(Rope *r, double turns) {
    return r->width * log(first_context(r) / (turns * 2 * M_PI)) / (2 * log(r->theta));
}

// YaRN does the same, but blends by the pair's number.
static double kept_by_yarn(Rope *r, int pair) {
    const Json *truncate = setting_in(r->im, &r->settings, "truncate", JSON_BOOL);
    double low = pair_with_turns(r, number_or(r, "beta_fast", 32)),
           high = pair_with_turns(r, number_or(r, "beta_slow", 1));
    bool truncates = !truncate || truncate->number != 0;
    low = fmax(truncates ? floor(low) : low, 0);
    high = fmin(truncates ? ceil(high) : high, r->width - 1);
    if (low == high) high += 0.001;
    return 1 - fmin(fmax((pair - low) / (high - low), 0), 1);
}

static double listed_factor(Rope *r, const char *key, int pair) {
    const Json *list = setting_in(r->im, &r->settings, key, JSON_ARRAY);
    if (list && 2 * list->count == r->width && list->items[pair].number > 0) return list->items[pair].number;
    error_set_at(r->im->error, (list ? list : r->im->config)->pos,
                 "longrope needs %g positive numbers in '%s'", r->width / 2, key);
    return 1;
}

static double frequency_of(Rope *r, int pair, const char *factors) {
    double plain = pow(r->theta, -2 * pair / r->width), kept;
    switch (r->scaling) {
    case LONGROPE: return plain / listed_factor(r, factors, pair);
    case PROPORTIONAL:
        return pair < floor(number(r, "partial_rotary_factor", 1) * r->size / 2)
                   ? plain / number(r, "factor", 1)
                   : 0;
    case YARN: kept = kept_by_yarn(r, pair); return plain * (kept + (1 - kept) / stretch(r));
    default:
        kept = r->scaling == LLAMA3 ? kept_by_llama3(r, plain) : 0;
        return plain * (kept + (1 - kept) / number(r, "factor", 0));
    }
}

static double yarn_gain(Rope *r, double weight) {
    return stretch(r) <= 1 ? 1 : 0.1 * weight * log(stretch(r)) + 1;
}

// What the turned part of q and of k is multiplied by.
static double gain_of(Rope *r) {
    if (r->scaling == LONGROPE)
        return number(r, "attention_factor",
                      stretch(r) <= 1 ? 1 : sqrt(1 + log(stretch(r)) / log(first_context(r))));
    if (r->scaling != YARN) return 1;
    double own = number_or(r, "mscale", 0), all = number_or(r, "mscale_all_dim", 0);
    return number(r, "attention_factor",
                  own != 0 && all != 0 ? yarn_gain(r, own) / yarn_gain(r, all) : yarn_gain(r, 1));
}

// DeepSeek's scores make up for what `mscale_all_dim` takes from the turned part.
static double gain_of_scores(Rope *r) {
    double all = r->scaling == PLAIN ? 0 : number_or(r, "mscale_all_dim", 0);
    return all == 0 ? 1 : pow(yarn_gain(r, all), 2);
}

static JsonTree *add_node(JsonTree *nodes, const char *out, const char *op, Strings in,
                          const char *condition) {
    JsonTree *node = json_add_object(nodes, NULL);
    json_add_string(node, "out", out);
    json_add_string(node, "op", op);
    json_add_strings(node, "in", in);
    if (condition) json_add_string(node, "if", condition);
    return node;
}

#define NAMES(...) ((Strings){(const char *[]){__VA_ARGS__}, COUNT_OF(((const char *[]){__VA_ARGS__}))})

static void add_rotation(Rope *r, JsonTree *nodes, const char *out, const char *factors,
                         const char *condition) {
    JsonTree *node = add_node(nodes, out, "rope", NAMES("x", "positions"), condition);
    if (r->width < r->size) json_add_double(node, "width", r->width);
    const char *interleaved = json_get_string(r->spec, "interleaved");
    if (interleaved) json_add_string(node, "interleaved", interleaved);
    if (gain_of(r) != 1) json_add_double(node, "scale", gain_of(r));
    if (r->scaling == PLAIN) {
        json_add_double(node, "theta", r->theta);
        return;
    }
    json_add_string(node, "comment",
                    arena_format(&r->im->arena, "theta %s, with %s scaling", phrase_double(r->theta).text,
                                 scaling_names[r->scaling]));
    JsonTree *frequencies = json_add_list(node, "frequencies");
    for (int pair = 0; 2 * pair < r->width && !r->im->error->status; pair++)
        json_add_f32(frequencies, NULL, frequency_of(r, pair, factors));
}

// A sequence that is longer than the first context takes the long factors, at all its positions. In a packed
// row each document chooses for itself.
static void add_long_or_short(Rope *r, JsonTree *nodes) {
    Arena *arena = &r->im->arena;
    const char *limit = arena_string(arena, phrase_double(first_context(r)).text);
    const char *is_long = arena_format(arena, "T > %s", limit),
               *is_mixed = arena_format(arena, "packed*(%s)", is_long);
    add_rotation(r, nodes, "y", "long_factor", is_long);
    add_rotation(r, nodes, "y", "short_factor", arena_format(arena, "T <= %s", limit));
    add_rotation(r, nodes, "short", "short_factor", is_mixed);
    add_node(nodes, "last", "LastPositions", NAMES("positions"), is_mixed);
    JsonTree *bound = add_node(nodes, "limit", "full", (Strings){0}, is_mixed);
    json_add_list(bound, "shape");
    json_add_double(bound, "value", first_context(r));
    add_node(nodes, "is_long", "ge", NAMES("last", "limit"), is_mixed);
    add_node(nodes, "y", "where", NAMES("is_long", "y", "short"), is_mixed);
    r->im->refill = (int64_t)fmin(first_context(r), INT32_MAX);
}

static void choose_scaling(Rope *r, const Json *spec) {
    const Json *named = setting_in(r->im, &r->settings, "rope_type", JSON_STRING);
    const Json *synonym = named ? json_get(json_get(spec, "synonyms"), named->string) : NULL;
    int scaling = PLAIN;
    if (named && json_expect_word(synonym ? synonym : named, scaling_names,
                                  "for import, the type of rope scaling", &scaling, r->im->error))
        r->scaling = (Scaling)scaling;
}

static void choose_width(Rope *r, const Json *spec) {
    Importer *im = r->im;
    const Json *size = json_require(spec, "size", "a rope", im->error),
               *partial = setting_in(im, spec, "partial", JSON_BOOL);
    if (!size || !eval_number(&im->dims, size, "a rope's size", &r->size)) return;
    double share = r->scaling == PROPORTIONAL ? 1 : number(r, "partial_rotary_factor", 1);
    if (share != 1 && !(partial && partial->number != 0))
        refuse_setting(im, json_get(&r->settings, "partial_rotary_factor"));
    r->width = floor(r->size * share);
    if (fmod(r->width, 2) != 0 || r->width < 2 || r->width > fmin(r->size, LARGEST_HEAD))
        error_set_at(im->error, im->config->pos,
                     "rope needs an even part of a head to turn, of at most %d, not %g of %g", LARGEST_HEAD,
                     r->width, r->size);
}

Json rope_module(Importer *im, const Json *spec, Json *dims) {
    static const char *const keys[] = {"interleaved", "score_gain", "ignores", "size",     "layers", "theta",
                                       "older_keys",  "defaults",   "partial", "synonyms", NULL};
    Rope r = {im, spec, {JSON_OBJECT}};
    if (!json_expect_keys(spec, keys, "a rope", im->error)) return (Json){JSON_OBJECT};
    gather_settings(&r, spec);
    choose_scaling(&r, spec);
    choose_width(&r, spec);
    r.theta = number(&r, "rope_theta", 0);
    const char *gain = json_get_string(spec, "score_gain");
    if (gain) json_set(&im->arena, dims, gain, json_number(gain_of_scores(&r)));
    JsonTree *module = json_new_object();
    json_add_strings(module, "inputs", NAMES("x", "positions"));
    JsonTree *nodes = json_add_list(module, "nodes");
    if (r.scaling == LONGROPE)
        add_long_or_short(&r, nodes);
    else
        add_rotation(&r, nodes, "y", NULL, NULL);
    json_add_strings(module, "outputs", NAMES("y"));
    return json_from_tree(&im->arena, module);
}
