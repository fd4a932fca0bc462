// Runs a generated kernel on PTO-ISA's CPU simulator. It adds what the simulator leaves out: a launcher,
// counted events, flags between the cores, and junk in the on-chip memory.
#include <cstddef>
#include <cstdint>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <pto/pto-inst.hpp>

namespace tw::sim {
[[noreturn]] inline void fail(const char *message, int line = 0) {
    std::fprintf(stderr, "tilewright:%d:%s\n", line, message);
    _exit(3);
}

inline thread_local bool events[8][8][8];

inline void toggle(int source, int target, int id, bool set) {
    if (id < 0 || id > 7) fail("an event id is out of range");
    if (events[source][target][id] == set) fail(set ? "an event is set twice" : "deadlock: an event is awaited but not set");
    events[source][target][id] = set;
}

// Core 0 is the cube core. A flag from the vector cores arrives once each of them has sent it.
struct Cores {
    std::mutex lock;
    std::condition_variable changed;
    int count = 1, sent[3][16] = {}, awaited[3] = {-1, -1, -1};
    bool finished[3] = {};

    bool has(int core, int flag) const {
        for (int other = core ? core : 1; other < (core ? core + 1 : count); ++other)
            if (!(core ? to_vector[other][flag] : sent[other][flag])) return false;
        return true;
    }
    void check_progress() const {
        bool waiting = false;
        for (int core = 0; core < count; ++core) {
            if (!finished[core] && (awaited[core] < 0 || has(core, awaited[core]))) return;
            waiting |= !finished[core];
        }
        if (waiting) fail("deadlock: the cube and vector cores wait for each other");
    }
    int to_vector[3][16] = {};
};
inline Cores *cores;
inline thread_local int core;

inline void signal_core(int flag) {
    std::lock_guard<std::mutex> held(cores->lock);
    if (core) ++cores->sent[core][flag];
    else for (int other = 1; other < cores->count; ++other) ++cores->to_vector[other][flag];
    cores->changed.notify_all();
}

inline void await_core(int flag) {
    std::unique_lock<std::mutex> held(cores->lock);
    cores->awaited[core] = flag;
    cores->check_progress();
    cores->changed.wait(held, [&] { return cores->has(core, flag); });
    cores->awaited[core] = -1;
    if (core) --cores->to_vector[core][flag];
    else for (int other = 1; other < cores->count; ++other) --cores->sent[other][flag];
}

// All ones is NaN in every float type, and -1 in every integer type.
inline void fill_with_junk(pto::NPUArch arch) {
    auto &memory = pto::NPUMemoryModel::Instance();
    memory.Initialize(arch);
    char *bases[] = {memory.GetUBBase(), memory.GetL1Base(), memory.GetL0ABase(), memory.GetL0BBase(), memory.GetL0CBase()};
    for (int space = 0; space < 5; ++space) std::memset(bases[space], 0xff, memory.GetSizes()[space]);
}

template <typename Kernel>
void run_block(uint32_t block, uint32_t subblock, Kernel &kernel) {
    pto::cpu_sim::ScopedExecutionContext context(block, subblock, 2);
    kernel();
    for (auto &from : events) for (auto &to : from) for (bool set : to) if (set) fail("an event is never awaited");
}

// With `core_count` above 1, each core is a thread, and so has on-chip memory of its own.
template <typename Kernel>
void launch(pto::NPUArch arch, uint32_t blocks, int core_count, Kernel kernel) {
    if (blocks > 65535) fail("a launch takes at most 65535 blocks");
    for (uint32_t block = 0; block < blocks; ++block) {
        if (core_count == 1) {
            if (block < 64) fill_with_junk(arch);  // later blocks find what earlier ones left
            run_block(block, 0, kernel);
            continue;
        }
        Cores group;
        group.count = core_count;
        cores = &group;
        std::vector<std::thread> threads;
        for (int number = 0; number < core_count; ++number) threads.emplace_back([&, number] {
            core = number;
            fill_with_junk(arch);
            run_block(block, number == 2, kernel);
            std::lock_guard<std::mutex> held(group.lock);
            group.finished[number] = true;
            group.check_progress();
        });
        for (auto &thread : threads) thread.join();
    }
}

// The command line is a file of global memory, then numbers: "@N" is an address in the file, and "!N" a
// page of it that nothing may touch.
inline std::vector<int64_t> read_slots(int argc, char **argv) {
    int file = open(argv[1], O_RDWR);
    struct stat status;
    if (file < 0 || fstat(file, &status)) fail("cannot open the file of global memory");
    char *memory = (char *)mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) fail("cannot map the file of global memory");
    std::vector<int64_t> slots;
    for (int k = 2; k < argc; ++k) {
        if (argv[k][0] == '!') mprotect(memory + std::stoll(argv[k] + 1), getpagesize(), PROT_NONE);
        else slots.push_back(argv[k][0] == '@' ? int64_t(memory) + std::stoll(argv[k] + 1) : std::stoll(argv[k]));
    }
    return slots;
}

// The simulator's own atomic store only overwrites.
template <typename Global, typename Tile>
void add_to(Global &global, Tile &tile) {
    for (int row = 0; row < tile.GetValidRow(); ++row)
        for (int col = 0; col < tile.GetValidCol(); ++col)
            global.data()[int64_t(row) * global.GetStride(3) + col] += tile.GetValue(row * Tile::Cols + col);
}

template <typename T>
T from_slot(int64_t slot) {
    T value;
    std::memcpy(&value, &slot, sizeof value);
    return value;
}
}  // namespace tw::sim

#undef set_flag
#undef wait_flag
#define set_flag(source, target, id) tw::sim::toggle(source, target, id, true)
#define wait_flag(source, target, id) tw::sim::toggle(source, target, id, false)
#ifndef EVENT_ID1
enum { EVENT_ID1 = 1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
#endif
#define TW_ADD_TO(global, tile) tw::sim::add_to(global, tile)
#define TW_PRINT(...) std::printf(__VA_ARGS__)
#define dcci(address, extent)
#define TW_SIGNAL_CORE(pipe, flag) tw::sim::signal_core(flag)
#define TW_AWAIT_CORE(flag) tw::sim::await_core(flag)
#define TW_REQUIRE(condition, line, message) do { if (!(condition)) tw::sim::fail(message, line); } while (0)
