// Zeroed memory that is freed all at once, and growable arrays inside it.
#pragma once

#include "base/common.h"

// A zeroed Arena is empty and ready.
typedef struct {
    struct ArenaBlock *blocks;
    char *next;
    size_t left;
    int64_t bytes; // in all its blocks

} Arena;

__attribute__((returns_nonnull)) void *arena_alloc(Arena *arena, size_t bytes);
void *arena_copy(Arena *arena, const void *source, size_t bytes);
char *arena_string(Arena *arena, const char *text);
char *arena_substring(Arena *arena, const char *text, size_t length);
PRINTF_LIKE(2) char *arena_format(Arena *arena, const char *format, ...);
void arena_free(Arena *arena);

#define NEW(arena, type) ((type *)arena_alloc(arena, sizeof(type)))
#define NEW_ARRAY(arena, type, count) ((type *)arena_alloc(arena, sizeof(type) * (size_t)(count)))

#define VEC(type)                                                                                            \
    struct {                                                                                                 \
        type *items;                                                                                         \
        int count, capacity;                                                                                 \
    }

// Appends a value, which must not itself push onto `vec`. Pointers to earlier items go stale.
#define VEC_PUSH(arena, vec, ...)                                                                            \
    ((vec).items = vec_reserve(arena, (vec).items, (vec).count, &(vec).capacity, sizeof *(vec).items),       \
     (vec).items[(vec).count] = (__VA_ARGS__), (void)(vec).count++)

// One past the last item. C forbids adding even 0 to the null of an empty one.
#define END_OF(vec) ((vec).items ? (vec).items + (vec).count : (vec).items)

__attribute__((returns_nonnull)) void *vec_reserve(Arena *arena, void *items, int count, int *capacity,
                                                   size_t item_bytes);

typedef VEC(const char *) Strings;
typedef VEC(int64_t) Counts;

int strings_find(const Strings *strings, const char *wanted);
