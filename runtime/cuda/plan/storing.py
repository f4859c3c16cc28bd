"""Adds what tuning has found to a GPU's table."""

from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.table import read_table, section_of, table_for, table_path, write_table
from qgen.runtime.cuda.plan.variants import MMVQ_TOKENS, Mmvq, Variant
from qgen.runtime.problem import Problem


def store(gpu: Gpu, problem: Problem, tokens: range, variant: Variant | None) -> None:
    """Gives these tokens to the variant, or with None to the rules. The section's other tokens keep what they had.

    A user's section hides the shipped one, so a new section starts as a copy of that.
    """
    path, section = table_path(gpu), section_of(problem)
    table, entries = read_table(path), dict[range, Variant]()
    for span, older in (table_for(gpu, path) | table).get(section, {}).items():
        below, above = range(span.start, min(span.stop, tokens.start)), range(max(span.start, tokens.stop), span.stop)
        entries |= {rest: older for rest in (below, above) if rest}
    if not isinstance(variant, Mmvq):  # a table has no other kernel for few tokens
        tokens = range(max(tokens.start, MMVQ_TOKENS + 1), tokens.stop)
    if variant and tokens:
        entries[tokens] = variant
    write_table(path, gpu, table | {section: entries})
