// Atomic operations hold locks that stand for pages of memory, so that a whole row takes one locked instruction.
// Every kernel of a process shares the locks. They are taken in rising order, and none is held between operations.
enum { LOCKS = 16, LOCK_SPACING = 32, ALL_LOCKS = (1 << LOCKS) - 1 };
int32_t *locks;  // runtime.c's, set when this library is loaded
int sched_yield(void);

INLINE uint32_t locks_for(int64_t low, int64_t bytes) {
    uint64_t first = (uint64_t)low >> 12, pages = ((uint64_t)(low + bytes - 1) >> 12) - first + 1;
    uint32_t wanted = pages >= LOCKS ? ALL_LOCKS : ((1u << pages) - 1) << first % LOCKS;
    return (wanted | wanted >> LOCKS) & ALL_LOCKS;
}

OUTLINED void wait_for(int32_t *lock) {
    for (int tries = 0; __atomic_load_n(lock, __ATOMIC_RELAXED) || __atomic_exchange_n(lock, 1, __ATOMIC_SEQ_CST);)
        if (++tries > 4000) sched_yield(), tries = 0;
}

INLINE uint32_t acquire(uint32_t wanted) {
    for (uint32_t left = wanted; left; left &= left - 1) {
        int32_t *lock = locks + __builtin_ctz(left) * LOCK_SPACING;
        if (UNLIKELY(__atomic_exchange_n(lock, 1, __ATOMIC_SEQ_CST))) wait_for(lock);
    }
    return wanted;
}

INLINE void release(uint32_t held) {
    for (; held; held &= held - 1) __atomic_store_n(locks + __builtin_ctz(held) * LOCK_SPACING, 0, __ATOMIC_RELEASE);
}
