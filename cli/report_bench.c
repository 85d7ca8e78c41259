// What `bench` prints.
#include "cli/cli.h"

void report_bench(const Engine *engine, const BenchResult *result, bool json, Text *out) {
    const char *name = engine->resident->signature.name;
    double gflops = 0;
    for (int i = 0; i < result->program->launches.count; i++)
        gflops += 1e-6 * (double)launch_kernel(result->program, i)->flops / result->step_ms;
    int64_t planned = program_footprint(result->program, engine->device->threads).total;
    if (json) {
        put_string(out, "{", "name", name);
        put_string(out, ", ", "step", result->trains ? "train" : "forward");
        put_string(out, ", ", "target", result->program->target);
        put_number(out, "step_ms", result->step_ms);
        text_printf(out, ", \"step_ms_quartiles\": [%.7g, %.7g]", result->quartiles_ms[0],
                    result->quartiles_ms[1]);
        put_count(out, "steps", result->steps);
        put_count(out, "ranks", mesh_size(engine->device->mesh));
        put_count(out, "threads", engine->device->threads);
        put_number(out, "gflop_per_s", gflops);
        put_number(out, "peak_rss_mb", (double)result->peak_resident / (1 << 20));
        put_count(out, "peak_bytes", planned);
        if (result->trains) put_number(out, "first_loss", result->first_loss);
        if (result->trains) put_number(out, "last_loss", result->last_loss);
    } else {
        text_printf(out, "%s: %.4g ms a %s (median of %" PRId64 "; quartiles %.4g and %.4g)\n", name,
                    result->step_ms, result->trains ? "training step" : "forward pass", result->steps,
                    result->quartiles_ms[0], result->quartiles_ms[1]);
        if (result->program->toolkit)
            text_printf(out, "%.1f GFLOP/s on %s, in %s of its memory\n", gflops, result->program->target,
                        phrase_bytes(planned).text);
        else
            text_printf(out, "%.1f GFLOP/s on %d thread%s; peak RSS %s, of which %s planned\n", gflops,
                        engine->device->threads, plural(engine->device->threads),
                        phrase_bytes(result->peak_resident).text, phrase_bytes(planned).text);
    }
    if (result->profile.program) report_profile(&result->profile, json, out);
    if (json) text_put(out, "}\n");
}
