/* A decoder for LZ4's block format, so that a draw can decompress its frames without the GIL.
 *
 * The lz4 package offers only Python functions, which need the GIL for each frame. A thread that
 * asks a busy interpreter for the GIL waits 5 ms, and a frame decodes in a few microseconds.
 *
 * A block is a series of sequences. Each is a token, literals to copy, and a match: an offset back
 * into the output, and a length. The token has four bits for each of the two lengths. The last
 * sequence ends after its literals.
 */
#ifndef OW_LZ4_DECODE_H
#define OW_LZ4_DECODE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { OW_LZ4_SLACK = 32, OW_LZ4_LONG = 15, OW_LZ4_MIN_MATCH = 4 };

/* A length of OW_LZ4_LONG goes on in further bytes, up to the first that is not 255. */
static inline bool ow_lz4_extend(size_t *length, const uint8_t **in, const uint8_t *in_end) {
    uint8_t more;
    do {
        if (*in == in_end) return false;
        *length += more = *(*in)++;
    } while (more == 255);
    return true;
}

/* Copy forwards in steps of 16 bytes, and up to OW_LZ4_SLACK too far. */
static inline void ow_lz4_copy(uint8_t *out, const uint8_t *in, size_t length) {
    size_t at = 0;
    do {
        memcpy(out + at, in + at, 16);
        memcpy(out + at + 16, in + at + 16, 16);
    } while ((at += OW_LZ4_SLACK) < length);
}

/* A match that overlaps its own output repeats the last `offset` bytes. */
static inline void ow_lz4_match(uint8_t *out, size_t offset, size_t length) {
    const uint8_t *in = out - offset;
    if (offset == 1) {
        memset(out, *in, length);
        return;
    }
    while (offset < 16) { /* double the pattern until a step of the copy fits in it */
        uint8_t pattern[16];
        memcpy(pattern, in, 16);
        memcpy(out, pattern, 16);
        if (length <= offset) return;
        out += offset, length -= offset, offset *= 2;
    }
    ow_lz4_copy(out, in, length);
}

/* Whether the `stored` bytes at `source` decode to exactly `size` bytes. They may be damaged.
 * Precondition: both buffers have OW_LZ4_SLACK more bytes, which may be read and overwritten. */
static inline bool ow_lz4_decode(char *target, size_t size, const char *source, size_t stored) {
    const uint8_t *in = (const uint8_t *)source, *in_end = in + stored;
    uint8_t *out = (uint8_t *)target, *out_end = out + size;
    while (in < in_end) {
        size_t length = *in >> 4, match = *in & OW_LZ4_LONG;
        in++;
        if (length == OW_LZ4_LONG && !ow_lz4_extend(&length, &in, in_end)) return false;
        if (length > (size_t)(in_end - in) || length > (size_t)(out_end - out)) return false;
        ow_lz4_copy(out, in, length);
        in += length, out += length;
        if (in_end - in < 2) return in == in_end && out == out_end;

        size_t offset = in[0] | (size_t)in[1] << 8;
        in += 2;
        if (match == OW_LZ4_LONG && !ow_lz4_extend(&match, &in, in_end)) return false;
        match += OW_LZ4_MIN_MATCH;
        if (offset - 1 >= (size_t)(out - (uint8_t *)target) || match > (size_t)(out_end - out))
            return false;
        ow_lz4_match(out, offset, match);
        out += match;
    }
    return false;
}

#endif
