#include "base/text.h"

#include <float.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char *reserve(Text *text, size_t extra) {
    if (!text->data || text->length + extra + 1 > text->capacity) {
        text->capacity = 2 * (text->length + extra) + 64;
        text->data = must_realloc(text->data, text->capacity);
    }
    return text->data + text->length;
}

void text_append(Text *text, const void *bytes, size_t length) {
    char *end = reserve(text, length);
    if (length) memcpy(end, bytes, length);
    end[length] = '\0';
    text->length += length;
}

void text_put(Text *text, const char *string) { text_append(text, string, strlen(string)); }

void text_printf(Text *text, const char *format, ...) {
    enum { USUALLY_ENOUGH = 128 };
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(reserve(text, USUALLY_ENOUGH), USUALLY_ENOUGH, format, arguments);
    va_end(arguments);
    if (length >= USUALLY_ENOUGH) {
        va_start(arguments, format);
        vsnprintf(reserve(text, length), length + 1, format, arguments);
        va_end(arguments);
    }
    text->length += length;
}

const char *text_string(const Text *text) { return text->data ? text->data : ""; }
Bytes text_bytes(const Text *text) { return (Bytes){text_string(text), text->length}; }

Bytes text_finish(Text *text, Arena *arena) {
    Bytes kept = {arena_substring(arena, text_string(text), text->length), text->length};
    text_free(text);
    return kept;
}

void text_free(Text *text) {
    free(text->data);
    *text = (Text){0};
}

bool starts_with(const char *string, const char *prefix) { return !strncmp(string, prefix, strlen(prefix)); }

bool ends_with(const char *string, const char *suffix) {
    size_t length = strlen(string), tail = strlen(suffix);
    return length >= tail && !strcmp(string + length - tail, suffix);
}

int word_index(const char *const *words, const char *word) {
    for (int i = 0; words[i]; i++)
        if (!strcmp(words[i], word)) return i;
    return -1;
}

Phrase phrase_words(const char *const *words) {
    Phrase phrase = {""};
    for (int i = 0; words[i]; i++) {
        size_t used = strlen(phrase.text);
        const char *separator = !i ? "" : words[i + 1] ? ", " : " or ";
        snprintf(phrase.text + used, sizeof phrase.text - used, "%s%s", separator, words[i]);
    }
    return phrase;
}

Phrase phrase_bytes(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++) amount /= 1024;
    Phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%.*f %s", unit ? 1 : 0, amount, units[unit]);
    return phrase;
}

Phrase phrase_count(int64_t count) {
    char digits[24];
    int length = snprintf(digits, sizeof digits, "%" PRId64, count);
    Phrase phrase = {""};
    char *out = phrase.text;
    for (int i = 0; i < length; i++) {
        if (i && digits[i - 1] != '-' && (length - i) % 3 == 0) *out++ = ',';
        *out++ = digits[i];
    }
    return phrase;
}

Phrase phrase_double(double value) {
    Phrase phrase;
    for (int digits = DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(phrase.text, sizeof phrase.text, "%.*g", digits, value);
        if (strtod(phrase.text, NULL) == value) break;
    }
    return phrase;
}

Phrase phrase_float(float value) {
    Phrase phrase;
    for (int digits = FLT_DIG; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(phrase.text, sizeof phrase.text, "%.*g", digits, (double)value);
        if (strtof(phrase.text, NULL) == value) break;
    }
    return phrase;
}
