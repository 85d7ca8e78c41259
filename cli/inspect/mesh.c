// What `inspect` says of a mesh: each rank's memory, each parameter's parts, and the collectives.
#include <ctype.h>

#include "cli/inspect/inspect.h"

// Its shards are counted for every rank. The rest is planned for the first of each stage, which has the
// largest of each.
typedef struct {
    int64_t parameters, weights, gradients, state;
} RankShare;

static RankShare share_of_rank(const Signature *signature, int rank, bool trains) {
    Mesh mesh = signature->mesh;
    RankShare share = {0};
    mesh.rank = rank;
    for (const Variable *param = signature->params.items; param < END_OF(signature->params); param++) {
        int64_t size = shape_size(variable_part(param, mesh));
        share.parameters += size;
        share.weights += dtype_size(param->tensor.dtype, size);
        if (trains && is_trained(param)) share.gradients += size * dtype_bytes(F32);
    }
    for (const Variable *state = signature->states.items; trains && state < END_OF(signature->states);
         state++)
        share.state += variable_part_bytes(state, mesh);
    return share;
}

static Footprint memory_of_stage(const Inspection *in, int rank) {
    return in->stages[rank / stage_size(in->signature->mesh)];
}

// What the arena holds beyond the gradients' shards: activations, and parameters and gradients while they are
// whole.
static int64_t activation_bytes(const Inspection *in, int rank) {
    int first = rank - rank % stage_size(in->signature->mesh);
    return max64(memory_of_stage(in, rank).arena -
                     share_of_rank(in->signature, first, in->anatomy.trains).gradients,
                 0);
}

static Shape part_in_own_stage(const Variable *param, Mesh mesh) {
    return variable_part(param, as_peer(mesh, PEERS_PP, param->stage));
}

static const char *split_words(const Variable *param, Mesh mesh, Arena *arena) {
    Text text = {0};
    if (mesh.pp > 1) text_printf(&text, "stage %d", param->stage);
    for (int axis = 0; axis < MESH_AXES; axis++) {
        Split split = param->splits[axis];
        if (split.over)
            text_printf(&text, "%s%s on axis %d", text.length ? ", " : "", peers_names[split.over],
                        split.axis);
        if (split.over && split.inner > 1)
            text_printf(&text, " in %" PRId64 " units of %" PRId64, split.units, split.inner);
        for (int i = 0; i < segment_count(split); i++)
            text_printf(&text, " %s %d", i ? "+" : "=", split.widths[i]);
    }
    if (param->why_whole)
        text_printf(&text, "%snot split by tp: %s", text.length ? "; " : "", param->why_whole);
    return text.length ? text_finish(&text, arena).data : "replicated";
}

static void count_collectives(const Program *program, int64_t *counts) {
    for (int i = 0; i < program->launches.count; i++)
        if (is_collective(launch_kernel(program, i)))
            counts[launch_kernel(program, i)->collective.kind] += program->launches.items[i].turns;
}

static void ranks_as_json(const Inspection *in, JsonTree *list) {
    for (int rank = 0; rank < mesh_size(in->signature->mesh); rank++) {
        RankShare share = share_of_rank(in->signature, rank, in->anatomy.trains);
        JsonTree *entry = json_add_object(list, NULL);
        json_add_integer(entry, "rank", rank);
        json_add_integer(entry, "parameters", share.parameters);
        json_add_integer(entry, "weight_bytes", share.weights);
        json_add_integer(entry, "gradient_bytes", share.gradients);
        json_add_integer(entry, "optimizer_bytes", share.state);
        json_add_integer(entry, "activation_bytes", activation_bytes(in, rank));
        json_add_integer(entry, "buffer_bytes", memory_of_stage(in, rank).scratch);
    }
}

