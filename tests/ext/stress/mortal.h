/* Included before every file, so that a thread can die at any step of the core as a process would:
 * it stops where it is, perhaps holding the lock, and leaves the rest to the keeper. */
#ifndef MORTAL_H
#define MORTAL_H

#include "internal.h"

void maybe_die(void);

#undef OW_STEP
#define OW_STEP(name) maybe_die()

#endif
