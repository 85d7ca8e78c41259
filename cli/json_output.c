#include "cli/cli.h"

void put_string(Text *out, const char *before, const char *key, const char *value) {
    text_printf(out, "%s\"%s\": ", before, key);
    text_json_string(out, value);
}

void put_count(Text *out, const char *key, int64_t value) {
    text_printf(out, ", \"%s\": %" PRId64, key, value);
}

void put_number(Text *out, const char *key, double value) {
    text_printf(out, ", \"%s\": ", key);
    text_json_float(out, (float)value);
}
