// A libFuzzer target for each parser, chosen by the variable FUZZ_TARGET. scripts/fuzz runs them. Input may
// be refused, but must not crash, leak, break an invariant or be refused without a message.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/hash.h"
#include "codegen/emit.h"
#include "diagnose/opt.h"
#include "engine/engine.h"
#include "frontend/import/importer.h"
#include "frontend/keras/keras.h"
#include "runtime/checkpoint.h"
#include "runtime/files/safetensors.h"
#include "runtime/files/tensor_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// The caller's arena holds a copy that may be changed.
typedef struct {
    Arena arena;
    char *data;
    size_t size;
    Error error;
} Input;

static const char *as_file(Input *in, const char *ending) {
    const char *path = arena_format(&in->arena, "input-%ld%s", (long)getpid(), ending);
    INVARIANT(write_file(path, (Bytes){in->data, in->size}, &in->error));
    return path;
}

// Up to the kernels' source. Nothing is compiled or run, so a plan's own code is never loaded.
static bool plan_model(Input *in, const char *target) {
    enum { MOST_PLANNED_NODES = 1500 };
    Engine engine;
    Request request;
    bool ok = engine_open(&engine, &(EngineOptions){as_file(in, ""), .target = target}, &in->error) &&
              engine_main_request(&engine, &request, &in->error);
    Model *model = ok ? engine_lower(&engine, &request, &in->error) : NULL;
    if (model && model->builder.graph->nodes.count <= MOST_PLANNED_NODES) {
        PassContext context = engine_pass_context(&engine, model, request.goal, &in->error);
        context.only_sizes = true;
        Fusion *fusion = run_pipeline(model->builder.graph, &context);
        Program *program = program_new();
        ok = fusion && emit_program(fusion, engine.target, &context, program);
        program_free(program);
        fusion_free(fusion);
    }
    ok = ok && model;
    model_free(model);
    engine_close(&engine);
    return ok;
}

static bool fuzz_model(Input *in) { return plan_model(in, in->size % 2 ? "cpu" : "cuda:sm_90"); }

// Checksums are put right, or nothing behind them would be reached.
static bool fuzz_plan(Input *in) {
    enum { CHECKSUM_AT = 12, HEADER = 16 };
    if (in->size < HEADER) return true;
    uint32_t sum = checksum(0, in->data + HEADER, in->size - HEADER);
    memcpy(in->data + CHECKSUM_AT, &sum, sizeof sum);
    return plan_model(in, NULL);
}

static bool fuzz_dims(Input *in) {
    DimScope scope = {&in->arena, &in->error};
    Json expression = {JSON_STRING, .string = in->data};
    dims_set(&scope, "B", 8);
    dims_define(&scope, "D", &(Json){JSON_STRING, .string = "B*96"});
    dims_define(&scope, "Itself", &expression);
    return eval_integer(&scope, &expression, "it", &(int64_t){0});
}

static void drop_dump(void *context, const char *pass, const char *text) {}

static bool fuzz_ir(Input *in) {
    return run_passes_on_text("input", in->data, &(Strings){0}, (DumpSink){drop_dump}, (Sink){0}, &in->error);
}

static bool read_tensors(Input *in, const char *ending) {
    enum { SOME = 64 };
    TensorFile file;
    bool ok = tensor_file_open(&file, as_file(in, ending), in->size % 2 ? AS_DATA : AS_SHARD, &in->error);
    for (int i = 0; ok && i < file.tensors.count; i++) {
        int64_t size = shape_size(file.tensors.items[i]->shape), count = min64(size, SOME), values[SOME];
        ok = tensor_read(file.tensors.items[i], 0, count, F32, values, &in->error) &&
             tensor_read(file.tensors.items[i], size - count, count, I32, values, &in->error);
    }
    tensor_file_close(&file);
    return ok;
}

static bool fuzz_safetensors(Input *in) { return read_tensors(in, ".safetensors"); }
// With .npz and .bin, which the contents tell apart.
static bool fuzz_npy(Input *in) { return read_tensors(in, ".bin"); }

static bool fuzz_checkpoint(Input *in) {
    static Engine engine;
    static Error setting_up;
    if (!engine.resident)
        INVARIANT(
            engine_open(&engine,
                        &(EngineOptions){SOURCE_FOLDER "/tests/files/format-1/model.json", .target = "cpu"},
                        &setting_up) &&
            engine_settle(&engine, &setting_up) &&
            device_clear(engine.device, SPACE_STATE, engine.resident->signature.state_bytes, &setting_up));
    if (in->size > 8)
        seal_header(in->data + 8, (size_t)min64((int64_t)little_endian(in->data, 4), (int64_t)in->size - 8));
    LossScaler scaler = FIRST_LOSS_SCALER;
    Progress progress = {.scaler = &scaler,
                         .sum_names = {(const char *[]){"loss"}, 1},
                         .sums = (double[]){0},
                         .facts = {(Fact[]){{"model/loss", "loss"}}, 1}};
    Text text = {0};
    bool ok = checkpoint_load(as_file(in, ""), &engine.resident->signature, engine.device, &progress, &text,
                              &in->error);
    if (ok) curve_as_svg(&progress.curve, &text);
    text_free(&text);
    return ok;
}

static bool fuzz_config(Input *in) {
    const Json *config = json_parse(&in->arena, "config.json", (Bytes){in->data, in->size}, &in->error);
    bool is_keras = is_keras_model(config);
    Family family;
    Text model = {0};
    bool ok = is_keras ? import_keras(config, &model, (Sink){0}, &in->error)
                       : config && find_family(config, NULL, &family, &in->arena, &in->error) &&
                             import_config(&family, &(CheckpointFacts){family.prefix},
                                           (ImportedLoss)(in->size % 2), &model, (Sink){0}, &in->error);
    INVARIANT(!ok || json_parse(&in->arena, "model.json", text_bytes(&model), &in->error));
    text_free(&model);
    return ok;
}

static bool fuzz_family(Input *in) {
    const Json *own = json_parse(&in->arena, "family.json", (Bytes){in->data, in->size}, &in->error);
    const char *type = json_get_string(own, "model_type");
    Json config = {JSON_OBJECT};
    json_set(&in->arena, &config, "model_type", json_string(type ? type : ""));
    Family family;
    Text model = {0};
    bool ok = own && find_family(&config, own, &family, &in->arena, &in->error) &&
              import_config(&family, &(CheckpointFacts){family.prefix}, LOSS_CROSS_ENTROPY, &model, (Sink){0},
                            &in->error);
    INVARIANT(!ok || json_parse(&in->arena, "model.json", text_bytes(&model), &in->error));
    text_free(&model);
    return ok;
}

static void report_fatal(void *context, bool internal, const char *message) {
    fprintf(stderr, "%s\n", message);
    abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {"model", "dims",       "ir",     "plan",   "safetensors",
                                        "npy",   "checkpoint", "config", "family", NULL};
    static bool (*const targets[])(Input *) = {fuzz_model,      fuzz_dims,        fuzz_ir,
                                               fuzz_plan,       fuzz_safetensors, fuzz_npy,
                                               fuzz_checkpoint, fuzz_config,      fuzz_family};
    on_fatal((FatalHandler){report_fatal});
    const char *name = getenv("FUZZ_TARGET");
    INVARIANT(name && word_index(names, name) >= 0);
    Input in = {.size = size};
    in.data = arena_substring(&in.arena, size ? (const char *)data : "", size);
    INVARIANT(targets[word_index(names, name)](&in) || (in.error.status && *in.error.message));
    arena_free(&in.arena);
    return 0;
}
