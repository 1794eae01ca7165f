// Runs a launch: one block at a time, a fiber for each thread.
//
// Between two barriers, each wave runs to the second before the next wave starts, and within a wave each lane runs to
// its next collective operation. That is as far from lockstep as a GPU may go, so a missing barrier shows.
#pragma once

#include "emulator/abi.h"
#include "emulator/system.h"

namespace prims::emulator {

constexpr int kMaxThreads = 1024, kMaxLanes = 64;
constexpr size_t kStackBytes = 1 << 20;  // CUDA allows a thread half of this; pages are only taken when touched
constexpr int kPoison = 0xff;            // NaN in every float type but the FNUZ ones, and -1 as an integer

// prims/runtime/emulator.py mirrors these three.
struct Region {
    Address begin, end;
    long long writable;
};

struct Fault {
    unsigned block[3], thread[3];
    Address address;  // of a refused access to global memory
    long long has_address;
    char message[512];
};

struct Launch {
    const Entry* entry;
    const char* image;
    const long long* offsets;
    const Region* regions;
    unsigned grid[3], block[3];
    int region_count, lanes, dynamic_shared_bytes, shared_limit;
    Fault fault;
};

enum class State { kNew, kRunnable, kInCollective, kAtBarrier, kReturned };

struct Thread {
    State state;
    int number;  // within the block
    unsigned index[3];
    char* stack;
    void* stack_pointer;
    Site site;  // where it waits
    LaneMask mask;
    const void* deposit;
    int deposit_bytes;
};

// One launch runs at a time, under a lock in Python, so all state is global.
inline Launch* launch;
inline unsigned block_index[3];
inline Thread threads[kMaxThreads];
inline Thread* current;
inline void* scheduler_stack_pointer;
inline bool faulted;

// The clock advances whenever threads are released from a wait. Two accesses by one wave are ordered if it advanced
// between them; two by different waves if `barrier_time` did.
inline unsigned long long clock, barrier_time;

inline int votes_cast, votes_at_last_barrier;
alignas(256) inline char deposits[kMaxLanes * kMaxDepositBytes];
inline LaneMask depositors;

inline char* stacks[kMaxThreads];  // the first `stacks_in_use` are taken; the rest are idle or not yet mapped
inline int stacks_in_use;

inline int block_threads() { return launch->block[0] * launch->block[1] * launch->block[2]; }
inline int wave_of(int thread_number) { return thread_number >> __builtin_ctz(launch->lanes); }

inline void record_fault(const Thread& thread, const char* format, __builtin_va_list arguments) {
    vsnprintf(launch->fault.message, sizeof launch->fault.message, format, arguments);
    for (int axis = 0; axis < 3; ++axis) {
        launch->fault.block[axis] = block_index[axis];
        launch->fault.thread[axis] = thread.index[axis];
    }
    faulted = true;
}

// Ends the launch, from the scheduler. The message continues "thread T of block B ...".
__attribute__((format(printf, 2, 3))) inline void blame(const Thread& thread, const char* format, ...) {
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    record_fault(thread, format, arguments);
    __builtin_va_end(arguments);
}

// The same from the running thread, whose fiber is abandoned.
[[noreturn]] __attribute__((format(printf, 1, 2), cold)) inline void stop(const char* format, ...) {
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    record_fault(*current, format, arguments);
    __builtin_va_end(arguments);
    switch_stacks(&current->stack_pointer, scheduler_stack_pointer);
    __builtin_unreachable();
}

inline void wait(State state, Site site) {
    current->state = state;
    current->site = site;
    switch_stacks(&current->stack_pointer, scheduler_stack_pointer);
}

// A thread that returns hands its fiber to the next lane, if that has not started. So a kernel that never waits
// switches fibers once a wave.
inline void fiber_main() {
    for (;;) {
        launch->entry->run(launch->image, launch->offsets);
        const int next = current->number + 1;
        if (next == block_threads() || next % launch->lanes == 0 || threads[next].state != State::kNew) break;
        current->state = State::kReturned;
        threads[next].stack = current->stack;
        current = &threads[next];
    }
    wait(State::kReturned, {});
}

inline void resume(Thread& thread) {
    if (thread.state == State::kNew) {
        char*& stack = stacks[stacks_in_use];
        if (!stack && !(stack = map_stack(kStackBytes))) return blame(thread, "got no stack: out of memory");
        // Staggered, or the tops of all stacks would compete for the same few cache sets.
        thread.stack_pointer = prepare_stack(stack + kStackBytes - stacks_in_use % 64 * 320, fiber_main);
        thread.stack = stack;
        ++stacks_in_use;
    }
    current = &thread;
    switch_stacks(&scheduler_stack_pointer, thread.stack_pointer);
    if (current->state == State::kReturned && stacks_in_use > 0 && current->stack == stacks[stacks_in_use - 1]) {
        --stacks_in_use;
    }
}

inline bool same_site(Site a, Site b) { return a.line == b.line && (a.file == b.file || strcmp(a.file, b.file) == 0); }

// A lane that keeps the collective operation of `waiter` from completing, or null.
inline const Thread* straggler(const Thread* wave, int lanes, const Thread& waiter) {
    for (int lane = 0; lane < lanes; ++lane) {
        const Thread& other = wave[lane];
        if (!(waiter.mask >> lane & 1) || other.state == State::kReturned) continue;
        if (other.state != State::kInCollective || other.mask != waiter.mask ||
            other.deposit_bytes != waiter.deposit_bytes || !same_site(other.site, waiter.site)) {
            return &other;
        }
    }
    return nullptr;
}

// Publishes the deposits of a complete operation. They stay valid as long as needed, because every lane released here
// runs to its next wait before anything else is released.
inline void release_collective(Thread* wave, int lanes, LaneMask mask, int bytes) {
    depositors = 0;
    for (int lane = 0; lane < launch->lanes; ++lane) {
        if (lane < lanes && mask >> lane & 1 && wave[lane].state == State::kInCollective) {
            if (bytes) __builtin_memcpy(deposits + lane * bytes, wave[lane].deposit, bytes);
            depositors |= 1ull << lane;
            wave[lane].state = State::kRunnable;
        } else {
            __builtin_memset(deposits + lane * bytes, kPoison, bytes);
        }
    }
    ++clock;
}

// Runs a wave until each of its lanes has returned or waits at a barrier.
inline void run_wave(Thread* wave, int lanes) {
    for (;;) {
        for (int lane = 0; lane < lanes && !faulted; ++lane) {
            if (wave[lane].state == State::kNew || wave[lane].state == State::kRunnable) resume(wave[lane]);
        }
        if (faulted) return;

        const Thread *complete = nullptr, *stuck = nullptr;
        for (int lane = 0; lane < lanes && !complete; ++lane) {
            if (wave[lane].state != State::kInCollective) continue;
            if (!straggler(wave, lanes, wave[lane])) complete = &wave[lane];
            else if (!stuck) stuck = &wave[lane];
        }
        if (complete) {
            release_collective(wave, lanes, complete->mask, complete->deposit_bytes);
        } else if (stuck) {
            const Thread& other = *straggler(wave, lanes, *stuck);
            return blame(*stuck, "is deadlocked in a wave operation: lane %d waits instead in %s at %s:%d",
                         int(&other - wave), other.state == State::kAtBarrier ? "the barrier" : "a different one",
                         other.site.file, other.site.line);
        } else {
            return;
        }
    }
}

// Lets the block past the barrier that it waits at. False if every thread has returned, or on a fault.
inline bool release_barrier() {
    const Thread* first = nullptr;
    for (int number = 0; number < block_threads(); ++number) {
        Thread& thread = threads[number];
        if (thread.state != State::kAtBarrier) continue;
        if (!first) first = &thread;
        if (!same_site(thread.site, first->site)) {
            blame(thread, "has diverged: it waits in the barrier at %s:%d, and thread %d in the one at %s:%d",
                  thread.site.file, thread.site.line, first->number, first->site.file, first->site.line);
            return false;
        }
        thread.state = State::kRunnable;
    }
    votes_at_last_barrier = votes_cast;
    return first;
}

inline void number_threads() {
    const unsigned width = launch->block[0], height = launch->block[1];
    for (int number = 0; number < block_threads(); ++number) {
        threads[number] = {State::kNew, number, {number % width, number / width % height, number / width / height}};
    }
}

inline void run_block() {
    const int count = block_threads(), lanes = launch->lanes;
    for (int number = 0; number < count; ++number) threads[number].state = State::kNew;
    stacks_in_use = 0;
    do {
        barrier_time = ++clock;
        votes_cast = 0;
        for (int first = 0; first < count && !faulted; first += lanes) {
            run_wave(threads + first, count - first < lanes ? count - first : lanes);
        }
    } while (!faulted && release_barrier());
}

}  // namespace prims::emulator
