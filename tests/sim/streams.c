// Streams, events and graphs. Each stream has a vector clock: how much of every stream's work is known to be
// done before its next command. Two commands that touch the same bytes must be ordered by it.
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "sim/sim.h"

enum { MOST_STREAMS = 16, GRAPH_BYTES_A_COMMAND = 2048 };

typedef struct {
    int64_t done[MOST_STREAMS];
} Clock;

typedef struct {
    int64_t tick;
    CUdeviceptr start, end;
    bool writes;
} Use;

typedef struct {
    int64_t tick;
    void *host, *contents;
    size_t bytes;
    bool download;
} Transfer;

struct CUstream_st {
    bool live, blocking;
    Clock clock;
    VEC(Use) uses; // this and the next are what the host has not yet waited for
    VEC(Transfer) transfers;
    CUgraph capture;
    Clock captured; // the same as `clock`, within the capture
};

struct CUevent_st {
    Clock clock;
    bool timed, recorded, captured;
    double seconds;
};

struct CUgraph_st {
    Arena arena;
    CUstream origin;
    VEC(Command) commands;
    int references;
    bool invalid;
};

static Arena arena;
static struct CUstream_st streams[MOST_STREAMS] = {
    {.live = true, .blocking = true}}; // the legacy stream first
static Clock host_clock;
static CUstream running;
static _Thread_local int captures_begun;

static int number_of(CUstream stream) { return (int)(stream - streams); }

static CUstream resolve(CUstream stream) {
    if (!stream) return streams;
    REQUIRE(stream > streams && stream < streams + MOST_STREAMS && stream->live,
            "a stream that does not exist");
    return stream;
}

static void join(Clock *clock, const Clock *other) {
    for (int i = 0; i < MOST_STREAMS; i++) clock->done[i] = max64(clock->done[i], other->done[i]);
}

bool is_capturing(void) {
    for (int i = 0; i < MOST_STREAMS; i++)
        if (streams[i].capture) return true;
    return false;
}

void invalidate_capture(CUstream stream) {
    if (resolve(stream)->capture) stream->capture->invalid = true;
}

double device_seconds;
bool context_is_lost;

static void execute(const Command *command, CUstream stream) {
    join(&stream->clock, &host_clock);
    for (CUstream other = streams; other < streams + MOST_STREAMS; other++)
        if (stream->blocking && other->blocking && (stream == streams || other == streams))
            join(&stream->clock, &other->clock);
    stream->clock.done[number_of(stream)]++;
    running = stream;
    device_seconds += 1e-6;
    begin_work(&command->tensors);
    command->run(command);
    end_work();
}

static void keep(CUgraph graph, Command command) {
    command.stream->captured.done[number_of(command.stream)]++;
    command.details = arena_copy(&graph->arena, command.details, command.details_bytes);
    command.tensors.items =
        arena_copy(&graph->arena, command.tensors.items, (size_t)command.tensors.count * sizeof(Tensor));
    if (command.graph_count) ++*command.graph_count;
    VEC_PUSH(&graph->arena, graph->commands, command);
}

void submit(Command command) {
    CUstream stream = command.stream = resolve(command.stream);
    CUgraph graph = stream->capture;
    REQUIRE(stream != streams || !is_capturing(), "illegal during capture: work on the legacy stream");
    if (graph)
        keep(graph, command);
    else
        execute(&command, stream);
    // A later command in the same range goes on from what this one wrote.
    for (int i = 0; i < command.tensors.count; i++) command.tensors.items[i].fresh = false;
}

void note_use(CUdeviceptr start, CUdeviceptr end, bool writes) {
    for (CUstream other = streams; other < streams + MOST_STREAMS; other++)
        for (int i = other->uses.count - 1; other != running && i >= 0; i--) {
            Use use = other->uses.items[i];
            if (use.tick <= running->clock.done[number_of(other)]) break;
            REQUIRE(!(writes || use.writes) || end <= use.start || use.end <= start,
                    "streams %d and %d touch the same bytes with no event between them", number_of(other),
                    number_of(running));
        }
    VEC_PUSH(&arena, running->uses, (Use){running->clock.done[number_of(running)], start, end, writes});
}

// Until a download is waited for, the host sees only NaNs.
void hold_host_memory(void *host, size_t bytes, const void *contents) {
    void *copy = memcpy(must_realloc(NULL, bytes), contents ? contents : host, bytes);
    if (contents) memset(host, 0xff, bytes);
    VEC_PUSH(&arena, running->transfers,
             (Transfer){running->clock.done[number_of(running)], host, copy, bytes, contents});
}

static void host_waits_for(const Clock *clock) {
    join(&host_clock, clock);
    for (CUstream stream = streams; stream < streams + MOST_STREAMS; stream++) {
        int64_t done = host_clock.done[number_of(stream)];
        int left = 0;
        for (int i = 0; i < stream->transfers.count; i++) {
            Transfer t = stream->transfers.items[i];
            if (t.tick > done) {
                stream->transfers.items[left++] = t;
                continue;
            }
            REQUIRE(t.download || !memcmp(t.host, t.contents, t.bytes),
                    "the host changed pinned memory that was being uploaded");
            memcpy(t.host, t.contents, t.bytes);
            free(t.contents);
        }
        stream->transfers.count = left;
        if (done == stream->clock.done[number_of(stream)]) stream->uses.count = 0;
    }
}

