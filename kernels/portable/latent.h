// Notes and pools as attention reads them, in place of bf16.h. Each is every head's key and value. A block is a page's
// slots, which for pools are narrower than a key.
#pragma once

#define KEYS_ARE_VALUES true

INLINE DEVICE u16* key_at(State state, u32 address, u32) {
    return (DEVICE u16*)(state.blocks + u64(address) * (state.block_bytes / PAGE_SLOTS));
}
