// There are too many candidates to plan them all. So each is first estimated, from the plan of one rank that
// does everything, and then the most promising are planned. Only a plan's own memory and time decide.
#include "engine/mesh_search.h"

#include <math.h>
#include <stdlib.h>

#include "engine/flags.h"
#include "engine/plan_cost.h"

enum {
    MOST_PLANS = 24,
    PLANS_A_MESH = 2,                       // that fit
    PLANNING_BUDGET = 600 * 1000,           // in launches, after which it stops at the first plan that fits
    LARGEST_PLANNING = PLANNING_BUDGET / 3, // of one pipeline, unless --pp asks for it
    LONGEST_PIPELINE = 8,                   // micro-batches for each stage
};

// The step on one rank.
typedef struct {
    double seconds, update_seconds;
    double weights, gradients, state, activations; // bytes
    double batch, launches;
    bool trains, has_experts;
} Whole;

typedef struct {
    Engine *engine;
    Request request;
    const Machine *machine;
    bool generates; // so it splits no positions, and takes no micro-batches
    Whole whole;
    Arena arena;
    VEC(Candidate) candidates;
} Searcher;

static bool plan_whole(Searcher *s, Error *error) {
    Device device;
    Engine alone = engine_on_mesh(s->engine, (Mesh){0}, &device);
    Model *model = engine_lower(&alone, &s->request, error);
    if (!model) return false;
    PlanCost cost = plan_cost(&alone, model, s->request.goal, (MemoryChoices){0}, s->machine);
    Whole *w = &s->whole;
    *w = (Whole){.weights = (double)cost.need.weights,
                 .state = (double)cost.need.state,
                 .batch = (double)max64(model->signature.batch_size, 1),
                 .launches = (double)cost.launches,
                 .trains = s->request.goal == GOAL_TRAIN};
    for (const Variable *param = model->signature.params.items; param < END_OF(model->signature.params);
         param++) {
        if (w->trains && is_trained(param))
            w->gradients += (double)dtype_size(F32, shape_size(param->tensor.shape));
        w->has_experts |= param->of_experts;
    }
    w->activations = fmax((double)cost.need.arena - w->gradients, (double)cost.need.arena / 4);
    w->update_seconds =
        fmin((4 * w->gradients + 2 * w->state) / s->machine->memory_bandwidth, cost.time.computing);
    w->seconds = cost.time.computing - w->update_seconds;
    model_free(model);
    if (cost.refusal.status) *error = cost.refusal;
    return !error->status;
}

// A pipeline fills and drains.
static double with_bubble(double seconds, Candidate c) {
    return seconds * (c.choices.micro_batches + c.mesh.pp - 1) / c.choices.micro_batches;
}

static double exchange_seconds(const Searcher *s, Mesh mesh, Peers peers, double bytes) {
    double count = peers_count(mesh, peers);
    return message_seconds(s->machine, mesh, peers, bytes * (count - 1) / count);
}

// Rough, and on the hopeful side for memory.
static void estimate(const Searcher *s, Candidate *c) {
    const Whole *w = &s->whole;
    Mesh m = c->mesh;
    double turns = c->choices.micro_batches,
           repeated = (double)recomputed_quarters(c->choices) / ALL_QUARTERS;
    double rows = ceil(ceil(w->batch / turns) / (m.fsdp * m.dp)),
           share = rows * turns / w->batch / m.cp / m.pp;
    double model_parts = m.tp * m.pp, activations = w->activations * share;
    c->bytes = (w->weights + w->gradients + w->state) / model_parts / m.fsdp +
               activations / m.tp / turns * fmin(turns, m.pp) * (1 - 0.95 * repeated);

    double computing = w->seconds * share / m.tp * (1 + repeated / 3) +
                       w->update_seconds / model_parts / m.fsdp +
                       (turns - 1) * (w->weights + w->gradients) / model_parts / s->machine->memory_bandwidth;
    double of_weights =
        turns * exchange_seconds(s, m, PEERS_FSDP, (w->weights + w->gradients) / model_parts) +
        exchange_seconds(s, m, PEERS_DP, 2 * w->gradients / model_parts / m.fsdp) +
        exchange_seconds(s, m, PEERS_CP, 2 * w->gradients / model_parts / m.fsdp);
    double of_activations = exchange_seconds(s, m, PEERS_TP, activations / 2) +
                            exchange_seconds(s, m, PEERS_CP, activations / 4 / m.tp);
    if (s->machine->overlaps) of_weights = fmax(of_weights - computing, of_weights / 5);
    c->seconds = with_bubble(computing + of_weights + of_activations, *c);
}

