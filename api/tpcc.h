// libtpcc: compile models, and run, train and sample from them on the caller's own data. See docs/library.md.
//
// It keeps no state outside a context, never prints and never ends the process. Use a context from one thread
// at a time. Under MPI, every rank makes the same calls with the same data, and gets the same results.
#ifndef TPCC_H
#define TPCC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// One set of weights and their optimizer state, on a device.
typedef struct tpcc_context tpcc_context;
// One model, compiled against a context's weights. It lives as long as the context.
typedef struct tpcc_plan tpcc_plan;

// The command's exit statuses. TPCC_DIVERGED means that a result was not finite, and no weight changed.
typedef enum { TPCC_OK, TPCC_DIVERGED, TPCC_BAD_INPUT, TPCC_ENVIRONMENT, TPCC_STOPPED = 75 } tpcc_status;

typedef enum { TPCC_F32, TPCC_BF16, TPCC_F16, TPCC_I32, TPCC_I64, TPCC_BOOL } tpcc_dtype;

enum { TPCC_MAX_RANK = 8 };

// The caller's memory, dense and row-major. Its type converts to and from the model's.
typedef struct {
    const char *name;
    void *data;
    tpcc_dtype dtype;
    int rank;
    int64_t shape[TPCC_MAX_RANK];
} tpcc_tensor;

// Flags are the command's own words, ending with NULL. NULL itself stands for none.
#define TPCC_FLAGS(...) ((const char *const[]){__VA_ARGS__, NULL})

const char *tpcc_version(void);
// NULL if memory has run out.
tpcc_context *tpcc_create(void);
void tpcc_destroy(tpcc_context *context);
// Why the last call failed.
const char *tpcc_message(const tpcc_context *context);
// Without a handler, warnings are dropped.
void tpcc_on_warning(tpcc_context *context, void (*handler)(void *user, const char *text), void *user);
// Training and generation ask the handler between steps, and end with TPCC_STOPPED if it says yes on any
// rank. The library handles no signal: have your own handler set a flag that this one returns.
void tpcc_on_poll(tpcc_context *context, int (*should_stop)(void *user), void *user);
// This process's rank, once a plan has been compiled.
int tpcc_rank(const tpcc_context *context);

// Writes the model file for a Hugging Face folder, or for the JSON of a Keras model. The flag is --loss.
tpcc_status tpcc_import(tpcc_context *context, const char *folder, const char *const *flags,
                        const char *model_path);
// Opens a model or a plan file, with the flags of `tpcc compile`, those of the learning rate,
// --weight-decay, --steps and --seed. Its --weights load nothing, and only imply the --lora flags of
// adapters. Kernels are compiled when a call first needs them. The first plan's parameters become the
// context's, and later plans share them by name.
tpcc_status tpcc_compile(tpcc_context *context, const char *path, const char *const *flags, tpcc_plan **plan);
// Writes a plan file with all that has been compiled so far, and what `tpcc compile` would.
tpcc_status tpcc_save_plan(tpcc_plan *plan, const char *path);

typedef struct {
    const char *name;
    const void *data;
    size_t size;
} tpcc_file;
// The plan's model file and then all that it includes, as they were when read. Counts from 0, and gives a
// NULL name after the last.
tpcc_file tpcc_source(const tpcc_plan *plan, int index);

typedef struct {
    const char *name, *value;
} tpcc_setting;
// How the plan is compiled, a plan file's own flags included: each -D under its dim's name, and others under
// names such as "--autocast". A later one wins. Counts from 0, and gives a NULL name after the last.
tpcc_setting tpcc_flag(const tpcc_plan *plan, int index);

typedef enum {
    TPCC_FLAG_SWITCH = 1,            // it takes no value
    TPCC_FLAG_REPEATS = 2,           // each use adds a value
    TPCC_FLAG_IN_PLAN = 4,           // tpcc_flag lists it, if it was given
    TPCC_FLAG_OF_MODEL = 8,          // it belongs to the model, and not to one machine
    TPCC_FLAG_OF_WEIGHTS = 16,       // later plans of a context take it from the first
    TPCC_FLAG_MULTIPLIES_RANKS = 32, // its value is a factor of the number of ranks
    TPCC_FLAG_OF_COMPILE = 64,       // tpcc_compile takes it
    TPCC_FLAG_OF_TRAIN = 128         // tpcc_train takes it
} tpcc_flag_trait;
typedef struct {
    const char *name;
    unsigned traits;
} tpcc_flag_info;
// The flags of those two functions, for bindings. Counts from 0, and gives a NULL name after the last.
tpcc_flag_info tpcc_known_flag(int index);

