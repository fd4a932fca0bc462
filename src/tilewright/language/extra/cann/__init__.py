"""Triton-Ascend's dialect, on every target."""

from tilewright.language.extra.cann import extension, libdevice

__all__ = ["extension", "libdevice"]

# They steer the vendor's compiler and change no result.
LAUNCH_OPTIONS = frozenset(
    """
    add_auto_scheduling auto_blockify_size auto_tile_and_bind_subblock auto_vectorize_v2_max_fused_ops_num
    compile_mode disable_auto_inject_block_sync disable_size_align_for_cast disable_tightly_coupled_buffer_reuse
    enable_auto_bind_sub_block enable_auto_vectorize_v2 enable_cce_vf_auto_sync enable_cce_vf_remove_membar
    enable_drop_unit_dims enable_flatten enable_hivm_auto_cv_balance enable_mask_fallback_conversion enable_mixed_cv
    enable_nd2nz_on_vector enable_select_analysis enable_sync_block_lock enable_ubuf_saving enable_vf_fusion
    force_simt_only force_simt_template hfusion_enable_multiple_consumer_fusion inject_barrier_all inject_block_all
    limit_auto_multi_buffer_of_local_buffer limit_auto_multi_buffer_only_for_local_buffer optimize_dynamic_offset
    parallel_mode prevec_max_fused_ops_num set_workspace_multibuffer shared_mem_dynamic_size simt_stack_limit
    sync_solver tile_mix_cube_loop tile_mix_vector_loop unit_flag vf_merge_level
    """.split()  # noqa: SIM905
)
