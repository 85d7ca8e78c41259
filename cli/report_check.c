// The output of `check`, for people and as JSON.
#include <string.h>

#include "cli/cli.h"

static const char *const kind_names[] = {"unreachable",   "zero",           "underflow",  "non_finite",
                                         "zero_at_first", "some_underflow", "inaccurate", "lost_updates"};

static void setup_as_json(const SetupReport *setup, JsonTree *object) {
    json_add_string(object, "name", setup->name);
    json_add_string(object, "flags", setup->flags);
    json_add_f32(object, "loss", setup->loss);
    json_add_f32(object, "grad_norm", setup->grad_norm);
    if (setup->loss_scale > 0) json_add_f32(object, "loss_scale", setup->loss_scale);
}

static void param_as_json(const CheckReport *report, const ParamReport *param, JsonTree *object) {
    json_add_string(object, "name", param->name);
    if (param->unreachable) json_add_string(object, "unreachable", param->unreachable);
    JsonTree *setups = json_add_list(object, "setups");
    for (int s = 0; s < SETUP_COUNT; s++) {
        JsonTree *setup = json_add_object(setups, NULL);
        json_add_string(setup, "setup", report->setups[s].name);
        json_add_f32(setup, "grad_norm", param->in[s].norm);
        json_add_f32(setup, "zero_share", param->in[s].zero_share);
        json_add_integer(setup, "non_finite", param->in[s].non_finite);
        json_add_f32(setup, "error", gradient_error(report, param, s));
        json_add_f32(setup, "lost_update_share", lost_share(&param->in[s]));
    }
}

static void finding_as_json(const CheckReport *report, const Finding *finding, JsonTree *object) {
    json_add_string(object, "kind", kind_names[finding->kind]);
    json_add_bool(object, "fatal", finding_is_fatal(finding));
    json_add_string(object, "message", finding->message);
    json_add_strings(object, "parameters", finding->params);
    JsonTree *setups = json_add_list(object, "setups");
    for (int s = 0; s < SETUP_COUNT; s++)
        if (finding->setups & 1U << s) json_add_string(setups, NULL, report->setups[s].name);
}

static void check_as_json(const CheckReport *report, Text *out) {
    JsonTree *object = json_new_object();
    json_add_string(object, "name", report->model_name);
    json_add_bool(object, "gradients_flow", report->gradients_flow);
    json_add_string(object, "flags", report->flags);
    json_add_string(object, "advice", report->advice);
    JsonTree *setups = json_add_list(object, "setups");
    for (int s = 0; s < SETUP_COUNT; s++) setup_as_json(&report->setups[s], json_add_object(setups, NULL));
    JsonTree *params = json_add_list(object, "parameters");
    for (int i = 0; i < report->params.count; i++)
        param_as_json(report, &report->params.items[i], json_add_object(params, NULL));
    JsonTree *findings = json_add_list(object, "findings");
    for (int i = 0; i < report->findings.count; i++)
        finding_as_json(report, &report->findings.items[i], json_add_object(findings, NULL));
    json_print_line(out, object);
    json_free(object);
}

static void print_setup(const CheckReport *report, int s, Text *out) {
    const SetupReport *setup = &report->setups[s];
    int width = (int)strlen("parameter");
    for (int i = 0; i < report->params.count; i++)
        width = (int)max64(width, (int64_t)strlen(report->params.items[i].name));
    text_printf(out, "%s: loss %.6g, gradient norm %.4g", setup->name, setup->loss, setup->grad_norm);
    if (setup->loss_scale > 0) text_printf(out, ", loss scale %g", setup->loss_scale);
    text_printf(out, "\n  %-*s  grad norm   zeros  non-finite  off f32  update lost\n", width, "parameter");
    for (const ParamReport *param = report->params.items; param < END_OF(report->params); param++) {
        const GradientFacts *facts = &param->in[s];
        text_printf(out, "  %-*s  %9.3e  %5.1f%%  %10" PRId64 "  %6.2f%%  %10.1f%%\n", width, param->name,
                    facts->norm, 100 * facts->zero_share, facts->non_finite,
                    100 * gradient_error(report, param, s), 100 * lost_share(facts));
    }
    text_put(out, "\n");
}

static void print_finding(const CheckReport *report, const Finding *finding, Text *out) {
    enum { NOTED_NAMES = 6 };
    bool fatal = finding_is_fatal(finding);
    text_printf(out, "  %s: %s", fatal ? "fault" : "note", finding->message);
    int shown = fatal ? finding->params.count : (int)min64(finding->params.count, NOTED_NAMES);
    for (int i = 0; i < shown; i++)
        text_printf(out, "%s%s", i ? ", " : "\n    parameters: ", finding->params.items[i]);
    if (shown < finding->params.count) text_printf(out, " and %d more", finding->params.count - shown);
    for (int s = 0, listed = 0; s < SETUP_COUNT && !(finding->setups & 1U << SETUP_F32); s++)
        if (finding->setups & 1U << s)
            text_printf(out, "%s%s", listed++ ? "; " : "\n    with: ", report->setups[s].name);
    text_put(out, "\n");
}

void report_check(const CheckReport *report, bool json, Text *out) {
    if (json) {
        check_as_json(report, out);
        return;
    }
    for (int s = 0; s < SETUP_COUNT; s++) print_setup(report, s, out);
    text_printf(out, "Diagnosis of %s: %s\n", report->model_name,
                report->gradients_flow ? "gradients flow in all four set-ups." : "gradients do not flow.");
    for (int i = 0; i < report->findings.count; i++) print_finding(report, &report->findings.items[i], out);
    text_printf(out, "%s\n", report->advice);
}
