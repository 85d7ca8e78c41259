#include "base/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_BYTES = 64 << 10 };

// AddressSanitizer sees an overrun only at the end of a block, so under it nothing shares one.
#ifdef TPCC_SANITIZED
enum { LARGEST_SHARING = 0 };
#else
enum { LARGEST_SHARING = BLOCK_BYTES / 4 };
#endif

typedef struct ArenaBlock {
    struct ArenaBlock *previous;
    max_align_t data[];
} ArenaBlock;

static char *add_block(Arena *arena, size_t bytes) {
    ArenaBlock *block = must_realloc(NULL, sizeof(ArenaBlock) + bytes);
    block->previous = arena->blocks;
    arena->blocks = block;
    arena->bytes += (int64_t)bytes;
    return (char *)block->data;
}

void *arena_alloc(Arena *arena, size_t bytes) {
    bytes += !bytes;
    if (bytes > LARGEST_SHARING) return memset(add_block(arena, bytes), 0, bytes);
    bytes = (size_t)round_up((int64_t)bytes, alignof(max_align_t));
    if (bytes > arena->left) {
        arena->next = add_block(arena, BLOCK_BYTES);
        arena->left = BLOCK_BYTES;
    }
    char *memory = arena->next;
    arena->next += bytes;
    arena->left -= bytes;
    return memset(memory, 0, bytes);
}

void *arena_copy(Arena *arena, const void *source, size_t bytes) {
    void *copy = arena_alloc(arena, bytes);
    return bytes ? memcpy(copy, source, bytes) : copy;
}

char *arena_string(Arena *arena, const char *text) { return arena_substring(arena, text, strlen(text)); }

char *arena_substring(Arena *arena, const char *text, size_t length) {
    return memcpy(arena_alloc(arena, length + 1), text, length);
}

char *arena_format(Arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = arena_alloc(arena, bytes);
    va_start(arguments, format);
    vsnprintf(text, bytes, format, arguments);
    va_end(arguments);
    return text;
}

void arena_free(Arena *arena) {
    ArenaBlock *block = arena->blocks;
    *arena = (Arena){0};
    while (block) {
        ArenaBlock *previous = block->previous;
        free(block);
        block = previous;
    }
}

void *vec_reserve(Arena *arena, void *items, int count, int *capacity, size_t item_bytes) {
    if (count < *capacity) return items;
    *capacity = count < 4 ? 4 : 2 * count;
    void *grown = arena_alloc(arena, (size_t)*capacity * item_bytes);
    return count ? memcpy(grown, items, (size_t)count * item_bytes) : grown;
}

int strings_find(const Strings *strings, const char *wanted) {
    for (int i = 0; i < strings->count; i++)
        if (!strcmp(strings->items[i], wanted)) return i;
    return -1;
}
