// What a run writes into its folder.
#include <math.h>

#include "runtime/hugging_face_files.h"
#include "train/trainer.h"

// A run that resumes needs no --weights, and then has its other towers only in what it saved last.
static Strings sources_of_towers(const Trainer *t, Arena *arena) {
    Strings sources = t->options->weights;
    sources.capacity = sources.count; // so that adding to it makes a copy
    if (t->options->resume) VEC_PUSH(arena, sources, t->options->folder);
    return sources;
}

static bool write_weights(Trainer *t, const Signature *weights, const char *folder, Arena *scratch) {
    const TrainHooks *hooks = &t->job->hooks;
    if (hooks->save_weights) return hooks->save_weights(hooks->context, weights, folder, &t->base);
    bool leads = engine_leads(t->engine);
    Strings sources = sources_of_towers(t, scratch);
    return (!leads || make_folders(folder, 0777, t->error)) &&
           weights_write(weights, t->engine->device, &sources, &t->base, &(TensorWriter){0},
                         path_join(scratch, folder, WEIGHTS_NAME), t->error) &&
           (!leads || copy_hugging_face_files(&t->options->weights, folder, t->error));
}

static bool save_weights(Trainer *t, bool averaged, const char *folder, Arena *scratch) {
    Signature weights = averaged ? signature_of_averages(signature_of_run(t), scratch) : *signature_of_run(t);
    bool adds_files = t->files_of_data.count && engine_leads(t->engine);
    return write_weights(t, &weights, folder, scratch) &&
           (!adds_files || write_hugging_face_files(&t->files_of_data, folder, t->error));
}

static bool save_average(Trainer *t, Arena *scratch) {
    if (!signature_of_run(t)->train.averages || !t->progress.step) return true;
    return save_weights(t, true, path_join(scratch, t->options->folder, AVERAGE_FOLDER), scratch);
}

static bool take_earlier_runs_place(Trainer *t) {
    bool replaces = t->replaces_run && engine_leads(t->engine);
    t->replaces_run = false;
    return !replaces ||
           (train_log_take_place(&t->log, t->error) && replace_earlier_run(&t->folder, t->error));
}

static bool save_extras(Trainer *t, Arena *scratch) {
    const TrainOptions *options = t->options;
    Text plot = {0};
    curve_as_svg(&t->progress.curve, &plot);
    return write_file(path_join(scratch, options->folder, PLOT_NAME), text_finish(&plot, scratch),
                      t->error) &&
           (options->keep <= 0 || keep_checkpoint(&t->folder, steps_done(t), options->keep, t->error));
}

// The log must not fall behind the checkpoint, which alone is enough to resume from. All ranks wait, since
// one that left early would make its launcher end the one that is writing.
bool save_run(Trainer *t) {
    const TrainHooks *hooks = &t->job->hooks;
    if (!t->options->folder) return true;
    Arena scratch = {0};
    bool ok =
        train_log_sync(&t->log, t->error) &&
        checkpoint_save(t->checkpoint, signature_of_run(t), t->engine->device, &t->progress, t->error) &&
        take_earlier_runs_place(t) && save_weights(t, false, t->options->folder, &scratch) &&
        save_average(t, &scratch) && (!engine_leads(t->engine) || save_extras(t, &scratch)) &&
        wait_for_all(t);
    arena_free(&scratch);
    t->saved_at = seconds_now();
    if (ok && hooks->on_save) t->asked_to_stop |= hooks->on_save(hooks->context, &t->report);
    return ok;
}

bool keep_if_best(Trainer *t) {
    Progress *at = &t->progress;
    double loss = t->scores.values[0];
    if (!t->options->keep_best || !isfinite(loss) || (at->best_step && loss >= at->best_loss)) return true;
    at->best_step = steps_done(t);
    at->best_loss = loss;
    Arena scratch = {0};
    const char *name = t->replaces_run ? BEST_FOLDER UNSAVED : BEST_FOLDER;
    bool ok = save_weights(t, t->options->eval_ema, path_join(&scratch, t->options->folder, name), &scratch);
    arena_free(&scratch);
    return ok;
}
