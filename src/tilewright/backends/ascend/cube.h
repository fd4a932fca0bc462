// The cube core's tiles and transfers, and the flags between it and the vector cores.
#ifndef __CPU_SIM
#define TW_REQUIRE(condition, line, message) do { if (!(condition)) trap(); } while (0)
#endif

namespace tw {
template <typename T, int Rows, int Cols, bool ByColumns>
using Staged = Tile<TileType::Mat, T, Rows, Cols, ByColumns ? BLayout::RowMajor : BLayout::ColMajor, DYNAMIC,
                    DYNAMIC, ByColumns ? SLayout::ColMajor : SLayout::RowMajor, 512>;

// `lines` of `length` adjacent elements are the rows of the matrix, or its columns. The rest becomes zeros.
template <typename T, int Rows, int Cols, bool ByColumns>
AICORE inline void stage(uint32_t at, int lines, int length, int64_t address, int64_t stride, int line) {
    int rows = ByColumns ? length : lines, cols = ByColumns ? lines : length;
    if (rows != Rows || cols != Cols) {
        Staged<T, Rows, Cols, ByColumns> whole(Rows, Cols);
        TASSIGN(whole, at);
        TEXPANDS(whole, T(0));
        pipe_barrier(PIPE_MTE2);
    }
    if (rows <= 0 || cols <= 0) return;
    if (lines == 1) stride = length;
    TW_REQUIRE(stride >= 1 && stride <= 65535, line, "the cube core loads only rows 1 to 65535 elements apart");
    Staged<T, Rows, Cols, ByColumns> tile(rows, cols);
    TASSIGN(tile, at);
    using Steps = std::conditional_t<ByColumns, Stride<1, 1, 1, 1, DYNAMIC>, RowStride>;
    GlobalTensor<T, Extents, Steps, ByColumns ? Layout::DN : Layout::ND> global(
        reinterpret_cast<__gm__ T *>(address), Extents(rows, cols), Steps(stride));
    TLOAD(tile, global);
}

template <typename T, int Rows, int Cols>
AICORE inline void drain(uint32_t at, int rows, int cols, int64_t address, int64_t stride, int line) {
    if (rows <= 0 || cols <= 0) return;
    TW_REQUIRE(rows == 1 || (stride >= cols && stride < (1 << 28)), line, "the cube core stores only rows that ascend");
    TileAcc<T, Rows, Cols, DYNAMIC, DYNAMIC> tile(rows, cols);
    TASSIGN(tile, at);
    auto global = rows_at<T>(address, rows, cols, stride);
    TSTORE(global, tile);
}
}  // namespace tw

#if defined(__CPU_SIM)
// The simulator's harness defines these.
#elif defined(PTO_NPU_ARCH_A5)
#define TW_SIGNAL_CORE(pipe, flag) set_intra_block(pipe, flag)
#define TW_AWAIT_CORE(flag) wait_intra_block(PIPE_S, flag)
#else
#define TW_SIGNAL_CORE(pipe, flag) ffts_cross_core_sync(pipe, pto::getFFTSMsg(2, flag))
#define TW_AWAIT_CORE(flag) wait_flag_dev(flag)
#endif
