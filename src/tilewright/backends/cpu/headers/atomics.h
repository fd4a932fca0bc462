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

// Turns a float's bits into a signed integer that has the floats' order, and back.
#define IN_ORDER(type, bits, x) ((type)(x) ^ ((type)(x) >> (bits - 1) & INT##bits##_MAX))

#define LOCK(k) (locks + (k) * LOCK_SPACING)

OUTLINED void wait_until_free(int32_t *lock) {
    for (int tries = 0; __atomic_load_n(lock, __ATOMIC_SEQ_CST);)
        if (++tries > 4000) sched_yield(), tries = 0;
}

OUTLINED void wait_for(int32_t *lock) {
    do wait_until_free(lock);
    while (__atomic_exchange_n(lock, 1, __ATOMIC_SEQ_CST));
}

INLINE void take(int32_t *lock) {
    if (UNLIKELY(__atomic_exchange_n(lock, 1, __ATOMIC_SEQ_CST))) wait_for(lock);
}

INLINE void release(uint32_t held) {
    if (held == ALL_LOCKS) held = 1 << LOCKS;
    for (; held; held &= held - 1) __atomic_store_n(LOCK(__builtin_ctz(held)), 0, __ATOMIC_RELEASE);
}

// One more lock stands for all of them. Its holder waits until each is free, and whoever takes one later gives way.
INLINE uint32_t acquire(uint32_t wanted) {
    if (wanted == ALL_LOCKS) {
        take(LOCK(LOCKS));
        for (int k = 0; k < LOCKS; k++)
            if (UNLIKELY(__atomic_load_n(LOCK(k), __ATOMIC_SEQ_CST))) wait_until_free(LOCK(k));
        return wanted;
    }
    for (;;) {
        for (uint32_t left = wanted; left; left &= left - 1) take(LOCK(__builtin_ctz(left)));
        if (!UNLIKELY(__atomic_load_n(LOCK(LOCKS), __ATOMIC_SEQ_CST))) return wanted;
        release(wanted);
        wait_until_free(LOCK(LOCKS));
    }
}
