// What `bench` prints.
#include "cli/cli.h"
#include "cli/inspect/inspect.h"

static double gflop_per_second(const BenchResult *result) {
    const Program *program = result->program;
    double flops = 0;
    for (int i = 0; i < program->launches.count; i++)
        flops += (double)launch_kernel(program, i)->flops * (double)program->launches.items[i].turns;
    return 1e-6 * flops / result->step_ms;
}

static int64_t planned_bytes(const Engine *engine, const BenchResult *result) {
    return program_footprint(result->program, engine->device->threads).total;
}

static void print_as_json(const Engine *engine, const BenchResult *result, Text *out) {
    JsonTree *object = json_new_object();
    json_add_string(object, "name", engine->resident->signature.name);
    json_add_string(object, "step", result->trains ? "train" : "forward");
    json_add_string(object, "target", result->program->target);
    json_add_f32(object, "step_ms", result->step_ms);
    JsonTree *quartiles = json_add_list(object, "step_ms_quartiles");
    json_add_f32(quartiles, NULL, result->quartiles_ms[0]);
    json_add_f32(quartiles, NULL, result->quartiles_ms[1]);
    json_add_integer(object, "steps", result->steps);
    json_add_integer(object, "ranks", mesh_size(engine->device->mesh));
    json_add_integer(object, "threads", engine->device->threads);
    json_add_f32(object, "gflop_per_s", gflop_per_second(result));
    json_add_f32(object, "peak_rss_mb", (double)result->peak_resident / (1 << 20));
    json_add_integer(object, "peak_bytes", planned_bytes(engine, result));
    if (result->trains) {
        json_add_f32(object, "first_loss", result->first_loss);
        json_add_f32(object, "last_loss", result->last_loss);
    }
    if (engine->search) search_as_json(engine->search, json_add_object(object, "search"));
    if (result->profile.program) profile_as_json(&result->profile, object);
    json_print_line(out, object);
    json_free(object);
}

void report_bench(const Engine *engine, const BenchResult *result, bool json, Text *out) {
    if (json) {
        print_as_json(engine, result, out);
        return;
    }
    double gflops = gflop_per_second(result);
    Phrase planned = phrase_bytes(planned_bytes(engine, result));
    int threads = engine->device->threads;
    text_printf(out, "%s: %.4g ms a %s (median of %" PRId64 "; quartiles %.4g and %.4g)\n",
                engine->resident->signature.name, result->step_ms,
                result->trains ? "training step" : "forward pass", result->steps, result->quartiles_ms[0],
                result->quartiles_ms[1]);
    if (on_accelerator(result->program))
        text_printf(out, "%.1f GFLOP/s on %s, in %s of its memory\n", gflops, result->program->target,
                    planned.text);
    else
        text_printf(out, "%.1f GFLOP/s on %d thread%s; peak RSS %s, of which %s planned\n", gflops, threads,
                    plural(threads), phrase_bytes(result->peak_resident).text, planned.text);
    if (result->profile.program) report_profile(&result->profile, out);
}
