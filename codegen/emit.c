#include "codegen/emit.h"
#include "ir/build.h"

#include <string.h>

#include "base/map.h"
#include "codegen/backend.h"
#include "codegen/cuda/cudnn_offer.h"
#include "ir/sections.h"
#include "passes/dump.h"
#include "passes/loop_memory.h"

typedef struct {
    Fusion *f;
    const Signature *signature;
    const Backend *backend;
    Program *program;
    Target target;
    AttentionPolicy attention;
    Map kernels; // by text; the value is a pointer to the kernel's number
    Strings sources;
    EmitNotes notes;
    Text constants;
    Groups collectives; // that have started
    int awaited;
} Emitter;

static void place_constants(Emitter *e) {
    for (int id = 0; id < e->f->graph->nodes.count; id++) {
        const Node *node = e->f->graph->nodes.items[id];
        if (node->op != &op_constant || !e->f->uses[id]) continue;
        while (e->constants.length % TENSOR_ALIGNMENT) text_append(&e->constants, "", 1);
        e->f->of[id].buffer->offset = (int64_t)e->constants.length;
        for (int64_t i = 0; i < node_size(node); i++)
            text_append(&e->constants, &(float){(float)node->attrs[SOURCE_VALUE].numbers[i]}, sizeof(float));
    }
    e->program->constants = text_finish(&e->constants, &e->program->arena);
}

static Address address_of(const Emitter *e, const Node *node) {
    const Buffer *buffer = e->f->of[node->id].buffer;
    const Node *owner = buffer->owner;
    if (is_lasting_copy(owner)) return (Address){SPACE_COPIES, buffer->offset};
    if (owner->op->kind != KIND_STORED) return (Address){SPACE_ARENA, buffer->offset};
    int64_t index = owner->attrs[SOURCE_VALUE].i;
    if (is_variable(owner)) {
        const Variable *variable = variable_of(e->signature, owner);
        return (Address){variable_space(variable), variable->offset};
    }
    if (owner->op == &op_cache) return (Address){SPACE_CACHE, index};
    if (owner->op == &op_setting) return (Address){SPACE_SETTINGS, index * (int64_t)sizeof(int32_t)};
    return (Address){owner->op == &op_constant ? SPACE_CONSTANTS : SPACE_ARENA, buffer->offset};
}

static Use use_of(const Emitter *e, const Kernel *kernel, const Node *node) {
    const Placement *own = &e->f->of[node->id];
    if (own->group != kernel->group) return USE_READ;
    return own->buffer->in_arena && own->buffer->first == own->group->time && !kernel->launch ? USE_FILL
                                                                                              : USE_WRITE;
}

// From the start of a `part` or `stack`'s rows to the one of each turn.
static void follow_rows(Address *address, const Node *rows) {
    int64_t bytes = node_bytes(rows->op == &op_part ? rows : rows->in[0]);
    address->offset += row_in_turn(rows, 0) * bytes;
    address->advance = (row_in_turn(rows, 1) - row_in_turn(rows, 0)) * bytes;
}

static Address resolve_arg(Emitter *e, const Kernel *kernel, const KernelArg *arg) {
    Program *program = e->program;
    if (!arg->node) return arg->fixed;
    if (arg->fault) {
        SourcePos pos = arg->node->origin.pos;
        const char *where = arena_format(&program->arena, "%s:%d:%d: %s", pos.file, pos.line, pos.column,
                                         arg->node->origin.label);
        int64_t offset = program->checks.count * (int64_t)sizeof(Fault);
        VEC_PUSH(&program->arena, program->checks,
                 (IndexCheck){where, arg->node->attrs[0].i, arg->node->shape});
        return (Address){SPACE_FAULTS, offset, offset, sizeof(Fault), USE_WRITE};
    }
    Address start = address_of(e, arg->node);
    Address address = {start.space, start.offset + dtype_size(arg->node->dtype, arg->offset), start.offset,
                       e->f->of[arg->node->id].buffer->bytes, use_of(e, kernel, arg->node)};
    const Node *rows = rows_around(e->f, arg->node);
    if (rows) follow_rows(&address, rows);
    return address;
}

static const char *with_symbol(const char *source, const char *symbol, Arena *arena) {
    Text text = {0};
    for (const char *mark; (mark = strstr(source, SYMBOL_MARK)); source = mark + strlen(SYMBOL_MARK))
        text_printf(&text, "%.*s%s", (int)(mark - source), source, symbol);
    text_put(&text, source);
    return text_finish(&text, arena).data;
}

