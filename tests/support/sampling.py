"""Which cases `make test` leaves to `make test-all`, to keep within its time."""

# Each variant or shape costs the pallas target seconds of compiling. Of these tests, `make test`
# runs the pallas cases whose names hold one of the words given, and `make test-all` the rest.
SAMPLED_ON_PALLAS = {
    "test_a_bundled_variant_verifies": ("gpt_oss_local",),
    "test_a_decode_fetches_only_the_pages_that_it_sees": ("window", "chunk"),
    "test_a_fused_cache_may_be_a_view": (),
    "test_a_listed_block_takes_one_copy_for_each_of_its_pages": ("7-5",),
    "test_a_mask_may_read_the_list": (),
    "test_a_mixed_batch_is_right_with_a_device_s_blocks": (),
    "test_a_request_keeps_its_bits_behind_others": ("unpaged-matrix",),
    "test_a_row_keeps_its_bits_in_any_company": (),
    "test_a_sparse_variant_verifies": (),
    "test_a_tie_across_a_long_context_goes_to_the_lower_positions": (),
    "test_an_awkward_cache_is_not_copied": (),
    "test_an_indexer_has_no_race_and_stays_inside_the_arrays": ("fp8_ds_index-64",),
    "test_an_indexer_verifies": (),
    "test_append_then_attention_is_their_fused_call": ("f32",),
    "test_attention_means_what_it_does_with_two_caches": ("fp8_e4m3-interleaved", "bf16-concat"),
    "test_blocks_of_a_matrix": (),
    "test_each_head_finds_its_words": ("concat",),
    "test_every_channel_of_a_small_or_odd_head_is_written": ("32", "80"),
    "test_every_path_applies_the_fp8_scales": ("prefill", "listed keys"),
    "test_features_combine": ("dense-100", "sparse-24"),
    "test_greedy_tokens_equal_those_of_transformers": (),
    "test_groups_that_are_no_power_of_two": ("14",),
    "test_holes_that_pad_a_list_change_no_bit": (),
    "test_indexer_then_attention": ("-16]",),
    "test_ints_and_decisions_are_exact": ("a // b",),
    "test_jitted_append_then_index_on_a_padded_cache": ("[32",),
    "test_listed_blocks_have_no_race_and_stay_inside_the_arrays": ("unpaged",),
    "test_masks_at_the_edge_of_a_known_range": ("3-k < (h",),
    "test_narrower_values_unpaged": ("concat",),
    "test_picks_span_panels_and_lines": (),
    "test_real_activations": ("mixed-bf16",),
    "test_records_have_no_race_and_their_padding_has_no_effect": ("sparse",),
    "test_rows_are_right_when_a_wide_table_forces_slices": (),
    "test_scores": ("(h + 1)-f32", "7.5-f32"),
    "test_scratch_does_not_grow_with_the_context": (),
    "test_scratch_holds_every_request_s_most_splits": (),
    "test_the_page_size_does_not_change_the_result": ("48-49", "2048", "6144"),
    "test_verify_makes_fused_caches": (),
}

# The same for the sycl target, whose every variant takes icpx and the CPU device two seconds.
SAMPLED_ON_SYCL = {
    # tests/sycl runs the same cases on every bundled variant, with one build where this has three.
    "test_a_bundled_variant_verifies": (),
    "test_a_row_keeps_its_bits_in_a_large_batch": (),
    "test_a_sparse_variant_verifies": (),
    "test_an_indexer_verifies": ("windowed",),
    "test_append_writes_its_rows_and_no_padding": ("-64-", "fp8_e4m3-concat"),
    "test_attention_means_what_it_does_with_two_caches": ("-64-", "fp8_e4m3-concat"),
    "test_features_combine": ("dense-100", "sparse-24"),
    "test_indexer_then_attention": ("-16]",),
    "test_ints_and_decisions_are_exact": ("a // b", "floor(x)"),
    "test_masks_at_the_edge_of_a_known_range": ("-3-",),
    "test_scores": ("(h + 1)-f32", "7.5-f32", "-inf-f32"),
}


