#include "base/encoding.h"

#include <iconv.h>
#include <string.h>

static const char *encoding_of(Bytes raw) {
    unsigned char b[4] = {1, 1, 1, 1};
    memcpy(b, raw.data, (size_t)min64((int64_t)raw.length, 4));
    if (!b[0] && !b[1]) return b[3] ? "UTF-32BE" : "UTF-8";
    if (!b[0] || (b[0] == 0xfe && b[1] == 0xff)) return "UTF-16BE";
    if (!b[1] || (b[0] == 0xff && b[1] == 0xfe)) return b[2] || b[3] ? "UTF-16LE" : "UTF-32LE";
    return "UTF-8";
}

static bool is_ascii(Bytes raw) {
    size_t i = 0;
    while (i < raw.length && (signed char)raw.data[i] > 0) i++;
    return i == raw.length;
}

static SourcePos end_of(const char *file, const char *text) {
    SourcePos pos = {file, 1, 1};
    for (; *text; text++)
        pos = *text == '\n' ? (SourcePos){file, pos.line + 1, 1}
                            : (SourcePos){file, pos.line, pos.column + ((*text & 0xc0) != 0x80)};
    return pos;
}

bool decode_text(Arena *arena, const char *file, Bytes raw, Bytes *text, Error *error) {
    if (is_ascii(raw)) {
        *text = (Bytes){arena_substring(arena, raw.data, raw.length), raw.length};
        return true;
    }
    const char *encoding = encoding_of(raw);
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return FAIL_ENVIRONMENT(error, "%s is in %s, which this system cannot convert; save it as UTF-8",
                                file, encoding);
    size_t left = raw.length, room = raw.length + raw.length / 2;
    char *from = (char *)raw.data, *start = arena_alloc(arena, room + 1), *end = start;
    iconv(converter, &from, &left, &end, &room);
    iconv_close(converter);
    start += starts_with(start, "\xef\xbb\xbf") ? 3 : 0;
    *text = (Bytes){start, (size_t)(end - start)};
    if (strlen(start) < text->length)
        return FAIL_AT(error, end_of(file, start), "this is not text: it holds a zero byte");
    return !left ||
           FAIL_AT(error, end_of(file, start), "this is not valid %s; save the file as UTF-8", encoding);
}
