// Sampling on the caller's buffers.
#include "api/library.h"

static bool read_prompts(tpcc_context *context, const tpcc_prompt *prompts, size_t count, Prompts *own) {
    for (size_t i = 0; i < count; i++) {
        if (!given(context, prompts[i].tokens, "a prompt's tokens")) return false;
        VEC_PUSH(&context->scratch, *own, (Prompt){prompts[i].tokens, (int64_t)prompts[i].length});
    }
    return true;
}

static bool complete(tpcc_plan *plan, const tpcc_prompt *prompts, size_t count, const tpcc_sampling *sampling,
                     tpcc_decoding *decoding, const tpcc_completions *completions) {
    tpcc_context *context = plan->context;
    if (!owner_of(context, true) || !given(context, prompts, "the list of prompts") ||
        !given(context, sampling, "the sampling") || !given(context, decoding, "the decoding") ||
        !given(context, completions, "the place for completions") ||
        !given(context, completions->tokens, "the place for tokens"))
        return false;
    if (count > INT32_MAX || sampling->stop_count > INT32_MAX)
        return FAIL(&context->error, "there are too many prompts or stop tokens");
    Tokens stop = {(int32_t *)sampling->stop, (int)sampling->stop_count};
    GenerateOptions options = {.sampling = {.temperature = sampling->temperature,
                                            .top_k = sampling->top_k,
                                            .top_p = sampling->top_p == 0 ? 1 : sampling->top_p,
                                            .min_p = decoding->min_p},
                               .seed = sampling->seed,
                               .stop = sampling->stop ? &stop : NULL,
                               .poll = context->poll,
                               .repetition_penalty = decoding->repetition_penalty,
                               .listener = {decoding->on_token, decoding->user},
                               .kept = decoding->keeps_cache ? &plan->kept : NULL};
    Completions own = {(int64_t)completions->max_tokens, completions->tokens, completions->logprobs,
                       completions->mask};
    if (!read_prompts(context, prompts, count, &options.prompts) ||
        !generate(&plan->engine, &options, &own, &context->error))
        return false;
    decoding->reused = options.kept ? (size_t)options.kept->reused : 0;
    return true;
}

tpcc_status tpcc_generate_with(tpcc_plan *plan, const tpcc_prompt *prompts, size_t count,
                               const tpcc_sampling *sampling, tpcc_decoding *decoding,
                               const tpcc_completions *completions) {
    RETURN_STATUS(context_of(plan), complete(plan, prompts, count, sampling, decoding, completions));
}

tpcc_status tpcc_generate(tpcc_plan *plan, const tpcc_prompt *prompts, size_t count,
                          const tpcc_sampling *sampling, const tpcc_completions *completions) {
    return tpcc_generate_with(plan, prompts, count, sampling, &(tpcc_decoding){0}, completions);
}
