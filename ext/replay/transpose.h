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

/* Transpose a matrix whose items have `size` bytes. */
static void ow_transpose(char *restrict target, const char *restrict source, size_t rows,
                         size_t columns, size_t size) {
    /* The usual shapes are spelled out, since constants let the compiler use vector shuffles. */
    if (size == 1 && rows == 4) {
        for (size_t c = 0; c < columns; c++)
            for (size_t r = 0; r < 4; r++) target[c * 4 + r] = source[r * columns + c];
    } else if (size == 1 && columns == 4) {
        for (size_t r = 0; r < rows; r++)
            for (size_t c = 0; c < 4; c++) target[c * rows + r] = source[r * 4 + c];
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
