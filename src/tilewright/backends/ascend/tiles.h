// The tile types and transfers that a kernel is written in. An address in global memory is an int64_t.
#ifndef __CPU_SIM  // the simulator's harness has its own
#define TW_ADD_TO(global, tile) TSTORE<decltype(tile), decltype(global), AtomicType::AtomicAdd>(global, tile)
#ifdef _DEBUG
#define TW_PRINT(...) cce::printf(__VA_ARGS__)
#else
#define TW_PRINT(...)
#endif
#endif

namespace tw {
using namespace pto;

template <typename T, int Rows, int Pitch, PadValue Pad = PadValue::Null>
using Vec = Tile<TileType::Vec, T, Rows, Pitch, BLayout::RowMajor, DYNAMIC, DYNAMIC, SLayout::NoneBox, 512, Pad>;
template <typename T, int Rows>
using Column = Tile<TileType::Vec, T, Rows, 1, BLayout::ColMajor, DYNAMIC, 1>;

using Extents = Shape<1, 1, 1, DYNAMIC, DYNAMIC>;
using RowStride = Stride<1, 1, 1, DYNAMIC, 1>;

template <typename T>
AICORE inline GlobalTensor<T, Extents, RowStride> rows_at(int64_t address, int rows, int cols, int64_t stride) {
    return {reinterpret_cast<__gm__ T *>(address), Extents(rows, cols), RowStride(rows == 1 ? cols : stride)};
}

// One transfer takes fewer than 4096 rows, which must ascend and not overlap. Others go one by one.
template <bool Loads, typename T, int Rows, int Pitch, bool Adds = false>
AICORE inline void transfer(uint32_t at, int rows, int cols, int64_t address, int64_t stride) {
    if (rows <= 0 || cols <= 0) return;
    if constexpr (Rows < 4096) {
        if (rows == 1 || (stride >= cols && stride < (1 << 28))) {
            Vec<T, Rows, Pitch> tile(rows, cols);
            TASSIGN(tile, at);
            auto global = rows_at<T>(address, rows, cols, stride);
            if constexpr (Loads) TLOAD(tile, global);
            else if constexpr (Adds) TW_ADD_TO(global, tile);
            else TSTORE(global, tile);
            return;
        }
    }
    if constexpr (Rows > 1) {
        for (int row = 0; row < rows; ++row) {
            transfer<Loads, T, 1, Pitch, Adds>(at + row * Pitch * sizeof(T), 1, cols, address + row * stride * sizeof(T), 0);
            if constexpr (!Loads) pipe_barrier(PIPE_MTE3);
        }
    }
}

template <typename T, int Rows, int Pitch>
AICORE inline void load(uint32_t at, int rows, int cols, int64_t address, int64_t stride) {
    transfer<true, T, Rows, Pitch>(at, rows, cols, address, stride);
}

template <typename T, int Rows, int Pitch>
AICORE inline void store(uint32_t at, int rows, int cols, int64_t address, int64_t stride) {
    transfer<false, T, Rows, Pitch>(at, rows, cols, address, stride);
}

template <typename T, int Rows, int Pitch>
AICORE inline void add_to(uint32_t at, int rows, int cols, int64_t address, int64_t stride) {
    transfer<false, T, Rows, Pitch, true>(at, rows, cols, address, stride);
}

// Fills all but the leading rows and columns of a tile with these bits.
template <typename T, int Rows, int Cols, int Pitch, uint32_t Bits>
AICORE inline void pad(uint32_t at, int rows, int cols) {
    if (rows == Rows && cols == Cols) return;
    Vec<T, Rows, Pitch, PadValue(uint64_t(PadValue::CustomBase) | Bits)> whole(Rows, Pitch);
    TASSIGN(whole, at);
    if (rows <= 0 || cols <= 0) {
        TEXPANDS(whole, T(Bits));
        return;
    }
    Vec<T, Rows, Pitch> kept(rows, cols);
    TASSIGN(kept, at);
    TFILLPAD_INPLACE(whole, kept);
}
}  // namespace tw
