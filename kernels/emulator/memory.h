// Shared memory, and the check that the compiler puts in front of each of a kernel's loads and stores.
#pragma once

#include "emulator/scheduler.h"

namespace prims::emulator {

enum class Access { kRead, kWrite, kAtomic };

inline const char* verb(Access access) {
    return access == Access::kRead ? "reads" : access == Access::kWrite ? "writes" : "atomically updates";
}

inline bool within(Address address, size_t bytes, const void* begin, size_t size) {
    const Address offset = address - Address(begin);
    return offset <= size && bytes <= size - offset;
}

// What -femulated-tls emits for each `__shared__` variable.
struct SharedVariable {
    size_t bytes, alignment;
};

// The block's dynamic shared memory and each static variable, with gaps between them to catch an overrun.
class SharedMemory {
public:
    void begin_launch() {
        spans_[0] = {nullptr, arena_ + kGap, size_t(launch->dynamic_shared_bytes)};
        span_count_ = 1;
        bytes_in_use_ = spans_[0].bytes;
    }

    void poison() {
        for (int i = 0; i < span_count_; ++i) __builtin_memset(spans_[i].begin, kPoison, spans_[i].bytes);
    }

    void* dynamic() const { return spans_[0].begin; }

    // A static variable gets its place when the launch first mentions it.
    void* address_of(const SharedVariable* variable) {
        for (int i = 1; i < span_count_; ++i) {
            if (spans_[i].variable == variable) return spans_[i].begin;
        }
        bytes_in_use_ += variable->bytes;
        if (bytes_in_use_ > size_t(launch->shared_limit)) {
            stop("needs %zu bytes of shared memory or more, and the target has %d", bytes_in_use_,
                 launch->shared_limit);
        }
        const Span& last = spans_[span_count_ - 1];
        const size_t offset = (last.begin + last.bytes - arena_ + 2 * kGap - 1) / kGap * kGap;
        if (span_count_ == kMaxSpans || offset + variable->bytes > kArenaBytes) {
            stop("has more shared memory than the emulator can hold: at most %d variables", kMaxSpans - 1);
        }
        spans_[span_count_++] = {variable, arena_ + offset, variable->bytes};
        return __builtin_memset(arena_ + offset, kPoison, variable->bytes);
    }

    bool holds(Address address) const { return address - Address(arena_) < kArenaBytes; }

    void check(Address address, size_t bytes, Access access) {
        int i = span_count_ - 1;  // the nearest: each span owns half of the gaps beside it
        while (i > 0 && address + kGap / 2 < Address(spans_[i].begin)) --i;
        const Span& span = spans_[i];
        if (!within(address, bytes, span.begin, span.bytes)) {
            stop("%s %zu bytes out of bounds, at offset %lld of %s, which has %zu bytes", verb(access), bytes,
                 (long long)(address - Address(span.begin)), span.name(), span.bytes);
        }
        History* history = history_ + (address - Address(arena_));
        for (size_t byte = 0; byte < bytes; ++byte) {
            if (const Stamp* rival = record(history[byte], access)) {
                stop("races with thread %d for offset %zu of %s: it %s what that thread %s, with no barrier between",
                     int(rival->thread), size_t(address + byte - Address(span.begin)), span.name(), verb(access),
                     rival == &history[byte].read ? "read" : "wrote");
            }
        }
    }

private:
    static constexpr size_t kGap = 4096, kArenaBytes = 1 << 20;
    static constexpr int kMaxSpans = 64;

    struct Span {
        const SharedVariable* variable;
        char* begin;
        size_t bytes;
        const char* name() const { return variable ? "a __shared__ variable" : "dynamic shared memory"; }
    };

    // The clock never goes back, so stamps from earlier blocks and launches need no clearing.
    struct Stamp {
        unsigned long long time : 53, atomic : 1, thread : 10;
    };
    struct History {
        Stamp write, read;
    };

    // Whether nothing orders that access before what the running thread does now.
    static bool concurrent(Stamp stamp) {
        if (stamp.time < barrier_time || int(stamp.thread) == current->number) return false;
        return stamp.time == clock || wave_of(stamp.thread) != wave_of(current->number);
    }

    // Notes an access to one byte, and returns the earlier one that it races with, if any. Two plain writes do not
    // count as a race: it is common for many threads to store one value.
    static const Stamp* record(History& history, Access access) {
        const Stamp now = {clock, access == Access::kAtomic, unsigned(current->number)};
        if (access == Access::kRead) {
            if (concurrent(history.write)) return &history.write;
            // Threads run in order, so the first concurrent reader is concurrent with every later writer too.
            if (!concurrent(history.read)) history.read = now;
        } else {
            if (concurrent(history.read)) return &history.read;
            if (history.write.atomic != now.atomic && concurrent(history.write)) return &history.write;
            history.write = now;
        }
        return nullptr;
    }

    alignas(kGap) char arena_[kArenaBytes];
    History history_[kArenaBytes];
    Span spans_[kMaxSpans];
    int span_count_;
    size_t bytes_in_use_;
};

inline SharedMemory shared;

// Nothing else runs while a thread polls, so one that keeps at a single address will never leave its loop.
inline void watch_for_spinning(Address address) {
    constexpr int kPatience = 1 << 24;
    static Address last_address;
    static int repeats;
    static const Thread* last_thread;
    repeats = address == last_address && current == last_thread ? repeats + 1 : 0;
    last_address = address;
    last_thread = current;
    if (repeats == kPatience) {
        repeats = 0;
        stop("is deadlocked: it polls a value that only a thread which runs later could change");
    }
}

inline void check_global(Address address, size_t bytes, Access access) {
    bool readable = false;  // regions overlap when an output is also an input
    for (const Region* region = launch->regions; region != launch->regions + launch->region_count; ++region) {
        if (!within(address, bytes, reinterpret_cast<void*>(region->begin), region->end - region->begin)) continue;
        if (access == Access::kRead || region->writable) return;
        readable = true;
    }
    const Entry& entry = *launch->entry;
    if (within(address, bytes, entry.library_begin, entry.library_end - entry.library_begin)) return;
    launch->fault.address = address;
    launch->fault.has_address = true;
    stop("%s %zu bytes %s", verb(access), bytes, readable ? "of an input" : "out of bounds");
}

__attribute__((always_inline)) inline void check(Address address, size_t bytes, Access access) {
    if (within(address, bytes, current->stack, kStackBytes)) return;
    if (within(address, bytes, deposits, sizeof deposits)) return;
    watch_for_spinning(address);
    if (shared.holds(address)) shared.check(address, bytes, access);
    else check_global(address, bytes, access);
}

[[noreturn]] inline void refuse_misaligned(Address address, size_t alignment) {
    const bool local = within(address, 1, current->stack, kStackBytes);
    launch->fault.address = address;
    launch->fault.has_address = !local && !shared.holds(address);
    stop("makes a misaligned access to %s memory, %zu bytes past a multiple of %zu",
         local ? "local" : shared.holds(address) ? "shared" : "global", size_t(address % alignment), alignment);
}

__attribute__((always_inline)) inline void check_aligned(Address address, size_t bytes, Access access) {
    if (address % bytes) refuse_misaligned(address, bytes);
    check(address, bytes, access);
}

}  // namespace prims::emulator
