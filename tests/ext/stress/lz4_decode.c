/* The LZ4 decoder on random blocks, whole and damaged, in buffers with no byte to spare. */
#include <stdio.h>
#include <stdlib.h>

#include "../../../ext/lz4/decode.h"

enum { MOST = 8192 };
static uint8_t block[2 * MOST], plain[MOST];
static size_t stored, size;

static size_t some_length(void) { return (size_t)(rand() % 4 ? rand() % 20 : rand() % 600); }

static void put_length(size_t length) {
    if (length < OW_LZ4_LONG) return;
    for (length -= OW_LZ4_LONG; length >= 255; length -= 255) block[stored++] = 255;
    block[stored++] = (uint8_t)length;
}

/* Add a sequence to `block`, and what it means, byte by byte, to `plain`. */
static void add_sequence(bool is_last) {
    size_t literals = some_length() + !size, match = is_last ? 0 : some_length();
    block[stored++] = (uint8_t)((literals < 15 ? literals : 15) << 4 | (match < 15 ? match : 15));
    put_length(literals);
    while (literals--) block[stored++] = plain[size++] = (uint8_t)rand();
    if (is_last) return;
    size_t offset = 1 + some_length() % size;
    block[stored++] = (uint8_t)offset, block[stored++] = (uint8_t)(offset >> 8);
    put_length(match);
    for (match += OW_LZ4_MIN_MATCH; match--; size++) plain[size] = plain[size - offset];
}

static bool decodes_to_plain(void) {
    char *source = malloc(stored), *target = malloc(size);
    memcpy(source, block, stored);
    bool is_right = ow_lz4_decode(target, size, source, stored) && !memcmp(target, plain, size);
    free(source), free(target);
    return is_right;
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    srand((unsigned)atoi(arguments[1]));
    for (int left = 10 * atoi(arguments[2]); left; left--) {
        stored = size = 0;
        for (int more = rand() % 6; more >= 0; more--) add_sequence(more == 0);
        if (!decodes_to_plain()) return puts("a whole block was decoded wrongly"), 1;
        block[(size_t)rand() % stored] = (uint8_t)(rand() % 2 ? rand() : 255);
        decodes_to_plain();
        stored = (size_t)rand() % stored, size -= (size_t)rand() % 2 * ((size_t)rand() % size);
        decodes_to_plain();
    }
    return 0;
}
