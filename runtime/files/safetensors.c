#include "runtime/files/safetensors.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "base/json_writer.h"
#include "runtime/files/readers.h"
#include "runtime/files/tensor_file.h"

enum { LENGTH_BYTES = 8 };

static const struct {
    const char *name;
    StoredKind kind;
    int width;
} types[] = {
    {"BOOL", STORED_BOOL, 1}, {"I32", STORED_INT, 4},
    {"I64", STORED_INT, 8},   {"F16", STORED_FLOAT, 2},
    {"BF16", STORED_BF16, 2}, {"F32", STORED_FLOAT, 4},
    {"F64", STORED_FLOAT, 8}, {"I8", STORED_INT, 1},
    {"I16", STORED_INT, 2},   {"U8", STORED_UINT, 1},
    {"U16", STORED_UINT, 2},  {"U32", STORED_UINT, 4},
    {"U64", STORED_UINT, 8},  {"F8_E4M3", STORED_UNSUPPORTED, 1}, // unless it has scales; see assembled.h
};

static bool read_entry(TensorFile *file, const char *path, const Json *entry, Bytes data, Error *error) {
    const Json *shape = json_get(entry, "shape"), *offsets = json_get(entry, "data_offsets");
    StoredTensor tensor = {
        .name = entry->key, .file = path, .type_name = json_get_string(entry, "dtype"), .mapped = true};
    int64_t start = 0, end = 0;
    bool valid = tensor.type_name && shape && shape->kind == JSON_ARRAY && shape->count <= MAX_RANK &&
                 offsets && offsets->count == 2 && json_count(&offsets->items[0], &start) &&
                 json_count(&offsets->items[1], &end) && start <= end;
    for (; valid && tensor.shape.rank < shape->count; tensor.shape.rank++)
        valid = json_count(&shape->items[tensor.shape.rank], &tensor.shape.dims[tensor.shape.rank]);
    if (!valid) return FAIL(error, "%s is damaged: the entry for '%s' is not valid", path, entry->key);
    if ((uint64_t)end > data.length)
        return FAIL(error, "%s is cut short: '%s' lies beyond its end", path, entry->key);
    for (int i = 0; i < COUNT_OF(types); i++) {
        if (strcmp(types[i].name, tensor.type_name) != 0) continue;
        tensor.kind = types[i].kind;
        tensor.width = types[i].width;
    }
    tensor.data = data.data + start;
    return tensor_file_add(file, tensor, (size_t)(end - start), error) &&
           (!tensor.width || shape_size(tensor.shape) * tensor.width == end - start ||
            FAIL(error, "%s is damaged: the size of '%s' does not match its shape", path, entry->key));
}

bool read_safetensors(TensorFile *file, const char *path, Bytes contents, Error *error) {
    uint64_t length = little_endian(contents.data, LENGTH_BYTES);
    if (length > contents.length - LENGTH_BYTES)
        return FAIL(error, "%s is cut short inside its header", path);
    file->header = (Bytes){contents.data + LENGTH_BYTES, length};
    Error cause = {0};
    const Json *header = json_parse(&file->arena, "header", file->header, &cause);
    if (!header || !json_expect(header, JSON_OBJECT, "it", &cause))
        return FAIL(error, "%s is damaged: %s", path, cause.message);
    Bytes data = {contents.data + LENGTH_BYTES + length, contents.length - LENGTH_BYTES - length};
    for (int i = 0; i < header->count; i++) {
        if (!strcmp(header->items[i].key, "__metadata__"))
            file->metadata = &header->items[i];
        else if (!read_entry(file, path, &header->items[i], data, error))
            return false;
    }
    return true;
}

// A sealed header holds its own checksum, of all but those eight digits.
#define SEAL_KEY "header_crc32"
enum { SEAL_DIGITS = 8 };

static char *find_seal(Bytes header, Phrase *expected) {
    static const char marker[] = "\"" SEAL_KEY "\":\"";
    char *digits = memmem(header.data, header.length, marker, strlen(marker));
    if (!digits) return NULL;
    digits += strlen(marker);
    size_t before = (size_t)(digits - header.data);
    if (header.length - before < SEAL_DIGITS) return NULL;
    uint32_t sum = checksum(checksum(0, header.data, before), digits + SEAL_DIGITS,
                            header.length - before - SEAL_DIGITS);
    snprintf(expected->text, sizeof expected->text, "%08" PRIx32, sum);
    return digits;
}

Seal check_seal(Bytes header) {
    Phrase expected;
    const char *digits = header.length ? find_seal(header, &expected) : NULL;
    if (!digits) return SEAL_ABSENT;
    return memcmp(digits, expected.text, SEAL_DIGITS) != 0 ? SEAL_BROKEN : SEAL_INTACT;
}

