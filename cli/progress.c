#include <math.h>
#include <stdio.h>

#include "cli/cli.h"

static const double SECONDS_PER_UPDATE = 0.2, SECONDS_PER_LINE = 3;

static Phrase phrase_duration(double seconds) {
    Phrase phrase;
    long whole = lround(seconds);
    if (whole < 3600)
        snprintf(phrase.text, sizeof phrase.text, "%ld:%02ld", whole / 60, whole % 60);
    else
        snprintf(phrase.text, sizeof phrase.text, "%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60,
                 whole % 60);
    return phrase;
}

void end_progress(ProgressMeter *meter) {
    if (meter->line_open) fputc('\n', stderr);
    meter->line_open = false;
}

static void show_means(ProgressMeter *meter, const char *title, int64_t number, Strings names,
                       const double *means) {
    end_progress(meter);
    fprintf(stderr, "%s %" PRId64 ":", title, number);
    for (int i = 0; i < names.count; i++) fprintf(stderr, "  %s %.5g", names.items[i], means[i]);
    fputc('\n', stderr);
}

bool show_baseline(void *context, const StepReport *report) {
    show_means(context, "eval before training, at step", 0, report->names, report->baseline->values);
    return false;
}

static void show_step(ProgressMeter *meter, const StepReport *report) {
    double left = meter->seconds / (double)meter->steps * (double)(report->total_steps - report->step);
    fprintf(stderr, "%sstep %" PRId64 "/%" PRId64, meter->terminal ? "\r\033[K" : "", report->step,
            report->total_steps);
    for (int i = 0; i < report->names.count; i++)
        fprintf(stderr, "  %s %.4f", report->names.items[i], report->values[i]);
    fprintf(stderr, "  %s %s/s  %s left", phrase_count(llround(meter->work / meter->seconds)).text,
            report->tokens ? "tokens" : "examples", phrase_duration(left).text);
    meter->line_open = true;
}

// The first and last steps always get a line. Epochs that pass in a blink are not all shown, unless few.
bool show_progress(void *context, const StepReport *report) {
    enum { EPOCHS_ALWAYS_SHOWN = 50 };
    ProgressMeter *meter = context;
    double now = seconds_now();
    meter->seconds += report->seconds;
    meter->work += (double)(report->tokens ? report->tokens : report->examples);
    meter->steps++;
    bool keep = meter->last_kept == 0 || report->step == report->total_steps ||
                now - meter->last_kept >= SECONDS_PER_LINE;
    if (keep || (meter->terminal && now - meter->last_shown >= SECONDS_PER_UPDATE)) {
        show_step(meter, report);
        meter->last_shown = now;
    }
    if (keep) {
        end_progress(meter);
        *meter = (ProgressMeter){meter->terminal, .last_shown = now, .last_kept = now};
    }
    bool show = keep || report->epoch <= EPOCHS_ALWAYS_SHOWN;
    if (report->ends_epoch && show)
        show_means(meter, "epoch", report->epoch, report->names, report->epoch_means);
    if (report->evaluation && show)
        show_means(meter, "eval at step", report->step, report->names, report->evaluation->values);
    return false;
}
