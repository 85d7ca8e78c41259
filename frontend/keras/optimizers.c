// Keras's optimizers, as settings of those in std/optim. All of Keras's decouple their weight decay.
#include <string.h>

#include "frontend/keras/keras.h"

#define LACKING_SETTINGS                                                                                     \
    "use_ema", "clipnorm", "clipvalue", "gradient_accumulation_steps", "loss_scale_factor"
#define SETTINGS(...)                                                                                        \
    WORDS("name", "learning_rate", "weight_decay", "global_clipnorm", "ema_momentum",                        \
          "ema_overwrite_frequency", LACKING_SETTINGS, __VA_ARGS__)

// The `train` block, and the config that it comes from.
typedef struct {
    Keras *k;
    const Json *config;
    JsonTree *train;
    bool decays;
} Translation;

static void copy_number(const Translation *t, const char *theirs, const char *ours, double fallback) {
    json_add_double(t->train, ours, number_option(t->k, t->config, theirs, fallback));
}

static void turn_on_if(const Translation *t, const char *key, bool wanted) {
    if (wanted) json_add_bool(t->train, key, true);
}

static void copy_flag(const Translation *t, const char *key) {
    turn_on_if(t, key, flag_option(t->k, t->config, key, false));
}

// Keras's momentum is of the changes, and so keeps the rates of earlier steps.
static bool copy_momentum(const Translation *t) {
    bool has_momentum = is_set(json_get(t->config, "momentum"));
    copy_number(t, "momentum", "momentum", 0);
    turn_on_if(t, "lr_in_momentum", has_momentum);
    return has_momentum;
}

static void copy_betas(const Translation *t, double second) {
    JsonTree *betas = json_add_list(t->train, "betas");
    json_add_double(betas, NULL, number_option(t->k, t->config, "beta_1", 0.9));
    json_add_double(betas, NULL, number_option(t->k, t->config, "beta_2", second));
}

static void copy_epsilon(const Translation *t, const char *placement) {
    copy_number(t, "epsilon", "eps", 1e-7);
    json_add_bool(t->train, placement, true);
}

static void sgd(const Translation *t) {
    if (copy_momentum(t)) copy_flag(t, "nesterov");
    turn_on_if(t, "decoupled_weight_decay", t->decays);
}

static void adam(const Translation *t) {
    copy_betas(t, 0.999);
    copy_epsilon(t, "eps_first");
    copy_flag(t, "amsgrad");
}

static void rmsprop(const Translation *t) {
    copy_number(t, "rho", "alpha", 0.9);
    copy_momentum(t);
    copy_epsilon(t, "eps_inside");
    copy_flag(t, "centered");
    turn_on_if(t, "decoupled_weight_decay", t->decays);
}

static void adagrad(const Translation *t) {
    copy_number(t, "initial_accumulator_value", "initial_accumulator_value", 0.1);
    copy_epsilon(t, "eps_inside");
    turn_on_if(t, "decoupled_weight_decay", t->decays);
}

static void lion(const Translation *t) { copy_betas(t, 0.99); }

typedef struct {
    const char *name;
    void (*translate)(const Translation *t);
    const char *const *settings;
    double lr, weight_decay; // Keras's defaults
} OptimizerKind;

static const OptimizerKind optimizer_kinds[] = {
    {"sgd", sgd, SETTINGS("momentum", "nesterov"), 0.01},
    {"adam", adam, SETTINGS("beta_1", "beta_2", "epsilon", "amsgrad"), 0.001},
    {"adamw", adam, SETTINGS("beta_1", "beta_2", "epsilon", "amsgrad"), 0.001, 0.004},
    {"rmsprop", rmsprop, SETTINGS("rho", "momentum", "epsilon", "centered"), 0.001},
    {"adagrad", adagrad, SETTINGS("initial_accumulator_value", "epsilon"), 0.001},
    {"lion", lion, SETTINGS("beta_1", "beta_2"), 0.001},
};

// NULL after an error.
static const OptimizerKind *find_optimizer(Keras *k, const Json *optimizer) {
    const char *name = plain_name(k, optimizer);
    const OptimizerKind *found = NULL;
    for (int i = 0; i < COUNT_OF(optimizer_kinds); i++)
        if (!strcmp(name, optimizer_kinds[i].name)) found = &optimizer_kinds[i];
    if (!found)
        refuse(k, optimizer,
               "tpcc imports SGD, Adam, AdamW, RMSprop, Adagrad and Lion, not '%s'; compile the model with "
               "one of them",
               name);
    if (!is_keras_own(optimizer)) refuse(k, optimizer, "the optimizer '%s' is not Keras's own", name);
    return k->error->status ? NULL : found;
}

static void add_rate(const Translation *t, double fallback) {
    const Json *rate = json_get(t->config, "learning_rate");
    if (!rate || rate->kind != JSON_OBJECT) {
        copy_number(t, "learning_rate", "lr", fallback);
        return;
    }
    Schedule schedule = read_schedule(t->k, rate);
    json_add_double(t->train, "lr", schedule.lr);
    if (schedule.factor) json_add_string(t->train, "lr_factor", schedule.factor);
}

void add_optimizer_settings(Keras *k, const Json *optimizer) {
    const Json *inner = json_get(json_get(optimizer, "config"), "inner_optimizer");
    if (inner && is_of_class(optimizer, "LossScaleOptimizer") && is_keras_own(optimizer)) {
        sink_printf(k->warnings, "the LossScaleOptimizer's own settings are not used: tpcc scales the loss "
                                 "itself, under --autocast f16");
        optimizer = inner;
    }
    const OptimizerKind *kind = find_optimizer(k, optimizer);
    if (!kind) return;
    const Json *config = json_get(optimizer, "config");
    refuse_options(k, config, WORDS(LACKING_SETTINGS));
    expect_options(k, config, kind->settings, "the optimizer");
    double decay = number_option(k, config, "weight_decay", kind->weight_decay);
    Translation t = {k, config, json_add_object(k->model, "train"), .decays = decay != 0};
    json_add_string(t.train, "optimizer", kind->translate != adam ? kind->name : t.decays ? "adamw" : "adam");
    add_rate(&t, kind->lr);
    json_add_double(t.train, "weight_decay", decay);
    kind->translate(&t);
    double clip = number_option(k, config, "global_clipnorm", 0);
    if (clip > 0) json_add_double(t.train, "clip_norm", clip);
}