static int64_t intern_kernel(Emitter *e, Kernel **kernels, int count) {
    Program *program = e->program;
    Arena *scratch = &e->f->arena;
    KernelKind kind = kernels[0]->kind;
    KernelInfo info = {.flops = kernels[0]->flops,
                       .bytes = kernels[0]->bytes,
                       .multiplies =
                           kind == KERNEL_MATMUL || kind == KERNEL_GEMM || kind == KERNEL_ATTENTION};
    Text text = {0};
    if (count > 1)
        e->backend->print_batch(kernels, count, &info, &text);
    else
        e->backend->print(kernels[0], &info, &text);
    int64_t *number = map_get(&e->kernels, text.data);
    if (!number) {
        number = NEW(scratch, int64_t);
        *number = program->kernels.count;
        info.symbol = arena_format(&program->arena, "kernel%" PRId64, *number);
        info.summary = kernel_summary(kernels[0], &program->arena);
        if (count > 1)
            info.summary = arena_format(&program->arena, "batch of %d, led by %s", count, info.summary);
        VEC_PUSH(&program->arena, program->kernels, info);
        VEC_PUSH(
            scratch, e->sources,
            arena_format(scratch, "// %s\n%s\n", info.summary, with_symbol(text.data, info.symbol, scratch)));
        VEC_PUSH(scratch, e->notes.sources, e->sources.items[e->sources.count - 1]);
        map_put(scratch, &e->kernels, arena_string(scratch, text.data), number);
    }
    text_free(&text);
    return *number;
}

static const char *group_label(const Group *group) {
    for (int i = group->members.count - 1; i >= 0; i--)
        if (group->members.items[i]->name) return group->members.items[i]->name;
    return group_anchor(group)->origin.label ? group_anchor(group)->origin.label : "";
}

static void add_launch(Emitter *e, Launch launch, const Group *group) {
    Program *program = e->program;
    for (int i = e->awaited; i < e->collectives.count; i++)
        if (e->collectives.items[i]->awaited <= group->time) e->awaited = i + 1;
    launch.label = arena_string(&program->arena, group_label(group));
    launch.checks_end = program->checks.count;
    launch.awaits = e->awaited;
    launch.updates = group_anchor(group)->phase == PHASE_UPDATE;
    launch.turns = section_turns(e->f->graph, group_section(group));
    VEC_PUSH(&program->arena, program->launches, launch);
    VEC_PUSH(&e->f->arena, e->notes.times, group->time);
}

static void add_without_code(Emitter *e, const char *key, KernelInfo info) {
    Program *program = e->program;
    int64_t number = program->kernels.count;
    map_put(&e->f->arena, &e->kernels, key, arena_copy(&e->f->arena, &number, sizeof number));
    VEC_PUSH(&program->arena, program->kernels, info);
    VEC_PUSH(&e->f->arena, e->notes.sources, "");
}

static int64_t intern_collective(Emitter *e, Collective c) {
    Program *program = e->program;
    int64_t width = dtype_bytes(c.dtype);
    const char *peers = is_transfer(c.kind) ? arena_format(&e->f->arena, "%s stage %" PRId64,
                                                           c.kind == SEND ? "to" : "from", c.other)
                                            : arena_format(&e->f->arena, "over %s", peers_names[c.over]);
    const char *summary = arena_format(&e->f->arena, "%s %s of %s[%" PRId64 "]", collective_names[c.kind],
                                       peers, dtype_names[c.dtype], c.total),
               *key = arena_format(&e->f->arena, "%s %" PRId64 " %d", summary, c.each, c.join);
    if (!map_get(&e->kernels, key))
        add_without_code(e, key,
                         (KernelInfo){"", arena_string(&program->arena, summary), .bytes = c.total * width,
                                      .collective = c});
    if (joins_terms(c.kind) && !on_accelerator(program))
        program->exchange_bytes =
            max64(program->exchange_bytes, (peers_count(e->signature->mesh, c.over) - 1) * c.each * width);
    return *(int64_t *)map_get(&e->kernels, key);
}

// Blocks are only ever gathered, so they travel as so many two-byte numbers.
static Collective in_elements(Collective c) {
    if (!dtype_has_blocks(c.dtype)) return c;
    c.total = dtype_size(c.dtype, c.total) / dtype_bytes(BF16);
    c.each = dtype_size(c.dtype, c.each) / dtype_bytes(BF16);
    c.dtype = BF16;
    return c;
}

