// Keras's learning-rate schedules, as formulas for `lr_factor`.
#include <math.h>
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)
#define DONE "(step-1)" // Keras counts the steps that are done
#define PI "3.141592653589793"

static double number_of(Keras *k, const Json *config, const char *key) {
    if (!option(k, config, key, JSON_NUMBER)) refuse(k, config, "the schedule needs '%s'", key);
    return number_option(k, config, key, 1);
}

static double steps_of(Keras *k, const Json *config, const char *key) {
    double steps = number_of(k, config, key);
    if (steps <= 0) refuse(k, config, "'%s' must be positive", key);
    return steps;
}

// The rates that a schedule passes through, as shares of its `lr`. A rate of 0 throughout needs no factor.
static double share_of(double rate, double lr) { return lr != 0 ? rate / lr : 0; }

static const char *periods_done(Keras *k, const Json *config) {
    const char *periods = FORMAT(DONE "/%.15g", steps_of(k, config, "decay_steps"));
    return flag_option(k, config, "staircase", false) ? FORMAT("floor(%s)", periods) : periods;
}

static Schedule exponential(Keras *k, const Json *config) {
    return (Schedule){number_of(k, config, "initial_learning_rate"),
                      FORMAT("pow(%.15g, %s)", number_of(k, config, "decay_rate"), periods_done(k, config))};
}

static Schedule inverse_time(Keras *k, const Json *config) {
    return (Schedule){
        number_of(k, config, "initial_learning_rate"),
        FORMAT("1/(1 + %.15g*%s)", number_of(k, config, "decay_rate"), periods_done(k, config))};
}

static Schedule polynomial(Keras *k, const Json *config) {
    double first = number_of(k, config, "initial_learning_rate"),
           last = number_of(k, config, "end_learning_rate");
    double lr = fmax(first, last);
    const char *periods = periods_done(k, config);
    const char *progress =
        flag_option(k, config, "cycle", false) ? FORMAT("%s/max(ceil(%s), 1)", periods, periods) : periods;
    return (Schedule){lr, FORMAT("%.15g + %.15g*pow(max(1 - %s, 0), %.15g)", share_of(last, lr),
                                 share_of(first - last, lr), progress, number_of(k, config, "power"))};
}

static Schedule piecewise(Keras *k, const Json *config) {
    const Json *boundaries = option(k, config, "boundaries", JSON_ARRAY),
               *values = option(k, config, "values", JSON_ARRAY);
    if (!boundaries || !values || values->count != boundaries->count + 1) {
        refuse(k, config, "the schedule needs one more value than it has boundaries");
        return (Schedule){0};
    }
    double lr = 0;
    for (int i = 0; i < values->count && json_expect(&values->items[i], JSON_NUMBER, "a rate", k->error); i++)
        lr = fmax(lr, values->items[i].number);
    Text formula = {0};
    text_put(&formula, "pick(0");
    for (int i = 0;
         i < boundaries->count && json_expect(&boundaries->items[i], JSON_NUMBER, "a boundary", k->error);
         i++)
        text_printf(&formula, " + (" DONE " > %.15g)", boundaries->items[i].number);
    for (int i = 0; i < values->count; i++)
        text_printf(&formula, ", %.15g", share_of(values->items[i].number, lr));
    text_put(&formula, ")");
    return (Schedule){lr, text_finish(&formula, &k->arena).data};
}

// From `height` down to the config's alpha, as the progress goes from 0 to 1.
static const char *half_cosine(Keras *k, const Json *config, const char *progress, const char *height) {
    double alpha = number_option(k, config, "alpha", 0);
    return FORMAT("%.15g + %.15g*%s*(1 + cos(" PI "*%s))", alpha, (1 - alpha) / 2, height, progress);
}

static Schedule cosine(Keras *k, const Json *config) {
    bool warms_up = option(k, config, "warmup_target", JSON_NUMBER);
    double first = number_of(k, config, "initial_learning_rate"),
           lr = number_option(k, config, "warmup_target", first);
    double warmup = warms_up ? number_option(k, config, "warmup_steps", 0) : 0;
    const char *progress =
        FORMAT("min((" DONE "-%.15g)/%.15g, 1)", warmup, steps_of(k, config, "decay_steps"));
    const char *decay = half_cosine(k, config, progress, "1");
    if (warmup <= 0) return (Schedule){lr, decay};
    return (Schedule){lr, FORMAT("pick(" DONE " < %.15g, %s, %.15g + %.15g*" DONE "/%.15g)", warmup, decay,
                                 share_of(first, lr), share_of(lr - first, lr), warmup)};
}

// Each period is t_mul times as long as the one before, and m_mul times as high.
static Schedule cosine_with_restarts(Keras *k, const Json *config) {
    double growth = number_of(k, config, "t_mul");
    if (growth < 1) refuse(k, config, "tpcc imports only a 't_mul' of at least 1");
    const char *periods = FORMAT("(" DONE "/%.15g)", steps_of(k, config, "first_decay_steps"));
    const char *restarts = FORMAT("floor(%s)", periods), *progress = FORMAT("(%s - %s)", periods, restarts);
    if (growth > 1) {
        const char *reached = FORMAT("(1 + %s*%.15g)", periods, growth - 1);
        restarts = FORMAT("floor(log(%s)/log(%.15g) + 1e-9)", reached, growth);
        progress = FORMAT("(%s/pow(%.15g, %s) - 1)/%.15g", reached, growth, restarts, growth - 1);
    }
    const char *height = FORMAT("pow(%.15g, %s)", number_of(k, config, "m_mul"), restarts);
    return (Schedule){number_of(k, config, "initial_learning_rate"),
                      half_cosine(k, config, progress, height)};
}

static const struct {
    const char *name;
    Schedule (*read)(Keras *k, const Json *config);
    const char *const *settings;
} schedules[] = {
    {"ExponentialDecay", exponential,
     WORDS("name", "initial_learning_rate", "decay_steps", "decay_rate", "staircase")},
    {"InverseTimeDecay", inverse_time,
     WORDS("name", "initial_learning_rate", "decay_steps", "decay_rate", "staircase")},
    {"PolynomialDecay", polynomial,
     WORDS("name", "initial_learning_rate", "decay_steps", "end_learning_rate", "power", "cycle")},
    {"PiecewiseConstantDecay", piecewise, WORDS("name", "boundaries", "values")},
    {"CosineDecay", cosine,
     WORDS("name", "initial_learning_rate", "decay_steps", "alpha", "warmup_target", "warmup_steps")},
    {"CosineDecayRestarts", cosine_with_restarts,
     WORDS("name", "initial_learning_rate", "first_decay_steps", "t_mul", "m_mul", "alpha")},
};

Schedule read_schedule(Keras *k, const Json *given) {
    const Json *config = option(k, given, "config", JSON_OBJECT);
    for (int i = 0; config && is_keras_own(given) && i < COUNT_OF(schedules); i++) {
        if (!is_of_class(given, schedules[i].name)) continue;
        expect_options(k, config, schedules[i].settings, "the schedule");
        return schedules[i].read(k, config);
    }
    const char *name = json_get_string(given, "class_name");
    refuse(k, given, "the learning_rate is a %s, which is not one of Keras's own schedules",
           name ? name : "dict");
    return (Schedule){0};
}