static void params_as_json(const Signature *signature, JsonTree *list) {
    Arena arena = {0};
    for (int i = 0; i < signature->params.count; i++) {
        const Variable *param = &signature->params.items[i];
        Shape part = part_in_own_stage(param, signature->mesh);
        JsonTree *entry = json_add_object(list, NULL);
        json_add_string(entry, "name", param->tensor.name);
        json_add_string(entry, "split", split_words(param, signature->mesh, &arena));
        json_add_integer(entry, "stage", param->stage);
        json_add_integers(entry, "shape", param->tensor.shape.dims, param->tensor.shape.rank);
        json_add_integers(entry, "rank_shape", part.dims, part.rank);
    }
    arena_free(&arena);
}

static void collectives_as_json(const Program *program, JsonTree *list) {
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        if (!is_collective(kernel)) continue;
        JsonTree *entry = json_add_object(list, NULL);
        json_add_string(entry, "kind", collective_names[kernel->collective.kind]);
        json_add_string(entry, "over", peers_names[kernel->collective.over]);
        json_add_string(entry, "label", program->launches.items[i].label);
        json_add_integer(entry, "turns", program->launches.items[i].turns);
        json_add_integer(entry, "bytes", kernel->bytes);
    }
}

void mesh_as_json(const Inspection *in, JsonTree *object) {
    Mesh mesh = in->signature->mesh;
    int64_t counts[COLLECTIVE_KINDS] = {0};
    count_collectives(in->program, counts);
    JsonTree *by_kind = json_add_object(object, "collectives");
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        json_add_integer(by_kind, collective_names[kind], counts[kind]);
    JsonTree *sizes = json_add_object(object, "mesh");
    json_add_integer(sizes, "fsdp", peers_count(mesh, PEERS_FSDP));
    json_add_integer(sizes, "tp", peers_count(mesh, PEERS_TP));
    json_add_integer(sizes, "dp", peers_count(mesh, PEERS_DP));
    json_add_integer(sizes, "ep", peers_count(mesh, PEERS_EP));
    json_add_integer(sizes, "cp", peers_count(mesh, PEERS_CP));
    json_add_integer(sizes, "pp", peers_count(mesh, PEERS_PP));
    if (in->engine->search) search_as_json(in->engine->search, json_add_object(object, "search"));
    json_add_integer(object, "micro_batches", max64(in->program->micro_batches, 1));
    json_add_string(object, "recompute", recompute_names[in->program->recomputed_quarters]);
    if (mesh_size(mesh) == 1) return;
    ranks_as_json(in, json_add_list(object, "ranks"));
    params_as_json(in->signature, json_add_list(object, "params"));
    collectives_as_json(in->program, json_add_list(object, "collective_list"));
}

// Neighbours that hold the same share a line.
static void describe_ranks(const Inspection *in, Text *out) {
    int size = mesh_size(in->signature->mesh);
    text_printf(out, "\n%11s %15s %11s %11s %11s %11s %11s\n", "ranks", "parameters", "weights", "gradients",
                "optimizer", "activations", "buffers");
    for (int first = 0, last; first < size; first = last + 1) {
        RankShare share = share_of_rank(in->signature, first, in->anatomy.trains);
        for (last = first;
             (last + 1) % stage_size(in->signature->mesh) &&
             share_of_rank(in->signature, last + 1, in->anatomy.trains).weights == share.weights;)
            last++;
        text_printf(out, "%5d-%-5d %15s %11s %11s %11s %11s %11s\n", first, last,
                    phrase_count(share.parameters).text, phrase_bytes(share.weights).text,
                    phrase_bytes(share.gradients).text, phrase_bytes(share.state).text,
                    phrase_bytes(activation_bytes(in, first)).text,
                    phrase_bytes(memory_of_stage(in, first).scratch).text);
    }
}

