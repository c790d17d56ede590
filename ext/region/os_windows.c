/* Windows: named semaphores, since WaitOnAddress does not cross processes. */
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <limits.h>
#include <windows.h>

#include "atomics.h"
#include "os.h"

uint64_t ow_os_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    uint64_t count = (uint64_t)ticks.QuadPart, per_second = (uint64_t)rate.QuadPart;
    return count / per_second * OW_SECOND + count % per_second * OW_SECOND / per_second;
}

uint64_t ow_os_now_roughly(void) { return ow_os_now(); }

static DWORD milliseconds(uint64_t nanoseconds) {
    return (DWORD)((nanoseconds + OW_MILLISECOND - 1) / OW_MILLISECOND);
}

#ifndef CREATE_WAITABLE_TIMER_HIGH_RESOLUTION
#define CREATE_WAITABLE_TIMER_HIGH_RESOLUTION 2
#endif
#define SHORT_WAIT (100 * OW_MILLISECOND)

/* Wait for `semaphore`, if there is one, or until the time is up. A plain timeout ends on a tick of
 * the system's clock, up to 16 ms late, so a short wait also gets a high-resolution timer. */
static void wait_precisely(HANDLE semaphore, uint64_t nanoseconds) {
    HANDLE handles[2], timer = NULL;
    DWORD count = 0;
    if (semaphore) handles[count++] = semaphore;
    if (nanoseconds && nanoseconds < SHORT_WAIT)
        timer = CreateWaitableTimerExW(NULL, NULL, CREATE_WAITABLE_TIMER_HIGH_RESOLUTION,
                                       TIMER_ALL_ACCESS);
    LARGE_INTEGER due = {.QuadPart = -(LONGLONG)(nanoseconds / 100) - 1}; /* negative: from now */
    if (timer && SetWaitableTimer(timer, &due, 0, NULL, NULL, FALSE)) handles[count++] = timer;
    if (count) WaitForMultipleObjects(count, handles, FALSE, milliseconds(nanoseconds));
    else Sleep(milliseconds(nanoseconds));
    if (timer) CloseHandle(timer);
}

void ow_os_yield(void) { SwitchToThread(); }
void ow_os_nap(uint64_t nanoseconds) { wait_precisely(NULL, nanoseconds); }

bool ow_os_gate_open(ow_os_gate *gate) {
    /* "Global" reaches a driver in another login session than the node's. */
    char name[] = "Global\\obswire-0123456789abcdef";
    for (int digit = 0; digit < 16; digit++)
        name[sizeof name - 2 - digit] = "0123456789abcdef"[(gate->name >> (4 * digit)) & 15];
    gate->handle = CreateSemaphoreA(NULL, 0, LONG_MAX, name);
    return gate->handle != NULL;
}

void ow_os_gate_close(ow_os_gate *gate) {
    if (gate->handle) CloseHandle(gate->handle);
    gate->handle = NULL;
}

void ow_os_gate_wait(const ow_os_gate *gate, uint32_t seen, uint64_t nanoseconds) {
    /* If the word has changed, the waker counted us, so take our token rather than leave it. */
    wait_precisely(gate->handle, ow_load32(gate->word) == seen ? nanoseconds : 0);
}

void ow_os_gate_wake_one(const ow_os_gate *gate) { ReleaseSemaphore(gate->handle, 1, NULL); }

void ow_os_gate_wake_all(const ow_os_gate *gate, uint32_t sleepers) {
    ReleaseSemaphore(gate->handle, (LONG)sleepers, NULL);
}

uint32_t ow_os_pid(void) { return GetCurrentProcessId(); }

static uint64_t start_time_of(HANDLE process) {
    FILETIME created, exited, kernel, user;
    if (!GetProcessTimes(process, &created, &exited, &kernel, &user)) return 0;
    return (uint64_t)created.dwHighDateTime << 32 | created.dwLowDateTime;
}

uint64_t ow_os_start_time(void) { return start_time_of(GetCurrentProcess()); }

bool ow_os_alive(uint32_t pid, uint64_t start_time) {
    HANDLE process = OpenProcess(SYNCHRONIZE | PROCESS_QUERY_LIMITED_INFORMATION, FALSE, pid);
    if (!process) return GetLastError() != ERROR_INVALID_PARAMETER; /* "no such process" */
    uint64_t found = start_time_of(process);
    bool exited = WaitForSingleObject(process, 0) == WAIT_OBJECT_0;
    CloseHandle(process);
    return !exited && (!start_time || !found || found == start_time);
}

void ow_os_kill_self(void) { TerminateProcess(GetCurrentProcess(), 9); }
void ow_os_on_fork(void (*in_child)(void)) { (void)in_child; }

/* Part of a view cannot be replaced here, but it can be made copy-on-write. Adding 0 is a write
 * that changes nothing, even in a byte that another process is writing. */
bool ow_os_make_private(char *start, uint64_t size) {
    const uintptr_t page = 4096;
    DWORD before;
    if (!VirtualProtect(start, size, PAGE_WRITECOPY, &before)) return false;
    for (uintptr_t at = (uintptr_t)start / page * page; at < (uintptr_t)start + size; at += page)
        InterlockedExchangeAdd((volatile LONG *)at, 0);
    return true;
}

void ow_os_prefault(char *start, uint64_t size) { (void)start, (void)size; }

uint32_t ow_os_cpu_count(void) {
    DWORD_PTR allowed, all;
    uint32_t count = 0;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all))
        for (; allowed; allowed &= allowed - 1) count++;
    return count;
}

uint64_t ow_os_cache_size(void) {
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION parts[512];
    DWORD size = sizeof parts;
    if (!GetLogicalProcessorInformation(parts, &size)) return 0;
    for (DWORD i = 0; i < size / sizeof parts[0]; i++)
        if (parts[i].Relationship == RelationCache && parts[i].Cache.Level == 3)
            return parts[i].Cache.Size;
    return 0;
}

static DWORD WINAPI call(void *run) {
    ((void (*)(void))run)();
    return 0;
}

bool ow_os_start_thread(void (*run)(void)) {
    HANDLE thread = CreateThread(NULL, 0, call, (void *)run, 0, NULL);
    if (thread) CloseHandle(thread);
    return thread != NULL;
}

#endif
