/* A second thread for large copies, since one core cannot use all of the memory's bandwidth. */
#ifndef OW_HELPER_H
#define OW_HELPER_H

#include "os.h"

typedef void (*ow_work)(void *argument, bool is_helper);

/* Call it once, before any work. Under a quota of one CPU, a second thread would only wait. */
OW_API void ow_helper_init(bool may_use_two_cpus);
/* Run `work` here, and in the helper too if that gets to it first. Returns when both have. */
OW_API void ow_run_with_helper(ow_work work, void *argument);

#endif