void seal_header(char *header, size_t length) {
    Phrase sum;
    char *digits = find_seal((Bytes){header, length}, &sum);
    if (digits) memcpy(digits, sum.text, SEAL_DIGITS);
}

void writer_seal(TensorWriter *writer) { writer_note(writer, SEAL_KEY, "%0*d", SEAL_DIGITS, 0); }

int writer_declare(TensorWriter *writer, TensorSpec tensor) {
    tensor.name = arena_string(&writer->arena, tensor.name);
    VEC_PUSH(&writer->arena, writer->tensors, (DeclaredTensor){tensor});
    return writer->tensors.count - 1;
}

void writer_note(TensorWriter *writer, const char *key, const char *format, ...) {
    char value[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    writer_long_note(writer, key, value);
}

void writer_long_note(TensorWriter *writer, const char *key, const char *value) {
    HeaderNote note = {arena_string(&writer->arena, key), arena_string(&writer->arena, value)};
    VEC_PUSH(&writer->arena, writer->notes, note);
}

static void add_metadata(const TensorWriter *writer, JsonTree *header) {
    JsonTree *metadata = json_add_object(header, "__metadata__");
    json_add_string(metadata, "format", "pt"); // transformers refuses any other
    for (int i = 0; i < writer->notes.count; i++)
        json_add_string(metadata, writer->notes.items[i].key, writer->notes.items[i].value);
}

// The widest types come first, so that every tensor is aligned though the format allows no gaps.
static void place_tensors(TensorWriter *writer, JsonTree *header) {
    int64_t offset = 0;
    for (int64_t width = 8; width; width /= 2)
        for (DeclaredTensor *t = writer->tensors.items; t < END_OF(writer->tensors); t++) {
            if (dtype_bytes(t->tensor.dtype) != width) continue;
            t->offset = offset;
            offset += tensor_bytes(&t->tensor);
            JsonTree *entry = json_add_object(header, t->tensor.name);
            json_add_string(entry, "dtype", dtype_info[t->tensor.dtype].safetensors_name);
            json_add_integers(entry, "shape", t->tensor.shape.dims, t->tensor.shape.rank);
            json_add_integers(entry, "data_offsets", (int64_t[]){t->offset, offset}, 2);
        }
}

// Its length, and then JSON that spaces pad to a multiple of eight bytes.
static void write_header(TensorWriter *writer, Text *header) {
    JsonTree *tree = json_new_object();
    add_metadata(writer, tree);
    place_tensors(writer, tree);
    text_printf(header, "%*s", LENGTH_BYTES, "");
    json_print_compact(header, tree);
    json_free(tree);
    while (header->length % LENGTH_BYTES) text_put(header, " ");
    uint64_t length = header->length - LENGTH_BYTES;
    memcpy(header->data, &length, LENGTH_BYTES);
    seal_header(header->data + LENGTH_BYTES, length);
}

bool writer_begin(TensorWriter *writer, const char *path, Error *error) {
    Map names = {0};
    for (int i = 0; i < writer->tensors.count; i++) {
        const char *name = writer->tensors.items[i].tensor.name;
        if (map_get(&names, name) || !strcmp(name, "__metadata__"))
            return FAIL(error, "cannot write %s: two tensors are named '%s'", path, name);
        map_put(&writer->arena, &names, name, writer);
    }
    Text header = {0};
    write_header(writer, &header);
    for (int i = 0; i < writer->tensors.count; i++) writer->tensors.items[i].offset += (int64_t)header.length;
    bool ok = new_file_open(&writer->file, path, error) &&
              new_file_write(&writer->file, 0, header.data, header.length, error);
    text_free(&header);
    return ok;
}

bool writer_set_size(TensorWriter *writer, Error *error) {
    int64_t end = 0;
    for (const DeclaredTensor *t = writer->tensors.items; t < END_OF(writer->tensors); t++)
        end = max64(end, t->offset + tensor_bytes(&t->tensor));
    return !end || new_file_set_size(&writer->file, end, error);
}

bool writer_put(TensorWriter *writer, int tensor, int64_t byte_offset, const void *data, int64_t bytes,
                Error *error) {
    const DeclaredTensor *declared = &writer->tensors.items[tensor];
    INVARIANT(byte_offset + bytes <= tensor_bytes(&declared->tensor));
    return new_file_write(&writer->file, declared->offset + byte_offset, data, (size_t)bytes, error);
}

bool writer_finish(TensorWriter *writer, bool complete, Error *error) {
    complete = new_file_close(&writer->file, complete, error);
    arena_free(&writer->arena);
    return complete;
}
