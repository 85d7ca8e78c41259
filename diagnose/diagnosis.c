#include "diagnose/diagnosis.h"

#include <math.h>
#include <string.h>

// bf16 usually agrees with f32 within a few percent.
static const double POOR_AGREEMENT = 0.25, MANY_MORE_ZEROS = 0.2, MOSTLY_LOST = 0.5, LITTLE_LOST = 0.1;
// A gradient this far below the model's typical size is rounding noise, as a key bias's is.
static const double NOISE_FLOOR = 0.05;

// `setup` is -1 for a fault of the graph, and `param` NULL for one of the loss.
void add_finding(CheckReport *report, FindingKind kind, const char *message, const char *param, int setup) {
    int at = 0;
    while (at < report->findings.count && strcmp(report->findings.items[at].message, message) != 0) at++;
    if (at == report->findings.count) VEC_PUSH(&report->arena, report->findings, (Finding){kind, message});
    Finding *finding = &report->findings.items[at];
    if (param && strings_find(&finding->params, param) < 0) VEC_PUSH(&report->arena, finding->params, param);
    finding->setups |= setup < 0 ? (1U << SETUP_COUNT) - 1 : 1U << setup;
}

static double noise_norm(const CheckReport *report, const ParamReport *param) {
    int64_t total = 0;
    for (int i = 0; i < report->params.count; i++) total += report->params.items[i].size;
    return NOISE_FLOOR * report->setups[SETUP_F32].grad_norm *
           sqrt((double)param->size / (double)max64(total, 1));
}

double gradient_error(const CheckReport *report, const ParamReport *param, int setup) {
    double distance = param->in[setup].distance;
    return distance == 0 ? 0 : distance / fmax(param->in[SETUP_F32].norm, noise_norm(report, param));
}

static void judge(CheckReport *report, const ParamReport *param, int setup) {
    const GradientFacts *facts = &param->in[setup], *exact = &param->in[SETUP_F32];
    if (param->unreachable || facts->non_finite || exact->non_finite || facts->zero_share == 1) return;
    bool uses_f16 = setup >= SETUP_BF16_PARAMS_AUTOCAST && !strcmp(report->autocast, "f16"),
         poor = gradient_error(report, param, setup) > POOR_AGREEMENT;
    if (uses_f16 && facts->zero_share > exact->zero_share + MANY_MORE_ZEROS &&
        (poor || exact->norm > noise_norm(report, param)))
        add_finding(report, FINDING_SOME_UNDERFLOW,
                    "part of the gradient underflows f16: many more elements are zero than in f32",
                    param->name, setup);
    else if (poor)
        add_finding(report, FINDING_INACCURATE,
                    "the gradient is more than 25% away from f32's; \"precision\": \"f32\" on the nodes that "
                    "use it may help",
                    param->name, setup);

    if (facts->update_unknown || lost_share(facts) <= MOSTLY_LOST ||
        exact->norm < 1e-3 * noise_norm(report, param))
        return;
    if (setup == SETUP_F32)
        add_finding(report, FINDING_LOST_UPDATES,
                    "most of the update is below the resolution even of f32; raise the learning rate",
                    param->name, setup);
    else if (setup == SETUP_BF16_PARAMS)
        add_finding(report, FINDING_LOST_UPDATES,
                    "most of the update is below bf16's resolution, and round-to-nearest would lose it; "
                    "--param-dtype bf16 rounds stochastically, which keeps it on average but adds noise",
                    param->name, setup);
}

static bool has_finding(const CheckReport *report, int setup, FindingKind first, FindingKind last) {
    for (const Finding *finding = report->findings.items; finding < END_OF(report->findings); finding++)
        if (finding->setups & 1U << setup && finding->kind >= first && finding->kind <= last) return true;
    return false;
}

static bool is_sound(const CheckReport *report, int setup) {
    return !has_finding(report, setup, FINDING_UNREACHABLE, FINDING_NON_FINITE) &&
           !has_finding(report, setup, FINDING_SOME_UNDERFLOW, FINDING_INACCURATE);
}

static void advise(CheckReport *report) {
    GradientFacts all = {0};
    for (int i = 0; i < report->params.count; i++) {
        all.update += report->params.items[i].in[SETUP_BF16_PARAMS].update;
        all.lost_update += report->params.items[i].in[SETUP_BF16_PARAMS].lost_update;
        all.update_unknown |= report->params.items[i].in[SETUP_BF16_PARAMS].update_unknown;
    }
    report->flags = "";
    if (!report->params.count) {
        report->advice = "The model has no trainable parameter.";
    } else if (!is_sound(report, SETUP_F32)) {
        report->advice = "Fix the model first: no flag will help.";
    } else if (is_sound(report, SETUP_AUTOCAST) && all.update_unknown) {
        report->flags = arena_format(&report->arena, "--autocast %s", report->autocast);
        report->advice =
            arena_format(&report->arena,
                         "Use %s. Keep the parameters in f32: an optimizer here mixes elements, so "
                         "what bf16 would lose of its update is not measured.",
                         report->flags);
    } else if (is_sound(report, SETUP_AUTOCAST)) {
        bool narrow = is_sound(report, SETUP_BF16_PARAMS_AUTOCAST) && lost_share(&all) < LITTLE_LOST;
        report->flags = arena_format(&report->arena, "--autocast %s", report->autocast);
        report->advice = arena_format(
            &report->arena, "Use %s. %s %.1f%% of the whole update is below bf16's resolution.",
            report->flags,
            narrow ? "To save more memory, add --param-dtype bf16:" : "Keep the parameters in f32:",
            100 * lost_share(&all));
    } else if (!strcmp(report->autocast, "fp8")) {
        report->flags = "--autocast bf16";
        report->advice = "Try --autocast bf16, or keep the layers concerned in bf16, and check again.";
    } else if (!strcmp(report->autocast, "f16")) {
        report->flags = "--autocast bf16";
        report->advice = "Do not use f16. Try --autocast bf16, which has the range of f32, and check again.";
    } else {
        report->advice =
            "Train in f32, with no --autocast, or keep the nodes concerned in f32 and check again.";
    }
}

void diagnose(CheckReport *report) {
    report->gradients_flow = report->params.count > 0;
    for (int setup = 0; setup < SETUP_COUNT; setup++) {
        for (int i = 0; i < report->params.count; i++) judge(report, &report->params.items[i], setup);
        report->gradients_flow &= !has_finding(report, setup, FINDING_UNREACHABLE, FINDING_NON_FINITE);
    }
    advise(report);
}
