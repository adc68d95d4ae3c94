"""The SGLang backend, under SGLang's wheel, which patches transformers as it is imported."""

from support import engines


def test_the_checks_under_sglang_pass(tmp_path):
    engines.run_checks("sglang", "", tmp_path)