void wait_for_stream(CUstream stream) { host_waits_for(&resolve(stream)->clock); }

void synchronize_everything(void) {
    for (int i = 0; i < MOST_STREAMS; i++) host_waits_for(&streams[i].clock);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the header's names are not in our style
CUresult cuStreamCreate(CUstream *created, unsigned flags) {
    enter_call(__func__);
    for (*created = streams; (*created)->live; ++*created)
        REQUIRE(*created + 1 < streams + MOST_STREAMS, "too many streams");
    (*created)->live = true;
    (*created)->blocking = !(flags & CU_STREAM_NON_BLOCKING);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    enter_call_outside_capture(__func__);
    resolve(stream)->live = !stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    enter_call_outside_capture(__func__);
    wait_for_stream(stream);
    return context_is_lost ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

// Finding it done is as good as waiting.
CUresult cuStreamQuery(CUstream stream) {
    enter_call_outside_capture(__func__);
    Stall stall = (Stall)sim_option("STALL", NO_STALL);
    if (stall == COLLECTIVE_HANGS || stall == COLLECTIVE_FAILS || stall == ABORT_HANGS)
        return CUDA_ERROR_NOT_READY;
    wait_for_stream(stream);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    enter_call(__func__);
    *event = must_realloc(NULL, sizeof **event);
    **event = (struct CUevent_st){.timed = !(flags & CU_EVENT_DISABLE_TIMING)};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    enter_call(__func__);
    free(event);
    return CUDA_SUCCESS;
}

static void record(const Command *command) {
    CUevent event = *(const CUevent *)command->details;
    *event = (struct CUevent_st){running->clock, event->timed, true, .seconds = device_seconds};
}

static void wait_for_event(const Command *command) {
    join(&running->clock, &(*(const CUevent *)command->details)->clock);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    enter_call(__func__);
    submit((Command){record, stream, .details = &event, sizeof event});
    if (resolve(stream)->capture)
        *event = (struct CUevent_st){stream->captured, event->timed, .captured = true};
    return CUDA_SUCCESS;
}

// Waiting for a captured event forks the capture.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    enter_call(__func__);
    stream = resolve(stream);
    REQUIRE(!stream->capture || event->captured,
            "illegal during capture: waiting for an event from outside it");
    for (int i = 0; event->captured && i < MOST_STREAMS; i++)
        if (event->clock.done[i] && streams[i].capture) stream->capture = streams[i].capture;
    REQUIRE(!event->captured || stream->capture,
            "waiting for an event that was recorded in a finished capture");
    if (event->captured) join(&stream->captured, &event->clock);
    submit((Command){wait_for_event, stream, .details = &event, sizeof event});
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    enter_call_outside_capture(__func__);
    if (!start->recorded || !end->recorded || !start->timed || !end->timed) return CUDA_ERROR_INVALID_HANDLE;
    for (int i = 0; i < MOST_STREAMS; i++)
        if (max64(start->clock.done[i], end->clock.done[i]) > host_clock.done[i]) return CUDA_ERROR_NOT_READY;
    *milliseconds = (float)(1e3 * (end->seconds - start->seconds));
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    enter_call_outside_capture(__func__);
    REQUIRE(resolve(stream) != streams, "illegal during capture: the legacy stream cannot be captured");
    stream->capture = must_realloc(NULL, sizeof *stream->capture);
    *stream->capture = (struct CUgraph_st){.origin = stream, .references = 1};
    captures_begun++;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    enter_call(__func__);
    *graph = resolve(stream)->capture;
    REQUIRE(*graph && (*graph)->origin == stream && captures_begun--,
            "illegal during capture: ending it on another stream or thread than began it");
    Clock joined = stream->captured;
    for (int i = 0; i < MOST_STREAMS; i++) {
        REQUIRE(streams[i].captured.done[i] <= joined.done[i],
                "illegal during capture: stream %d was forked and not rejoined", i);
        streams[i].capture = NULL;
        streams[i].captured = (Clock){0};
    }
    if (!(*graph)->invalid) return CUDA_SUCCESS;
    cuGraphDestroy(*graph);
    *graph = NULL;
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

static int64_t bytes_on_card(CUgraph graph) { return graph->commands.count * (int64_t)GRAPH_BYTES_A_COMMAND; }

CUresult cuGraphInstantiateWithFlags(CUgraphExec *replay, CUgraph graph, unsigned long long flags) {
    enter_call_outside_capture(__func__);
    if (!take_library_memory(bytes_on_card(graph))) return CUDA_ERROR_OUT_OF_MEMORY;
    graph->references++;
    *replay = (CUgraphExec)graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    if (--graph->references) return CUDA_SUCCESS;
    for (const Command *c = graph->commands.items; c < END_OF(graph->commands); c++)
        if (c->graph_count) --*c->graph_count;
    arena_free(&graph->arena);
    free(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec replay) {
    take_library_memory(-bytes_on_card((CUgraph)replay));
    return cuGraphDestroy((CUgraph)replay);
}

CUresult cuGraphLaunch(CUgraphExec replay, CUstream stream) {
    enter_call_outside_capture(__func__);
    CUgraph graph = (CUgraph)replay;
    for (const Command *c = graph->commands.items; c < END_OF(graph->commands); c++)
        execute(c, c->stream == graph->origin ? resolve(stream) : c->stream);
    return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