static void emit_collective(Emitter *e, Group *group) {
    const Node *node = group_anchor(group);
    Launch launch = {intern_collective(e, in_elements(collective_of(node)))};
    const Kernel owner = {.group = group};
    VEC_PUSH(&e->program->arena, launch.args,
             resolve_arg(e, &owner, &(KernelArg){view_of(&e->f->views, node->in[0])->base}));
    VEC_PUSH(&e->program->arena, launch.args, resolve_arg(e, &owner, &(KernelArg){node}));
    // The runtime writes the padding of the whole tensor first.
    if (e->f->padded_for && collective_padding(collective_of(node), *e->f->padded_for))
        launch.args.items[collective_of(node).kind == ALL_GATHER].use = USE_WRITE;
    add_launch(e, launch, group);
    VEC_PUSH(&e->f->arena, e->collectives, group);
}

static int64_t intern_copy(Emitter *e, int64_t bytes) {
    enum { BYTES_A_NANOSECOND = 10 };
    Program *program = e->program;
    const char *summary = arena_format(&e->f->arena, "copy of %" PRId64 " bytes", bytes);
    if (!map_get(&e->kernels, summary))
        add_without_code(e, summary,
                         (KernelInfo){"", arena_string(&program->arena, summary), .bytes = 2 * bytes,
                                      .nanoseconds = bytes / BYTES_A_NANOSECOND, .copied_bytes = bytes});
    return *(int64_t *)map_get(&e->kernels, summary);
}

// A carry needs no copy, since it starts in its own memory, and nor does a value that lies where it is
// wanted already.
static void emit_loop_op(Emitter *e, Group *group) {
    const Node *node = group_anchor(group), *value = node->in[node->count - 1];
    const Node *source = view_of(&e->f->views, value)->base;
    if (e->f->of[source->id].buffer == e->f->of[node->id].buffer) return;
    const Kernel owner = {.group = group};
    int64_t bytes = min64(node_bytes(node), node_bytes(value));
    Address from = resolve_arg(e, &owner, &(KernelArg){source}),
            to = resolve_arg(e, &owner, &(KernelArg){node});
    if (node->op != &op_next) follow_rows(node->op == &op_part ? &from : &to, node);
    Launch launch = {intern_copy(e, bytes)};
    VEC_PUSH(&e->program->arena, launch.args, from);
    VEC_PUSH(&e->program->arena, launch.args, to);
    add_launch(e, launch, group);
}

static void emit_launch(Emitter *e, Kernel **kernels, int count) {
    Program *program = e->program;
    Launch launch = {intern_kernel(e, kernels, count)};
    for (int k = 0; k < count; k++)
        for (int i = 0; i < kernels[k]->args.count; i++)
            VEC_PUSH(&program->arena, launch.args, resolve_arg(e, kernels[k], &kernels[k]->args.items[i]));
    add_launch(e, launch, kernels[0]->group);
}

// Emits the groups that share a time with the one at `first`, and returns the place of the next.
static int emit_groups(Emitter *e, int first) {
    const Groups *groups = &e->f->groups;
    OpKind kind = group_anchor(groups->items[first])->op->kind;
    if (kind == KIND_COLLECTIVE || kind == KIND_LOOP) {
        (kind == KIND_LOOP ? emit_loop_op : emit_collective)(e, groups->items[first]);
        return first + 1;
    }
    Arena scratch = {0};
    VEC(Kernel *) kernels = {0};
    int next = first, launches = 0;
    for (; next < groups->count && groups->items[next]->time == groups->items[first]->time; next++) {
        // A cat's parts are computed straight into it, so it has no kernel.
        if (group_anchor(groups->items[next])->op->kind == KIND_CAT) continue;
        Kernel *kernel = kernel_from_group(e->f, groups->items[next], &scratch);
        kernel->cpu = e->target.cpu;
        if (kernel->kind == KERNEL_ATTENTION && e->target.kind == TARGET_CUDA)
            offer_to_cudnn(kernel, e->f, e->target.sm, e->attention);
        launches = e->backend->adapt ? e->backend->adapt(kernel, &scratch) : 1;
        VEC_PUSH(&scratch, kernels, kernel);
    }
    for (int launch = 0; launch < launches; launch++) {
        kernels.items[0]->launch = launch;
        emit_launch(e, kernels.items, kernels.count);
    }
    arena_free(&scratch);
    return next;
}

static int emit_section(Emitter *e, int first) {
    const Groups *groups = &e->f->groups;
    Program *program = e->program;
    int section = group_section(groups->items[first]), before = program->launches.count, next = first;
    while (next < groups->count && group_section(groups->items[next]) == section) next = emit_groups(e, next);
    int launches = program->launches.count - before;
    if (is_loop(section) && launches) program->launches.items[before + launches - 1].closes = launches;
    return next;
}

