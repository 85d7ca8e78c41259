// The output of `check`, for people and as JSON.
#include <string.h>

#include "cli/cli.h"

static const char *const kind_names[] = {"unreachable",   "zero",           "underflow",  "non_finite",
                                         "zero_at_first", "some_underflow", "inaccurate", "lost_updates"};

static void params_as_json(const CheckReport *report, Text *out) {
    for (int i = 0; i < report->params.count; i++) {
        const ParamReport *param = &report->params.items[i];
        put_string(out, i ? ", {" : "{", "name", param->name);
        if (param->unreachable) put_string(out, ", ", "unreachable", param->unreachable);
        for (int s = 0; s < SETUP_COUNT; s++) {
            put_string(out, s ? "}, {" : ", \"setups\": [{", "setup", report->setups[s].name);
            put_number(out, "grad_norm", param->in[s].norm);
            put_number(out, "zero_share", param->in[s].zero_share);
            put_count(out, "non_finite", param->in[s].non_finite);
            put_number(out, "error", gradient_error(report, param, s));
            put_number(out, "lost_update_share", lost_share(&param->in[s]));
        }
        text_put(out, "}]}");
    }
}

static void finding_as_json(const CheckReport *report, const Finding *finding, Text *out) {
    put_string(out, "{", "kind", kind_names[finding->kind]);
    put_string(out, finding_is_fatal(finding) ? ", \"fatal\": true, " : ", \"fatal\": false, ", "message",
               finding->message);
    text_put(out, ", \"parameters\": [");
    for (int i = 0; i < finding->params.count; i++) {
        text_put(out, i ? ", " : "");
        text_json_string(out, finding->params.items[i]);
    }
    text_put(out, "], \"setups\": [");
    for (int s = 0, listed = 0; s < SETUP_COUNT; s++)
        if (finding->setups & 1U << s)
            text_printf(out, "%s\"%s\"", listed++ ? ", " : "", report->setups[s].name);
    text_put(out, "]}");
}

static void check_as_json(const CheckReport *report, Text *out) {
    put_string(out, "{", "name", report->model_name);
    text_printf(out, ", \"gradients_flow\": %s", report->gradients_flow ? "true" : "false");
    put_string(out, ", ", "flags", report->flags);
    put_string(out, ", ", "advice", report->advice);
    for (int s = 0; s < SETUP_COUNT; s++) {
        const SetupReport *setup = &report->setups[s];
        put_string(out, s ? "}, {" : ", \"setups\": [{", "name", setup->name);
        put_string(out, ", ", "flags", setup->flags);
        put_number(out, "loss", setup->loss);
        put_number(out, "grad_norm", setup->grad_norm);
        if (setup->loss_scale > 0) put_number(out, "loss_scale", setup->loss_scale);
    }
    text_put(out, "}], \"parameters\": [");
    params_as_json(report, out);
    text_put(out, "], \"findings\": [");
    for (int i = 0; i < report->findings.count; i++) {
        text_put(out, i ? ", " : "");
        finding_as_json(report, &report->findings.items[i], out);
    }
    text_put(out, "]}\n");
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
