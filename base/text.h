// A growable run of bytes, always NUL-terminated, and small string helpers.
#pragma once

#include "base/arena.h"

// A zeroed Text is empty and ready.
typedef struct {
    char *data;
    size_t length, capacity;
} Text;

// Bytes that someone else owns.
typedef struct {
    const char *data;
    size_t length;
} Bytes;

void text_append(Text *text, const void *bytes, size_t length);
void text_put(Text *text, const char *string);
PRINTF_LIKE(2) void text_printf(Text *text, const char *format, ...);
const char *text_string(const Text *text);
Bytes text_bytes(const Text *text);
// Moves the contents into `arena`, leaving the Text empty.
Bytes text_finish(Text *text, Arena *arena);
void text_free(Text *text);

bool starts_with(const char *string, const char *prefix);
bool ends_with(const char *string, const char *suffix);
// The place of `word` in a NULL-terminated list, or -1.
int word_index(const char *const *words, const char *word);

// A short string returned by value, for use inside one printf call.
typedef struct {
    char text[256];
} Phrase;

Phrase phrase_words(const char *const *words); // "a, b or c"
Phrase phrase_bytes(int64_t bytes);            // "1.5 GiB"
Phrase phrase_count(int64_t count);            // "124,439,808"
// The fewest digits that read back as the same value. Like all of tpcc, these run in the "C" locale.
Phrase phrase_double(double value);
Phrase phrase_float(float value);