// Gives every parameter a value, and resets the optimizer. The flags are --weights, --init-missing and
// --seed. Like tpcc_load_checkpoint and tpcc_write, it changes nothing if it refuses its input.
tpcc_status tpcc_load(tpcc_context *context, const char *const *flags);
// Writes FOLDER/model.safetensors, with the config and tokenizer of a Hugging Face folder that was loaded.
tpcc_status tpcc_save(tpcc_context *context, const char *folder);
// The same with more files in the folder, and `note`, unless it is NULL, as the weights' metadata
// "tpcc/note".
tpcc_status tpcc_save_with(tpcc_context *context, const char *folder, const char *note,
                           const tpcc_file *files, size_t count);
// The weights, the optimizer and the count of steps.
tpcc_status tpcc_save_checkpoint(tpcc_context *context, const char *path);
tpcc_status tpcc_load_checkpoint(tpcc_context *context, const char *path);
// Counts from 0, and gives NULL after the last.
const char *tpcc_param_name(const tpcc_context *context, int index);
// Copy one whole parameter, by the tensor's name.
tpcc_status tpcc_read(tpcc_context *context, const tpcc_tensor *to);
tpcc_status tpcc_write(tpcc_context *context, const tpcc_tensor *from);

typedef enum {
    TPCC_INPUTS,
    TPCC_BATCHED_INPUTS,
    TPCC_OUTPUTS,
    TPCC_LOSS,
    TPCC_METRICS,
    TPCC_TRAINABLE,
    TPCC_OPTIONAL_INPUTS // which are batched, and in neither of the first two lists
} tpcc_list;
// The model's names of that kind. Counts from 0, and gives NULL after the last.
const char *tpcc_name(const tpcc_plan *plan, tpcc_list list, int index);
// Every later run and step reads that input from the tensor's data. Its shape sets the dims that the input
// names. NULL data unbinds it.
tpcc_status tpcc_bind(tpcc_plan *plan, const tpcc_tensor *input);
// Sets the type and shape that `tensor->name` has with the present bindings: an input, parameter, value or
// grad.NAME.
tpcc_status tpcc_describe(tpcc_plan *plan, tpcc_tensor *tensor);
// Computes any named values, and grad.NAME for any trainable parameter.
tpcc_status tpcc_run(tpcc_plan *plan, const tpcc_tensor *results, size_t count);
// One step of training. The results may be the loss, a metric, grad_norm and lr.
tpcc_status tpcc_step(tpcc_plan *plan, const tpcc_tensor *results, size_t count);
// Compiles what tpcc_step, or what tpcc_evaluate, will need for the shapes that are bound, and takes its
// memory.
tpcc_status tpcc_prepare_step(tpcc_plan *plan);
tpcc_status tpcc_prepare_evaluation(tpcc_plan *plan);
// Replaces the peak learning rate.
tpcc_status tpcc_set_lr(tpcc_plan *plan, double lr);
// Replaces --steps: a decaying schedule then ends after this many more.
tpcc_status tpcc_set_steps_left(tpcc_plan *plan, int64_t steps);

// The value of one of the model's dims, without the bindings.
tpcc_status tpcc_dim(tpcc_plan *plan, const char *name, double *value);

// Of the fullest rank.
typedef struct {
    int64_t bytes;             // weights and optimizer state included
    double flops, moved_bytes; // what its kernels compute, and read and write
} tpcc_cost;
// What tpcc_step would take with the shapes that are bound. It compiles no kernel, reads no data and passes
// over
// --memory-limit.
tpcc_status tpcc_estimate(tpcc_plan *plan, tpcc_cost *cost);

typedef struct {
    int64_t free_bytes; // the least that any rank has for a step
    int is_gpu;
    int bf16_is_faster; // than f32
} tpcc_machine;
// Call it before tpcc_load, since on a CPU loaded weights are no longer free memory.
tpcc_status tpcc_survey(tpcc_plan *plan, tpcc_machine *machine);
// Measures a large product in the plan's precision, and a pass over memory, on this rank.
tpcc_status tpcc_measure_rates(tpcc_plan *plan, double *flops_a_second, double *bytes_a_second);

typedef struct {
    const char *name;
    double value;
} tpcc_score;
// Adds the bound batch to the plan's evaluation, which may have any number of them.
tpcc_status tpcc_evaluate(tpcc_plan *plan);
// Ends that evaluation. It gives "loss" and the metrics as if its batches were one, then for a language model
// "perplexity" and "token_accuracy"; or none, if it had no batch. They last until this is called again.
tpcc_status tpcc_take_scores(tpcc_plan *plan, const tpcc_score **scores, size_t *count);

