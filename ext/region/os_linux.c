/* Linux: futexes, and /proc for the life of a process. */
#ifdef __linux__
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "os.h"

void ow_os_gate_wait(const ow_os_gate *gate, uint32_t seen, uint64_t nanoseconds) {
    struct timespec span = {(time_t)(nanoseconds / OW_SECOND), (long)(nanoseconds % OW_SECOND)};
    syscall(SYS_futex, gate->word, FUTEX_WAIT, seen, &span, NULL, 0);
}

void ow_os_gate_wake_one(const ow_os_gate *gate) {
    syscall(SYS_futex, gate->word, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void ow_os_gate_wake_all(const ow_os_gate *gate, uint32_t sleepers) {
    (void)sleepers;
    syscall(SYS_futex, gate->word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

typedef struct {
    char state;
    uint64_t threads, start_time;
} process_status;

static bool read_status(uint32_t pid, process_status *status) {
    enum { STATE = 3, THREADS = 20, START_TIME = 22 }; /* field numbers in proc(5) */
    char text[1024];
    snprintf(text, sizeof text, "/proc/%u/stat", pid);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    if (length <= 0) return false;
    text[length] = '\0';

    const char *at = strrchr(text, ')'); /* the name before it may hold anything */
    for (int field = STATE; at && (at = strchr(at + 1, ' ')); field++) {
        if (field == STATE) status->state = at[1];
        if (field == THREADS) status->threads = strtoull(at + 1, NULL, 10);
        if (field == START_TIME) {
            status->start_time = strtoull(at + 1, NULL, 10);
            return true;
        }
    }
    return false;
}

uint64_t ow_os_start_time(void) {
    process_status status = {0};
    return read_status(ow_os_pid(), &status) ? status.start_time : 0;
}

bool ow_os_alive(uint32_t pid, uint64_t start_time) {
    process_status status = {0};
    if (!read_status(pid, &status)) /* /proc may be hidden, or we may be out of descriptors */
        return kill((pid_t)pid, 0) == 0 || errno != ESRCH;
    if (start_time && status.start_time != start_time) return false;
    /* The first thread turns zombie while others may still be finishing a copy. */
    return (status.state != 'Z' && status.state != 'X') || status.threads > 1;
}

void ow_os_prefault(char *start, uint64_t size) {
    enum { POPULATE_WRITE = 23 }; /* a kernel before 5.14 refuses it, which does no harm */
    size_t before = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    madvise(start - before, before + size, POPULATE_WRITE);
}

uint32_t ow_os_cpu_count(void) {
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (uint32_t)CPU_COUNT(&cpus) : 0;
}

uint64_t ow_os_cache_size(void) {
    /* Unlike sysconf, this gives the cache that one core can use, not the whole socket's. */
    char text[32] = {0};
    int file = open("/sys/devices/system/cpu/cpu0/cache/index3/size", O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    return length > 0 ? strtoull(text, NULL, 10) * 1024 : 0;
}

#endif
