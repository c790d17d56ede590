/* What Linux and macOS do alike. */
#ifndef _WIN32
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "os.h"

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

static uint64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * OW_SECOND + (uint64_t)now.tv_nsec;
}

uint64_t ow_os_now(void) { return read_clock(CLOCK_MONOTONIC); }
uint64_t ow_os_now_roughly(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

void ow_os_yield(void) { sched_yield(); }

void ow_os_nap(uint64_t nanoseconds) {
    struct timespec span = {(time_t)(nanoseconds / OW_SECOND), (long)(nanoseconds % OW_SECOND)};
    nanosleep(&span, NULL);
}

/* Both systems wait on the word's address, so a gate needs no handle. */
bool ow_os_gate_open(ow_os_gate *gate) { return gate->word != NULL; }
void ow_os_gate_close(ow_os_gate *gate) { gate->word = NULL; }

uint32_t ow_os_pid(void) { return (uint32_t)getpid(); }
void ow_os_kill_self(void) { raise(SIGKILL); }
void ow_os_on_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

static void *new_pages(void *at, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANON | (at ? MAP_FIXED : 0);
    return mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

bool ow_os_make_private(char *start, uint64_t size) {
    size_t before = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    start -= before, size += before;
    void *copy = new_pages(NULL, size);
    if (copy == MAP_FAILED) return false;
    memcpy(copy, start, size);
#ifdef __linux__ /* in one step, so that another thread that reads the pages sees no change */
    if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != MAP_FAILED) return true;
#endif
    bool replaced = new_pages(start, size) != MAP_FAILED;
    if (replaced) memcpy(start, copy, size);
    munmap(copy, size);
    return replaced;
}

static void *call(void *run) {
    ((void (*)(void))run)();
    return NULL;
}

bool ow_os_start_thread(void (*run)(void)) {
    pthread_t thread;
    return pthread_create(&thread, NULL, call, (void *)run) == 0 && pthread_detach(thread) == 0;
}

#endif
