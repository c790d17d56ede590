/* What must be true of a region whenever its lock is free. */
#ifndef AUDIT_H
#define AUDIT_H

#include <stdio.h>
#include <stdlib.h>

#include "internal.h"

#define CHECK(condition)                                                          \
    do {                                                                          \
        if (condition) break;                                                     \
        fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition);   \
        abort();                                                                  \
    } while (0)

/* Abort unless every list and tally agrees with the descriptors. The caller holds the lock. */
void audit(const ow_region *region);

#endif
