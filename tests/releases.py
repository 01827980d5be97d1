"""The tests that an old release cannot run, or in which it really behaves otherwise.

Each has the oldest release that the test is known to hold on, which may not be the very first.
"""

from packaging.version import Version

NEEDS = {
    ("onnx", "1.19", "onnx.reference misreads these types, and a Scan's outer values"): """
        test_every_value_type[bfloat16] test_every_value_type[float8] test_every_value_type[int4]
        test_fault_inside_control_flow[Scan""",
    ("onnxruntime", "1.24", "it has no such type, kernel or quantiser"): """
        test_awkward_graph_is_searched_by_path test_a_table_in_four_bits
        test_mixture_is_what_the_real_tool_gives[Vision-dynamic]
        test_as_an_h100_computed_it[reduce_l1_noop]""",
    ("onnxruntime", "1.24", "its root of an infinity is NaN"): """
        test_overflow_that_later_ops_make_finite""",
    ("onnxruntime", "1.24", "its passes have other names"): """
        test_each_wrong_fusion_is_found_with_its_pass test_fix_for_a_wrong_fusion_can_be_pasted
        test_session_is_a_side_with_its_own_settings""",
    ("onnxruntime", "1.24", "its static int8 models clip sums, even with reduce_range"): """
        test_quantised_layer_that_hurts_most_ranks_first[static]
        test_real_fault_in_an_int8_file_comes_before_its_rounding
        test_one_step_of_rounding_in_a_fused_kernel_is_no_wrong_rewrite""",
    ("torch", "2.9", "it has no such switch, opset, default exporter or way to watch cond"): """
        test_every_way_to_set_tf32_is_put_back test_clipping_is_named_where_the_setting_does_not
        test_branch_that_the_dynamo_exporter_refuses
        test_fault_inside_a_higher_order_op_is_located[cond]
        test_a_module_with_cond_is_watched_under_the_check""",
    ("torch", "2.14", "it has no devices that are written in Python"): """
        test_cases_on_the_counting_device""",
    ("torch", "2.9", "it runs or exports other ops than the test expects"): """
        test_unrolled_cell_does_not_blame_the_head[5 test_fused_transformer_encoder[True]
        test_lost_half_of_the_attention_scale test_attributes_that_only_work_together
        test_untrained_batch_norm_is_blamed_at_the_conv_that_absorbed_it[True]
        test_complex_values_are_pairs test_what_a_kernel_takes_for_granted_is_checked[state]""",
}


def reasons_to_skip():
    """Yield the start of a test's name, with the reason."""
    for (package, oldest, why), tests in NEEDS.items():
        if Version(__import__(package).__version__) < Version(oldest):
            yield from ((test, f"needs {package} {oldest}: {why}") for test in tests.split())
