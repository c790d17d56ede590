/* Separating and joining frames that are stacked along an inner axis, as in (84, 84, 4). */
#ifndef OW_TRANSPOSE_H
#define OW_TRANSPOSE_H

#include <stddef.h>
#include <string.h>

static inline void ow_transpose_loop(char *restrict target, const char *restrict source,
                                     size_t rows, size_t columns, size_t size) {
    /* The long side is the outer loop, so that both arrays are passed through only once. */
    if (rows < columns) {
        for (size_t c = 0; c < columns; c++)
            for (size_t r = 0; r < rows; r++)
                memcpy(target + (c * rows + r) * size, source + (r * columns + c) * size, size);
    } else {
        for (size_t r = 0; r < rows; r++)
            for (size_t c = 0; c < columns; c++)
                memcpy(target + (c * rows + r) * size, source + (r * columns + c) * size, size);
    }
}

/* Four frames of bytes are the usual case. Compilers turn a loop of a fixed length into vector
 * shuffles even at -O2, so these two go through the pixels in runs of that length. */
enum { OW_RUN = 32 };

static inline void ow_join_four(char *restrict target, const char *restrict source, size_t pixels,
                                size_t count) {
    for (size_t i = 0; i < count; i++) {
        target[4 * i] = source[i], target[4 * i + 1] = source[pixels + i];
        target[4 * i + 2] = source[2 * pixels + i], target[4 * i + 3] = source[3 * pixels + i];
    }
}

static inline void ow_split_four(char *restrict target, const char *restrict source, size_t pixels,
                                 size_t count) {
    char runs[4][OW_RUN];
    for (size_t i = 0; i < count; i++) {
        runs[0][i] = source[4 * i], runs[1][i] = source[4 * i + 1];
        runs[2][i] = source[4 * i + 2], runs[3][i] = source[4 * i + 3];
    }
    for (size_t frame = 0; frame < 4; frame++) memcpy(target + frame * pixels, runs[frame], count);
}

/* Transpose a matrix whose items have `size` bytes. */
static void ow_transpose(char *restrict target, const char *restrict source, size_t rows,
                         size_t columns, size_t size) {
    size_t at = 0;
    if (size == 1 && rows == 4) {
        for (; at + OW_RUN <= columns; at += OW_RUN)
            ow_join_four(target + 4 * at, source + at, columns, OW_RUN);
        ow_join_four(target + 4 * at, source + at, columns, columns - at);
    } else if (size == 1 && columns == 4) {
        for (; at + OW_RUN <= rows; at += OW_RUN)
            ow_split_four(target + at, source + 4 * at, rows, OW_RUN);
        ow_split_four(target + at, source + 4 * at, rows, rows - at);
    } else if (size == 1) {
        ow_transpose_loop(target, source, rows, columns, 1);
    } else if (size == 3) {
        ow_transpose_loop(target, source, rows, columns, 3);
    } else if (size == 4) {
        ow_transpose_loop(target, source, rows, columns, 4);
    } else {
        ow_transpose_loop(target, source, rows, columns, size);
    }
}

#endif
