// Holds what a case gives against what it expects.
#include "cli/golden/case.h"

#include <string.h>

#include "base/files.h"
#include "diagnose/bisect.h"

static void judge(Case *c, const char *what, Distance distance, Shape shape, double allowed) {
    if (distance.error > allowed)
        text_printf(&c->faults, "%s: %s (%.0e is allowed)\n", what, phrase_distance(distance, shape).text,
                    allowed);
}

// NULL after noting a fault.
static const StoredTensor *counterpart(Case *c, const TensorFile *file, const StoredTensor *want) {
    const StoredTensor *found = tensor_find(file, want->name);
    if (!found)
        text_printf(&c->faults, "%s: missing\n", want->name);
    else if (!shape_equal(found->shape, want->shape))
        text_printf(&c->faults, "%s: the shape is %s, expected %s\n", want->name,
                    phrase_shape(found->shape).text, phrase_shape(want->shape).text);
    return found && shape_equal(found->shape, want->shape) ? found : NULL;
}

static void compare_results(Case *c, const TensorFile *got, const TensorFile *expected) {
    double typical = typical_gradient(expected);
    for (int i = 0; i < expected->tensors.count; i++) {
        const StoredTensor *want = expected->tensors.items[i], *found = counterpart(c, got, want);
        ToleranceKind kind = is_gradient(want) ? OF_GRADIENT : OF_VALUE;
        int64_t size = shape_size(want->shape);
        if (found)
            judge(c, want->name,
                  distance_between((Elements){found}, (Elements){want}, NULL, size,
                                   floor_for(kind, size, typical), false),
                  want->shape, tolerance_for(&c->tolerances, kind, want->name));
    }
}

static void compare_log(Case *c, const StoredTensor *want) {
    int64_t steps;
    Elements got = logged(c, want->name + strlen("log."), &steps);
    if (steps != shape_size(want->shape))
        text_printf(&c->faults, "%s: %" PRId64 " steps, expected %" PRId64 "\n", want->name, steps,
                    shape_size(want->shape));
    else
        judge(c, want->name,
              distance_between(got, (Elements){want}, NULL, steps, floor_for(OF_VALUE, 1, 0), false),
              want->shape,
              tolerance_for(&c->tolerances, strcmp(want->name, "log.loss") ? OF_GRADIENT : OF_VALUE,
                            want->name));
}

// Empty if the parameter has no first value to measure an update from. Rounding it to bf16 would swamp the
// update.
static Elements first_value(const TensorFile *first, const StoredTensor *want, const StoredTensor *got) {
    const StoredTensor *start = tensor_find(first, want->name);
    bool rounded = start && got && got->kind == STORED_BF16 && start->kind != STORED_BF16;
    return (Elements){start && !rounded && shape_equal(start->shape, want->shape) ? start : NULL};
}

static void compare_training(Case *c, const TensorFile *got, const TensorFile *expected,
                             const TensorFile *first, const Signature *signature) {
    double squares = 0, count = 0;
    for (int i = 0; i < expected->tensors.count; i++) {
        const StoredTensor *want = expected->tensors.items[i];
        Elements origin = first_value(first, want, NULL);
        squares += origin.stored ? sum_of_squares((Elements){want}, &origin, shape_size(want->shape)) : 0;
        count += origin.stored ? (double)shape_size(want->shape) : 0;
    }
    for (int i = 0; i < expected->tensors.count; i++) {
        const StoredTensor *want = expected->tensors.items[i];
        int param = signature_find_param(signature, want->name);
        if (param < 0 && starts_with(want->name, "log.")) {
            compare_log(c, want);
            continue;
        }
        const StoredTensor *found = counterpart(c, got, want);
        Elements origin = first_value(first, want, found);
        int64_t size = shape_size(want->shape);
        bool frozen = param >= 0 && signature->params.items[param].role == VARIABLE_FROZEN && origin.stored;
        if (found)
            judge(c, arena_format(&c->arena, "the update of %s", want->name),
                  distance_between((Elements){found}, (Elements){want}, origin.stored ? &origin : NULL, size,
                                   floor_for(OF_UPDATE, size, sqrt(squares / fmax(count, 1))), false),
                  want->shape, frozen ? 0 : tolerance_for(&c->tolerances, OF_UPDATE, want->name));
    }
}

