// Types and macros that every file uses.
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TPCC_VERSION "0.1.0"

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define MUST_USE __attribute__((warn_unused_result))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// For faults in tpcc itself. Bad input is reported through an Error.
#define INVARIANT(condition) ((condition) ? (void)0 : invariant_broken(__FILE__, __LINE__, #condition))
_Noreturn void invariant_broken(const char *file, int line, const char *what);

// Takes over when an invariant breaks or bookkeeping runs out of memory, and must not return.
typedef struct {
    void (*run)(void *context, bool internal, const char *message);
    void *context;
} FatalHandler;

// For this thread. Returns the one that it replaces.
FatalHandler on_fatal(FatalHandler handler);

// realloc for bookkeeping, whose failure is fatal. Tensors use pages.h, which reports.
void *must_realloc(void *memory, size_t bytes);
// For a library's allocation that failed while `doing` something.
_Noreturn void out_of_memory(const char *doing);

double seconds_now(void);

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t unit) { return ceil_div(a, unit) * unit; }
// For counts of work, which only describe a step: they stop at a ceiling that leaves room for small factors.
static inline int64_t capped(double count) { return count < 0x1p62 ? (int64_t)count : INT64_C(1) << 62; }
static inline const char *plural(int64_t count) { return count == 1 ? "" : "s"; }
