// Tokens in a .bin file: llm.c's, after a header of 256 32-bit numbers, or nanoGPT's, which are bare and
// 16-bit.
#include "runtime/files/readers.h"

enum { HEADER_BYTES = 1024, GPT2_MAGIC = 20240520, LLAMA3_MAGIC = 20240801 };

// Read as 16 bits, ids of 32 or 64 give pairs whose second is next to nothing, or all ones if the id is
// negative, and whose first is mostly larger than any second. Real 16-bit ids are alike in both places.
static bool looks_wider(Bytes contents) {
    enum { MOST_PAIRS = 1 << 16, HIGHEST_UPPER_HALF = 15, NEGATIVE = 0xffff, FEWEST_SIGNS = 8 };
    int64_t pairs = min64((int64_t)contents.length / 4, MOST_PAIRS), nonzero = 0, larger = 0;
    uint64_t highest_upper = 0;
    for (int64_t i = 0; i < pairs; i++) {
        uint64_t upper = little_endian(contents.data + 4 * i + 2, 2);
        if (upper != NEGATIVE && upper > highest_upper) highest_upper = upper;
    }
    for (int64_t i = 0; i < pairs; i++) {
        uint64_t lower = little_endian(contents.data + 4 * i, 2);
        nonzero += lower > 0;
        larger += lower > highest_upper;
    }
    return highest_upper <= HIGHEST_UPPER_HALF && larger >= FEWEST_SIGNS && 2 * larger > nonzero;
}

bool read_token_bin(TensorFile *file, Bytes contents, Error *error) {
    const char *path = file->path;
    // Its magic numbers are dates, and a small version follows.
    uint64_t magic = contents.length >= 12 ? little_endian(contents.data, 4) : 0;
    bool has_header = magic / 10000 == 2024 && little_endian(contents.data + 4, 4) < 256;
    if (has_header && magic != GPT2_MAGIC && magic != LLAMA3_MAGIC)
        return FAIL(error, "%s is a file of llm.c's, but not of tokens: its magic number is %" PRIu64, path,
                    magic);
    int width = has_header && magic == LLAMA3_MAGIC ? 4 : 2;
    int64_t start = has_header ? HEADER_BYTES : 0, bytes = (int64_t)contents.length - start,
            count = has_header ? (int64_t)little_endian(contents.data + 8, 4) : ceil_div(bytes, width);
    if (count * width != bytes)
        return has_header
                   ? FAIL(error,
                          "%s is damaged or cut short: its header says %" PRId64
                          " tokens, but it has %zu bytes",
                          path, count, contents.length)
                   : FAIL(error, "%s has an odd number of bytes, so it is cut short, or not of 16-bit tokens",
                          path);
    if (!has_header && looks_wider(contents))
        return FAIL(
            error,
            "%s seems to hold tokens wider than 16 bits, but has no header to say so; save them as .npy",
            path);
    file->unnamed = file->tokens = true;
    return tensor_file_add(file,
                           (StoredTensor){"tokens", path, SHAPE(count), "tokens", STORED_UINT, width,
                                          .mapped = true, .data = contents.data + start},
                           (size_t)bytes, error);
}
