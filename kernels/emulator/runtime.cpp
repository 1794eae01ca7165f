// The emulator's runtime library: everything that Python, a kernel or a kernel's instrumentation calls.
#include "emulator/memory.h"

#define PRIMS_EXPORT extern "C" __attribute__((visibility("default")))

namespace prims::emulator {

// Runs a whole launch. If it returns false, `request->fault` says why it stopped.
PRIMS_EXPORT bool prims_emulator_run(Launch* request) {
    launch = request;
    faulted = false;
    number_threads();
    shared.begin_launch();
    const ExceptionTrap trap([](const char* meaning) { stop("%s", meaning); });
    auto& [x, y, z] = block_index;
    for (z = 0; z < launch->grid[2]; ++z) {
        for (y = 0; y < launch->grid[1]; ++y) {
            for (x = 0; x < launch->grid[0]; ++x) {
                shared.poison();
                run_block();
                if (faulted) return false;
            }
        }
    }
    return true;
}

// ---- Called by kernels, as emulator/abi.h describes.

PRIMS_EXPORT unsigned prims_emulator_coordinate(Variable variable, Axis axis) noexcept {
    const unsigned* const values[] = {current->index, block_index, launch->block, launch->grid};
    return values[int(variable)][int(axis)];
}

PRIMS_EXPORT int prims_emulator_lane() noexcept { return current->number & (launch->lanes - 1); }

PRIMS_EXPORT int prims_emulator_barrier(bool vote, Site site) noexcept {
    votes_cast += vote;
    wait(State::kAtBarrier, site);
    return votes_at_last_barrier;
}

PRIMS_EXPORT Deposits prims_emulator_exchange(const void* value, int bytes, LaneMask mask, Site site) noexcept {
    if (!(mask >> prims_emulator_lane() & 1)) stop("is not in the mask %#llx of its own wave operation", mask);
    current->mask = mask;
    current->deposit = value;
    current->deposit_bytes = bytes;
    wait(State::kInCollective, site);
    return {deposits, depositors};
}

PRIMS_EXPORT void prims_emulator_check_atomic(const void* address, int bytes) noexcept {
    check_aligned(Address(address), bytes, Access::kAtomic);
}

PRIMS_EXPORT void prims_emulator_fail(const char* message, Site site) noexcept {
    stop("%s at %s:%d", message, site.file, site.line);
}

// ---- Called by the code that the compiler adds. prims/runtime/compilers/host.py arranges for these names.

PRIMS_EXPORT void prims_emulator_misaligned(Address at, size_t alignment) { refuse_misaligned(at, alignment); }

#define PRIMS_CHECKS(bytes)                                                                                         \
    PRIMS_EXPORT void prims_emulator_load##bytes##_noabort(Address at) { check_aligned(at, bytes, Access::kRead); } \
    PRIMS_EXPORT void prims_emulator_store##bytes##_noabort(Address at) { check_aligned(at, bytes, Access::kWrite); }

PRIMS_CHECKS(1)
PRIMS_CHECKS(2)
PRIMS_CHECKS(4)
PRIMS_CHECKS(8)
PRIMS_CHECKS(16)

PRIMS_EXPORT void prims_emulator_loadN_noabort(Address at, size_t bytes) {
    if (bytes) check(at, bytes, Access::kRead);
}

PRIMS_EXPORT void prims_emulator_storeN_noabort(Address at, size_t bytes) {
    if (bytes) check(at, bytes, Access::kWrite);
}

PRIMS_EXPORT void* prims_emulator_memmove(void* to, const void* from, size_t bytes) {
    prims_emulator_loadN_noabort(Address(from), bytes);
    prims_emulator_storeN_noabort(Address(to), bytes);
    return __builtin_memmove(to, from, bytes);
}

PRIMS_EXPORT void* prims_emulator_memcpy(void* to, const void* from, size_t bytes) {
    return prims_emulator_memmove(to, from, bytes);
}

PRIMS_EXPORT void* prims_emulator_memset(void* to, int byte, size_t bytes) {
    prims_emulator_storeN_noabort(Address(to), bytes);
    return __builtin_memset(to, byte, bytes);
}

// The sanitizer calls this before a function that does not return, to clean up state that we do not keep.
PRIMS_EXPORT void __wrap___asan_handle_no_return() {}

// The linker points every `extern __shared__` variable at the start of the kernel's library.
PRIMS_EXPORT void* __wrap___emutls_get_address(const SharedVariable* variable) {
    const bool dynamic = static_cast<const void*>(variable) == launch->entry->library_begin;
    return dynamic ? shared.dynamic() : shared.address_of(variable);
}

}  // namespace prims::emulator
