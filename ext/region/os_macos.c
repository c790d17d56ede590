/* macOS: the kernel's compare-and-wait, and sysctl for the life of a process. */
#ifdef __APPLE__
#define _DARWIN_C_SOURCE
#include <sys/proc.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include "os.h"

/* In libSystem since 10.12, and what libc++ waits with. Their public form needs 14.4. */
extern int __ulock_wait(uint32_t operation, void *address, uint64_t value, uint32_t microseconds);
extern int __ulock_wake(uint32_t operation, void *address, uint64_t value);
enum { COMPARE_AND_WAIT_SHARED = 3, WAKE_ALL = 0x100 };

void ow_os_gate_wait(const ow_os_gate *gate, uint32_t seen, uint64_t nanoseconds) {
    uint32_t microseconds = (uint32_t)(nanoseconds / OW_MICROSECOND) + 1; /* 0 means for ever */
    __ulock_wait(COMPARE_AND_WAIT_SHARED, gate->word, seen, microseconds);
}

void ow_os_gate_wake_one(const ow_os_gate *gate) {
    __ulock_wake(COMPARE_AND_WAIT_SHARED, gate->word, 0);
}

void ow_os_gate_wake_all(const ow_os_gate *gate, uint32_t sleepers) {
    (void)sleepers;
    __ulock_wake(COMPARE_AND_WAIT_SHARED | WAKE_ALL, gate->word, 0);
}

typedef enum { FOUND, MISSING, UNKNOWN } lookup;

static lookup look_up(uint32_t pid, uint64_t *start_time) {
    int name[] = {CTL_KERN, KERN_PROC, KERN_PROC_PID, (int)pid};
    struct kinfo_proc info;
    size_t size = sizeof info;
    if (sysctl(name, 4, &info, &size, NULL, 0) != 0) return UNKNOWN;
    if (size == 0 || info.kp_proc.p_stat == SZOMB) return MISSING;
    struct timeval started = info.kp_proc.p_starttime;
    *start_time = (uint64_t)started.tv_sec * 1000000 + (uint64_t)started.tv_usec;
    return FOUND;
}

uint64_t ow_os_start_time(void) {
    uint64_t start_time = 0;
    look_up(ow_os_pid(), &start_time);
    return start_time;
}

bool ow_os_alive(uint32_t pid, uint64_t start_time) {
    uint64_t found = 0;
    lookup result = look_up(pid, &found);
    return result == UNKNOWN || (result == FOUND && (!start_time || found == start_time));
}

void ow_os_prefault(char *start, uint64_t size) { (void)start, (void)size; }

uint32_t ow_os_cpu_count(void) {
    long count = sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (uint32_t)count : 0;
}

uint64_t ow_os_cache_size(void) {
    uint64_t bytes = 0;
    size_t size = sizeof bytes;
    return sysctlbyname("hw.l3cachesize", &bytes, &size, NULL, 0) == 0 ? bytes : 0;
}

#endif