// Rows to train or evaluate on: tensors, or a function that makes each batch. With neither, they come from
// the file or folder that a flag names.
typedef struct {
    // As a data file would hold them, "tpcc.lengths" included. They are read where they lie.
    const tpcc_tensor *tensors;
    size_t count;
    // Binds the batch that has these rows, with tpcc_bind and in any shape. Rows and epochs count from 0. To
    // let a run resume, it must make the same batch whenever it is given the same. It returns 0 unless it
    // failed.
    int (*bind_rows)(void *user, const int64_t *rows, size_t count, int64_t epoch);
    int64_t rows;       // how many that function has
    int64_t batch_size; // in rows; 0 for the model's
} tpcc_data;

// Those that follow one step come in this order. A run that ends within an epoch ends that epoch.
typedef enum { TPCC_AFTER_STEP, TPCC_AFTER_EVALUATION, TPCC_AFTER_EPOCH, TPCC_AFTER_SAVE } tpcc_moment;

typedef struct {
    tpcc_moment moment;
    // From the start of the run. The step is 0 for an evaluation before training.
    int64_t step, total_steps, epoch;
    int64_t examples, tokens; // these and the next three are the latest step's
    double grad_norm, lr, seconds;
    // "loss" and the metrics: a step's, an epoch's means, or as from tpcc_take_scores. A save has none.
    const tpcc_score *scores;
    size_t count;
} tpcc_event;

typedef struct {
    tpcc_data data, eval_data;
    // Optional. It returns nonzero, on any rank, to end the run early, with TPCC_OK. It may call any function
    // but those that load, step, train or destroy.
    int (*on_event)(void *user, const tpcc_event *event);
    void *user; // for all three functions
    // Optional. The run's weights are saved with these, as by tpcc_save_with.
    const char *note;
    const tpcc_file *files;
    size_t file_count;
} tpcc_training;

// The loop of `tpcc train`, with its flags for data, length, rates, evaluation, the log and the folder. It
// goes on from the context's weights and optimizer state, unless --resume finds a checkpoint. With -o it
// saves, also before it returns TPCC_STOPPED. `training` may be NULL.
tpcc_status tpcc_train(tpcc_plan *plan, const char *const *flags, const tpcc_training *training);
// The row that bind_rows will be given at that place of a shuffled epoch, or -1 if there is no such place.
int64_t tpcc_shuffled_row(uint64_t seed, int64_t epoch, int64_t place, int64_t rows);

typedef struct {
    const int32_t *tokens;
    size_t length;
} tpcc_prompt;

// Zeroed, it is greedy and stops at the model's own stop tokens.
typedef struct {
    double temperature;
    int64_t top_k; // 0 for all
    double top_p;  // 0 for all
    uint64_t seed;
    const int32_t *stop; // if not NULL, these replace the model's
    size_t stop_count;
} tpcc_sampling;

// Each array is [prompts, max_tokens], and has zeros after a completion's end. A stop token is part of its
// completion.
typedef struct {
    size_t max_tokens;
    int32_t *tokens;
    float *logprobs; // optional; under the model itself, whatever the sampling
    uint8_t *mask;   // optional; 1 for each sampled token
} tpcc_completions;

tpcc_status tpcc_generate(tpcc_plan *plan, const tpcc_prompt *prompts, size_t count,
                          const tpcc_sampling *sampling, const tpcc_completions *completions);

// Zeroed, it changes nothing.
typedef struct {
    double repetition_penalty; // as in transformers: over 1, it discourages the tokens so far
    double min_p;              // sample only those with this share of the likeliest token's probability
    // It is told of each token as it is sampled, and returns nonzero to end that completion. It may not call
    // the library.
    int (*on_token)(void *user, size_t prompt, int32_t token);
    void *user;
    // For one prompt. If that continues the last such call's prompt and completion, and nothing else has run
    // since, only the rest of it is read.
    int keeps_cache;
    size_t reused; // set to how many of the prompt's tokens were in the cache
} tpcc_decoding;

tpcc_status tpcc_generate_with(tpcc_plan *plan, const tpcc_prompt *prompts, size_t count,
                               const tpcc_sampling *sampling, tpcc_decoding *decoding,
                               const tpcc_completions *completions);

#ifdef __cplusplus
}
#endif
#endif