# Likewise for the cuda target's emulator: `make test` runs the cases whose ids hold one of these.
SAMPLED_EMULATED = (
    "test_cuda_",
    "test_fuzz_",
    "test_targets_spec_text.py",
    "test_contract_bad_metadata.py",
    "test_contract_merge.py",
    "verifies[emulated_sm_90a-gpt_oss_local",
    "verifies[emulated_sm_90a-gemma3_local",
    "verifies[emulated_sm_80-streaming",
    "indexer_verifies[emulated_sm_80-deepseek",
    "indexer_verifies[emulated_sm_80-windowed",
    "test_picks_are_exact_and_in_rising_order[emulated_sm_80",
    "test_wrong_metadata_spoils_only_its_request[emulated_sm_80",
    "test_each_kv_head_reads_its_own_blocks[emulated_sm_80",
    "test_the_record_has_deepseek_s_bytes[emulated_sm_90a",
    "test_holes_that_pad_a_list_change_no_bit[emulated_sm_80",
    "test_scratch_holds_every_request_s_most_splits[emulated_sm_80",
)
# These files test code that both architectures share, so `make test` emulates one of them.
EMULATED_ONCE = ("test_cuda_indexer.py",)


def _is_left_out_of_emulation(item):
    if item.path.name in EMULATED_ONCE and "emulated_sm_80" not in item.name:
        return True
    return not any(part in item.nodeid for part in SAMPLED_EMULATED)


SHOWCASE = ("gpt_oss_local", "llama3", "llama4_chunk", "deepseek_v3_mla", "deepseek_v32_sparse")

# The same for the triton target, whose interpreter and compiler are both slow.
SAMPLED_ON_TRITON = {
    "test_a_sparse_variant_verifies": ("odd_blocks",),
    "test_an_indexer_verifies": ("deepseek", "windowed"),
    "test_features_combine": ("-24-", "-100-"),
    "test_greedy_tokens_equal_those_of_transformers": (),
    "test_ints_and_decisions_are_exact": ("a // b",),
    "test_merged_ranges_hold_the_sink_once": ("3-window", "None-causal"),
    "test_one_plan_serves_every_layer": ("-{}", "max_q_len"),
    "test_real_activations": ("mixed",),
    "test_triton_compiles_a_batch_invariant_planner": (),
    "test_triton_compiles_a_bundled_variant": (
        *("gpt_oss_local", "llama3-sm_90", "llama4_chunk-sm_80", "block_sparse-gfx942"),
        *("deepseek_v3_mla-sm_90", "deepseek_v32_sparse-sm_100"),
    ),
    "test_triton_compiles_an_indexer": ("fp8-sm_90", "bf16-gfx942"),
    "test_triton_fits_deepseek_s_record": (),
    "test_triton_fits_tables_and_extreme_constants_beside_wide_heads": ("gfx942",),
    "test_triton_fits_the_deep_pipeline_of_a_sparse_shard": ("32",),
    "test_triton_fits_the_widest_heads_in_every_device": ("llama3-overrides2-sm_89",),
}

# And for tests that name no target.
SAMPLED_ANYWHERE = {
    "test_a_window_off_by_one": ("4097",),
    "test_gen_and_verify_work_outside_the_checkout": ("wheel",),
}

SAMPLES = {
    "pallas": SAMPLED_ON_PALLAS,
    "sycl": SAMPLED_ON_SYCL,
    "triton": SAMPLED_ON_TRITON,
    "": SAMPLED_ANYWHERE,
}


def is_left_out(item):
    if "[emulated_" in item.name:
        return _is_left_out_of_emulation(item)
    for name, sampled in SAMPLES.items():
        kept = sampled.get(getattr(item, "originalname", None))
        on_target = item.path.parent.name == name or name in item.name
        if kept is not None and on_target and not any(word in item.name for word in kept):
            return True
    return False
