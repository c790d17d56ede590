/* Copying large arrays as fast as this machine can. */
#ifndef OW_COPY_H
#define OW_COPY_H

#include <stddef.h>

#include "os.h"

typedef struct {
    char *target;
    const char *source;
    size_t size;
} ow_piece;

/* Look at the machine. Call it once, before any copy. */
OW_API void ow_copy_init(bool may_use_two_cpus);
/* memcpy to a `target` that is read after `backlog` other bytes have been. */
OW_API void ow_copy(void *target, const void *source, size_t size, uint64_t backlog);
/* memcpy for each of many pieces, none of them large. */
OW_API void ow_copy_pieces(const ow_piece *pieces, size_t count);

#endif
