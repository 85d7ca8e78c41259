// NumPy's .npy: a magic string, a version, and a Python dict literal that describes one array.
#include <stdlib.h>
#include <string.h>

#include "base/bounds.h"
#include "runtime/files/readers.h"

// What follows 'key': in the header, or NULL.
static const char *field(const char *header, const char *key) {
    const char *at = strstr(header, key);
    at = at ? strchr(at, ':') : NULL;
    return at ? at + 1 + strspn(at + 1, " ") : NULL;
}

// A type such as '<f4'. Records, strings and objects stay unsupported.
static void parse_type(TensorFile *file, const char *text, StoredTensor *tensor) {
    bool quoted = *text == '\'' || *text == '"';
    const char *name = tensor->type_name =
        quoted ? arena_substring(&file->arena, text + 1, strcspn(text + 1, "'\"")) : "record";
    bool extended = sizeof(long double) == 16 && !strcmp(name, "<f16"); // as wide as C's, like NumPy's own
    if (!extended && (strlen(name) != 3 || !strchr("1248", name[2]))) return;
    tensor->width = extended ? 16 : name[2] - '0';
    tensor->big_endian = name[0] == '>';
    if (name[1] == 'b' && tensor->width == 1) tensor->kind = STORED_BOOL;
    if (name[1] == 'f' && tensor->width > 1) tensor->kind = STORED_FLOAT;
    if (name[1] == 'i') tensor->kind = STORED_INT;
    if (name[1] == 'u') tensor->kind = STORED_UINT;
    if (!tensor->kind) tensor->width = 0;
}

static bool parse_shape(const char *text, Shape *shape) {
    if (*text++ != '(') return false;
    for (char *end; *(text += strspn(text, " ,L")) != ')'; text = end) {
        if (shape->rank == MAX_RANK) return false;
        shape->dims[shape->rank++] = strtoll(text, &end, 10);
        if (end == text) return false;
    }
    return true;
}

bool read_npy(TensorFile *file, const char *name, Bytes contents, bool mapped, Error *error) {
    enum { MAGIC = 6, PREAMBLE = 8, SHORTEST = 12 };
    if (contents.length < SHORTEST || memcmp(contents.data, "\x93NUMPY", MAGIC) != 0)
        return FAIL(error, "%s: '%s' is not a .npy array", file->path, name);
    int version = (unsigned char)contents.data[MAGIC], length_bytes = version == 1 ? 2 : 4;
    if (version < 1 || version > 3)
        return FAIL(error, "%s has .npy version %d; tpcc reads 1 to 3", file->path, version);
    size_t start = PREAMBLE + (size_t)length_bytes,
           length = little_endian(contents.data + PREAMBLE, length_bytes);
    if (length > contents.length - start || length > LARGEST_TEXT)
        return FAIL(error, "%s is cut short inside the header of '%s'", file->path, name);

    const char *header = arena_substring(&file->arena, contents.data + start, length);
    const char *type = field(header, "descr"), *order = field(header, "fortran_order"),
               *shape = field(header, "shape");
    StoredTensor tensor = {name, file->path, .mapped = mapped, .data = contents.data + start + length};
    if (!type || !order || !shape || !parse_shape(shape, &tensor.shape))
        return FAIL(error, "%s is damaged: the header of '%s' is not valid", file->path, name);
    parse_type(file, type, &tensor);
    tensor.column_major = starts_with(order, "True");
    return tensor_file_add(file, tensor, contents.length - start - length, error);
}
