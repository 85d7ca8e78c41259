// Failures that the caller must see. A function that can fail returns false or NULL and fills an Error.
#pragma once

#include "base/common.h"

// These are the command's exit statuses too. Failed means that a check failed or training diverged.
// Stopped means that a signal ended a run, which was saved; it is the EX_TEMPFAIL of sysexits.h.
typedef enum { STATUS_OK, STATUS_FAILED, STATUS_BAD_INPUT, STATUS_ENVIRONMENT, STATUS_STOPPED = 75 } Status;

typedef struct {
    const char *file;
    int line, column;
} SourcePos;

typedef struct {
    Status status;
    bool located; // the message starts with file:line:column
    char message[4096];
} Error;

// The first error stays: later ones are usually its consequences.
PRINTF_LIKE(3) void error_set(Error *error, Status status, const char *format, ...);
PRINTF_LIKE(3) void error_set_at(Error *error, SourcePos pos, const char *format, ...);
PRINTF_LIKE(2) void error_append(Error *error, const char *format, ...);

#define FAIL(error, ...) (error_set(error, STATUS_BAD_INPUT, __VA_ARGS__), false)
#define FAIL_AT(error, pos, ...) (error_set_at(error, pos, __VA_ARGS__), false)
#define FAIL_ENVIRONMENT(error, ...) (error_set(error, STATUS_ENVIRONMENT, __VA_ARGS__), false)

// Where warnings and IR dumps go, since only the command prints. A zeroed Sink drops them.
typedef struct {
    void (*write)(void *context, const char *text);
    void *context;
} Sink;

PRINTF_LIKE(2) void sink_printf(Sink sink, const char *format, ...);
