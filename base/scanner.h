// Reads line-based text, token by token. A semicolon starts a comment.
//
// The first error sticks, and the scanner is then at its end, so loops need no checks of their own.
#pragma once

#include "base/error.h"
#include "base/text.h"

typedef struct {
    Arena *arena;
    Error *error;
    const char *at, *line_start; // the text ends with a NUL
    SourcePos line;
} Scanner;

Scanner scanner_new(const char *file, const char *text, Arena *arena, Error *error);
SourcePos scan_position(Scanner *s);
PRINTF_LIKE(2) void scan_fail(Scanner *s, const char *format, ...);
// Skips empty lines. Returns false at the end of the text.
bool scan_next_line(Scanner *s);
bool scan_line_ends(Scanner *s);
void scan_expect_line_end(Scanner *s);
// Takes that punctuation or whole word, if it is next.
bool scan_take(Scanner *s, const char *token);
void scan_expect(Scanner *s, const char *token);
// Bare, or in JSON's quotes.
const char *scan_name(Scanner *s);
// Its place among the NULL-terminated words.
int scan_word(Scanner *s, const char *const *words, const char *what);
int64_t scan_integer(Scanner *s, int64_t least, int64_t most);
double scan_number(Scanner *s);

// These write what scan_name and scan_number read. A name of digits alone is quoted too.
void text_name(Text *text, const char *name);
void text_number(Text *text, double number);
