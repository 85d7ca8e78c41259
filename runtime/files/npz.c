// NumPy's .npz: a zip archive of .npy files, stored or deflated, with the zip64 extensions.
#define ZLIB_CONST
#include <limits.h>
#include <string.h>
#include <zlib.h>

#include "base/hash.h"
#include "runtime/files/readers.h"
#include "runtime/pages.h"

enum {
    END_RECORD = 22,
    ZIP64_LOCATOR = 20,
    DIRECTORY_ENTRY = 46,
    LOCAL_HEADER = 30,
    LONGEST_COMMENT = 0xffff
};
enum { METHOD_STORED = 0, METHOD_DEFLATED = 8, BEST_DEFLATE_RATIO = 1032 };

// Reads beyond the archive give zeros, which match no signature.
static uint64_t number_at(Bytes zip, uint64_t offset, int bytes) {
    return offset <= zip.length && (uint64_t)bytes <= zip.length - offset
               ? little_endian(zip.data + offset, bytes)
               : 0;
}

static bool find_directory(Bytes zip, uint64_t *offset, uint64_t *entries) {
    for (uint64_t back = END_RECORD; back <= zip.length && back <= END_RECORD + LONGEST_COMMENT; back++) {
        uint64_t end = zip.length - back;
        if (number_at(zip, end, 4) != 0x06054b50) continue;
        bool zip64 = number_at(zip, end - ZIP64_LOCATOR, 4) == 0x07064b50;
        uint64_t end64 = number_at(zip, end - ZIP64_LOCATOR + 8, 8);
        *entries = zip64 ? number_at(zip, end64 + 32, 8) : number_at(zip, end + 10, 2);
        *offset = zip64 ? number_at(zip, end64 + 48, 8) : number_at(zip, end + 16, 4);
        return true;
    }
    return false;
}

typedef struct {
    const char *name;
    uint64_t method, crc, size;
    Bytes stored;
} Member;

// Advances `at` to the next entry.
static bool read_directory_entry(Bytes zip, uint64_t *at, Member *member, Arena *arena) {
    uint64_t entry = *at, name_length = number_at(zip, entry + 28, 2);
    uint64_t extra = entry + DIRECTORY_ENTRY + name_length, extra_end = extra + number_at(zip, entry + 30, 2);
    if (number_at(zip, entry, 4) != 0x02014b50 || extra_end > zip.length) return false;
    *at = extra_end + number_at(zip, entry + 32, 2);

    // The zip64 field holds, in this order, those of the three that are saturated.
    uint64_t figures[] = {number_at(zip, entry + 24, 4), number_at(zip, entry + 20, 4),
                          number_at(zip, entry + 42, 4)};
    while (extra < extra_end && number_at(zip, extra, 2) != 1) extra += 4 + number_at(zip, extra + 2, 2);
    for (int i = 0, taken = 0; i < COUNT_OF(figures) && extra < extra_end; i++)
        if (figures[i] == UINT32_MAX) figures[i] = number_at(zip, extra + 4 + 8 * (uint64_t)taken++, 8);

    uint64_t local = figures[2],
             data = local + LOCAL_HEADER + number_at(zip, local + 26, 2) + number_at(zip, local + 28, 2);
    if (number_at(zip, local, 4) != 0x04034b50 || data > zip.length || figures[1] > zip.length - data)
        return false;
    *member = (Member){arena_substring(arena, zip.data + entry + DIRECTORY_ENTRY, name_length),
                       number_at(zip, entry + 10, 2),
                       number_at(zip, entry + 16, 4),
                       figures[0],
                       {zip.data + data, figures[1]}};
    return true;
}

static bool is_plausible(const Member *member) {
    return member->size / BEST_DEFLATE_RATIO <= member->stored.length;
}

// A large member is streamed, and may never be read whole.
static bool seems_intact(const Member *member) {
    enum { LARGEST_CHECKED = 64 << 20 };
    if (member->stored.length > LARGEST_CHECKED) return true;
    bool intact = checksum(0, member->stored.data, member->stored.length) == member->crc;
    release_mapped(member->stored);
    return intact;
}

static bool inflate_member(const Member *member, Arena *arena, Bytes *contents) {
    z_stream stream = {.next_in = (const Bytef *)member->stored.data};
    if (!is_plausible(member) || inflateInit2(&stream, -MAX_WBITS) != Z_OK) return false;
    stream.next_out = arena_alloc(arena, member->size);
    *contents = (Bytes){(const char *)stream.next_out, member->size};
    int result = Z_OK;
    while (result == Z_OK) {
        stream.avail_in = (uInt)min64((int64_t)(member->stored.length - stream.total_in), UINT_MAX);
        stream.avail_out = (uInt)min64((int64_t)(member->size - stream.total_out), UINT_MAX);
        result = inflate(&stream, Z_NO_FLUSH);
    }
    inflateEnd(&stream);
    return result == Z_STREAM_END && checksum(0, contents->data, contents->length) == member->crc;
}

bool read_npz(TensorFile *file, Bytes contents, Error *error) {
    uint64_t at, entries;
    if (!find_directory(contents, &at, &entries))
        return FAIL(error, "%s is cut short: the end of the zip archive is missing", file->path);
    for (uint64_t i = 0; i < entries; i++) {
        Member member;
        if (!read_directory_entry(contents, &at, &member, &file->arena))
            return FAIL(error, "%s is a damaged zip archive", file->path);
        if (ends_with(member.name, "data.pkl")) return refuse_pickle(file->path, error);
        if (!ends_with(member.name, ".npy") || starts_with(member.name, "__MACOSX/")) continue;
        if (member.method == METHOD_DEFLATED && member.size > (uint64_t)machine_memory() / 2 &&
            is_plausible(&member))
            return FAIL_ENVIRONMENT(
                error, "%s: '%s' is too large to unpack in memory; save it uncompressed, so that it streams",
                file->path, member.name);
        Bytes array = member.stored;
        if (member.method == METHOD_STORED
                ? !seems_intact(&member)
                : member.method != METHOD_DEFLATED || !inflate_member(&member, &file->arena, &array))
            return FAIL(error, "%s: '%s' is damaged, or compressed by something other than deflate",
                        file->path, member.name);
        const char *name = arena_substring(&file->arena, member.name, strlen(member.name) - strlen(".npy"));
        if (!read_npy(file, name, array, member.method == METHOD_STORED, error)) return false;
    }
    return true;
}
