// The ring of shared-memory stages between a matmul's two producer warps and its consumer warps.
#pragma once

constexpr u32 MAX_STAGES = 16;

// What happens to a stage once a lap. Each event has a barrier for each stage, and these come first in memory.
enum Event : u32 { FILLED, EMPTIED, EVENTS };
constexpr u32 RING_HEADER = EVENTS * MAX_STAGES * 8;

// One warp's place in the ring. Every method is called by the whole warp.
struct Ring {
    // An address in shared memory.
    u32 memory;
    u32 stages, stage_bytes, lane;
    u32 stage = 0, lap = 0;

    METHOD u32 data() const { return memory + RING_HEADER + stage * stage_bytes; }
    METHOD u32 barrier(Event event) const { return memory + 8 * (event * MAX_STAGES + stage); }

    METHOD void advance() {
        const bool wraps = stage + 1 == stages;
        stage = wraps ? 0 : stage + 1;
        lap ^= wraps;
    }

    // Called by the whole block.
    METHOD void init(u32 consumers) const {
        if (threadIdx.x < EVENTS * MAX_STAGES) {
            const u32 arrivals = threadIdx.x / MAX_STAGES == EMPTIED ? consumers : 2 * COPYING_LANES;
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(memory + 8 * threadIdx.x), "r"(arrivals));
            publish_shared();
        }
        __syncthreads();
    }

    METHOD void await_filled() const { await_phase(barrier(FILLED), lap); }

    // Waits for the lap before. A new barrier counts the phase before its first as complete.
    METHOD void await_free() const { await_phase(barrier(EMPTIED), lap ^ 1); }

    METHOD bool has_happened(Event event) const {
        u32 done;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(barrier(event)), "r"(lap)
                     : "memory");
        return done;
    }

    // On Hopper an arrival can overtake the warp's loads from the stage, and the next bulk copy land under them. So
    // they must have been used by now, or the `latest` be given, on which the arrival then depends. There is no branch
    // here, as one makes ptxas serialise the `wgmma` around it.
    METHOD void release(bool wanted, u32 latest = 0) const {
        const u32 unknown_zero = stages / (2 * MAX_STAGES);
        __syncwarp();
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }"
                     :
                     : "r"(barrier(EMPTIED) + latest * unknown_zero), "r"(u32(wanted && lane == 0))
                     : "memory");
    }

#if __CUDA_ARCH__ >= 900
#define BARRIER_WAIT "mbarrier.try_wait.parity.shared.b64"
    static constexpr u32 COPYING_LANES = 1;

    // Starts one of the stage's two copies. Bytes that are read `once` are the first to leave the L2 cache.
    METHOD void fill(u32 offset, const void* from, u32 bytes, bool once) const {
        // No lane may fall a lap behind, or it would mistake a barrier's phase.
        __syncwarp();
        if (lane != 0) return;
        u64 policy;
        if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(FILLED)), "r"(bytes) : "memory");
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], %4;"
                     :
                     : "r"(data() + offset), "l"(from), "r"(bytes), "r"(barrier(FILLED)), "l"(policy)
                     : "memory");
    }

    METHOD void drain() const {}
#else
#define BARRIER_WAIT "mbarrier.test_wait.parity.shared.b64"
    static constexpr u32 COPYING_LANES = LANES;

    METHOD void fill(u32 offset, const void* from, u32 bytes, bool) const {
        for (u32 at = 16 * lane; at < bytes; at += 16 * LANES) copy_16(data() + offset + at, (const u8*)from + at);
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier(FILLED)) : "memory");
    }

    // A thread's copies must land before it ends.
    METHOD void drain() const { await_copies(); }
#endif

    INLINE void await_phase(u32 barrier, u32 parity) {
        asm volatile("{ .reg .pred p; again: " BARRIER_WAIT " p, [%0], %1; @!p bra again; }"
                     :
                     : "r"(barrier), "r"(parity)
                     : "memory");
    }
};
