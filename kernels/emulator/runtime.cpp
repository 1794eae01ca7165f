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
    if (Address(address) % bytes) stop("makes a misaligned atomic access of %d bytes", bytes);
    check(Address(address), bytes, Access::kAtomic);
}

PRIMS_EXPORT void prims_emulator_fail(const char* message, Site site) noexcept {
    stop("%s at %s:%d", message, site.file, site.line);
}

// ---- Called by the code that the compiler adds. prims/runtime/compilers/host.py arranges for these names.

#define PRIMS_CHECKS(bytes)                                                                                    \
    PRIMS_EXPORT void prims_emulator_load##bytes##_noabort(Address at) { check(at, bytes, Access::kRead); }    \
    PRIMS_EXPORT void prims_emulator_store##bytes##_noabort(Address at) { check(at, bytes, Access::kWrite); }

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

// The layout of what -fsanitize=alignment passes.
struct AlignmentCheck {
    const char* file;
    unsigned line, column;
    const struct Type {
        unsigned short kind, bits;
        char name[1];
    }* type;
    unsigned char log2_alignment;
};

PRIMS_EXPORT void __wrap___ubsan_handle_type_mismatch_v1_abort(const AlignmentCheck* check, Address address) {
    launch->fault.address = address;
    launch->fault.has_address = !shared.holds(address) && !within(address, 1, current->stack, kStackBytes);
    const unsigned alignment = 1u << check->log2_alignment;
    stop("makes a misaligned access at %s:%u: %s needs a multiple of %u, and the address is %u past one", check->file,
         check->line, check->type->name, alignment, unsigned(address % alignment));
}

// The linker points every `extern __shared__` variable at the start of the kernel's library.
PRIMS_EXPORT void* __wrap___emutls_get_address(const SharedVariable* variable) {
    const bool dynamic = static_cast<const void*>(variable) == launch->entry->library_begin;
    return dynamic ? shared.dynamic() : shared.address_of(variable);
}

}  // namespace prims::emulator
