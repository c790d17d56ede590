/* All that a region needs from the operating system. */
#ifndef OW_OS_H
#define OW_OS_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__GNUC__) && !defined(_WIN32)
#define OW_API __attribute__((visibility("hidden")))
#else
#define OW_API
#endif

#define OW_MICROSECOND 1000ull
#define OW_MILLISECOND 1000000ull
#define OW_SECOND 1000000000ull

/* Nanoseconds on a clock that never steps and that all processes on the machine share. */
OW_API uint64_t ow_os_now(void);
/* The same clock, perhaps some milliseconds behind, where that is quicker to read. */
OW_API uint64_t ow_os_now_roughly(void);
OW_API void ow_os_yield(void);
OW_API void ow_os_nap(uint64_t nanoseconds);

/* A place where processes sleep until a word in shared memory changes. */
typedef struct {
    uint32_t *word;
    uint64_t name; /* the same in every process, for systems that cannot wait on an address */
    void *handle;  /* this process's way to that name */
} ow_os_gate;

OW_API bool ow_os_gate_open(ow_os_gate *gate);
OW_API void ow_os_gate_close(ow_os_gate *gate);
/* Sleep if the word still holds `seen`. May return early. */
OW_API void ow_os_gate_wait(const ow_os_gate *gate, uint32_t seen, uint64_t nanoseconds);
OW_API void ow_os_gate_wake_one(const ow_os_gate *gate);
OW_API void ow_os_gate_wake_all(const ow_os_gate *gate, uint32_t sleepers);

/* A process is its id together with its start time, since ids are reused. */
OW_API uint32_t ow_os_pid(void);
OW_API uint64_t ow_os_start_time(void);
/* False only when the process can never run again. A start time of 0 matches any. */
OW_API bool ow_os_alive(uint32_t pid, uint64_t start_time);
OW_API void ow_os_kill_self(void);
/* Have each forked child call this before it does anything else. */
OW_API void ow_os_on_fork(void (*in_child)(void));

/* Give this process a copy of its own of the shared pages that hold these bytes, at the same
 * address, so that it no longer sees what others write there. False if it has no memory for that. */
OW_API bool ow_os_make_private(char *start, uint64_t size);

/* Map all the pages of these bytes at once, where that is quicker than a fault for each. */
OW_API void ow_os_prefault(char *start, uint64_t size);

/* The CPUs that this process may run on, and the bytes in the largest cache; 0 if unknown. */
OW_API uint32_t ow_os_cpu_count(void);
OW_API uint64_t ow_os_cache_size(void);
/* Call `run` in a new thread, which nobody waits for. False if none can be had. */
OW_API bool ow_os_start_thread(void (*run)(void));

#endif