static void bisect_case(Case *c, Goal goal, const TensorFile *expected) {
    const char *weights = in_case(c, "weights.safetensors");
    BisectOptions options = {in_case(c, goal == GOAL_TRAIN ? "data.safetensors" : "inputs.safetensors"),
                             {{&weights, path_exists(weights)}},
                             goal,
                             expected,
                             c->tolerances};
    Engine engine;
    Text verdict = {0};
    Error obstacle = {0};
    bool divided = how_ranks(&c->options.how) > 1;
    if (!engine_open(&engine, &c->options, &obstacle) || !bisect(&engine, &options, &verdict, &obstacle))
        text_printf(&c->faults, "cannot bisect: %s\n", obstacle.message);
    else
        text_printf(&c->faults, "bisected: %s\n",
                    verdict.length ? verdict.data
                    : divided      ? "one rank agrees with the interpreter throughout, so look at the pass "
                                     "'shard' and the collectives"
                              : "the first batch agrees with the interpreter throughout, so look at later "
                                "batches, or at the model and the expected file");
    text_free(&verdict);
    engine_close(&engine);
}

static bool open_expected(Case *c, TensorFile *file, const char *name) {
    if (!tensor_file_open(file, in_case(c, name), AS_TENSORS, &c->error)) return false;
    for (int i = 0; i < file->tensors.count; i++)
        if (!tensor_read(file->tensors.items[i], 0, 0, F32, &(float){0}, &c->error)) return false;
    return file->tensors.count || FAIL(&c->error, "%s holds nothing to compare", file->path);
}

static void check_results(Case *c) {
    TensorFile expected, got = {0};
    bool gradients = false;
    if (open_expected(c, &expected, "expected.safetensors")) {
        for (int i = 0; i < expected.tensors.count; i++)
            gradients |= starts_with(expected.tensors.items[i]->name, "grad.");
        if (run_inputs(c, gradients) &&
            tensor_file_open(&got, in_scratch(c, "out.safetensors"), AS_TENSORS, &c->error))
            compare_results(c, &got, &expected);
        if (c->faults.length && c->arguments->bisect)
            bisect_case(c, gradients ? GOAL_GRADIENTS : GOAL_FORWARD, &expected);
    }
    tensor_file_close(&expected);
    tensor_file_close(&got);
}

static void check_training(Case *c) {
    TensorFile expected = {0}, got = {0}, first = {0};
    Engine engine;
    if (engine_open(&engine, &c->options, &c->error) &&
        (engine.resident = engine_lower(&engine, &(Request){GOAL_FORWARD}, &c->error)) &&
        open_expected(c, &expected, "expected-train.safetensors") &&
        tensor_file_open(&first, in_case(c, "weights.safetensors"), AS_TENSORS, &c->error) &&
        run_training(c) && tensor_file_open(&got, in_scratch(c, "run"), AS_TENSORS, &c->error))
        compare_training(c, &got, &expected, &first, &engine.resident->signature);
    engine_close(&engine);
    if (c->faults.length && c->arguments->bisect) bisect_case(c, GOAL_TRAIN, NULL);
    tensor_file_close(&expected);
    tensor_file_close(&got);
    tensor_file_close(&first);
}

void run_case(Case *c) {
    const How *how = &c->options.how;
    bool half = (how->autocast && strcmp(how->autocast, "none") != 0) || how->tf32 ||
                (how->param_dtype && strcmp(how->param_dtype, "f32") != 0) ||
                (how->state_dtype && strcmp(how->state_dtype, "f32") != 0);
    c->options.path = in_case(c, "model.json");
    c->options.alone = true;
    if (!path_exists(c->options.path) || !path_exists(in_case(c, "inputs.safetensors"))) {
        error_set(&c->error, STATUS_BAD_INPUT, "a case is a folder with model.json and inputs.safetensors");
    } else if (c->arguments->record) {
        record_case(c);
    } else if (!path_exists(in_case(c, "expected.safetensors"))) {
        error_set(&c->error, STATUS_BAD_INPUT, "it has no expected.safetensors; --record writes one");
    } else if (read_tolerances(c->folder, half, &c->arena, &c->tolerances, &c->error)) {
        check_results(c);
        if (!c->error.status && !c->faults.length &&
            (path_exists(in_case(c, "data.safetensors")) ||
             path_exists(in_case(c, "expected-train.safetensors"))))
            check_training(c);
    }
}
