/* A decoder for LZ4's block format, which needs no GIL and writes into the caller's memory.
 *
 * The lz4 package offers only Python functions. They need the GIL for each frame of a draw, and a
 * thread that asks a busy interpreter for it waits 5 ms. They also copy their result once more.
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
    const uint8_t *end = out + length;
    do {
        memcpy(out, in, 16);
        memcpy(out + 16, in + 16, 16);
        in += OW_LZ4_SLACK;
    } while ((out += OW_LZ4_SLACK) < end);
}

/* The same for a match. One that overlaps its own output repeats the last `offset` bytes. */
static inline void ow_lz4_match(uint8_t *out, size_t offset, size_t length) {
    const uint8_t *in = out - offset;
    if (offset <= 2) { /* an even background. Reading back what was just stored would stall */
        uint8_t pair[2] = {in[0], out[-1]};
        uint16_t pattern[OW_LZ4_SLACK / 2];
        for (size_t at = 0; at < OW_LZ4_SLACK / 2; at++) memcpy(&pattern[at], pair, 2);
        for (size_t at = 0; at < length; at += sizeof pattern)
            memcpy(out + at, pattern, sizeof pattern);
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

/* Whether the `stored` bytes at `source` decode to exactly `size` bytes. They may be damaged. */
static inline bool ow_lz4_decode(char *target, size_t size, const char *source, size_t stored) {
    const uint8_t *in = (const uint8_t *)source, *in_end = in + stored;
    uint8_t *out = (uint8_t *)target, *out_end = out + size;
    while (in < in_end) {
        size_t length = *in >> 4, match = *in & OW_LZ4_LONG;
        in++;
        if (length == OW_LZ4_LONG && !ow_lz4_extend(&length, &in, in_end)) return false;
        size_t in_left = (size_t)(in_end - in), out_left = (size_t)(out_end - out);
        if (length + OW_LZ4_SLACK <= in_left && length + OW_LZ4_SLACK <= out_left) {
            memcpy(out, in, 16); /* which is nearly always all of them */
            if (length > 16) ow_lz4_copy(out, in, length);
        } else {
            if (length > in_left || length > out_left) return false;
            memcpy(out, in, length);
            if (in_left - length < 2) return length == in_left && length == out_left;
        }
        in += length, out += length, out_left -= length;

        size_t offset = in[0] | (size_t)in[1] << 8;
        in += 2;
        if (match == OW_LZ4_LONG && !ow_lz4_extend(&match, &in, in_end)) return false;
        match += OW_LZ4_MIN_MATCH;
        if (offset - 1 >= (size_t)(out - (uint8_t *)target)) return false;
        if (match + OW_LZ4_SLACK <= out_left) {
            ow_lz4_match(out, offset, match);
        } else { /* near the end, the last bytes go one by one */
            if (match > out_left) return false;
            size_t at = out_left > OW_LZ4_SLACK ? out_left - OW_LZ4_SLACK : 0;
            if (at) ow_lz4_match(out, offset, at);
            for (; at < match; at++) out[at] = *(out + at - offset);
        }
        out += match;
    }
    return false;
}

#endif