// A pipeline's micro-batches are planned one by one.
static double planning_work(const Searcher *s, Candidate c) {
    return s->whole.launches *
           (c.mesh.pp > 1 ? c.mesh.pp + c.choices.micro_batches * (c.mesh.pp + 1) / 2.0 : 1);
}

static bool allows(int64_t given, int64_t value) { return !given || given == value; }

static void add_memory_choices(Searcher *s, Mesh mesh) {
    const How *how = &s->engine->how;
    int64_t most = min64(ceil_div((int64_t)s->whole.batch, (int64_t)mesh.fsdp * mesh.dp),
                         mesh.pp > 1 ? LONGEST_PIPELINE * mesh.pp : MOST_MICRO_BATCHES);
    if (how->micro_batches || s->generates) most = max64(how->micro_batches, 1);
    for (int64_t turns = max64(how->micro_batches, 1);; turns = min64(2 * turns, most)) {
        for (int quarters = 0; quarters <= ALL_QUARTERS; quarters++) {
            if (how->recompute ? strcmp(how->recompute, recompute_names[quarters]) != 0
                               : quarters && !s->whole.trains)
                continue;
            Candidate c = {
                mesh,
                recomputing((MemoryChoices){(int)turns, .keeps_gathered = how->keep_gathered}, quarters)};
            estimate(s, &c);
            if (mesh.pp == 1 || how->pp || planning_work(s, c) <= LARGEST_PLANNING)
                VEC_PUSH(&s->arena, s->candidates, c);
        }
        if (turns == most) break;
    }
}

// Experts are shared out among the data peers of a host, or not at all.
static void add_data_axes(Searcher *s, Mesh mesh, int ranks) {
    const How *how = &s->engine->how;
    for (mesh.fsdp = 1; mesh.fsdp <= ranks; mesh.fsdp++) {
        mesh.dp = ranks / mesh.fsdp;
        if (ranks % mesh.fsdp || !allows(how->fsdp, mesh.fsdp) || !allows(how->dp, mesh.dp)) continue;
        mesh.ep = (int)min64(how->ep, INT32_MAX);
        if (has_whole_expert_groups(mesh)) add_memory_choices(s, mesh);
        mesh.ep = (int)fmin(s->machine->host_ranks / (mesh.tp * mesh.cp), ranks);
        if (s->whole.has_experts && !how->ep && mesh.ep > 1 && has_whole_expert_groups(mesh))
            add_memory_choices(s, mesh);
    }
}

static void add_meshes(Searcher *s, int ranks) {
    const How *how = &s->engine->how;
    int64_t given_cp = s->generates ? max64(how->cp, 1) : how->cp;
    for (int tp = 1; tp <= ranks; tp++)
        for (int cp = 1; ranks % tp == 0 && allows(how->tp, tp) && cp <= ranks / tp; cp++)
            for (int pp = 1; ranks / tp % cp == 0 && allows(given_cp, cp) && pp <= MOST_STAGES; pp++)
                if (ranks / tp / cp % pp == 0 && allows(how->pp, pp))
                    add_data_axes(s, (Mesh){.tp = tp, .cp = cp, .pp = pp}, ranks / tp / cp / pp);
}

static double memory_excess(const Searcher *s, Candidate c) { return fmax(c.bytes - s->machine->memory, 0); }

// Those that should fit, quickest first, and then the rest, smallest first.
static int by_promise(const void *left, const void *right, void *searcher) {
    const Candidate *a = left, *b = right;
    double difference = memory_excess(searcher, *a) - memory_excess(searcher, *b);
    if (difference == 0) difference = a->seconds - b->seconds;
    return (difference > 0) - (difference < 0);
}

// Replaces the estimates. The bytes are infinite if the model cannot be divided so.
static void plan(Searcher *s, Candidate *c, Error *refusal) {
    Device device;
    Engine other = engine_on_mesh(s->engine, c->mesh, &device);
    Error cause = {0};
    Model *model = engine_lower(&other, &s->request, &cause);
    c->bytes = INFINITY;
    if (model) {
        PlanCost cost = plan_cost(&other, model, s->request.goal, c->choices, s->machine);
        cause = cost.refusal;
        if (!cause.status) c->bytes = (double)cost.need.total;
        c->seconds = with_bubble(cost.time.computing + cost.time.communicating, *c);
    }
    if (cause.status) *refusal = cause;
    model_free(model);
    model_free(other.partitioned);
}

static bool same_mesh(Mesh a, Mesh b) { return !memcmp(&a, &b, sizeof a); }

