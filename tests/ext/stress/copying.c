/* Threads make large copies at once, and so contend for the helper, which comes and goes. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../region/copy.h"

#define THREADS 3
#define MOST ((size_t)3 << 20)
#define GUARD 64
#define PIECES 40

static unsigned rounds;

void maybe_die(void) {} /* see mortal.h */

static void check(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    exit(1);
}

static void copy_in_pieces(char *target, const char *source, size_t size) {
    ow_piece pieces[PIECES];
    for (size_t n = 0; n < PIECES; n++) {
        size_t start = size * n / PIECES, end = size * (n + 1) / PIECES;
        pieces[n] = (ow_piece){target + start, source + start, end - start};
    }
    ow_copy_pieces(pieces, PIECES);
}

static void *copy_at_random(void *argument) {
    static const char zeros[GUARD];
    unsigned seed = (unsigned)(size_t)argument;
    char *noise = malloc(MOST + GUARD), *room = malloc(MOST + 3 * GUARD);
    for (size_t at = 0; at < MOST + GUARD; at++) noise[at] = (char)(at * 31 + at / 4093) | 1;
    for (unsigned round = 0; round < rounds; round++) {
        size_t size = (size_t)rand_r(&seed) % MOST >> rand_r(&seed) % 3 * 2;
        char *target = room + GUARD + rand_r(&seed) % GUARD;
        const char *source = noise + rand_r(&seed) % GUARD;
        memset(target - GUARD, 0, size + 2 * GUARD);
        if (round % 3 == 2) copy_in_pieces(target, source, size);
        else ow_copy(target, source, size, round % 3 ? 0 : UINT32_MAX); /* cached, or streamed */
        check(!memcmp(target, source, size), "a copy differs from its source");
        check(!memcmp(target - GUARD, zeros, GUARD) && !memcmp(target + size, zeros, GUARD),
              "a copy wrote outside its target");
        if (round == rounds / 2) ow_os_nap(3 * OW_SECOND / 2); /* the helper ends meanwhile */
    }
    free(noise), free(room);
    return NULL;
}

int main(int count, char **arguments) {
    check(count == 3, "usage: copying SEED MESSAGES");
    size_t seed = strtoul(arguments[1], NULL, 10);
    rounds = (unsigned)strtoul(arguments[2], NULL, 10) / 25;
    ow_copy_init(true);
    pthread_t threads[THREADS];
    for (size_t n = 0; n < THREADS; n++)
        pthread_create(&threads[n], NULL, copy_at_random, (void *)(seed + n));
    for (size_t n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);
    return 0;
}
