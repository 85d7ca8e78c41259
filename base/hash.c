#include "base/hash.h"

#include <stdio.h>
#include <string.h>
#include <zlib.h>

__extension__ typedef unsigned __int128 Wide;

uint64_t hash_string(const char *string) {
    uint64_t state = UINT64_C(0xcbf29ce484222325);
    for (; *string; string++) state = (state ^ (unsigned char)*string) * UINT64_C(0x100000001b3);
    return hash_mix(state);
}

void digest_add(Digest *digest, Bytes piece) {
    const Wide prime = ((Wide)1 << 88) + 0x13b;
    // The length goes in first, so that pieces cannot trade bytes.
    Wide state = ((Wide)digest->high << 64 | digest->low) ^ hash_combine(0, piece.length);
    for (size_t i = 0; i < piece.length; i++) state = (state ^ (unsigned char)piece.data[i]) * prime;
    *digest = (Digest){(uint64_t)(state >> 64), (uint64_t)state};
}

void digest_add_string(Digest *digest, const char *piece) {
    digest_add(digest, (Bytes){piece, strlen(piece)});
}

Phrase digest_hex(Digest digest) {
    Phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%016" PRIx64 "%016" PRIx64, digest.high, digest.low);
    return phrase;
}

uint32_t checksum(uint32_t running, const void *data, size_t length) {
    return length ? (uint32_t)crc32_z(running, data, length) : running;
}

uint32_t checksum_term(const void *piece, size_t length, int64_t bytes_after) {
    return (uint32_t)crc32_combine(checksum(0, piece, length), 0, bytes_after);
}
