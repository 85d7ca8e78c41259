// What `inspect` says of the meshes that --ranks considered.
#include "cli/inspect/inspect.h"

void describe_search(const MeshSearch *search, Text *out) {
    Arena arena = {0};
    text_printf(out,
                "\nThe best of %d plans, among %d candidates. Times are modelled, for %s, with %s a rank.\n",
                search->planned, search->estimated, search->machine.source,
                phrase_bytes((int64_t)search->machine.memory).text);
    text_printf(out, "%11s %12s  flags\n", "memory", "modelled ms");
    for (const Candidate *c = search->best; c < search->best + search->count; c++)
        text_printf(out, "%11s %12.1f  %s\n", phrase_bytes((int64_t)c->bytes).text, 1e3 * c->seconds,
                    pinning_flags(*c, &arena));
    arena_free(&arena);
}

void search_as_json(const MeshSearch *search, JsonTree *object) {
    Arena arena = {0};
    json_add_string(object, "machine", search->machine.source);
    json_add_integer(object, "candidates", search->estimated);
    json_add_integer(object, "planned", search->planned);
    JsonTree *best = json_add_list(object, "best");
    for (const Candidate *c = search->best; c < search->best + search->count; c++) {
        JsonTree *entry = json_add_object(best, NULL);
        json_add_string(entry, "flags", pinning_flags(*c, &arena));
        json_add_integer(entry, "peak_bytes", (int64_t)c->bytes);
        json_add_f32(entry, "modelled_ms", 1e3 * c->seconds);
    }
    arena_free(&arena);
}
