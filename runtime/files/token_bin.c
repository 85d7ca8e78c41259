// Tokens in a .bin file: llm.c's, after a header of 256 32-bit numbers, or nanoGPT's, which are bare and
// 16-bit.
#include "runtime/files/tensor_file.h"

enum { HEADER_BYTES = 1024, GPT2_MAGIC = 20240520, LLAMA3_MAGIC = 20240801 };

// Read as 16 bits, every second one of them would be next to nothing.
static bool looks_32_bit(Bytes contents) {
    enum { FEWEST = 64, MOST = 4096, HIGHEST_UPPER_HALF = 3 };
    int64_t pairs = min64((int64_t)contents.length / 4, MOST), small_lower = 0;
    for (int64_t i = 0; i < pairs; i++) {
        if (little_endian(contents.data + 4 * i + 2, 2) > HIGHEST_UPPER_HALF) return false;
        small_lower += little_endian(contents.data + 4 * i, 2) <= HIGHEST_UPPER_HALF;
    }
    return pairs >= FEWEST && small_lower < pairs / 2;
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
    if (!has_header && looks_32_bit(contents))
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
