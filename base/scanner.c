#include "base/scanner.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/json_writer.h"

static bool is_bare(char c) {
    return isalnum((unsigned char)c) || (unsigned char)c >= 0x80 || (c && strchr("_./-", c));
}

static size_t bare_length(const char *text) {
    size_t length = 0;
    while (is_bare(text[length])) length++;
    return length;
}

Scanner scanner_new(const char *file, const char *text, Arena *arena, Error *error) {
    text += starts_with(text, "\xef\xbb\xbf") ? 3 : 0;
    return (Scanner){arena, error, text, text, {file, 1}};
}

static char peek(Scanner *s) {
    if (s->error->status) s->at = s->line_start = "";
    s->at += strspn(s->at, " \t\r");
    if (*s->at == ';') s->at += strcspn(s->at, "\n");
    return *s->at;
}

SourcePos scan_position(Scanner *s) {
    peek(s);
    return (SourcePos){s->line.file, s->line.line, (int)min64(s->at - s->line_start + 1, INT32_MAX)};
}

void scan_fail(Scanner *s, const char *format, ...) {
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set_at(s->error, scan_position(s), "%s", cause);
}

bool scan_next_line(Scanner *s) {
    for (; peek(s) == '\n'; s->line.line++) s->line_start = ++s->at;
    return *s->at;
}

bool scan_line_ends(Scanner *s) { return !peek(s) || *s->at == '\n'; }

void scan_expect_line_end(Scanner *s) {
    if (!scan_line_ends(s)) scan_fail(s, "expected the end of the line");
}

bool scan_take(Scanner *s, const char *token) {
    size_t length = strlen(token);
    if (!peek(s) || strncmp(s->at, token, length) != 0 ||
        (is_bare(token[length - 1]) && is_bare(s->at[length])))
        return false;
    s->at += length;
    return true;
}

void scan_expect(Scanner *s, const char *token) {
    if (!scan_take(s, token)) scan_fail(s, "expected '%s'", token);
}

static const char *scan_quoted(Scanner *s) {
    size_t length = 1;
    while (s->at[length] && s->at[length] != '"' && s->at[length] != '\n')
        length += s->at[length] == '\\' && s->at[length + 1] ? 2 : 1;
    const Json *string =
        s->at[length] == '"' ? json_parse(s->arena, "", (Bytes){s->at, length + 1}, &(Error){0}) : NULL;
    if (string)
        s->at += length + 1;
    else
        scan_fail(s, "this string is not valid");
    return string ? string->string : "";
}

const char *scan_name(Scanner *s) {
    if (peek(s) == '"') return scan_quoted(s);
    size_t length = bare_length(s->at);
    if (!length) scan_fail(s, "expected a name");
    s->at += length;
    return arena_substring(s->arena, s->at - length, length);
}

int scan_word(Scanner *s, const char *const *words, const char *what) {
    Json word = {.kind = JSON_STRING, .pos = scan_position(s)};
    word.string = scan_name(s);
    int index;
    return json_expect_word(&word, words, what, &index, s->error) ? index : 0;
}

int64_t scan_integer(Scanner *s, int64_t least, int64_t most) {
    char *end = NULL;
    errno = 0;
    int64_t value = scan_line_ends(s) ? 0 : strtoll(s->at, &end, 10);
    if (end && end != s->at && !is_bare(*end) && !errno && value >= least && value <= most) {
        s->at = end;
        return value;
    }
    scan_fail(s, "expected a whole number from %" PRId64 " to %" PRId64, least, most);
    return max64(least, 0);
}

double scan_number(Scanner *s) {
    char *end = NULL;
    double value = scan_line_ends(s) ? 0 : strtod(s->at, &end);
    if (end && end != s->at)
        s->at = end;
    else
        scan_fail(s, "expected a number");
    return value;
}

void text_name(Text *text, const char *name) {
    if (bare_length(name) == strlen(name) && name[strspn(name, "0123456789")])
        text_put(text, name);
    else
        json_print_string(text, name);
}

void text_number(Text *text, double number) {
    // A NaN's sign means nothing, and printf would show it.
    text_put(text, isnan(number) ? "nan" : phrase_double(number).text);
}
