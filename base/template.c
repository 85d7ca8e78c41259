#include "base/template.h"

#include <string.h>

void fill_blank(Arena *arena, Map *blanks, const char *name, const char *filling) {
    map_put(arena, blanks, name, (void *)filling);
}

void expand_template(Text *out, const char *template, const Map *blanks) {
    Arena arena = {0};
    const char *rest = template;
    for (const char *blank; (blank = strstr(rest, "${"));) {
        const char *name = blank + strlen("${");
        size_t length = strcspn(name, "}");
        const char *filling = map_get(blanks, arena_substring(&arena, name, length));
        INVARIANT(filling && name[length]);
        text_append(out, rest, (size_t)(blank - rest));
        text_put(out, filling);
        rest = name + length + 1;
    }
    text_put(out, rest);
    arena_free(&arena);
}