// Parameters whose names differ only in a layer's number, and that are divided alike, share a line.
static void describe_params(const Signature *signature, Arena *arena, Text *out) {
    Map counts = {0};
    const char **keys = NEW_ARRAY(arena, const char *, signature->params.count);
    text_printf(out, "\n%-44s %5s  %-16s %-18s split\n", "parameter", "alike", "shape", "on its first rank");
    for (int i = 0; i < signature->params.count; i++) {
        const Variable *param = &signature->params.items[i];
        Text key = {0};
        bool in_number = false;
        for (const char *c = param->tensor.name; *c; c++) {
            in_number = isdigit((unsigned char)*c) && (in_number || c == param->tensor.name || c[-1] == '.');
            if (!in_number) text_append(&key, c, 1);
        }
        text_printf(&key, " %d%s%s", param->stage, phrase_shape(param->tensor.shape).text,
                    phrase_shape(part_in_own_stage(param, signature->mesh)).text);
        keys[i] = text_finish(&key, arena).data;
        if (!map_get(&counts, keys[i])) map_put(arena, &counts, keys[i], NEW(arena, int));
        ++*(int *)map_get(&counts, keys[i]);
    }
    for (int i = 0; i < signature->params.count; i++) {
        const Variable *param = &signature->params.items[i];
        int *count = map_get(&counts, keys[i]);
        if (*count)
            text_printf(out, "%-44s %5d  %-16s %-18s %s\n", param->tensor.name, *count,
                        phrase_shape(param->tensor.shape).text,
                        phrase_shape(part_in_own_stage(param, signature->mesh)).text,
                        split_words(param, signature->mesh, arena));
        *count = 0;
    }
}

static void describe_collectives(const Program *program, Arena *arena, Text *out) {
    int *counts = NEW_ARRAY(arena, int, program->kernels.count);
    for (int i = 0; i < program->launches.count; i++)
        counts[program->launches.items[i].kernel] += (int)program->launches.items[i].turns;
    text_put(out, "\n  times        each  collective; --schedule has them in order\n");
    for (int k = 0; k < program->kernels.count; k++)
        if (is_collective(&program->kernels.items[k]))
            text_printf(out, "%7d %11s  %s\n", counts[k], phrase_bytes(program->kernels.items[k].bytes).text,
                        program->kernels.items[k].summary);
}

static void describe_experts(const Inspection *in, Text *out) {
    int64_t largest = 0;
    for (const KernelInfo *kernel = in->program->kernels.items; kernel < END_OF(in->program->kernels);
         kernel++)
        if (is_collective(kernel) && kernel->collective.over == PEERS_EP)
            largest = max64(largest, kernel->bytes);
    text_printf(out, "experts      shared out among %d ranks, whose largest exchange is %s for any routing\n",
                in->signature->mesh.ep, phrase_bytes(largest).text);
}

void describe_mesh(const Inspection *in, Text *out) {
    const Signature *signature = in->signature;
    const Program *program = in->program;
    Mesh mesh = signature->mesh;
    if (program->micro_batches > 1 || program->recomputed_quarters)
        text_printf(out, "to save it   --micro-batches %" PRId64 " --recompute %s\n",
                    max64(program->micro_batches, 1), recompute_names[program->recomputed_quarters]);
    if (mesh_size(mesh) == 1) return;
    Arena arena = {0};
    text_printf(out, "mesh         %d ranks: fsdp %d, tp %d, dp %d", mesh_size(mesh),
                peers_count(mesh, PEERS_FSDP), peers_count(mesh, PEERS_TP), peers_count(mesh, PEERS_DP));
    if (mesh.cp > 1) text_printf(out, ", cp %d", mesh.cp);
    if (mesh.pp > 1)
        text_printf(out, ", pp %d. The memory above is the fullest stage's, and the rest rank 0's.\n",
                    mesh.pp);
    else
        text_put(out, ". The figures above are rank 0's, which has the most.\n");
    if (mesh.ep > 1) describe_experts(in, out);
    if (in->engine->search) describe_search(in->engine->search, out);
    describe_ranks(in, out);
    describe_params(signature, &arena, out);
    describe_collectives(program, &arena, out);
    arena_free(&arena);
}
