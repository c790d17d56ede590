# Windows CPython and Ray's Windows build, under Wine. Source this after common.sh.
# shellcheck shell=bash disable=SC2154

winpy() { LIMIT=1800 WINPY_DIR=$work/wine ../shared/bin/winpy "$@"; }

# install_in_wine WHEEL: give winpy the wheel, with what the tests and tools need.
install_in_wine() {
    winpy setup "$1[demo,test]"
    # A raylet gives up on its agents after 15 s, and under Wine they would spend that compiling.
    # Some packages ship files that do not compile, which does no harm.
    python3 -m compileall -qq -j0 -x '[/\\](tests?|rllib|serve|train|tune)[/\\]' \
        "$work/wine/python/Lib" || true
}

# in_wine ARG...: run that Python, on loopback only. Wine 8's server now and then aborts on a fault
# in its own heap, and all its programs hang. Then, and on no other failure, they are run once more.
in_wine() {
    local job
    for _ in 1 2; do
        winpy "$@" &
        job=$!
        if server_survives $job; then
            wait $job
            return
        fi
        say "Wine's own server crashed, so this run does not count"
        # shellcheck disable=SC2046
        kill -9 $(wine_pids '\.exe$') || true
        wait $job || true
    done
    return 1
}

# server_survives JOB: wait until the job ends, or until its programs have had no server for a while.
server_survives() {
    local orphaned=0
    while kill -0 "$1" 2>/dev/null && ((orphaned < 3)); do
        sleep 3
        if [[ $(wine_pids '\.exe$') && ! $(wine_pids ^wineserver) ]]; then
            orphaned=$((orphaned + 1))
        else
            orphaned=0
        fi
    done
    ((orphaned < 3))
}

# wine_pids PATTERN: the processes of our own Wine whose names match.
wine_pids() {
    local pid
    { grep -lszx "WINEPREFIX=$work/wine/prefix" /proc/[0-9]*/task/*/environ || true; } |
        cut -d/ -f3 | uniq | while read -r pid; do
        if grep -qs "$1" "/proc/$pid/comm"; then echo "$pid"; fi
    done
}

# test_in_wine PATH...: the tests there that share one Ray, since starting one under Wine is slow.
# Wine now and then deadlocks in a process that terminates itself, so such tests are left out.
test_in_wine() {
    in_wine -m pytest --durations=10 -m "not own_ray and not exhaustive" \
        -k "not (at_a_step or while_joining or with_the_lock)" "$@"
}
