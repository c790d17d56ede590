/* A block is a list of sequences. Each has some literal bytes, and then a match: a run of bytes
 * to copy from earlier in the output. Its first byte, the token, holds both lengths in four bits
 * each, and a length of 15 or more goes on in further bytes. The last sequence has no match.
 */
#include "lz4.h"

#include <stdint.h>
#include <string.h>

enum {
    LONG_LENGTH = 15,
    SHORTEST_MATCH = 4,
    FARTHEST_MATCH = 65535,
    /* The format forbids a match to end, or to start, closer to the end of the block than this. */
    END_MARGIN = 5,
    START_MARGIN = 12,
    TABLE_BITS = 12,
    CHUNK = 16,
};

static uint32_t hash_of_four(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word * 0x9E3779B1u >> (32 - TABLE_BITS);
}

static size_t common_prefix(const uint8_t *one, const uint8_t *other, size_t most) {
    size_t length = 0;
    while (length + 8 <= most && !memcmp(one + length, other + length, 8)) length += 8;
    while (length < most && one[length] == other[length]) length++;
    return length;
}

static uint8_t length_in_token(size_t length) {
    return (uint8_t)(length < LONG_LENGTH ? length : LONG_LENGTH);
}

static uint8_t *write_rest_of_length(uint8_t *out, size_t length) {
    if (length < LONG_LENGTH) return out;
    for (length -= LONG_LENGTH; length >= 255; length -= 255) *out++ = 255;
    *out++ = (uint8_t)length;
    return out;
}

/* Write one sequence, and return its end; or return NULL if it might pass `end`. */
static uint8_t *write_sequence(uint8_t *out, const uint8_t *end, const uint8_t *literals,
                               size_t count, size_t distance, size_t matched) {
    if ((size_t)(end - out) < count + (count + matched) / 255 + 5) return NULL;
    size_t extra = matched ? matched - SHORTEST_MATCH : 0;
    *out++ = (uint8_t)(length_in_token(count) << 4 | length_in_token(extra));
    out = write_rest_of_length(out, count);
    memcpy(out, literals, count);
    out += count;
    if (!matched) return out;
    *out++ = (uint8_t)distance;
    *out++ = (uint8_t)(distance >> 8);
    return write_rest_of_length(out, extra);
}

size_t ow_lz4_compress(void *target, size_t room, const void *source, size_t size) {
    const uint8_t *in = source;
    uint8_t *out = target, *end = out + room;
    uint32_t last_seen[1 << TABLE_BITS] = {0}; /* where four bytes with each hash last began */
    size_t written = 0, at = 1;
    while (at + START_MARGIN <= size) {
        uint32_t *entry = &last_seen[hash_of_four(in + at)];
        size_t from = *entry;
        *entry = (uint32_t)at;
        if (at - from > FARTHEST_MATCH || memcmp(in + from, in + at, SHORTEST_MATCH)) {
            at += 1 + (at - written) / 64; /* The stride grows, to give up on noise soon. */
            continue;
        }
        while (at > written && from > 0 && in[at - 1] == in[from - 1]) at--, from--;
        size_t matched = common_prefix(in + from, in + at, size - END_MARGIN - at);
        out = write_sequence(out, end, in + written, at - written, at - from, matched);
        if (!out) return 0;
        written = at += matched;
        last_seen[hash_of_four(in + at - 2)] = (uint32_t)(at - 2);
    }
    out = write_sequence(out, end, in + written, size - written, 0, 0);
    return out ? (size_t)(out - (uint8_t *)target) : 0;
}

/* Add the further bytes of a long length to it. If the input ends first, `*in` stops at `end`. */
static size_t read_length(size_t length, const uint8_t **in, const uint8_t *end) {
    if (length < LONG_LENGTH) return length;
    while (*in < end) {
        uint8_t more = *(*in)++;
        length += more;
        if (more < 255) break;
    }
    return length;
}

/* Copy forwards, and up to a chunk too far. The two must be at least a chunk apart. */
static void copy_in_chunks(uint8_t *out, const uint8_t *in, size_t size) {
    size_t done = 0;
    do memcpy(out + done, in + done, CHUNK);
    while ((done += CHUNK) < size);
}

static void copy_match(uint8_t *out, size_t distance, size_t size) {
    const uint8_t *from = out - distance;
    if (distance >= CHUNK) {
        copy_in_chunks(out, from, size);
    } else if (distance == 1) {
        uint8_t run[CHUNK];
        memset(run, *from, CHUNK);
        for (size_t done = 0; done < size; done += CHUNK) memcpy(out + done, run, CHUNK);
    } else {
        /* A short pattern repeats. Once a chunk of it is out, whole periods can be copied. */
        for (size_t i = 0; i < CHUNK; i++) out[i] = from[i];
        if (size <= CHUNK) return;
        size_t periods = (CHUNK + distance - 1) / distance * distance;
        copy_in_chunks(out + CHUNK, out + CHUNK - periods, size - CHUNK);
    }
}

bool ow_lz4_decompress(void *target, size_t size, const void *source, size_t source_size) {
    const uint8_t *in = source, *in_end = in + source_size;
    uint8_t *out = target, *out_end = out + size;
    while (in < in_end) {
        uint8_t token = *in++;
        size_t count = read_length(token >> 4, &in, in_end);
        if (count > (size_t)(in_end - in) || count > (size_t)(out_end - out)) return false;
        copy_in_chunks(out, in, count);
        in += count, out += count;
        if (in_end - in < 2) return in == in_end && out == out_end;

        size_t distance = in[0] | (size_t)in[1] << 8;
        in += 2;
        size_t matched = read_length(token & 15, &in, in_end) + SHORTEST_MATCH;
        if (distance == 0 || distance > (size_t)(out - (uint8_t *)target)) return false;
        if (matched > (size_t)(out_end - out)) return false;
        copy_match(out, distance, matched);
        out += matched;
    }
    return false;
}