// By id: the smallest table that the value ends up indexing, or 2 if it only has to be positive, or else 0.
static int64_t *find_bounds(const Fusion *f, Arena *arena) {
    int64_t *bounds = NEW_ARRAY(arena, int64_t, f->graph->nodes.count);
    for (int id = f->graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = f->graph->nodes.items[id];
        bool passes_on = node->op->kind == KIND_VIEW || node->op->passes_values;
        int64_t bound = node->op == &op_check_index ? node->attrs[0].i
                        : node->op->needs_positive  ? 2
                        : passes_on                 ? bounds[id]
                                                    : 0;
        for (int i = 0; bound && i < node->count; i++) {
            int64_t *known = &bounds[node->in[i]->id];
            *known = *known ? min64(*known, bound) : bound;
        }
    }
    return bounds;
}

static Port port_for(Emitter *e, const char *name, const Node *node) {
    Port port = {{arena_string(&e->program->arena, name), node->dtype, node->shape}};
    if (node_size(node)) port.offset = address_of(e, view_of(&e->f->views, node)->base).offset;
    return port;
}

static void emit_ports(Emitter *e, int loss_root) {
    Program *program = e->program;
    const Graph *graph = e->f->graph;
    const int64_t *bounds = find_bounds(e->f, &e->f->arena);
    program->scales_loss = graph->scales_loss;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (node->op == &op_cache)
            program->cache_bytes =
                max64(program->cache_bytes, node->attrs[SOURCE_VALUE].i + node_bytes(node));
        if (node->op != &op_input || !e->f->uses[id]) continue;
        Port port = port_for(e, e->signature->inputs.items[node->attrs[SOURCE_VALUE].i].tensor.name, node);
        port.bound = bounds[id];
        port.rows = input_rows(node);
        VEC_PUSH(&program->arena, program->inputs, port);
    }
    for (int i = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        if (root->kind == ROOT_UPDATE) continue;
        Port port = port_for(e, root->name, root->value);
        port.role = root->kind == ROOT_GRADIENT ? ROLE_GRADIENT : i == loss_root ? ROLE_LOSS : ROLE_PLAIN;
        VEC_PUSH(&program->arena, program->results, port);
    }
}

static Emitter emitter_new(Fusion *fusion, Target target, const Signature *signature, Program *program) {
    static const Backend *const backends[TARGET_KINDS] = {
        [TARGET_CPU] = &cpu_backend, [TARGET_CUDA] = &cuda_backend};
    program->kind = target.kind;
    program->target = arena_string(&program->arena, target_name(target).text);
    return (Emitter){fusion, signature, backends[target.kind], program, target};
}

// The groups before `end` become a program of their own.
static bool emit_refresher(Fusion *fusion, int end, Target target, const PassContext *context,
                           Program *refresher) {
    Emitter e = emitter_new(fusion, target, context->signature, refresher);
    refresher->key = "refresh";
    for (int next = 0; next < end;) next = emit_groups(&e, next);
    return context->only_sizes || e.backend->build(&e.sources, target, refresher, context->error);
}

bool emit_program(Fusion *fusion, Target target, const PassContext *context, Program *program) {
    Emitter e = emitter_new(fusion, target, context->signature, program);
    e.attention = context->attention;
    program->arena_bytes = fusion->arena_bytes;
    program->copy_bytes = fusion->copy_bytes;
    program->micro_batches = context->memory.micro_batches;
    program->recomputed_quarters = recomputed_quarters(context->memory);
    program->random_keys = fusion->graph->random_keys;
    program->weight_bytes = context->signature->weight_bytes;
    program->state_bytes = context->goal == GOAL_TRAIN ? context->signature->state_bytes : 0;
    place_constants(&e);
    emit_ports(&e, context->loss_root);
    int first = 0;
    while (first < fusion->groups.count && group_refreshes(fusion->groups.items[first])) first++;
    for (int next = first; next < fusion->groups.count;) next = emit_section(&e, next);
    if (first) program->refresher = program_new();
    if (first && !emit_refresher(fusion, first, target, context, program->refresher)) return false;

    if (wants_dump(context, "emit")) {
        Text text = {0};
        for (int i = 0; i < e.sources.count; i++) text_put(&text, e.sources.items[i]);
        send_dump(context, "emit", fusion->graph, &text);
    }
    if (context->notes) *context->notes = e.notes;
    return context->only_sizes || e.backend->build(&e.sources, target, program, context->error);
}