// It takes the place of a slower one on the same mesh.
static void keep_if_among_best(MeshSearch *search, Candidate c) {
    int place = 0;
    while (place < search->count && !same_mesh(search->best[place].mesh, c.mesh)) place++;
    if (place < search->count && search->best[place].seconds <= c.seconds) return;
    if (place == search->count && search->count < MOST_CANDIDATES_KEPT) search->count++;
    for (; place && search->best[place - 1].seconds > c.seconds; place--)
        if (place < MOST_CANDIDATES_KEPT) search->best[place] = search->best[place - 1];
    if (place < MOST_CANDIDATES_KEPT) search->best[place] = c;
}

// What its plan says of the later candidates on that mesh: once enough fit, no more are needed, and if it
// took more memory than its estimate, so will they.
static void learn_from(Searcher *s, const Candidate *planned, double estimated_bytes, bool is_mesh_done) {
    for (Candidate *c = s->candidates.items; c < END_OF(s->candidates); c++) {
        if (c <= planned || !same_mesh(c->mesh, planned->mesh)) continue;
        bool is_refused = isinf(planned->bytes) && c->choices.micro_batches >= planned->choices.micro_batches;
        if (is_mesh_done || is_refused)
            c->bytes = INFINITY;
        else if (!isinf(planned->bytes))
            c->bytes += fmax(planned->bytes - estimated_bytes, 0) / 2;
    }
}

static int count_fitting(const Searcher *s, const Candidate *last) {
    int count = 0;
    for (const Candidate *c = s->candidates.items; c <= last; c++)
        count += same_mesh(c->mesh, last->mesh) && c->bytes <= s->machine->memory;
    return count;
}

// Returns the least memory that any plan needed.
static double plan_the_promising(Searcher *s, MeshSearch *search, Error *refusal) {
    double work = 0, least = INFINITY;
    for (Candidate *c = s->candidates.items; c < END_OF(s->candidates) && search->planned < MOST_PLANS; c++) {
        qsort_r(c, (size_t)(END_OF(s->candidates) - c), sizeof *c, by_promise, s);
        if (isinf(c->bytes) || (memory_excess(s, *c) > 0 && (search->count || work > PLANNING_BUDGET))) break;
        if (search->count && work + planning_work(s, *c) > PLANNING_BUDGET) {
            c->bytes = INFINITY;
            continue;
        }
        double estimated_bytes = c->bytes;
        plan(s, c, refusal);
        search->planned++;
        work += planning_work(s, *c);
        least = fmin(least, c->bytes);
        if (c->bytes <= s->machine->memory) keep_if_among_best(search, *c);
        learn_from(s, c, estimated_bytes, count_fitting(s, c) == PLANS_A_MESH);
    }
    return least;
}

bool search_meshes(Engine *engine, const EngineOptions *options, MeshSearch *search, Error *error) {
    int ranks = (int)options->ranks;
    Searcher s = {engine, .machine = &search->machine, .generates = options->generates};
    if (!engine_main_request(engine, &s.request, error)) return false;
    if (engine->intent == NEVER_TRAINS) s.request.goal = GOAL_FORWARD;
    if (!plan_whole(&s, error)) return false;
    add_meshes(&s, ranks);
    search->estimated = s.candidates.count;
    Error refusal = {0};
    double least = plan_the_promising(&s, search, &refusal);
    arena_free(&s.arena);
    if (search->count) return true;
    if (!search->estimated) return FAIL(error, "no mesh of %d ranks goes with the other flags", ranks);
    if (isinf(least)) {
        *error = refusal;
        return false;
    }
    return FAIL_ENVIRONMENT(
        error, "no mesh of %d ranks was found to fit in %s a rank; the least that was planned needs %s",
        ranks, phrase_bytes((int64_t)search->machine.memory).text, phrase_bytes((int64_t)least).text);
}

static int64_t unless_one(int size) { return size > 1 ? size : 0; }

How flags_of_candidate(Candidate c) {
    return (How){.fsdp = unless_one(c.mesh.fsdp),
                 .tp = unless_one(c.mesh.tp),
                 .dp = unless_one(c.mesh.dp),
                 .cp = unless_one(c.mesh.cp),
                 .pp = unless_one(c.mesh.pp),
                 .ep = unless_one(c.mesh.ep),
                 .micro_batches = unless_one(c.choices.micro_batches),
                 .recompute = c.choices.recomputes ? recompute_names[recomputed_quarters(c.choices)] : NULL};
}

const char *pinning_flags(Candidate candidate, Arena *arena) {
    How how = flags_of_candidate(candidate);
    Text text = {0};
    for (const Flag *flag = all_flags; flag->name; flag++) {
        Strings values = flag->is_how ? how_values(&how, flag, arena) : (Strings){0};
        if (values.count) text_printf(&text, "%s%s %s", text.length ? " " : "", flag->name, values.items[0]);
    }
    return text_finish(&text, arena).data;
}
