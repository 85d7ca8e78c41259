#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void append(Error *error, const char *format, va_list arguments) {
    size_t used = strlen(error->message);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
}

void error_set(Error *error, Status status, const char *format, ...) {
    if (error->status) return;
    *error = (Error){.status = status};
    va_list arguments;
    va_start(arguments, format);
    append(error, format, arguments);
    va_end(arguments);
}

void error_set_at(Error *error, SourcePos pos, const char *format, ...) {
    if (error->status) return;
    *error = (Error){.status = STATUS_BAD_INPUT, .located = pos.file != NULL};
    if (pos.file) error_append(error, "%s:%d:%d: ", pos.file, pos.line, pos.column);
    va_list arguments;
    va_start(arguments, format);
    append(error, format, arguments);
    va_end(arguments);
}

void error_append(Error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(error, format, arguments);
    va_end(arguments);
}

void sink_printf(Sink sink, const char *format, ...) {
    if (!sink.write) return;
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    sink.write(sink.context, text);
}
