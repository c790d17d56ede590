/* Copying large arrays as fast as this machine can. */
#ifndef OW_COPY_H
#define OW_COPY_H

#include <stddef.h>

#include "os.h"

/* Look at the machine. Call it once, before any copy. */
OW_API void ow_copy_init(void);
/* memcpy to a 64-byte aligned `target`, which is read after `backlog` other bytes have been. */
OW_API void ow_copy(void *target, const void *source, size_t size, uint64_t backlog);

#endif
